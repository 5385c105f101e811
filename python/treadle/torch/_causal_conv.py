"""The operators of the causal convolutions, and their derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import _core
from treadle._causal_conv import Arrays
from treadle._dtensors import mark_written
from treadle._errors import InvalidArgumentError, UnsupportedError
from treadle._torch_state import is_differentiated, is_intercepted
from treadle.torch._norm import _TAGS
from treadle.torch._wanted import with_gaps

_INPUTS = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor? mixer, Tensor? state, Tensor? sequence_ids, "
    "Tensor? offsets, str form, bool silu"
)
_TENSORS, _FLOATS = 7, 5

_library = torch.library.Library("treadle", "FRAGMENT")
# It returns out and the final state, which has no elements unless it is wanted.
_library.define(
    f"causal_conv({_INPUTS}, int? state_length, bool wants_state) -> (Tensor, Tensor)", tags=_TAGS
)
# It returns those of the gradients of the first five inputs that are wanted.
_library.define(
    f"causal_conv_backward({_INPUTS}, Tensor grad_out, Tensor? grad_state, bool[5] wanted) "
    "-> Tensor[]",
    tags=_TAGS,
)
_library.define(
    "causal_conv_update(Tensor x, Tensor weight, Tensor? bias, Tensor(a!) state, Tensor? slots, "
    "bool silu) -> Tensor",
    tags=_TAGS,
)
_forward = torch.ops.treadle.causal_conv.default
_backward = torch.ops.treadle.causal_conv_backward.default
_update = torch.ops.treadle.causal_conv_update.default


def run(
    form: str, arrays: Arrays, silu: bool, state_length: int | None, wants_state: bool
) -> tuple[Any, Any]:
    """Serve a convolution where PyTorch has to see the call."""
    for name, array in zip(Arrays._fields, arrays, strict=True):
        if not isinstance(array, Tensor) and (array is not None or name == "weight"):
            raise InvalidArgumentError(
                f"{name} is a {type(array).__name__}, but must be a tensor, as PyTorch follows x"
            )
    if form != "update":
        out, state = _forward(*arrays[:_TENSORS], form, silu, state_length, wants_state)
        return out, state
    if is_differentiated(torch, arrays):
        raise UnsupportedError(
            "causal_conv1d_update has no backward pass; call it under torch.no_grad(), or use "
            "causal_conv1d with initial_state"
        )
    out = _update(arrays.x, arrays.weight, arrays.bias, arrays.state, arrays.slots, silu)
    mark_written(arrays.state)
    return out, None


def _laid_out_like(x: Tensor, divisor: int = 1) -> Tensor:
    if x.dim() != 3:
        raise InvalidArgumentError(
            f"x has shape {tuple(x.shape)}, but must have the 3 dims (batch, channels, tokens)"
        )
    batch, channels, tokens = x.shape[0], x.shape[1] // divisor, x.shape[2]
    if 0 < x.stride(1) < x.stride(2):
        return x.new_empty_strided((batch, channels, tokens), (channels * tokens, 1, channels))
    return x.new_empty((batch, channels, tokens))


# The fake kernels also allocate for the real ones, so traced and real strides cannot disagree.
def _empty_results(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    _bias, _mixer, state, _ids, offsets, form, _silu, state_length, wants_state = rest
    out = _laid_out_like(x, 3 if form == "b2b" else 1)
    if not wants_state:
        return out, x.new_empty(0)
    if state is not None:
        return out, state.new_empty(state.shape)
    count = x.shape[0] if offsets is None else offsets.numel() - 1
    length = weight.shape[-1] - 1 if state_length is None else state_length
    return out, x.new_empty((torch.sym_max(count, 0), x.shape[1], torch.sym_max(length, 0)))


def _run_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    out, state = _empty_results(*arguments)
    form, silu, state_length, wants_state = arguments[_TENSORS:]
    results = (out, state if wants_state else None, *[None] * _FLOATS)
    arrays = (*arguments[:_TENSORS], None, None, None, *results)
    _core.causal_conv(form, arrays, silu, state_length, wants_state, None)
    return out, state


def _empty_gradients(*arguments: Any) -> list[Tensor]:
    return [
        tensor.new_empty(tensor.shape) if index else _laid_out_like(tensor)
        for index, tensor in enumerate(arguments[:_FLOATS])
        if arguments[-1][index]
    ]


def _run_backward(*arguments: Any) -> list[Tensor]:
    form, silu, grad_out, grad_state, wanted = arguments[_TENSORS:]
    gradients = _empty_gradients(*arguments)
    results = (None, None, *with_gaps(gradients, wanted))
    arrays = (*arguments[:_TENSORS], None, grad_out, grad_state, *results)
    _core.causal_conv(form, arrays, silu, None, False, None)
    return gradients


def _empty_updated(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _run_update(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    bias, state, slots, silu = rest
    out = _empty_updated(x)
    inputs = Arrays(x, weight, bias, None, state, None, None, slots)
    arrays = (*inputs, None, None, out, None, *[None] * _FLOATS)
    _core.causal_conv("update", arrays, silu, None, False, None)
    return out


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.form, ctx.silu, _length, ctx.has_state = inputs[_TENSORS:]
    if not ctx.has_state:
        ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:_TENSORS])


def _differentiate(ctx: Any, grad_out: Any, grad_state: Any) -> tuple[Any, ...]:
    inputs, wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:_FLOATS])
    if grad_out is None:
        if grad_state is None:
            return (None,) * len(ctx.needs_input_grad)
        grad_out = inputs[0].new_zeros(()).expand(inputs[0].shape)
    gradients = (grad_out, grad_state if ctx.has_state else None)
    tensors = (*inputs, *gradients)
    is_seen = is_intercepted(torch, tensors) or is_differentiated(torch, tensors)
    found = (_backward if is_seen else _run_backward)(
        *inputs, ctx.form, ctx.silu, *gradients, wanted
    )
    return *with_gaps(found, wanted), *[None] * (len(ctx.needs_input_grad) - _FLOATS)


def _refuse_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise UnsupportedError(
        "Treadle's causal convolutions have no second derivative; for double backward use "
        "PyTorch's conv1d"
    )


for _operator, _kernel, _fake in (
    (_forward, _run_forward, _empty_results),
    (_backward, _run_backward, _empty_gradients),
    (_update, _run_update, _empty_updated),
):
    torch.library.register_kernel(_operator, None, _kernel, lib=_library)
    torch.library.register_fake(_operator, _fake, lib=_library)
torch.library.register_autograd(_forward, _differentiate, setup_context=_save, lib=_library)
torch.library.register_autograd(_backward, _refuse_second_derivative, lib=_library)
