"""The operators treadle::hstu_attention and treadle::hstu_attention_backward.

They take the options of attention's, but have no LSE, and their derivative needs no output.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import _core
from treadle._hstu import run_backward
from treadle._options import ARRAY_COUNT, Options
from treadle._torch_state import is_differentiated, is_intercepted
from treadle.torch import _calls, _operators

_GRADIENT_NAMES = ("grad_q", "grad_k", "grad_v")

_library = torch.library.Library("treadle", "FRAGMENT")
_library.define(
    f"hstu_attention(Tensor q, Tensor k, Tensor v, {_operators._OPTIONS}) -> Tensor",
    tags=_operators._TAGS,
)
_library.define(
    "hstu_attention_backward(Tensor q, Tensor k, Tensor v, Tensor grad_out, "
    f"{_operators._OPTIONS}) -> (Tensor, Tensor, Tensor)",
    tags=_operators._TAGS,
)
_forward = torch.ops.treadle.hstu_attention.default
_backward = torch.ops.treadle.hstu_attention_backward.default


# The fake kernels also allocate for the real ones, so traced and real strides cannot disagree.
def _empty_output(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    _operators._check_ranks(q, k, v, Options(*options))
    return _operators._rows_like(q, v.shape[-1], q.dtype)


def _empty_gradients(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    _operators._check_ranks(q, k, v, Options(*rest[1:]))
    return tuple(_operators._rows_like(each, each.shape[-1], each.dtype) for each in (q, k, v))


def _run_forward(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Any:
    return _core.attention(q, k, v, options, False, _empty_output(q, k, v, *options), None, None)


def _run_backward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    return run_backward(q, k, v, rest[0], rest[1:], _empty_gradients(q, k, v, *rest))


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grad_out: Tensor,
    options: tuple[Any, ...],
    buffers: Sequence[Any] = (None, None, None),
) -> Any:
    """Return the three gradients, by way of the operator only if PyTorch has to see it."""
    tensors = (q, k, v, grad_out, *options[:ARRAY_COUNT])
    if is_differentiated(torch, tensors):
        _operators.refuse_given_results(_GRADIENT_NAMES, buffers)
    elif not is_intercepted(torch, tensors):
        return run_backward(q, k, v, grad_out, options, buffers)
    each = zip(_GRADIENT_NAMES, _backward(q, k, v, grad_out, *options), buffers, strict=True)
    return [_operators.deliver(*gradient) for gradient in each]


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[: 3 + ARRAY_COUNT])
    ctx.scalars = inputs[3 + ARRAY_COUNT :]


def _differentiate(ctx: Any, grad_out: Tensor) -> tuple[Any, ...]:
    q, k, v, *arrays = ctx.saved_tensors
    options = (*arrays, *ctx.scalars)
    return _operators.with_no_others(ctx, backward(q, k, v, grad_out, options))


class TreadleHstuAttention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Any:
        out = _core.attention(q, k, v, options, False, None, None, None)
        _save(ctx, (q, k, v, *options), out)
        return out

    backward = staticmethod(_differentiate)


def attend(q: Tensor, k: Tensor, v: Tensor, options: Options, out: Tensor | None) -> Any:
    """Serve `treadle.hstu_attention` where PyTorch has a part."""
    arrays = (q, k, v, *options[:ARRAY_COUNT])
    differentiated = _calls._is_differentiated(arrays)
    if differentiated:
        _operators.refuse_given_results(("out",), (out,))
    q, k, v, options = _operators.autocast_all(q, k, v, options)
    if is_intercepted(torch, arrays):
        return _operators.deliver("out", _forward(q, k, v, *options), out)
    if differentiated:
        return TreadleHstuAttention.apply(q, k, v, *options)
    return _core.attention(q, k, v, options, False, out, None, None)


for _operator, _kernel, _fake in (
    (_forward, _run_forward, _empty_output),
    (_backward, _run_backward, _empty_gradients),
):
    torch.library.register_kernel(_operator, None, _kernel, lib=_library)
    torch.library.register_fake(_operator, _fake, lib=_library)
torch.library.register_autograd(_forward, _differentiate, setup_context=_save, lib=_library)
torch.library.register_autograd(_backward, _operators._refuse_second_derivative, lib=_library)
