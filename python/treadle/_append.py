"""Appending to a KV cache."""

import sys
from typing import Any, Literal, NamedTuple

from treadle import _core
from treadle._frameworks import Array, use_stream
from treadle._torch_state import is_differentiated, is_intercepted


class Arrays(NamedTuple):
    """The extension and the PyTorch operator take these by position."""

    k: Any
    v: Any
    k_cache: Any
    v_cache: Any
    kv_lengths: Any
    kv_offsets: Any
    page_table: Any
    v_page_table: Any
    k_descale: Any
    v_descale: Any
    cos: Any
    sin: Any
    positions: Any
    q: Any
    q_offsets: Any
    q_positions: Any


def append_kv(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    kv_lengths: Array,
    *,
    layout: Literal["bshd", "bhsd"] = "bshd",
    kv_offsets: Array | None = None,
    page_table: Array | None = None,
    v_page_table: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    cos: Array | None = None,
    sin: Array | None = None,
    interleaved: bool = False,
    positions: Array | None = None,
    q: Array | None = None,
    q_offsets: Array | None = None,
    q_positions: Array | None = None,
    stream: int | None = None,
) -> Any:
    """Write new rows of k and v into their caches, in place and in one launch.

    A row that falls outside the cache, or whose page is outside the pool, is dropped. There are no
    gradients.

    Args:
        k: (B, S, Hk, Dqk), or (T, Hk, Dqk) with `kv_offsets`.
        v: Like k, with Hv heads and Dv columns.
        k_cache: (B, capacity, Hk, Dqk), or (pages, page size, Hk, Dqk) with `page_table`. It has
            k's type or an FP8 type.
        v_cache: The same for v.
        kv_lengths: (B,), int32 or int64: the row of the cache where each sequence continues. It is
            not changed.
        layout: "bhsd" if the arrays that have 4 dims have heads before rows.
        kv_offsets: (B + 1,), int32 or int64, not decreasing: the token at which each sequence
            starts in k and v.
        page_table: (B, pages), int32 or int64, as for `attention`.
        v_page_table: The same for v_cache alone.
        k_descale: One float32, (Hk,) or (B, Hk). An FP8 cache gets k / k_descale, saturated.
        v_descale: The same for v.
        cos: (positions, R / 2), for the rotary embedding of the first R columns of k and q. A
            position outside it is clamped.
        sin: Like cos.
        interleaved: Rotate columns 2i and 2i + 1 together, rather than i and i + R / 2.
        positions: int32 or int64. (B,): the position of each sequence's first new row. Or (B, S),
            where S is T for packed rows: that of its every row. By default `kv_lengths`.
        q: (B, Sq, Hq, Dqk), or (T, Hq, Dqk) with `q_offsets`: queries to rotate as well.
        q_offsets: Like `kv_offsets`, for q.
        q_positions: Like `positions`, where those of q differ.
        stream: As for `attention`.

    Returns:
        The new lengths, which count dropped rows too, or with q (new lengths, rotated q). Rows of
        a packed q that are in no sequence are not written.

    Raises:
        InvalidArgumentError: An argument is wrong. Nothing was written.
        UnsupportedError: No engine serves the request.
    """
    arrays = (
        k, v, k_cache, v_cache, kv_lengths, kv_offsets, page_table, v_page_table, k_descale,
        v_descale, cos, sin, positions, q, q_offsets, q_positions,
    )  # fmt: skip
    if stream is None:
        return _append(arrays, layout, interleaved, None)
    with use_stream(k, stream):
        return _append(arrays, layout, interleaved, stream)


def _append(arrays: tuple[Any, ...], layout: str, interleaved: bool, stream: int | None) -> Any:
    torch = sys.modules.get("torch")
    if (
        torch is not None
        and isinstance(arrays[0], torch.Tensor)
        and (is_intercepted(torch, arrays) or is_differentiated(torch, arrays))
    ):
        import treadle.torch._rowwise as rowwise

        return rowwise.append_kv(Arrays(*arrays), layout, interleaved)
    return _core.append_kv(arrays, layout, interleaved, None, None, stream)
