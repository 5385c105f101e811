"""FlashAttention 2's functions, served by `treadle.attention`.

Masks are aligned to the bottom right. With `return_attn_probs` each returns (out, lse, None), where
lse is +inf for a row that sees no key. The `max_seqlen` arguments are needed only with pages.
"""

import math
from typing import Any

from treadle import _flash
from treadle._attention import attend, attend_fused
from treadle._errors import UnsupportedError
from treadle._frameworks import Array
from treadle._options import Options

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Array,
    k: Array,
    v: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attend over (batch, rows, heads, size) arrays."""
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip
    return _results(attend(q, k, v, options, return_attn_probs))


def flash_attn_kvpacked_func(
    q: Array,
    kv: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attend with kv as (batch, rows, 2, heads, size)."""
    parts = _flash.stacked_parts("kv", kv, "batch", "rows")
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip
    return _results(attend_fused(q, kv, parts, options, return_attn_probs))


def flash_attn_qkvpacked_func(
    qkv: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attend with qkv as (batch, rows, 3, heads, size)."""
    parts = _flash.stacked_parts("qkv", qkv, "batch", "rows")
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip
    return _results(attend_fused(None, qkv, parts, options, return_attn_probs))


def flash_attn_varlen_func(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Array | None = None,
) -> Any:
    """Attend over packed (tokens, heads, size) arrays, or with `block_table` over pages."""
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs, cu_seqlens_q, cu_seqlens_k,
    )  # fmt: skip
    if block_table is not None:
        _flash.check_rank("cu_seqlens_k", cu_seqlens_k, 1)
        options = options._replace(
            page_table=block_table,
            kv_offsets=None,
            kv_lengths=options.kv_offsets[1:] - options.kv_offsets[:-1],
            max_q_length=max_seqlen_q,
        )
    return _results(attend(q, k, v, options, return_attn_probs))


def flash_attn_varlen_kvpacked_func(
    q: Array,
    kv: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attend over packed sequences, with kv as (tokens, 2, heads, size)."""
    parts = _flash.stacked_parts("kv", kv, "tokens")
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs, cu_seqlens_q, cu_seqlens_k,
    )  # fmt: skip
    return _results(attend_fused(q, kv, parts, options, return_attn_probs))


def flash_attn_varlen_qkvpacked_func(
    qkv: Array,
    cu_seqlens: Array,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attend over packed sequences, with qkv as (tokens, 3, heads, size)."""
    parts = _flash.stacked_parts("qkv", qkv, "tokens")
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs, cu_seqlens, cu_seqlens,
    )  # fmt: skip
    return _results(attend_fused(None, qkv, parts, options, return_attn_probs))


def flash_attn_with_kvcache(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    k: Array | None = None,
    v: Array | None = None,
    rotary_cos: Array | None = None,
    rotary_sin: Array | None = None,
    cache_seqlens: int | Array | None = None,
    cache_batch_idx: Array | None = None,
    cache_leftpad: Array | None = None,
    block_table: Array | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Array | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write k and v, if given, into the caches at `cache_seqlens`, and attend to the caches.

    Returns out, or with `return_softmax_lse` (out, lse). `cache_seqlens` is not advanced.
    `num_splits=1` makes the result batch-invariant, and any other count is not needed.
    """
    options = _flash.options(
        window_size,
        softcap,
        scale=softmax_scale,
        causal=causal,
        alibi_slopes=alibi_slopes,
        page_table=block_table,
        kv_starts=cache_leftpad,
        batch_invariant=num_splits == 1,
    )
    results = _flash.attend_to_cache(
        q, k_cache, v_cache, options, return_softmax_lse, k=k, v=v, cos=rotary_cos, sin=rotary_sin,
        interleaved=rotary_interleaved, lengths=cache_seqlens, cache_rows=cache_batch_idx,
    )  # fmt: skip
    return _results(results)[:2] if return_softmax_lse else results


def _options(
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Array | None,
    deterministic: bool,
    return_attn_probs: bool,
    q_offsets: Array | None = None,
    kv_offsets: Array | None = None,
) -> Options:
    if return_attn_probs and dropout_p:
        raise UnsupportedError(
            f"return_attn_probs is set while dropout_p is {dropout_p!r}, but Treadle never stores "
            "the dropped weights; for the lse alone, use treadle.attention(return_lse=True)"
        )
    return _flash.options(
        window_size,
        softcap,
        dropout=dropout_p,
        scale=softmax_scale,
        causal=causal,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
        q_offsets=q_offsets,
        kv_offsets=kv_offsets,
    )


def _results(results: Any) -> Any:
    if not isinstance(results, tuple):
        return results
    out, lse = results
    empty = lse == -math.inf
    if hasattr(lse, "masked_fill"):
        return out, lse.masked_fill(empty, math.inf), None
    return out, lse.__array_namespace__().where(empty, math.inf, lse), None
