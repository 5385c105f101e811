"""Matrices of few bits with block scales, and the functions that make and undo them."""

import contextlib
import dataclasses
import math
import sys
from typing import Any

from treadle import _core
from treadle._errors import InvalidArgumentError, UnsupportedError
from treadle._frameworks import Array, use_stream
from treadle._torch_state import is_intercepted

Block = tuple[int | None, int | None]

_E4M3, _E5M2, _E2M1, _E8M0 = "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "float8_e8m0fnu"
# The types that the values may have, that of the scales, and the default block and rule.
_FORMATS: dict[str, tuple[tuple[str, ...], str, Block, str]] = {
    "fp8": ((_E4M3, _E5M2), "float32", (None, None), "nearest"),
    "mxfp8": ((_E4M3, _E5M2), _E8M0, (1, 32), "power_of_two"),
    "mxfp4": ((_E2M1,), _E8M0, (1, 32), "power_of_two"),
    "nvfp4": ((_E2M1,), _E4M3, (1, 16), "nearest"),
}


def type_name(dtype: Any) -> str | None:
    """Return Treadle's name for a type of any library."""
    if dtype is None:
        return None
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    return name.removeprefix("torch.").removesuffix("_x2")


def _checked_block(block: Any) -> Block:
    is_pair = isinstance(block, (tuple, list)) and len(block) == 2
    if not is_pair or not all(x is None or (type(x) is int and 0 < x < 2**63) for x in block):
        raise InvalidArgumentError(
            f"block is {block!r}, but must be (rows, columns), each positive or None for all"
        )
    return block[0], block[1]


def _check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise InvalidArgumentError(f"{name} is {value!r}, but must be a bool")


@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """Matrices (..., M, K) whose elements are each a value times the scale of its block.

    `quantize` returns one. Make one yourself from the arrays of a checkpoint.

    Attributes:
        values: (..., M, K), or (..., M, K / 2) with two 4-bit values in a byte, the even one low.
        scales: (..., ceil(M / rows), ceil(K / columns)). Leading dims broadcast.
        block: (rows, columns). None stands for the whole axis.
        global_scale: float32, with one element or one for each matrix. It multiplies every scale.
        dtype: What the values are, if their array is of bytes: "float4_e2m1fn", "int4" or an FP8.
        scale_dtype: Likewise: "float8_e8m0fnu" or "float8_e4m3fn".
        swizzled: The scales are padded to (..., 128 i, 4 j), and lie in tiles of 128 by 4. If
            blocks have more rows than columns, they are those of the transpose.
        transposed: It stands for the transpose of what the other attributes describe.
    """

    values: Any
    scales: Any
    block: Block
    global_scale: Any = None
    _: dataclasses.KW_ONLY
    dtype: Any = None
    scale_dtype: Any = None
    swizzled: bool = False
    transposed: bool = False

    def __post_init__(self) -> None:
        """Check what does not depend on the arrays."""
        _check_flag("swizzled", self.swizzled)
        _check_flag("transposed", self.transposed)
        object.__setattr__(self, "block", _checked_block(self.block))
        object.__setattr__(self, "dtype", type_name(self.dtype))
        object.__setattr__(self, "scale_dtype", type_name(self.scale_dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the matrices that it stands for."""
        *batch, rows, columns = self.values.shape
        if (self.dtype or type_name(self.values.dtype)) in (_E2M1, "int4"):
            columns = 2 * columns
        return (*batch, columns, rows) if self.transposed else (*batch, rows, columns)

    @property
    def mT(self) -> "Quantized":  # noqa: N802
        """Each matrix transposed. Nothing is copied."""
        return dataclasses.replace(self, transposed=not self.transposed)

    T = mT


def arrays_of(x: Any) -> tuple[Any, Any, Any]:
    """Return the values, scales and global scale of an array or a `Quantized`."""
    return (x.values, x.scales, x.global_scale) if isinstance(x, Quantized) else (x, None, None)


def refuse_gradients(arrays: tuple[Any, ...], what: str) -> None:
    """Raise if autograd would want a derivative with respect to one of the arrays."""
    torch = sys.modules.get("torch")
    is_recording = torch is not None and torch.is_grad_enabled()
    if is_recording and any(getattr(x, "requires_grad", False) for x in arrays):
        raise UnsupportedError(
            f"{what} requires grad, but quantisation has no derivative; detach it, or call this "
            "under torch.no_grad()"
        )


def _is_intercepted(arrays: tuple[Any, ...]) -> bool:
    torch = sys.modules.get("torch")
    return (
        torch is not None and isinstance(arrays[0], torch.Tensor) and is_intercepted(torch, arrays)
    )


def torch_type(name: str) -> Any:
    """Return PyTorch's type for one of Treadle's names."""
    return getattr(sys.modules["torch"], name + "_x2" if name == _E2M1 else name)


def run_quantize(x: Any, global_scale: Any, options: tuple[Any, ...], stream: int | None) -> Any:
    """Return the values, the scales and a computed global scale. PyTorch's are in their types."""
    values, scales, computed = _core.quantize(x, global_scale, *options, stream)
    if isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ())):
        values, scales = values.view(torch_type(options[0])), scales.view(torch_type(options[1]))
    return values, scales, computed


