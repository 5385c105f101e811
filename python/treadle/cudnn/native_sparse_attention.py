"""Native sparse attention, as cuDNN Frontend spells it. `NSA` is this module.

Tensors of four dims are (B, H, S, D). Arguments that tune kernels are ignored.
"""

import math
import sys
from types import MappingProxyType as Frozen
from typing import Any

import torch
from torch import Tensor

from treadle import _selection
from treadle._attention import attention
from treadle._dtensors import whole
from treadle._errors import InvalidArgumentError
from treadle._native_sparse import block_choice, compressed_attention, places_of
from treadle._selection import selected_attention
from treadle.cudnn._operation import Operation, on_stream, samples, tensors
from treadle.cudnn.api_base import TupleDict

__all__ = [
    "NSA",
    "CompressionAttention",
    "SelectionAttention",
    "SlidingWindowAttention",
    "TopKReduction",
    "compression_attention_wrapper",
    "selection_attention_wrapper",
    "sliding_window_attention_wrapper",
    "topk_reduction_wrapper",
]

NSA = sys.modules[__name__]


def _swapped(x: Tensor, like: Tensor) -> Tensor:
    """Exchange heads and tokens, unless `like` is packed."""
    return x.transpose(1, 2) if like.ndim == 4 else x


def _offsets(q: Tensor, *given: Tensor | None) -> tuple[Any, Any]:
    if any((x is None) != (q.ndim == 4) for x in given):
        raise InvalidArgumentError(
            f"q has {q.ndim} dims; it must have 3 with both cum_seqlen tensors, or 4 with neither"
        )
    first, second = (x if x is None else x.flatten() for x in given)
    return first, second


