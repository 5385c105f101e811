"""What the two versions of FlashAttention's interface share."""

import numbers
import sys
from typing import Any

from treadle._append import append_kv
from treadle._attention import attend
from treadle._dtensors import beside, is_dtensor, whole
from treadle._errors import InvalidArgumentError
from treadle._options import Options, Parts, type_name


def options(window_size: tuple[int, int], softcap: float, **others: Any) -> Options:
    """Return Treadle's options, in which None stands where FlashAttention has -1 or 0."""
    try:
        left, right = window_size
        window = (None if left < 0 else left, None if right < 0 else right)
    except (TypeError, ValueError):
        raise InvalidArgumentError(
            f"window_size is {window_size!r}, but must be a pair of integers, with -1 for no limit"
        ) from None
    return Options(window_left=window[0], window_right=window[1], softcap=softcap or None, **others)


def chunked(options: Options, chunk: int, q: Any, k: Any) -> Options:
    """Return the options with a mask plan for `attention_chunk`, unless that is 0."""
    if type(chunk) is not int or chunk < 0:
        raise InvalidArgumentError(
            f"attention_chunk is {chunk!r}, but must be an integer, 0 or more"
        )
    if chunk == 0:
        return options
    import treadle.torch._mask as masks

    return masks.with_chunks(options, chunk, q, k)


def stacked_parts(name: str, array: Any, *outer_dims: str) -> Parts:
    """Return where the arrays lie that are stacked in "qkv" or "kv"."""
    count, shape = len(name), tuple(array.shape)
    if len(shape) != len(outer_dims) + 3 or shape[-3] != count:
        raise InvalidArgumentError(
            f"{name} has shape {shape}, but must be ({', '.join(outer_dims)}, {count}, heads, size)"
        )
    return tuple((..., index, slice(None), slice(None)) for index in range(count))


def attend_to_cache(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    options: Options,
    return_lse: bool,
    *,
    k: Any,
    v: Any,
    cos: Any,
    sin: Any,
    interleaved: bool,
    lengths: Any,
    cache_rows: Any,
    new_offsets: Any = None,
    positions: Any = None,
    chunk: int = 0,
) -> Any:
    """Serve `flash_attn_with_kvcache`: one launch that appends if there is a k, then attention."""
    _check_companions(
        k=k, v=v, rotary_cos=cos, rotary_sin=sin, cache_seqlens=lengths,
        cu_seqlens_k_new=new_offsets, rotary_seqlens=positions,
    )  # fmt: skip
    table, offsets = options.page_table, options.q_offsets
    check_rank("q", q, 4 if offsets is None else 3)
    if offsets is not None:
        check_rank("cu_seqlens_q", offsets, 1)
    batch = q.shape[0] if offsets is None else offsets.shape[0] - 1
    if cache_rows is not None:
        _check_integers("cache_batch_idx", cache_rows, batch)
        # A dense cache is a pool in which one page holds a whole sequence.
        table = cache_rows[:, None] if table is None else _rows_of(table, cache_rows)
    elif table is None:
        check_rank("k_cache", k_cache, 4)
        check_rank("v_cache", v_cache, 4)
        if k_cache.shape[0] > batch:
            if k is not None:
                _refuse_cut_rows(k_cache=k_cache, v_cache=v_cache)
            k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    if lengths is not None and not getattr(lengths, "ndim", 0):
        lengths = _for_each_sequence(lengths, batch, q)
    for name, array in (("cache_seqlens", lengths), ("rotary_seqlens", positions)):
        if array is not None:
            _check_integers(name, array, batch)

    if k is not None:
        rotary = {}
        if cos is not None:
            rotary = {"cos": cos, "sin": sin, "interleaved": interleaved, "positions": positions}
            rotary |= {"q": q, "q_offsets": offsets}
            is_masked = (
                chunk
                or options.causal
                or (options.window_left, options.window_right) != (None,) * 2
            )
            if not is_masked:
                # FlashAttention then puts every query at the position of the first.
                first = (lengths if positions is None else positions)[:, None]
                shape = (first.shape[0], q.shape[-3])
                rotary["q_positions"] = _library_of(first).broadcast_to(first, shape)
        descales = {"k_descale": options.k_descale, "v_descale": options.v_descale}
        if not rotary and _is_float8_like(k, k_cache) and _is_float8_like(v, v_cache):
            # These are in the cache's units already, and float16 holds every FP8 value.
            k, v, descales = _as_float16(k), _as_float16(v), {}
        appended = append_kv(
            k, v, k_cache, v_cache, lengths, kv_offsets=new_offsets, page_table=table,
            **descales, **rotary,
        )  # fmt: skip
        lengths, q = appended if rotary else (appended, q)
    options = options._replace(kv_lengths=lengths, page_table=table)
    return attend(q, k_cache, v_cache, chunked(options, chunk, q, k_cache), return_lse)


