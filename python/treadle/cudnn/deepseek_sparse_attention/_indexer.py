"""The wrappers that score keys and choose among them. Arguments that tune kernels are ignored."""

from typing import Any

import torch
from torch import Tensor

from treadle import _selection
from treadle._dtensors import beside, whole
from treadle._errors import InvalidArgumentError, UnsupportedError
from treadle._selection import Request
from treadle.cudnn._operation import delivered, on_stream
from treadle.cudnn.api_base import TupleDict


def dense_request(
    q: Tensor,
    k: Tensor,
    qhead_per_kv_head: int | None,
    ratio: int,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_k: int | None,
    q_causal_offsets: Tensor | None,
) -> Request:
    """Return what every wrapper over all keys asks for. k may have a dim for its one head."""
    if k.ndim == q.ndim:
        if k.shape[-2] != 1:
            raise UnsupportedError(f"k has {k.shape[-2]} heads, but the indexer has one")
        k = k.squeeze(-2)
    if qhead_per_kv_head not in (None, q.shape[-2]):
        raise InvalidArgumentError(
            f"qhead_per_kv_head is {qhead_per_kv_head}, but q has {q.shape[-2]} heads"
        )
    if cu_seqlens_k is None:
        max_seqlen_k = None
    elif max_seqlen_k is None:
        max_seqlen_k = max(whole(cu_seqlens_k).diff().tolist(), default=0)
    return Request(
        q, k, ratio=ratio, max_kv_length=max_seqlen_k,
        q_positions=q_causal_offsets, q_offsets=cu_seqlens_q, kv_offsets=cu_seqlens_k,
    )  # fmt: skip


def with_weights(
    request: Request, w: Tensor, sm_scale: float, precision: str, q_scale: Any, k_scale: Any
) -> Request:
    """Add the weights, and FP8's descales. A float32 `w` then has q's and `sm_scale` in it."""
    if precision.lower() == "bf16" and q_scale is None and k_scale is None:
        return request._replace(weights=w, scale=sm_scale)
    if precision.lower() != "fp8" or q_scale is None or k_scale is None:
        raise UnsupportedError(
            f"precision is {precision!r}; it must be 'bf16', or 'fp8' with q_scale and k_scale"
        )
    k_scale = k_scale.squeeze(-1) if k_scale.ndim == request.k.ndim else k_scale
    request = request._replace(weights=w, k_descale=k_scale)
    return (
        request if w.dtype == torch.float32 else request._replace(q_descale=q_scale, scale=sm_scale)
    )


def softmax_of_visible(scores: Tensor) -> Tensor:
    return scores.softmax(-1).masked_fill_(scores.isneginf(), 0)


def indexer_forward_wrapper(
    q: Tensor,
    k: Tensor,
    w: Tensor,
    ratio: int = 4,
    qhead_per_kv_head: int | None = None,
    m_block_size: int = 128,
    n_block_size: int = 128,
    q_stage: int = 2,
    kv_stage: int = 4,
    sm_scale: float = 1.0,
    out: Tensor | None = None,
    stream: Any = None,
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
    return_lse: bool = False,
    lse_out: Tensor | None = None,
) -> TupleDict:
    """Return `scores`, and if asked for their `lse`."""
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
        request = with_weights(request, w, sm_scale, precision, q_scale, k_scale)
        results = TupleDict(scores=_selection.run(request, out)[0])
        if return_lse or lse_out is not None:
            results["lse"] = delivered(results["scores"].logsumexp(-1), lse_out)
        return results


