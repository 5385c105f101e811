"""A tensor of a graph."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from treadle import _core
from treadle._errors import InvalidArgumentError
from treadle.cudnn import _enums
from treadle.cudnn.datatypes import _DLPACK_TYPES, _library_type


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _property(getter: Callable[..., Any], setter: Callable[..., Any]) -> Any:
    """The type checker wants a setter to return None."""
    return property(getter, setter)


def row_major(dims: Sequence[int]) -> list[int]:
    return [math.prod(dims[axis + 1 :]) for axis in range(len(dims))]


@dataclass(frozen=True)
class Foreseen:
    """Where a result's layout will come from. Callers read it early, to allocate buffers."""

    # The input that gives all dims but the last.
    rows: "tensor"
    # The input that gives the last dim, or None if that is 1.
    columns: "tensor | None"
    # If there are any and none is ragged, the result is row-major.
    packed_like: Sequence["tensor"] = ()


class tensor(_core.cudnn.Tensor):  # type: ignore[misc]
    """Its properties may be set until the graph is validated. Every setter returns it."""

    __module__ = "treadle.cudnn"

    _foreseen: Foreseen | None = None

    def _with(self, field: str, value: object) -> "tensor":
        setattr(self, field, value)
        return self

    def set_name(self, name: str) -> "tensor":
        return self._with("_name", name)

    def set_uid(self, uid: int) -> "tensor":
        return self._with("_uid", int(uid))

    def set_dim(self, dim: Iterable[int]) -> "tensor":
        return self._with("_dims", list(dim))

    def set_stride(self, stride: Iterable[int]) -> "tensor":
        return self._with("_strides", list(stride))

    def set_data_type(self, data_type: Any) -> "tensor":
        return self._with("_type", _library_type(data_type).value)

    def set_is_virtual(self, is_virtual: bool) -> "tensor":
        return self._with("_is_virtual", bool(is_virtual))

    def set_output(self, is_output: bool) -> "tensor":
        return self.set_is_virtual(not is_output)

    def set_is_pass_by_value(self, is_pass_by_value: bool) -> "tensor":
        return self._with("_is_pass_by_value", bool(is_pass_by_value))

    def set_ragged_offset(self, offset: "tensor | None") -> "tensor":
        return self._with("_ragged_offset", offset)

    def set_ragged_offset_multiplier(self, multiplier: int) -> "tensor":
        return self._with("_ragged_multiplier", multiplier)

    def set_reordering_type(self, reordering_type: Any) -> "tensor":
        return self._with("_reordering", _enums.tensor_reordering(reordering_type or 0).value)

    def set_alignment(self, alignment: int) -> "tensor":
        return self._with("_alignment", alignment)

    def set_alignment_value(self, value: int) -> "tensor":
        """A promise that every element is a multiple of `value`, which no kernel relies on."""
        return self

    def set_vector_count_and_dimension(self, count: int, dimension: int) -> "tensor":
        return self._with("_vector_count", count)._with("_vector_dimension", dimension)

    def get_name(self) -> str:
        return str(self._name)

    def get_uid(self) -> int:
        """Return 0 until one is set, or assigned by `validate`."""
        return int(self._uid or 0)

    def _inherited_dims(self, side: str) -> list[int]:
        """Follow one side of `Foreseen` to dims that are set. It may be too far to recurse."""
        source: tensor | None = self
        while source is not None and not source._dims and source._foreseen:
            source = getattr(source._foreseen, side)
        return [1] if source is None else list(source._dims)

    def get_dim(self) -> list[int]:
        if self._dims:
            return list(self._dims)
        rows, columns = self._inherited_dims("rows"), self._inherited_dims("columns")
        return rows[:-1] + columns[-1:] if rows and columns else []

    def get_stride(self) -> list[int]:
        models = self._foreseen.packed_like if self._foreseen else ()
        if self._strides or not models or any(x.ragged_offset is not None for x in models):
            return list(self._strides)
        return row_major(self.get_dim())

    def get_data_type(self) -> Any:
        return _enums.data_type(self._type)

    def get_is_virtual(self) -> bool:
        return bool(self._is_virtual)

    def get_is_pass_by_value(self) -> bool:
        return bool(self._is_pass_by_value)

    def get_has_compile_time_constant(self) -> bool:
        return self._value is not None

    def get_ragged_offset_multiplier(self) -> int:
        return int(self._ragged_multiplier)

    def get_reordering_type(self) -> Any:
        return _enums.tensor_reordering(self._reordering)

    def get_alignment(self) -> int:
        return int(self._alignment)

    def get_vector_count(self) -> int:
        return int(self._vector_count)

    def get_vector_dimension(self) -> int:
        return int(self._vector_dimension)

    name = _property(get_name, set_name)
    uid = _property(get_uid, set_uid)
    dim = _property(get_dim, set_dim)
    stride = _property(get_stride, set_stride)
    data_type = _property(get_data_type, set_data_type)
    is_virtual = _property(get_is_virtual, set_is_virtual)
    is_pass_by_value = _property(get_is_pass_by_value, set_is_pass_by_value)
    reordering_type = _property(get_reordering_type, set_reordering_type)
    ragged_offset = _property(lambda self: self._ragged_offset, set_ragged_offset)
    ragged_offset_multiplier = _property(get_ragged_offset_multiplier, set_ragged_offset_multiplier)

    def __repr__(self) -> str:
        return (
            f"tensor(name={self._name!r}, uid={self._uid}, dim={self._dims}, "
            f"stride={self._strides}, data_type={self.get_data_type()}, "
            f"is_virtual={self._is_virtual})"
        )


def tensor_like(model: Any) -> tensor:
    """Copy the layout and type of a graph tensor, a PyTorch tensor or a DLPack array."""
    if isinstance(model, tensor):
        dims, strides, element = model.get_dim(), model.get_stride(), model.get_data_type()
        on_host = model.get_is_pass_by_value()
    elif is_torch_tensor(model):
        dims, strides, element, on_host = model.shape, model.stride(), model.dtype, model.is_cpu
    else:
        dims, strides, code, bits, on_host = _core.cudnn.describe_array(model)
        strides = strides or row_major(dims)
        element = _DLPACK_TYPES.get((code, bits))
        if element is None:
            raise InvalidArgumentError(
                f"the array has DLPack's type code {code} with {bits} bits, which is no data_type"
            )
    # To a graph, no dims mean that they are yet to be set.
    if not dims and not isinstance(model, tensor):
        dims = strides = [1]
    result = tensor().set_dim(dims).set_stride(strides).set_data_type(element)
    return result.set_is_pass_by_value(on_host)