def quantize(
    x: Array,
    format: str,
    *,
    block: Block | None = None,
    dtype: Any = None,
    rule: str | None = None,
    amax_floor: float = 0.0,
    global_scale: Array | None = None,
    swizzled: bool = False,
    hadamard_signs: int | None = None,
    stream: int | None = None,
) -> Quantized:
    """Round matrices to few bits, with a scale for each block. It has no derivative.

    Args:
        x: (..., M, K) in float32, float16 or bfloat16, with any strides.
        format: "fp8", "mxfp8", "mxfp4" or "nvfp4".
        block: (rows, columns), each 16, 32, 64, 128 or None for the whole axis; one may be 1. By
            default "fp8" has a scale for each matrix, "nvfp4" (1, 16) and the others (1, 32).
        dtype: float8_e5m2, in place of the 8-bit formats' float8_e4m3fn.
        rule: How a scale follows from its block's largest magnitude: "nearest", "power_of_two"
            (rounded up, the default of the MX formats) or "ocp".
        amax_floor: A smaller largest magnitude counts as this.
        global_scale: Of "nvfp4", as in `Quantized`. By default it is computed over all of x.
        swizzled: As in `Quantized`.
        hadamard_signs: 16 bits. If given, runs of 16 along the blocks' longer side are negated
            where a bit is set and rotated by the Hadamard matrix first. Nothing rotates them back.
        stream: As for `attention`.

    Returns:
        Contiguous arrays. Outside PyTorch, those of up to 8 bits are of uint8.

    Raises:
        InvalidArgumentError: An argument is wrong.
        UnsupportedError: No engine serves the request.
    """
    if not isinstance(format, str) or format not in _FORMATS:
        raise InvalidArgumentError(f"format is {format!r}, but must be one of {tuple(_FORMATS)}")
    types, scale_type, own_block, own_rule = _FORMATS[format]
    value_type = type_name(dtype) or types[0]
    if value_type not in types:
        raise InvalidArgumentError(f"dtype is {dtype!r}, but that of {format} is one of {types}")
    if not isinstance(amax_floor, (int, float)) or not 0 <= amax_floor < math.inf:
        raise InvalidArgumentError(
            f"amax_floor is {amax_floor!r}, but must be finite and not negative"
        )
    if hadamard_signs is not None and not (
        type(hadamard_signs) is int and 0 <= hadamard_signs < 2**16
    ):
        raise InvalidArgumentError(
            f"hadamard_signs is {hadamard_signs!r}, but must be 16 bits or None"
        )
    if not isinstance(rule, (str, type(None))):
        raise InvalidArgumentError(f"rule is {rule!r}, but must be a string or None")
    _check_flag("swizzled", swizzled)
    block = own_block if block is None else _checked_block(block)
    refuse_gradients((x, global_scale), "x or global_scale")
    options = (
        value_type,
        scale_type,
        block,
        swizzled,
        own_rule if rule is None else rule,
        float(amax_floor),
        hadamard_signs,
    )
    with contextlib.nullcontext() if stream is None else use_stream(x, stream):
        if _is_intercepted((x, global_scale)):
            import treadle.torch._quantized as operators

            values, scales, computed = operators.quantize(x, global_scale, options)
        else:
            values, scales, computed = run_quantize(x, global_scale, options, stream)
    return Quantized(
        values,
        scales,
        block,
        computed if global_scale is None else global_scale,
        dtype=value_type,
        scale_dtype=scale_type,
        swizzled=swizzled,
    )


def dequantize(x: Quantized, dtype: Any = "float32", *, stream: int | None = None) -> Any:
    """Return each value times its scale, as a new contiguous array. It has no derivative.

    Args:
        x: Quantised matrices.
        dtype: float32, float16 or bfloat16, as a type or its name.
        stream: As for `attention`.

    Raises:
        InvalidArgumentError: An argument is wrong.
        UnsupportedError: No engine serves the request.
    """
    if not isinstance(x, Quantized):
        raise InvalidArgumentError(f"x is a {type(x).__name__}, but must be a treadle.Quantized")
    name, types = type_name(dtype), ("float32", "float16", "bfloat16")
    if name not in types:
        raise InvalidArgumentError(f"dtype is {dtype!r}, but must be one of {types}")
    refuse_gradients(arrays_of(x), "an array of x")
    with contextlib.nullcontext() if stream is None else use_stream(x.values, stream):
        if _is_intercepted(arrays_of(x)):
            import treadle.torch._quantized as operators

            return operators.dequantize(x, name)
        return _core.dequantize(x, name, stream)
