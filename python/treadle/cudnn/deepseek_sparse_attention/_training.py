"""The wrappers that train the indexer: both distributions of its loss, and the loss's gradients."""

from typing import Any

import torch
from torch import Tensor

from treadle import _selection
from treadle._errors import InvalidArgumentError, UnsupportedError
from treadle._selection import Request
from treadle.cudnn._operation import delivered, on_stream
from treadle.cudnn.api_base import TupleDict
from treadle.cudnn.deepseek_sparse_attention._indexer import (
    dense_request,
    indexer_forward_wrapper,
    softmax_of_visible,
)


def _sparse_request(
    q: Tensor, k: Tensor, heads: int | None, indices: Tensor, lengths: Any, are_global: bool
) -> Request:
    request = dense_request(q, k, heads, 1, None, None, None, None)
    if are_global:
        entries = torch.arange(len(indices), dtype=indices.dtype, device=indices.device)
        indices = indices - entries[:, None, None] * request.k.shape[1]
    if lengths is not None:
        slots = torch.arange(indices.shape[-1], device=indices.device)
        indices = indices.masked_fill(slots >= lengths[..., None], -1)
    return request._replace(indices=indices, causal=False)


def _normalised(weights: Tensor, totals: Tensor) -> Tensor:
    return weights / totals.masked_fill(totals == 0, 1)[..., None]


def _gradients(
    request: Request, predict: Tensor, target: Tensor, factor: Any, buffers: tuple[Any, ...]
) -> TupleDict:
    """Return those of `factor` times the mean of the rows' KL(target || predict)."""
    if predict.shape != target.shape:
        raise InvalidArgumentError(
            f"attn_score has shape {tuple(target.shape)}, but index_score has "
            f"{tuple(predict.shape)}"
        )
    factor = torch.as_tensor(factor)
    if factor.numel() != 1:
        raise InvalidArgumentError(
            f"grad_loss has shape {tuple(factor.shape)}, but must be a scalar"
        )
    gradient = (predict * target.sum(-1, keepdim=True)).sub_(target)
    gradient *= factor.reshape(()) / max(gradient.shape[:-1].numel(), 1)
    request = request._replace(form="key_scores_backward", gradient=gradient)
    q, k, weights = _selection.run(request)
    found = map(delivered, (q, weights, k), buffers)
    return TupleDict(zip(("d_index_q", "d_weights", "d_index_k"), found, strict=True))


def sparse_indexer_score_recompute_wrapper(
    q_indexer: Tensor,
    k_indexer: Tensor,
    weights: Tensor,
    topk_indices: Tensor,
    qhead_per_kv_head: int | None = None,
    topk_length: Tensor | None = None,
    topk_indices_global: bool = False,
    out: Tensor | None = None,
    stream: Any = None,
) -> TupleDict:
    """Return `predict`, the softmax of the listed keys' scores."""
    with on_stream(q_indexer, stream):
        request = _sparse_request(
            q_indexer, k_indexer, qhead_per_kv_head, topk_indices, topk_length, topk_indices_global
        )
        (scores,) = _selection.run(request._replace(weights=weights))
        return TupleDict(predict=delivered(softmax_of_visible(scores), out))


def sparse_attn_score_recompute_wrapper(
    q_attn: Tensor,
    k_attn: Tensor,
    lse: Tensor,
    topk_indices: Tensor,
    softmax_scale: float,
    qhead_per_kv_head: int | None = None,
    topk_length: Tensor | None = None,
    topk_indices_global: bool = False,
    out: Tensor | None = None,
    stream: Any = None,
) -> TupleDict:
    """Return `target`: the listed keys' attention weights, summed over heads and normalised."""
    with on_stream(q_attn, stream):
        request = _sparse_request(
            q_attn, k_attn, qhead_per_kv_head, topk_indices, topk_length, topk_indices_global
        )
        (sums,) = _selection.run(request._replace(lse=lse, scale=softmax_scale))
        return TupleDict(target=delivered(_normalised(sums, sums.sum(-1)), out))


