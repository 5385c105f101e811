"""The operators treadle::quantize, treadle::dequantize and treadle::quantized_matmul."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import _core
from treadle._dtensors import is_dtensor
from treadle._errors import InvalidArgumentError
from treadle._quantized import (
    Quantized,
    arrays_of,
    refuse_gradients,
    run_quantize,
    torch_type,
    type_name,
)
from treadle.torch import _matmul

# The results are contiguous whatever the inputs' strides.
_TAGS = (torch.Tag.pt2_compliant_tag,)
# How many arguments of an operator stand for one array or `Quantized`.
WIDTH = 6


def schema_of(name: str) -> str:
    """Return the part of a schema for what `flattened` gives."""
    return (
        f"Tensor {name}, Tensor? {name}_scales, Tensor? {name}_global_scale, int[] {name}_layout, "
        f"str? {name}_dtype, str? {name}_scale_dtype"
    )


def flattened(x: Any) -> tuple[Any, ...]:
    """Return a tensor or a `Quantized` as `WIDTH` arguments of an operator."""
    if not isinstance(x, Quantized):
        return x, None, None, [0], None, None
    for array in arrays_of(x)[: 2 if x.global_scale is None else 3]:
        if not isinstance(array, Tensor):
            raise InvalidArgumentError(
                f"a Quantized holds a {type(array).__name__}, but must hold tensors where PyTorch "
                "follows the call"
            )
    layout = [*(side or 0 for side in x.block), int(x.swizzled), int(x.transposed)]
    values, dtype = _movable(x.values, x.dtype)
    scales, scale_dtype = _movable(x.scales, x.scale_dtype)
    return values, scales, x.global_scale, layout, dtype, scale_dtype


def _movable(array: Tensor, dtype: str | None) -> tuple[Tensor, str | None]:
    """Return a DTensor of narrow floats as bytes: PyTorch cannot pad FP4, nor Gloo send FP8."""
    own = type_name(array.dtype)
    if (
        is_dtensor(array)
        and array.is_floating_point()
        and array.itemsize == 1
        and dtype in (None, own)
    ):
        return array.view(torch.uint8), own
    return array, dtype


def restored(arguments: Sequence[Any]) -> Any:
    """Undo `flattened`."""
    values, scales, global_scale, layout, dtype, scale_dtype = arguments
    if scales is None:
        return values
    rows, columns, swizzled, transposed = layout
    return Quantized(
        values,
        scales,
        (rows or None, columns or None),
        global_scale,
        dtype=dtype,
        scale_dtype=scale_dtype,
        swizzled=bool(swizzled),
        transposed=bool(transposed),
    )


_library = torch.library.Library("treadle", "FRAGMENT")
# It returns the values, the scales and a global scale that it computed. A side of 0 is the axis.
_library.define(
    "quantize(Tensor x, Tensor? global_scale, str dtype, str scale_dtype, int[] block, "
    "bool swizzled, str rule, float amax_floor, int? hadamard_signs) -> Tensor[]",
    tags=_TAGS,
)
_library.define(f"dequantize({schema_of('x')}, str dtype) -> Tensor", tags=_TAGS)
# From the bias on, it is treadle::matmul.
_library.define(
    f"quantized_matmul({schema_of('a')}, {schema_of('b')}, Tensor? bias, str? activation, "
    "float[] constants, bool interleaved, bool allow_tf32, str? dtype, bool keeps) -> Tensor[]",
    tags=_TAGS,
)
_quantize = torch.ops.treadle.quantize.default
_dequantize = torch.ops.treadle.dequantize.default
_quantized_matmul = torch.ops.treadle.quantized_matmul.default


def quantize(x: Tensor, global_scale: Any, options: tuple[Any, ...]) -> tuple[Any, ...]:
    """Serve `treadle.quantize` where PyTorch has to see the call."""
    if not isinstance(global_scale, (Tensor, type(None))):
        raise InvalidArgumentError(
            f"global_scale is a {type(global_scale).__name__}, but must be a tensor"
        )
    dtype, scale_dtype, block, *rest = options
    results = _quantize(x, global_scale, dtype, scale_dtype, [side or 0 for side in block], *rest)
    return results[0], results[1], results[2] if len(results) > 2 else None


def dequantize(x: Quantized, dtype: str) -> Any:
    """Serve `treadle.dequantize` where PyTorch has to see the call."""
    return _dequantize(*flattened(x), dtype)


def matmul(a: Any, b: Any, *rest: Any) -> Any:
    """Stand in for treadle::matmul where an operand is a `Quantized`."""
    for name, x in (("a", a), ("b", b)):
        if isinstance(x, Quantized):
            refuse_gradients(arrays_of(x), f"an array of {name}")
    return _quantized_matmul(*flattened(a), *flattened(b), *rest)


def _run_quantize(x: Tensor, global_scale: Tensor | None, *options: Any) -> list[Tensor]:
    dtype, scale_dtype, block, *rest = options
    options = (dtype, scale_dtype, [side or None for side in block], *rest)
    return [one for one in run_quantize(x, global_scale, options, None) if one is not None]


def _fake_quantize(x: Tensor, global_scale: Tensor | None, *options: Any) -> list[Tensor]:
    dtype, scale_dtype, block, swizzled, *_ = options
    if x.ndim < 2:
        raise InvalidArgumentError(f"x has shape {tuple(x.shape)}, but must have rows and columns")
    *batch, rows, columns = x.shape
    counts = [
        (size + side - 1) // side if side else torch.sym_min(size, 1)
        for size, side in zip((rows, columns), block, strict=True)
    ]
    if swizzled:
        is_tall = block[1] != 0 and (block[0] == 0 or block[0] > block[1])
        lines, blocks = counts[::-1] if is_tall else counts
        counts = [(lines + 127) // 128 * 128, (blocks + 3) // 4 * 4]
    stored = columns // 2 if dtype.startswith("float4") else columns
    results = [
        x.new_empty(*batch, rows, stored, dtype=torch_type(dtype)),
        x.new_empty(*batch, *counts, dtype=torch_type(scale_dtype)),
    ]
    if scale_dtype == "float8_e4m3fn" and global_scale is None:
        results.append(x.new_empty((), dtype=torch.float32))
    return results


def _run_dequantize(*arguments: Any) -> Any:
    return _core.dequantize(restored(arguments[:WIDTH]), arguments[WIDTH], None)


def _fake_dequantize(*arguments: Any) -> Any:
    x = restored(arguments[:WIDTH])
    return x.values.new_empty(x.shape, dtype=torch_type(arguments[WIDTH]))


def _operands(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """Return the arguments of treadle::matmul."""
    a, b = restored(arguments[:WIDTH]), restored(arguments[WIDTH : 2 * WIDTH])
    return a, b, *arguments[2 * WIDTH :]


def _run_matmul(*arguments: Any) -> list[Tensor]:
    return _core.matmul(*_operands(arguments), None, None)


def stand_in(x: Any) -> Any:
    """Return a tensor whose shape and type have the same effect on a matmul's results."""
    if not isinstance(x, Quantized):
        return x
    return x.values.new_empty((), dtype=torch.float8_e4m3fn).expand(x.shape)


