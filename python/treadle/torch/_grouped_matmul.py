"""The operators treadle::grouped_matmul and its backward, and the former's derivative."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from treadle import _core
from treadle._dtensors import on_shards
from treadle._errors import InvalidArgumentError, UnsupportedError
from treadle._quantized import Quantized, arrays_of
from treadle._torch_state import is_differentiated
from treadle.torch import _matmul
from treadle.torch._operators import autocast
from treadle.torch._quantized import WIDTH, flattened, restored, schema_of, stand_in
from treadle.torch._wanted import with_gaps

# The results are contiguous whatever the inputs' strides.
_TAGS = (torch.Tag.pt2_compliant_tag,)

_library = torch.library.Library("treadle", "FRAGMENT")
_library.define(
    f"grouped_matmul({schema_of('a')}, {schema_of('b')}, Tensor offsets, Tensor? bias, "
    "Tensor? gather, Tensor? scatter, str? dtype) -> Tensor",
    tags=_TAGS,
)
# It returns those of the gradients of a's gathered rows, of b and of the bias that are wanted.
_library.define(
    "grouped_matmul_backward(Tensor grad_out, Tensor a, Tensor b, Tensor offsets, Tensor? bias, "
    "Tensor? gather, Tensor? scatter, bool[3] wanted, bool transposes) -> Tensor[]",
    tags=_TAGS,
)
_forward = torch.ops.treadle.grouped_matmul.default
_backward = torch.ops.treadle.grouped_matmul_backward.default


def check_arrays(required: Mapping[str, Any], optional: Mapping[str, Any]) -> bool:
    """Refuse what an operator cannot take, and tell whether a gradient is recorded."""
    arrays: list[Any] = []
    for name, x in {**required, **optional}.items():
        values = arrays_of(x)[0] if name in required else x
        if not isinstance(values, Tensor) and (x is not None or name in required):
            raise InvalidArgumentError(
                f"{name} is a {type(values).__name__}, but must be a tensor, as PyTorch follows "
                "the call"
            )
        arrays += arrays_of(x)
    is_recorded = is_differentiated(torch, tuple(arrays))
    for name, x in required.items():
        if is_recorded and isinstance(x, Quantized):
            raise UnsupportedError(
                f"{name} is a Quantized, with which this has no derivative; call it under "
                "torch.no_grad(), or dequantize first"
            )
    return is_recorded


def lies_by_columns(weights: Tensor) -> bool:
    """Tell whether the gradient is best made as its transpose."""
    return bool(weights.stride(1) < weights.stride(2))


def refuse_second_derivative(ctx: Any, *gradients: Any) -> None:
    """Stand as the derivative of a backward operator."""
    raise UnsupportedError("Treadle's grouped matmul and moe have no second derivative")


def grouped_matmul(a: Any, b: Any, offsets: Any, *others: Any) -> Any:
    """Serve `treadle.grouped_matmul` where PyTorch has to see the call."""
    bias, gather, scatter, _dtype = others
    optional = {"bias": bias, "gather": gather, "scatter": scatter}
    check_arrays({"a": a, "b": b, "offsets": offsets}, optional)
    return _forward(*flattened(autocast(a)), *flattened(autocast(b)), offsets, *others)


def _restored(arguments: Sequence[Any]) -> tuple[Any, ...]:
    a, b = restored(arguments[:WIDTH]), restored(arguments[WIDTH : 2 * WIDTH])
    return a, b, *arguments[2 * WIDTH :]


def _run_forward(*arguments: Any) -> Any:
    return _core.grouped_matmul(*_restored(arguments), None)


def _fake_forward(*arguments: Any) -> Tensor:
    a, b, _offsets, bias, gather, _scatter, dtype = map(stand_in, _restored(arguments))
    own = _matmul.product_type(a, b, bias) if dtype is None else getattr(torch, dtype)
    result: Tensor = a.new_empty((a if gather is None else gather).shape[0], b.shape[-1], dtype=own)
    return result


def _empty_gradients(grad_out: Tensor, a: Tensor, b: Tensor, *others: Any) -> list[Tensor]:
    _offsets, bias, _gather, _scatter, wanted, transposes = others
    experts, depth, columns = b.shape
    b_shape = (b.mT if transposes else b).shape
    shapes = [(grad_out.shape[0], depth), b_shape, (experts, columns)]
    return [
        x.new_empty(shape) for x, shape, y in zip((a, b, bias), shapes, wanted, strict=True) if y
    ]


def _run_backward(*arguments: Any) -> list[Tensor]:
    grad_out, a, b, offsets, _bias, gather, scatter, wanted, transposes = arguments
    gradients = _empty_gradients(*arguments)
    if wanted[0]:
        # No kernel writes the rows of no group.
        gradients[0].zero_()
    _core.grouped_matmul_backward(
        grad_out, a, b, offsets, gather, scatter, *with_gaps(gradients, wanted), transposes
    )
    return gradients


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*_restored(inputs)[:-1])


def _summed_by_source(count: int, grad_rows: Tensor, gather: Tensor) -> Tensor:
    """Add up the gradients of the rows that each source gave. A spare row takes the others."""
    wide = torch.promote_types(grad_rows.dtype, torch.float32)
    sources = torch.where((gather >= 0) & (gather < count), gather, count)
    sums = grad_rows.new_zeros(count + 1, grad_rows.shape[1], dtype=wide)
    return sums.index_add_(0, sources, grad_rows.to(wide))[:count].to(grad_rows.dtype)


def _differentiate(ctx: Any, grad_out: Tensor) -> tuple[Any, ...]:
    a, b, _offsets, bias, gather, _scatter = saved = ctx.saved_tensors
    places = 0, WIDTH, 2 * WIDTH + 1
    wanted, transposes = [ctx.needs_input_grad[place] for place in places], lies_by_columns(b)
    grad_out = grad_out.to(_matmul.wide_type(a, b))
    grad_a, grad_b, grad_bias = with_gaps(_backward(grad_out, *saved, wanted, transposes), wanted)
    if wanted[0] and gather is not None:
        grad_a = on_shards(partial(_summed_by_source, a.shape[0]), ".k,.->.k", grad_a, gather)
    if wanted[1] and transposes:
        grad_b = grad_b.mT
    if wanted[2]:
        grad_bias = grad_bias.sum_to_size(bias.shape)
    found = dict(zip(places, (grad_a, grad_b, grad_bias), strict=True))
    return tuple(found.get(place) for place in range(len(ctx.needs_input_grad)))


for _operator, _kernel, _fake in (
    (_forward, _run_forward, _fake_forward),
    (_backward, _run_backward, _empty_gradients),
):
    torch.library.register_kernel(_operator, None, _kernel, lib=_library)
    torch.library.register_fake(_operator, _fake, lib=_library)
torch.library.register_autograd(_forward, _differentiate, setup_context=_save, lib=_library)
torch.library.register_autograd(_backward, refuse_second_derivative, lib=_library)