def dense_indexer_score_recompute_wrapper(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    qhead_per_kv_head: int | None = None,
    out: Tensor | None = None,
    denom_out: Tensor | None = None,
    sm_scale: float = 1.0,
    ratio: int = 1,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    q_causal_offsets: Tensor | None = None,
    precision: str = "bf16",
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    cu_seqlens_q_scale_padded: Tensor | None = None,
    cu_seqlens_k_scale_padded: Tensor | None = None,
    sf_vec_size: int = 32,
    stream: Any = None,
) -> TupleDict:
    """Return the scores as `out`, and their LSE as `denom`."""
    scores, lse = indexer_forward_wrapper(
        q, k, weights, ratio, qhead_per_kv_head, sm_scale=sm_scale, out=out, stream=stream,
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, max_seqlen_k=max_seqlen_k,
        q_causal_offsets=q_causal_offsets, precision=precision, q_scale=q_scale, k_scale=k_scale,
        return_lse=True, lse_out=denom_out,
    )  # fmt: skip
    return TupleDict(out=scores, denom=lse)


def dense_attn_score_recompute_wrapper(
    q: Tensor,
    k: Tensor,
    lse: Tensor,
    softmax_scale: float,
    qhead_per_kv_head: int | None = None,
    out: Tensor | None = None,
    denom_out: Tensor | None = None,
    ratio: int = 1,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    q_causal_offsets: Tensor | None = None,
    precision: str = "bf16",
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    cu_seqlens_q_scale_padded: Tensor | None = None,
    cu_seqlens_k_scale_padded: Tensor | None = None,
    sf_vec_size: int = 32,
    stream: Any = None,
) -> TupleDict:
    """Return attention's weights summed over heads as `out`, and each row's total as `denom`."""
    if precision.lower() != "bf16" or q_scale is not None or k_scale is not None:
        raise UnsupportedError(f"precision is {precision!r}; it must be 'bf16', with no scales")
    with on_stream(q, stream):
        request = dense_request(
            q,
            k,
            qhead_per_kv_head,
            ratio,
            cu_seqlens_q,
            cu_seqlens_k,
            max_seqlen_k,
            q_causal_offsets,
        )
        (sums,) = _selection.run(request._replace(lse=lse, scale=softmax_scale), out)
        return TupleDict(out=sums, denom=delivered(sums.sum(-1), denom_out))


def indexer_backward_wrapper(
    index_q: Tensor,
    weights: Tensor,
    index_k: Tensor,
    attn_score: Tensor,
    index_score: Tensor,
    topk_indices: Tensor,
    grad_loss: Tensor | float,
    sm_scale: float = 1.0,
    loss_coeff: float = 1.0,
    block_I: int = 128,
    topk_indices_global: bool = False,
    d_index_q: Tensor | None = None,
    d_weights: Tensor | None = None,
    d_index_k: Tensor | None = None,
    stream: Any = None,
    *,
    backend: str = "default",
) -> TupleDict:
    """Return the loss's gradients, from the `target` and `predict` of the listed keys."""
    if backend != "default":
        raise UnsupportedError(f"backend is {backend!r}; it must be 'default'")
    with on_stream(index_q, stream):
        request = _sparse_request(index_q, index_k, None, topk_indices, None, topk_indices_global)
        request = request._replace(weights=weights, scale=sm_scale)
        buffers = (d_index_q, d_weights, d_index_k)
        return _gradients(request, index_score, attn_score, grad_loss * loss_coeff, buffers)


def dense_indexer_backward_wrapper(
    index_q: Tensor,
    weights: Tensor,
    index_k: Tensor,
    attn_score: Tensor,
    attn_l1norm: Tensor,
    index_score: Tensor,
    index_lse: Tensor,
    grad_loss: Tensor | float,
    sm_scale: float = 1.0,
    loss_coeff: float = 1.0,
    block_I: int = 128,
    ratio: int = 1,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    q_causal_offsets: Tensor | None = None,
    d_index_q: Tensor | None = None,
    d_weights: Tensor | None = None,
    d_index_k: Tensor | None = None,
    stream: Any = None,
) -> TupleDict:
    """Return the loss's gradients, from the `out` and `denom` of both dense recomputations."""
    with on_stream(index_q, stream):
        keys = index_score.shape[-1]
        request = dense_request(
            index_q, index_k, None, ratio, cu_seqlens_q, cu_seqlens_k, keys, q_causal_offsets
        )
        request = request._replace(weights=weights, scale=sm_scale)
        # An empty row's is NaN, and is never read.
        predict = (index_score - index_lse[..., None]).exp_()
        target = _normalised(attn_score, attn_l1norm).clamp(min=0)
        buffers = (d_index_q, d_weights, d_index_k)
        return _gradients(request, predict, target, grad_loss * loss_coeff, buffers)