def compression_attention_wrapper(
    q_tensor: Tensor,
    k_tensor: Tensor,
    v_tensor: Tensor,
    cum_seqlen_q_tensor: Tensor | None = None,
    cum_seqlen_k_tensor: Tensor | None = None,
    enable_lse: bool = False,
    o_dtype: torch.dtype | None = None,
    qk_acc_dtype: torch.dtype = torch.float32,
    pv_acc_dtype: torch.dtype = torch.float32,
    mma_tiler_mn: tuple[int, int] = (128, 128),
    is_persistent: bool = False,
    scale_q: float = 1.0,
    scale_k: float = 1.0,
    scale_v: float = 1.0,
    inv_scale_o: float = 1.0,
    scale_softmax: float | None = None,
    stream: Any = None,
) -> TupleDict:
    """Return `o_tensor` and `lse_tensor`. A sequence's stride is its queries over its keys."""
    with on_stream(q_tensor, stream):
        q, k, v = (_swapped(x, q_tensor) for x in (q_tensor, k_tensor, v_tensor))
        offsets = _offsets(q, cum_seqlen_q_tensor, cum_seqlen_k_tensor)
        positions, numbers = places_of(q, offsets[0])
        stride: Any = max(q.shape[-3] // max(k.shape[-3], 1), 1)
        if numbers is not None:
            queries, keys = (whole(x).diff() for x in offsets)
            stride = (queries // keys.clamp(min=1)).clamp(min=1).int()[numbers]
        scale = q.shape[-1] ** -0.5 if scale_softmax is None else scale_softmax
        out, lse = compressed_attention(
            q, k, v, (positions + 1) // stride, offsets, scale=scale * scale_q * scale_k
        )
        out = out if scale_v * inv_scale_o == 1 else out * (scale_v * inv_scale_o)
        lse = lse if numbers is None else lse.T[..., None]
        return TupleDict(
            o_tensor=_swapped(out, q).to(o_dtype or q.dtype), lse_tensor=lse if enable_lse else None
        )


def topk_reduction_wrapper(
    q_tensor: Tensor,
    k_tensor: Tensor,
    lse_tensor: Tensor,
    cum_seqlen_q_tensor: Tensor | None = None,
    cum_seqlen_k_tensor: Tensor | None = None,
    max_s_q: int | None = None,
    max_s_k: int | None = None,
    acc_dtype: torch.dtype = torch.float32,
    k_value: int = 16,
    selection_block_size: int = 64,
    compress_stride: int = 32,
    is_causal: bool = True,
    mma_tiler_mn: tuple[int, int] = (128, 128),
    scale_softmax: float | None = None,
    current_stream: Any = None,
) -> TupleDict:
    """Return the best blocks' scores and indices. `lse_tensor` holds -LSE * log2(e)."""
    with on_stream(q_tensor, current_stream):
        q, k, lse = (_swapped(x, q_tensor) for x in (q_tensor, k_tensor, lse_tensor))
        offsets = _offsets(q, cum_seqlen_q_tensor, cum_seqlen_k_tensor)
        lse = lse.reshape(q.shape[:-1]) * -math.log(2)
        request = block_choice(q, k, lse, compress_stride, selection_block_size, k_value)
        request = request._replace(
            scale=scale_softmax, q_offsets=offsets[0], kv_offsets=offsets[1],
            max_kv_length=None if offsets[0] is None or max_s_k is None else int(max_s_k),
        )  # fmt: skip
        if not is_causal:
            request = request._replace(causal=False, ratio=1, reserved_last=0)
        scores, indices = (_swapped(x, q) for x in _selection.run(request))
        return TupleDict(topk_scores_tensor=scores, topk_indices_tensor=indices)


def selection_attention_wrapper(
    q_tensor: Tensor,
    k_tensor: Tensor,
    v_tensor: Tensor,
    block_indices_tensor: Tensor,
    block_counts_tensor: Tensor,
    cum_seqlen_q_tensor: Tensor | None = None,
    cum_seqlen_k_tensor: Tensor | None = None,
    block_size: int = 64,
    scale_softmax: float | None = None,
    o_dtype: torch.dtype | None = None,
    acc_dtype: torch.dtype = torch.float32,
    max_s_q: int | None = None,
    max_s_k: int | None = None,
    stream: Any = None,
) -> TupleDict:
    """Attend packed queries to their blocks, with no causal mask.

    `m_tensor` is the LSE and `l_tensor` 1, or 0 for an empty row; so M + log(L) is as in cuDNN.
    """
    with on_stream(q_tensor, stream):
        slots = torch.arange(block_indices_tensor.shape[-1], device=q_tensor.device)
        blocks = block_indices_tensor.masked_fill(slots >= block_counts_tensor[..., None], -1)
        out, lse = selected_attention(
            q_tensor, k_tensor, v_tensor, blocks, block_size=block_size, scale=scale_softmax,
            causal=False, q_offsets=cum_seqlen_q_tensor, return_lse=True,
            kv_offsets=cum_seqlen_q_tensor if cum_seqlen_k_tensor is None else cum_seqlen_k_tensor,
        )  # fmt: skip
        lse = lse[..., None]
        return TupleDict(
            o_tensor=out.to(o_dtype or out.dtype), l_tensor=(~lse.isneginf()).float(), m_tensor=lse
        )


def sliding_window_attention_wrapper(
    q_tensor: Tensor,
    k_tensor: Tensor,
    v_tensor: Tensor,
    seq_len_q_tensor: Tensor | None = None,
    seq_len_kv_tensor: Tensor | None = None,
    q_ragged_offset_tensor: Tensor | None = None,
    k_ragged_offset_tensor: Tensor | None = None,
    v_ragged_offset_tensor: Tensor | None = None,
    o_ragged_offset_tensor: Tensor | None = None,
    stats_ragged_offset_tensor: Tensor | None = None,
    left_bound: int = 0,
    right_bound: int = 0,
    is_infer: bool = False,
    attn_scale: float | None = None,
    o_dtype: torch.dtype | None = None,
    intermediate_data_type: torch.dtype = torch.float32,
    compute_data_type: torch.dtype = torch.float32,
    cudnn_handle: Any = None,
    stream: Any = None,
) -> TupleDict:
    """Attend query i to the keys from i - left_bound + 1 to i + right_bound.

    The offsets of q and k count elements, and stand for those of the other tensors. Without them,
    packed sequences have no gaps.
    """
    if left_bound < 1:
        raise InvalidArgumentError(f"left_bound is {left_bound}, but must be at least 1")
    with on_stream(q_tensor, cudnn_handle.stream if stream is None and cudnn_handle else stream):
        options: dict[str, Any] = {}
        for name, x, lengths, offsets in (
            ("q", q_tensor, seq_len_q_tensor, q_ragged_offset_tensor),
            ("kv", k_tensor, seq_len_kv_tensor, k_ragged_offset_tensor),
        ):
            if lengths is None:
                if offsets is not None:
                    raise InvalidArgumentError(f"ragged offsets need seq_len_{name}_tensor too")
                continue
            options[f"{name}_lengths"] = lengths = lengths.flatten()
            if offsets is not None:
                options[f"{name}_offsets"] = offsets.flatten() // x.stride(0)
            elif x.ndim == 3:
                options[f"{name}_offsets"] = torch.nn.functional.pad(
                    whole(lengths).cumsum(0), (1, 0)
                )
        out, lse = attention(
            q_tensor, k_tensor, v_tensor, layout="bhsd", scale=attn_scale, diagonal="top_left",
            window=(left_bound - 1, right_bound), return_lse=True, **options,
        )  # fmt: skip
        stats = None if is_infer else (lse if q_tensor.ndim == 4 else lse.T)[..., None]
        return TupleDict(o_tensor=out.to(o_dtype or out.dtype), stats_tensor=stats)


_SCALES = "scale_q scale_k scale_v inv_scale_o scale_softmax"
_PACKING = "cum_seqlen_q cum_seqlen_k"


class CompressionAttention(Operation):
    _function = compression_attention_wrapper
    _constructor = samples(f"q k v o lse {_PACKING}") + (
        f"qk_acc_dtype pv_acc_dtype mma_tiler_mn is_persistent {_SCALES}"
    )
    _execute = tensors(f"q k v o lse {_PACKING}") + f"current_stream {_SCALES}"
    _results = Frozen({"o": "o_tensor", "lse": "lse_tensor"})
    _defaults = Frozen({"enable_lse": True})


class TopKReduction(Operation):
    _function = topk_reduction_wrapper
    _constructor = samples(f"q k lse topk_scores topk_indices {_PACKING}") + (
        "max_s_q max_s_k acc_dtype k_value selection_block_size compress_stride is_causal "
        "mma_tiler_mn scale_softmax"
    )
    _execute = tensors("q k lse topk_scores topk_indices cumulative_s_q cumulative_s_k") + (
        "current_stream"
    )
    _aliases = Frozen({"cumulative_s_q": "cum_seqlen_q", "cumulative_s_k": "cum_seqlen_k"})
    _results = Frozen({name: f"{name}_tensor" for name in ("topk_scores", "topk_indices")})


class SelectionAttention(Operation):
    _function = selection_attention_wrapper
    _ARRAYS = f"q k v o l m block_indices block_counts {_PACKING}"
    _constructor = samples(_ARRAYS) + "max_s_q max_s_k acc_dtype block_size scale_softmax"
    _execute = tensors(_ARRAYS) + "scale_softmax current_stream"
    _results = Frozen({name: f"{name}_tensor" for name in "olm"})


class SlidingWindowAttention(Operation):
    _function = sliding_window_attention_wrapper
    _LAYOUT = "seq_len_q seq_len_kv" + "".join(
        f" {name}_ragged_offset" for name in ("q", "k", "v", "o", "stats")
    )
    _constructor = f"{samples('q k v o stats')} left_bound right_bound {samples(_LAYOUT)}" + (
        "max_seq_len_q max_seq_len_kv attn_scale intermediate_data_type compute_data_type "
        "cudnn_handle"
    )
    _execute = tensors(f"q k v o stats {_LAYOUT}") + "current_stream cudnn_handle skip_compile"
    _results = Frozen({"o": "o_tensor", "stats": "stats_tensor"})