def _fake_matmul(*arguments: Any) -> list[Tensor]:
    return _matmul.fake_forward(*map(stand_in, _operands(arguments)))


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    a, b, *rest = _operands(inputs)
    _matmul.note_arguments(ctx, [stand_in(a), stand_in(b), *rest])
    ctx.set_materialize_grads(False)
    # Only a quantised operand can be needed, since it has no gradient itself.
    ctx.quantized_slot = 0 if isinstance(a, Quantized) else 1
    arguments = flattened((a, b)[ctx.quantized_slot])
    ctx.quantized_layout = arguments[3:]
    ctx.save_for_backward(*arguments[:3], *output[1:])


def _differentiate(ctx: Any, gradients: Sequence[Any]) -> tuple[Any, ...]:
    values, scales, global_scale, *kept = ctx.saved_tensors
    needs = ctx.needs_input_grad[: 2 * WIDTH + 1 : WIDTH]
    operands: list[Tensor | None] = [None, None]
    if any(needs[:2]) and gradients[0] is not None:
        name = "float32" if ctx.wide_type.itemsize > 2 else _matmul.name_of(ctx.wide_type)
        wide = _dequantize(values, scales, global_scale, *ctx.quantized_layout, name)
        operands[ctx.quantized_slot] = wide.to(ctx.wide_type)
    found: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    found[: 2 * WIDTH + 1 : WIDTH] = _matmul.find_gradients(
        ctx, [*operands, *kept], gradients[0], needs
    )
    return tuple(found)


for _operator, _kernel, _fake in (
    (_quantize, _run_quantize, _fake_quantize),
    (_dequantize, _run_dequantize, _fake_dequantize),
    (_quantized_matmul, _run_matmul, _fake_matmul),
):
    torch.library.register_kernel(_operator, None, _kernel, lib=_library)
    torch.library.register_fake(_operator, _fake, lib=_library)
torch.library.register_autograd(
    _quantized_matmul, _differentiate, setup_context=_save, lib=_library
)
