"""The operators of DeepSeek's sparse attention, and its derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle._errors import InvalidArgumentError, UnsupportedError
from treadle._sparse_attention import Arrays, run_backward, run_forward
from treadle._torch_state import is_differentiated
from treadle.torch._operators import autocast, deliver, refuse_given_results
from treadle.torch._selection import require_tensors

# The results are contiguous whatever the inputs' strides.
_TAGS = (torch.Tag.pt2_compliant_tag,)
_INPUTS = "Tensor q, Tensor kv, Tensor indices, Tensor? lengths, Tensor? sinks"

_library = torch.library.Library("treadle", "FRAGMENT")
# It returns out and so many of lse, row_max and indexer_lse: at least the first.
_library.define(
    f"sparse_attention({_INPUTS}, Tensor? kv_scales, Tensor? kv_tail, float? scale, int? v_size, "
    "int indexer_topk, int statistics) -> Tensor[]",
    tags=_TAGS,
)
# It returns the gradients of q, kv and any sinks.
_library.define(
    f"sparse_attention_backward({_INPUTS}, Tensor out, Tensor lse, Tensor grad_out, float? scale) "
    "-> Tensor[]",
    tags=_TAGS,
)
_forward = torch.ops.treadle.sparse_attention.default
_backward = torch.ops.treadle.sparse_attention_backward.default


def forward(
    inputs: tuple[Any, ...],
    scale: float | None,
    v_size: int | None,
    indexer_topk: int,
    statistics: int,
) -> list[Tensor]:
    """Serve `treadle.sparse_attention` where PyTorch has to see the call."""
    require_tensors(Arrays._fields, inputs)
    q, kv, indices, lengths, sinks, scales, tail = inputs
    if kv is not None and kv.element_size() == 1 and is_differentiated(torch, inputs):
        raise UnsupportedError("FP8 rows have no backward pass; call it under torch.no_grad()")
    inputs = (autocast(q), autocast(kv), indices, lengths, sinks, scales, autocast(tail))
    return list(_forward(*inputs, scale, v_size, indexer_topk, max(statistics, 1)))


def backward(inputs: tuple[Any, ...], scale: float | None, buffers: tuple[Any, ...]) -> list[Any]:
    """Serve `treadle.sparse_attention_backward` likewise."""
    require_tensors((*Arrays._fields[:5], "out", "lse", "grad_out"), inputs)
    names = Arrays._fields[-3:]
    if is_differentiated(torch, inputs):
        refuse_given_results(names, buffers)
    if inputs[4] is None and buffers[2] is not None:
        raise InvalidArgumentError("grad_sinks is given without sinks")
    return [deliver(*each) for each in zip(names, _backward(*inputs, scale), buffers, strict=False)]


def _run_forward(*arguments: Any) -> list[Tensor]:
    return run_forward(arguments[:7], *arguments[7:])


def _empty_results(q: Tensor, *rest: Any) -> list[Tensor]:
    v_size, _indexer_topk, statistics = rest[-3:]
    if q.dim() != 3:
        raise InvalidArgumentError(
            f"q has shape {tuple(q.shape)}, but must be (tokens, heads, head size)"
        )
    tokens, heads, size = q.shape
    out = q.new_empty(tokens, heads, torch.sym_min(size, 512) if v_size is None else v_size)
    wide = torch.promote_types(q.dtype, torch.float32)
    return [out, *(q.new_empty(tokens, heads, dtype=wide) for _ in range(statistics))]


def _run_backward(*arguments: Any) -> list[Tensor]:
    return run_backward(arguments[:8], arguments[8])


def _empty_gradients(q: Tensor, kv: Tensor, *rest: Any) -> list[Tensor]:
    return [of.new_empty(of.shape) for of in (q, kv, rest[2]) if of is not None]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.scale = inputs[7]
    ctx.save_for_backward(*inputs[:5], *output[:2])


def _differentiate(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Any, ...]:
    if gradients[0] is None:
        return (None,) * 11
    q, kv, sinks = [*_backward(*ctx.saved_tensors, gradients[0], ctx.scale), None][:3]
    return (q, kv, None, None, sinks, *[None] * 6)


def _refuse_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise UnsupportedError("treadle.sparse_attention has no second derivative")


for _operator, _kernel, _fake in (
    (_forward, _run_forward, _empty_results),
    (_backward, _run_backward, _empty_gradients),
):
    torch.library.register_kernel(_operator, None, _kernel, lib=_library)
    torch.library.register_fake(_operator, _fake, lib=_library)
torch.library.register_autograd(_forward, _differentiate, setup_context=_save, lib=_library)
torch.library.register_autograd(_backward, _refuse_second_derivative, lib=_library)
