"""Forward calls in which PyTorch has a part: autograd, autocast, its generator or a tracer.

An operator written in Python costs more host time than a short kernel runs, so eager calls on plain
tensors go around it, through autograd functions that share its derivative.
"""

from typing import Any

import torch
from torch import Tensor

from treadle import _core
from treadle._dtensors import draw_rng_state
from treadle._errors import InvalidArgumentError, UnsupportedError
from treadle._options import ARRAY_COUNT, CACHE_ARRAYS, Options, Parts, cut
from treadle._score_function import trace_eagerly
from treadle._torch_state import is_differentiated, is_intercepted
from treadle.torch import _operators

_ARRAY_NAMES = ("q", "k", "v", *Options._fields[:ARRAY_COUNT])

# Unlike torch.compiler.disable, this does not import the compiler.
trace_outside_graph = torch._disable_dynamo(trace_eagerly)


class TreadleAttention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Any:
        results = _core.attention(q, k, v, options, True, None, None, None)
        _operators.save(ctx, (q, k, v, *options), results)
        return results

    backward = staticmethod(_operators.differentiate)


class TreadleFusedAttention(torch.autograd.Function):  # type: ignore[misc]
    """Writes the gradients straight to their places in that of the fused tensor."""

    @staticmethod
    def forward(ctx: Any, q: Tensor | None, fused: Tensor, parts: Parts, *options: Any) -> Any:
        ctx.parts, ctx.shape, ctx.dtype, ctx.device = parts, fused.shape, fused.dtype, fused.device
        return TreadleAttention.forward(ctx, *cut(q, fused, parts), *options)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> Any:
        grad_fused = torch.empty(ctx.shape, dtype=ctx.dtype, device=ctx.device)
        if torch.is_grad_enabled():
            # With create_graph, autograd has to see the writes.
            gradients = _operators.differentiate(ctx, grad_out, grad_lse)
            for part, gradient in zip(ctx.parts, gradients[3 - len(ctx.parts) : 3], strict=True):
                grad_fused[part] = gradient
        else:
            buffers = (*cut(None, grad_fused, ctx.parts), None, None)
            gradients = _operators.differentiate(ctx, grad_out, grad_lse, buffers)
        return (gradients[0] if len(ctx.parts) == 2 else None, grad_fused, None, *gradients[3:])


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    return_lse: bool,
    given_out: Tensor | None = None,
    given_lse: Tensor | None = None,
) -> Any:
    """Serve `treadle.attention` for a PyTorch q."""
    options = _with_rng_state(options, q)
    arrays = (q, k, v, *options[:ARRAY_COUNT])
    differentiated = _is_differentiated(arrays)
    if options.score_arrays:
        _check_score_arrays(options.score_arrays, differentiated)
        arrays += tuple(options.score_arrays)
    if differentiated:
        _operators.refuse_given_results(("out", "lse"), (given_out, given_lse))
    if is_intercepted(torch, arrays):
        out, lse = _operators.attention(q, k, v, *options)
        out = _operators.deliver("out", out, given_out)
        lse = _operators.deliver("lse", lse, given_lse)
        return (out, lse) if return_lse or given_lse is not None else out

    if torch._C._is_any_autocast_enabled():
        q, k, v, options = _operators.autocast_all(q, k, v, options)
    if not differentiated:
        return _core.attention(q, k, v, options, return_lse, given_out, given_lse, None)
    results = TreadleAttention.apply(q, k, v, *options)
    return results if return_lse else results[0]


def fused_attention(
    q: Tensor | None, fused: Tensor, parts: Parts, options: Options, return_lse: bool
) -> Any:
    """Serve `attend_fused` for PyTorch tensors."""
    arrays = (fused if q is None else q, fused, fused, *options[:ARRAY_COUNT])
    if is_intercepted(torch, arrays) or not _is_differentiated(arrays):
        q, k, v = cut(q, fused, parts)
        return attention(q, k, v, options, return_lse)
    results = TreadleFusedAttention.apply(
        _operators.autocast(q), _operators.autocast(fused), parts, *_with_rng_state(options, fused)
    )
    return results if return_lse else results[0]


def _check_score_arrays(arrays: tuple[Any, ...], differentiated: bool) -> None:
    for array in arrays:
        if not isinstance(array, Tensor):
            if differentiated:
                raise InvalidArgumentError(
                    f"score_mod reads a {type(array).__name__}, but must read PyTorch tensors "
                    "while an input requires grad"
                )
        elif array.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError(_operators.SCORE_ARRAYS_HAVE_NO_GRADIENT)


def _with_rng_state(options: Options, like: Tensor) -> Options:
    if not options.dropout or options.rng_state is not None:
        return options
    return options._replace(rng_state=draw_rng_state(like))


def _is_differentiated(arrays: tuple[Any, ...]) -> bool:
    """Tell whether autograd records the call, and refuse one that it cannot follow."""
    if not is_differentiated(torch, arrays):
        return False
    for name, array in zip(_ARRAY_NAMES, arrays, strict=True):
        if array is None:
            continue
        if not isinstance(array, Tensor):
            raise InvalidArgumentError(
                f"{name} is a {type(array).__name__}, but must be a PyTorch tensor while an input "
                "requires grad"
            )
        if name == "alibi_slopes" and array.requires_grad:
            raise UnsupportedError(_operators.SLOPES_HAVE_NO_GRADIENT)
        if name == "q" and array.dtype in _operators.FLOAT8:
            raise UnsupportedError(
                f"q is {array.dtype} while an input requires grad, but autograd would round its "
                "gradient to that type unscaled; use torch.no_grad() and treadle.attention_backward"
            )
        if name in CACHE_ARRAYS or (name == "k" and array.dtype in _operators.FLOAT8):
            cause = f"k is {array.dtype}" if name == "k" else f"{name} is given"
            raise UnsupportedError(
                f"{cause} while an input requires grad, but KV caches have no backward pass; "
                "call it under torch.no_grad()"
            )
    return True
