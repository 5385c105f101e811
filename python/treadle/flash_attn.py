"""FlashAttention 3's forward functions, served by `treadle.attention`."""

from typing import Any

from treadle._attention import attention
from treadle._errors import InvalidArgumentError, UnsupportedError
from treadle._frameworks import Array

__all__ = ["flash_attn_func", "flash_attn_varlen_func"]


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
    `num_splits`, `pack_gqa` and `deterministic` are hints that Treadle does not need.
    """
    _refuse_unserved(qv, q_descale, k_descale, v_descale, attention_chunk, sm_margin)
    return attention(
        q,
        k,
        v,
        scale=softmax_scale,
        causal=causal,
        window=_window(window_size),
        softcap=softcap or None,
        return_lse=return_attn_probs,
    )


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
    _refuse_unserved(qv, q_descale, k_descale, v_descale, attention_chunk, sm_margin)
    return attention(
        q,
        k,
        v,
        scale=softmax_scale,
        causal=causal,
        window=_window(window_size),
        softcap=softcap or None,
        q_lengths=seqused_q,
        kv_lengths=seqused_k,
        q_offsets=cu_seqlens_q,
        kv_offsets=cu_seqlens_k,
        return_lse=return_attn_probs,
    )


def _window(window_size: tuple[int, int]) -> tuple[int | None, int | None]:
    try:
        left, right = window_size
        return (None if left < 0 else left, None if right < 0 else right)
    except (TypeError, ValueError):
        raise InvalidArgumentError(
            f"window_size is {window_size!r}, but must be a pair of integers, with -1 for no limit"
        ) from None


def _refuse_unserved(
    qv: Array | None,
    q_descale: Array | None,
    k_descale: Array | None,
    v_descale: Array | None,
    attention_chunk: int,
    sm_margin: int,
) -> None:
    arrays = {"qv": qv, "q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale}
    for name, array in arrays.items():
        if array is not None:
            raise UnsupportedError(f"{name} is given, but only None is supported")
    for name, count in (("attention_chunk", attention_chunk), ("sm_margin", sm_margin)):
        if count != 0:
            raise UnsupportedError(f"{name} is {count!r}, but only 0 is supported")