_COMPANIONS = (
    ("k", "v"),
    ("v", "k"),
    ("k", "cache_seqlens"),
    ("rotary_cos", "rotary_sin"),
    ("rotary_sin", "rotary_cos"),
    ("rotary_cos", "k"),
    ("cu_seqlens_k_new", "k"),
    ("rotary_seqlens", "rotary_cos"),
)


def _check_companions(**arguments: Any) -> None:
    for name, needed in _COMPANIONS:
        if arguments[name] is not None and arguments[needed] is None:
            raise InvalidArgumentError(f"{name} is given without {needed}; it needs that too")


def _refuse_cut_rows(**caches: Any) -> None:
    """A slice of a DTensor along a dim that is cut is a copy."""
    for name, cache in caches.items():
        if is_dtensor(cache) and any(getattr(x, "dim", None) == 0 for x in cache.placements):
            raise InvalidArgumentError(
                f"{name} is sharded by sequences and has more of them than q, so it cannot be "
                "updated in place; replicate it, or shard it by heads"
            )


def check_rank(name: str, array: Any, rank: int) -> None:
    if not hasattr(array, "shape"):
        raise InvalidArgumentError(f"{name} is a {type(array).__name__}, but must be an array")
    if len(array.shape) != rank:
        raise InvalidArgumentError(
            f"{name} has shape {tuple(array.shape)}, but must have {rank} dim{'s' * (rank > 1)}"
        )


def _check_integers(name: str, array: Any, batch: int) -> None:
    check_rank(name, array, 1)
    if array.shape[0] != batch or str(array.dtype).rpartition(".")[2] not in ("int32", "int64"):
        raise InvalidArgumentError(
            f"{name} has shape {tuple(array.shape)} and type {array.dtype}, but must have one "
            f"int32 or int64 for each of the {batch} sequences"
        )


def _rows_of(table: Any, rows: Any) -> Any:
    """Return table[rows], with pages of -1 for a row outside it, which would wrap or fault."""
    check_rank("the page table", table, 2)
    if is_dtensor(table):
        return beside(table, _rows_of(whole(table), whole(rows)))
    if table.shape[0] == 0:
        return table
    inside = rows.clip(0, table.shape[0] - 1)
    return _library_of(table).where((inside == rows)[:, None], table[inside], -1)


def _is_float8_like(rows: Any, cache: Any) -> bool:
    own, cached = (type_name(getattr(array, "dtype", None)) for array in (rows, cache))
    return own == cached and str(own).startswith("float8")


def _as_float16(array: Any) -> Any:
    return array.half() if hasattr(array, "half") else array.astype("float16")


def _library_of(array: Any) -> Any:
    if hasattr(array, "new_full"):
        return sys.modules["torch"]
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__()
    return sys.modules[type(array).__module__.partition(".")[0]]


def _for_each_sequence(length: Any, batch: int, q: Any) -> Any:
    """Return one length, a number or an array with no dims, as an array of `batch` beside q."""
    library = _library_of(q)
    # NumPy's integers speak DLPack too.
    if hasattr(length, "__dlpack__") and not isinstance(length, numbers.Number):
        return library.broadcast_to(length, (batch,))
    if not hasattr(length, "__index__") or not 0 <= length < 2**31:
        raise InvalidArgumentError(
            f"cache_seqlens is {length!r}, but must be an array, or an integer from 0 to 2^31 - 1"
        )
    place = {"device": q.device} if hasattr(q, "new_full") else {}
    return beside(q, library.full((batch,), length, dtype=library.int32, **place))
