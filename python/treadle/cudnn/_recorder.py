"""What every family of operations builds on: a generic graph, to which it adds nodes."""

from collections.abc import Mapping, Sequence
from typing import Any

from treadle._errors import InvalidArgumentError
from treadle.cudnn._tensor import tensor
from treadle.cudnn.datatypes import _library_type

Tensors = Mapping[str, tensor | None]


def _given(operation: str, tensors: Tensors) -> dict[str, tensor]:
    for role, value in tensors.items():
        if not (value is None or isinstance(value, tensor)):
            raise InvalidArgumentError(
                f"argument {role} of {operation} is a {type(value).__name__}, but must be a graph "
                "tensor; declare one with graph.tensor or graph.tensor_like"
            )
    return {role: value for role, value in tensors.items() if value is not None}


def numbered(tensors: Sequence[tensor | None], prefix: str = "") -> Tensors:
    return {f"{prefix}{position}": value for position, value in enumerate(tensors)}


def optional_float(value: float | None) -> float | None:
    return None if value is None else float(value)


class Recorder:
    _graph: Any

    def _add(
        self,
        operation: str,
        name: str,
        compute_data_type: Any,
        inputs: Tensors,
        results: Sequence[str | None],
        attributes: Mapping[str, Any] | None = None,
        declared_results: Tensors | None = None,
    ) -> list[Any]:
        """Return a new virtual tensor for each role in `results`, and None for each None.

        Attributes that are None or False are left out, as C++ leaves out what is not set.
        """
        created = {
            role: tensor().set_is_virtual(True).set_name(f"{name}::{role}")
            for role in results
            if role is not None
        }
        values = {"compute_data_type": _library_type(compute_data_type).value or None}
        values.update(attributes or {})
        self._graph.add_node(
            operation,
            name,
            _given(operation, inputs),
            created | _given(operation, declared_results or {}),
            {
                key: 1 if value is True else value
                for key, value in values.items()
                if value is not None and value is not False
            },
        )
        return [None if role is None else created[role] for role in results]

    def _add_one(
        self, operation: str, name: str, compute: Any, inputs: Tensors, role: str, **attributes: Any
    ) -> tensor:
        result: tensor = self._add(operation, name, compute, inputs, [role], attributes)[0]
        return result
