"""FlashAttention 3's functions, served by `treadle.attention`."""

from typing import Any

from treadle import _flash
from treadle._attention import attend, attend_fused
from treadle._errors import InvalidArgumentError
from treadle._frameworks import Array
from treadle._options import Parts, cut

__all__ = [
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Array,
    k: Array,
    v: Array,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Array | None = None,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attend over (batch, rows, heads, size) arrays, with masks aligned to the bottom right.

    Returns out, or with `return_attn_probs` (out, lse), where lse is (batch, heads, rows).
    FP8 inputs give bfloat16. `num_splits` and `pack_gqa` are hints that Treadle does not need.
    """
    options = _flash.options(
        window_size, softcap, scale=softmax_scale, causal=causal, deterministic=deterministic,
        q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, qv=qv, sm_margin=sm_margin,
    )  # fmt: skip
    return attend(q, k, v, _flash.chunked(options, attention_chunk, q, k), return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Array,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attend as `flash_attn_func` does, with q, k and v in one array that gets one gradient.

    qkv is (batch, rows, 3, heads, size), or (batch, rows, heads, size) with `num_heads_q` query
    heads, then the key heads, then as many value heads.
    """
    options = _flash.options(
        window_size, softcap, scale=softmax_scale, causal=causal, deterministic=deterministic,
        q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, sm_margin=sm_margin,
    )  # fmt: skip
    parts = _parts(qkv, num_heads_q)
    if attention_chunk:
        options = _flash.chunked(options, attention_chunk, *cut(None, qkv, parts)[:2])
    return attend_fused(None, qkv, parts, options, return_attn_probs)


def flash_attn_varlen_func(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Array | None = None,
    seqused_k: Array | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Array | None = None,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attend over packed (tokens, heads, size) arrays, as `flash_attn_func` does over dense ones.

    lse is (heads, tokens). Lengths are read on the device, so `max_seqlen_q` and `max_seqlen_k`
    are not needed.
    """
    options = _flash.options(
        window_size,
        softcap,
        scale=softmax_scale,
        causal=causal,
        deterministic=deterministic,
        q_lengths=seqused_q,
        kv_lengths=seqused_k,
        q_offsets=cu_seqlens_q,
        kv_offsets=cu_seqlens_k,
        qv=qv,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        sm_margin=sm_margin,
    )
    return attend(q, k, v, _flash.chunked(options, attention_chunk, q, k), return_attn_probs)


def flash_attn_with_kvcache(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    k: Array | None = None,
    v: Array | None = None,
    qv: Array | None = None,
    rotary_cos: Array | None = None,
    rotary_sin: Array | None = None,
    cache_seqlens: int | Array | None = None,
    cache_batch_idx: Array | None = None,
    cache_leftpad: Array | None = None,
    page_table: Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k_new: Array | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Array | None = None,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Array | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write k and v, if given, into the caches at `cache_seqlens`, and attend to the caches.

    Returns out, or with `return_softmax_lse` (out, lse). `cache_seqlens` is not advanced.
    `num_splits=1` makes the result batch-invariant. Any other count, `scheduler_metadata` and
    `pack_gqa` are hints that Treadle does not need.
    """
    options = _flash.options(
        window_size,
        softcap,
        scale=softmax_scale,
        causal=causal,
        q_offsets=cu_seqlens_q,
        max_q_length=None if cu_seqlens_q is None else max_seqlen_q,
        page_table=page_table,
        kv_starts=cache_leftpad,
        qv=qv,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        sm_margin=sm_margin,
        batch_invariant=num_splits == 1,
    )
    return _flash.attend_to_cache(
        q, k_cache, v_cache, options, return_softmax_lse, k=k, v=v, cos=rotary_cos, sin=rotary_sin,
        interleaved=rotary_interleaved, lengths=cache_seqlens, cache_rows=cache_batch_idx,
        new_offsets=cu_seqlens_k_new, positions=rotary_seqlens, chunk=attention_chunk,
    )  # fmt: skip


def _parts(qkv: Any, q_heads: int | None) -> Parts:
    if len(qkv.shape) != 4:
        return _flash.stacked_parts("qkv", qkv, "batch", "rows")
    heads = qkv.shape[2]
    if q_heads is None or not 0 < q_heads < heads or (heads - q_heads) % 2 != 0:
        raise InvalidArgumentError(
            f"num_heads_q is {q_heads!r}, but must be a positive number that leaves an even number "
            f"of qkv's {heads} heads for the keys and values"
        )
    starts = (0, q_heads, (q_heads + heads) // 2, heads)
    return tuple((..., slice(starts[i], starts[i + 1]), slice(None)) for i in range(3))
