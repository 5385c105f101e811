"""What every family of operations builds on: a generic graph, to which it adds nodes."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treadle._errors import InvalidArgumentError
from treadle.cudnn._registry import Registry
from treadle.cudnn._tensor import Foreseen, tensor
from treadle.cudnn.datatypes import _library_type

Tensors = Mapping[str, tensor | None]

# By a result's role, the input whose dims it has.
_MODELS = {"Y": "input", "OUTPUT": "input", "DX": "input", "DSCALE": "scale", "DBIAS": "scale"}


def _foresee(operation: str, role: str, inputs: Mapping[str, tensor]) -> Foreseen | None:
    if operation.startswith("sdpa") and all(x in inputs for x in "qkv"):
        q, k, v = (inputs[x] for x in "qkv")
        known = {"O": (q, v), "Stats": (q, None), "dQ": (q, q), "dK": (k, k), "dV": (v, v)}
        packed_like = (q, k, v) if role in ("O", "Stats") else ()
        return Foreseen(*known[role], packed_like) if role in known else None
    if "norm" in operation or operation.startswith("rope"):
        model = inputs.get(_MODELS.get(role.upper(), ""))
        return Foreseen(model, model) if model else None
    return None


def _checking_compute_type(method: Callable[..., Any]) -> Callable[..., Any]:
    """Refuse a string given by keyword, which `_add` could not tell from a name by position."""

    @functools.wraps(method)
    def call(*positional: Any, **keywords: Any) -> Any:
        _library_type(keywords.get("compute_data_type"))
        return method(*positional, **keywords)

    return call


def numbered(tensors: Sequence[tensor | None], prefix: str = "") -> Tensors:
    return {f"{prefix}{position}": value for position, value in enumerate(tensors)}


def optional_float(value: float | None) -> float | None:
    return None if value is None else float(value)


class Recorder:
    _graph: Any
    _registry: Registry
    _is_validated = False
    _is_built = False

    def __init_subclass__(cls) -> None:
        for name, member in list(vars(cls).items()):
            if name.startswith("_") or not inspect.isfunction(member):
                continue
            parameters = inspect.signature(member).parameters.values()
            if any(x.name == "compute_data_type" or x.kind is x.VAR_KEYWORD for x in parameters):
                setattr(cls, name, _checking_compute_type(member))

    def _given(self, operation: str, name: str, tensors: Tensors) -> dict[str, tensor]:
        given = {role: value for role, value in tensors.items() if value is not None}
        for role, value in given.items():
            if isinstance(value, tensor):
                continue
            if not hasattr(value, "__dlpack__"):
                raise InvalidArgumentError(
                    f"argument {role} of {operation} is a {type(value).__name__}, but must be a "
                    "graph tensor; declare one with graph.tensor or graph.tensor_like"
                )
            given[role] = self._registry.stand_in(value, f"{name}::{role}")
        return given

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
        # Release 1.29 swapped these two among the positional arguments.
        if isinstance(compute_data_type, str):
            name, compute_data_type = compute_data_type, name or None
        given = self._given(operation, name, inputs)
        created = {role: self._registry.add(tensor()) for role in results if role is not None}
        for role, result in created.items():
            result.set_is_virtual(True).set_name(f"{name}::{role}")
            result._foreseen = _foresee(operation, role, given)
        outputs = created | self._given(operation, name, declared_results or {})
        self._registry.results.update(outputs.values())
        self._is_validated = self._is_built = False
        values = {"compute_data_type": _library_type(compute_data_type).value or None}
        values.update(attributes or {})
        self._graph.add_node(
            operation,
            name,
            given,
            outputs,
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