def indexer_forward_top_k_wrapper(
    q: Tensor,
    k: Tensor,
    w: Tensor,
    top_k: int,
    ratio: int = 4,
    qhead_per_kv_head: int | None = None,
    m_block_size: int = 128,
    n_block_size: int = 128,
    q_stage: int = 2,
    kv_stage: int = 4,
    sm_scale: float = 1.0,
    stream: Any = None,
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
    return_lse: bool = False,
    lse_out: Tensor | None = None,
    return_softmax: bool | None = None,
    softmax_out: Tensor | None = None,
    microbatch_rows: int = -1,
    topk_indices_global: bool = True,
    cand_buffer: Tensor | None = None,
    out_indices: Tensor | None = None,
    out_logits: Tensor | None = None,
    cand_batch_offsets: Tensor | None = None,
    deterministic: bool = False,
) -> TupleDict:
    """Return `indices`, `logits`, by default their `softmax`, and on request all scores' `lse`."""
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
        request = with_weights(request, w, sm_scale, precision, q_scale, k_scale)
        scores = None
        if return_lse or lse_out is not None:
            (scores,) = _selection.run(request)
            logits, indices = _selection.top_k(scores, top_k)
        else:
            request = request._replace(form="top_keys", top_k=top_k)
            logits, indices = _selection.run(request)
        if topk_indices_global:
            keys = request.k.shape[-2]
            (indices,) = local_to_global_wrapper(indices, keys, cu_seqlens_q, cu_seqlens_k)
        results = TupleDict(
            indices=delivered(indices, out_indices), logits=delivered(logits, out_logits)
        )
        if return_softmax is not False or softmax_out is not None:
            results["softmax"] = delivered(softmax_of_visible(logits), softmax_out)
        if scores is not None:
            results["lse"] = delivered(scores.logsumexp(-1), lse_out)
        return results


def indexer_top_k_wrapper(
    input_values: Tensor,
    seq_lens: Tensor,
    top_k: int,
    next_n: int = 1,
    return_val: bool = True,
    num_copy_bits: int = 256,
    stream: Any = None,
) -> TupleDict:
    """Return `indices` and `values`. A length is that of the last of its `next_n` rows."""
    with on_stream(input_values, stream):
        if next_n != 1:
            behind = torch.arange(1 - next_n, 1, device=seq_lens.device)
            seq_lens = (seq_lens[:, None] + behind).flatten()
        values, indices = _selection.top_k(input_values, top_k, lengths=seq_lens)
        return TupleDict(indices=indices, values=values if return_val else None)


def local_to_global_wrapper(
    local_indices: Tensor,
    seqlen_k: int,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    stream: Any = None,
) -> TupleDict:
    """Return `indices` that count from the batch's first key. A negative one becomes -1."""
    rank = 3 if cu_seqlens_q is None else 2
    if (cu_seqlens_q is None) != (cu_seqlens_k is None) or local_indices.ndim != rank:
        raise InvalidArgumentError(
            "local_indices must be (B, Sq, k), or (T, k) with both cu_seqlens_q and cu_seqlens_k"
        )
    if cu_seqlens_q is None or cu_seqlens_k is None:
        if len(local_indices) * seqlen_k > 2**31:
            raise InvalidArgumentError(
                f"{len(local_indices)} sequences of {seqlen_k} keys are too many for int32 indices"
            )
    elif cu_seqlens_q.shape != cu_seqlens_k.shape:
        raise InvalidArgumentError(
            f"cu_seqlens_q has shape {tuple(cu_seqlens_q.shape)}, but cu_seqlens_k has "
            f"{tuple(cu_seqlens_k.shape)}"
        )
    with on_stream(local_indices, stream):
        places = torch.arange(len(local_indices), dtype=torch.int32, device=local_indices.device)
        if cu_seqlens_q is None or cu_seqlens_k is None:
            starts = (places * seqlen_k)[:, None, None]
        else:
            sequences = torch.searchsorted(whole(cu_seqlens_q)[1:-1], places, right=True)
            starts = whole(cu_seqlens_k)[sequences, None]
        return TupleDict(indices=(local_indices + starts).int().masked_fill_(local_indices < 0, -1))


def compactify_wrapper(indices: Tensor, stream: Any = None) -> TupleDict:
    """Return (rows, k) `indices` with the negative ones last, and the rest's `topk_length`."""
    if indices.ndim < 2 or indices.shape[-1] == 0:
        raise InvalidArgumentError(
            f"indices has shape {tuple(indices.shape)}, but must be (..., rows, k) with k above 0"
        )
    with on_stream(indices, stream):
        if indices.ndim > 2:
            indices = beside(indices, whole(indices).flatten(0, -2))
        is_valid = indices >= 0
        # A top-k as wide as the row lists its finite scores in order.
        _, slots = _selection.top_k(torch.where(is_valid, 0.0, -torch.inf), indices.shape[-1])
        packed = indices.gather(-1, slots.clamp(min=0).long()).masked_fill_(slots < 0, -1)
        return TupleDict(indices=packed, topk_length=is_valid.sum(-1, dtype=torch.int32))
