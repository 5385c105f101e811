"""Masks that are given as data, and planned once for any number of calls."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from treadle import _core, _mask_picture
from treadle._dtensors import beside, is_dtensor, whole
from treadle._errors import InvalidArgumentError
from treadle._frameworks import Array, framework_of
from treadle._mask_picture import CELL, WORD_CELLS
from treadle._options import Options
from treadle._torch_state import is_intercepted


@dataclass(frozen=True, eq=False, repr=False)
class MaskPlan:
    """Which keys each query sees, with the cells of 64 by 64 scores sorted into three kinds.

    Attention skips the empty cells, and reads the mask itself only in the partial ones. A plan is
    made on its arrays' device and current stream, without waiting for it, and keeps its own copy of
    what it needs. It serves both passes, and any type and head size.

    Make one with a `from_` method. In each, B may be 1, and H is 1 or a divisor of the query heads.
    Positions count from the start of the sequence.

    Attributes:
        q_length: The queries in a sequence, or in all sequences of a packed plan.
        kv_length: The same for keys.
    """

    q_length: int
    kv_length: int
    _by_queries: Any
    _by_keys: Any
    _intervals: Any
    _bits: Any
    _block_size: int
    _q_offsets: Any
    _kv_offsets: Any
    _max_q_length: int | None
    _stream: int | None

    @staticmethod
    def from_intervals(
        intervals: Array,
        kv_length: int,
        *,
        q_offsets: Array | None = None,
        kv_offsets: Array | None = None,
        max_q_length: int | None = None,
        max_kv_length: int | None = None,
    ) -> "MaskPlan":
        """Plan a mask in which each query sees a few runs of keys. Its memory is linear in Sq.

        Args:
            intervals: int32 (B, H, Sq, n), or (H, T, n) with `q_offsets`: the starts and ends of
                each query's runs, which may overlap, be empty or overrun. If n is odd the first
                starts at 0, and only its end is given.
            kv_length: Skv, or with `kv_offsets` the keys of all sequences.
            q_offsets: As in `attention`, which then needs none.
            kv_offsets: The same. Only with `q_offsets`.
            max_q_length: With `q_offsets`, a length that no sequence exceeds. It saves memory.
            max_kv_length: The same, with `kv_offsets`.
        """
        shape = _shape_of("intervals", intervals, 4 if q_offsets is None else 3)
        for name, most, offsets in (
            ("q", max_q_length, q_offsets),
            ("kv", max_kv_length, kv_offsets),
        ):
            if offsets is not None:
                _shape_of(f"{name}_offsets", offsets, 1)
            elif most is not None:
                raise InvalidArgumentError(
                    f"max_{name}_length is {most}, but must be None without {name}_offsets"
                )
        return plan(
            shape[-2],
            kv_length,
            intervals=_owned(intervals),
            offsets=(_owned(q_offsets), _owned(kv_offsets)),
            most=(max_q_length, max_kv_length),
        )

    @staticmethod
    def from_blocks(
        blocks: Array,
        q_length: int,
        kv_length: int,
        *,
        block_size: int | tuple[int, int] = 128,
        counts: Array | None = None,
        filled: Any = None,
    ) -> "MaskPlan":
        """Plan block-sparse attention, in which each block of queries lists its blocks of keys.

        Args:
            blocks: int32 or int64 (B, H, ceil(Sq / block size), slots), in any order. A repeat
                counts once, and an entry that names no block is skipped.
            q_length: Sq.
            kv_length: Skv.
            block_size: A multiple of 64, or one for queries and one for keys.
            counts: (B, H, ceil(Sq / block size)): the slots in use. All, by default.
            filled: A PyTorch tensor (N,), (B, N) or (B, H, N): the keys in use at the start of
                each of the N blocks of keys. The others must be finite in k and v.
        """
        _shape_of("blocks", blocks, 4)
        sizes = block_size if isinstance(block_size, tuple) else (block_size, block_size)
        if len(sizes) != 2 or not all(type(n) is int and n > 0 and n % CELL == 0 for n in sizes):
            raise InvalidArgumentError(
                f"block_size is {block_size!r}, but must be a multiple of {CELL}, or a pair of them"
            )
        bits = None
        if filled is not None:
            bits = _sources().bits_of_filled(filled, sizes[1], _count("kv_length", kv_length))
        return plan(q_length, kv_length, bits=bits, lists=(blocks, counts), block_sizes=sizes)

    @staticmethod
    def from_dense(visible: Any) -> "MaskPlan":
        """Plan a boolean PyTorch tensor that has the last 2 to 4 of the dims (B, H, Sq, Skv)."""
        bits = _sources().bits_of_dense(visible)
        return plan(visible.shape[-2], visible.shape[-1], bits=bits)

    @staticmethod
    def from_function(
        mask_mod: Callable[..., Any],
        q_length: int,
        kv_length: int,
        *,
        batch: int = 1,
        heads: int = 1,
        device: Any = None,
    ) -> "MaskPlan":
        """Plan a function of (b, h, q_idx, kv_idx) that is true where the query sees the key.

        As in FlexAttention, it is written for scalar PyTorch tensors and runs under `torch.vmap`.
        The plan keeps a bit for each pair. `device` is PyTorch's default device by default.
        """
        names = ("batch", "heads", "q_length", "kv_length")
        sizes = (batch, heads, q_length, kv_length)
        shape = tuple(_count(name, size) for name, size in zip(names, sizes, strict=True))
        return plan(q_length, kv_length, bits=_sources().bits_of_function(mask_mod, shape, device))

    @staticmethod
    def from_block_mask(block_mask: Any) -> "MaskPlan":
        """Plan a `BlockMask` of PyTorch's FlexAttention. See `from_function` for `mask_mod`."""
        bits = _sources().bits_of_block_mask(block_mask)
        return plan(*block_mask.seq_lengths, bits=bits)

    @staticmethod
    def from_targets(
        q_offsets: Any,
        kv_offsets: Any,
        q_length: int,
        kv_length: int,
        *,
        contexts: Any = None,
        targets: Any = None,
        target_group: int = 1,
    ) -> "MaskPlan":
        """Plan HSTU's causal mask for a packed batch, whose queries are its last tokens.

        Args:
            q_offsets: A PyTorch tensor, as in `attention`.
            kv_offsets: The same.
            q_length: The queries of all sequences.
            kv_length: The keys of all sequences.
            contexts: (B,): how many of each sequence's first tokens see all that is no target.
            targets: (B,): how many of its last tokens are targets.
            target_group: The targets come in groups of this many, which do not see each other.
        """
        intervals = _sources().intervals_of_targets(
            q_offsets, kv_offsets, _count("q_length", q_length), contexts, targets, target_group
        )
        offsets = (_owned(q_offsets), _owned(kv_offsets))
        return plan(q_length, kv_length, intervals=intervals, offsets=offsets)

    def cells(self, batch: int = 0, head: int = 0) -> list[list[int]]:
        """Return one sequence's cells: 0 if empty, 1 if partial, 2 if full. It waits."""
        packed = self._q_offsets is not None
        sequences = len(self._q_offsets) - 1 if packed else self._by_queries.shape[0]
        heads = self._by_queries.shape[-3]
        for name, index, count in (("batch", batch, sequences), ("head", head, heads)):
            if type(index) is not int or not 0 <= index < count:
                raise InvalidArgumentError(f"{name} is {index!r}, but the plan has {count}")
        maps, kv_offsets = whole(self._by_queries), whole(self._kv_offsets)
        if not packed:
            words = maps[batch, head].tolist()
            return _mask_picture.cells_of(words, self.kv_length)
        start, end = whole(self._q_offsets)[batch : batch + 2].tolist()
        first = start // CELL + batch
        words = maps[head, first : first + _ceil_div(end - start, CELL)].tolist()
        keys = self.kv_length
        if kv_offsets is not None:
            keys = int(kv_offsets[batch + 1] - kv_offsets[batch])
        return _mask_picture.cells_of(words, keys)

    def to_svg(self, batch: int = 0, head: int = 0) -> str:
        """Return a picture of `cells`, with queries down and keys across."""
        return _mask_picture.svg_of(self.cells(batch, head))

    def _repr_svg_(self) -> str:
        return self.to_svg()

    def __repr__(self) -> str:
        kind = "" if self._q_offsets is None else "packed "
        return f"<MaskPlan of {self.q_length} {kind}queries and {self.kv_length} keys>"


def plan(
    q_length: int,
    kv_length: int,
    *,
    intervals: Any = None,
    bits: Any = None,
    lists: tuple[Any, Any] = (None, None),
    block_sizes: tuple[int, int] = (0, 0),
    offsets: tuple[Any, Any] = (None, None),
    most: tuple[int | None, int | None] = (None, None),
) -> MaskPlan:
    """Make the maps. The plan keeps the intervals, the bits and the offsets, without a copy."""
    totals = (_count("q_length", q_length), _count("kv_length", kv_length))
    extents = [
        total if limit is None else min(total, _count("a maximum length", limit))
        for total, limit in zip(totals, most, strict=True)
    ]
    arrays = (intervals, bits, *lists, *offsets)
    for model in arrays:
        if is_dtensor(model):
            arrays = tuple(beside(model, array) for array in arrays)
    sizes = (*extents, *block_sizes, *totals)
    parts = [array for array in arrays[:3] if array is not None]
    torch = sys.modules.get("torch")
    stream = None
    if (
        torch is not None
        and isinstance(parts[0], torch.Tensor)
        and is_intercepted(torch, (parts[0], *arrays))
    ):
        maps = _sources().plan_mask(*arrays, sizes)
    else:
        maps = _core.plan_mask(arrays, sizes, map_shapes(arrays, sizes))
        if getattr(parts[0], "is_cuda", False):
            stream = framework_of(type(parts[0])).current_stream(parts[0])
            for array in lists:
                _sources().read_on_current_stream(array)
    (by_queries, by_keys), block_size = maps, math.gcd(*block_sizes)
    return MaskPlan(
        *totals, by_queries, by_keys, intervals, bits, block_size, *offsets, most[0], stream
    )


def map_shapes(arrays: tuple[Any, ...], sizes: Any) -> tuple[tuple[int, ...], ...]:
    """Return the shapes of the maps by queries and by keys. The extension checks them."""
    parts = [array.shape for array in arrays[:3] if array is not None]
    q_offsets, kv_offsets = arrays[4:]
    heads = max([shape[-3] for shape in parts if shape[-3] != 1] or [1])
    if q_offsets is None:
        sequences = max([shape[0] for shape in parts if shape[0] != 1] or [1])
    else:
        sequences = max(q_offsets.shape[0] - 1, 0)
    shapes: list[tuple[int, ...]] = []
    for side, offsets in enumerate((q_offsets, kv_offsets)):
        items = 2 * _ceil_div(sizes[1 - side], CELL * WORD_CELLS)
        if offsets is None:
            shapes.append((sequences, heads, _ceil_div(sizes[side], CELL), items))
        else:
            shapes.append((heads, sizes[4 + side] // CELL + sequences, items))
    return tuple(shapes)


def with_mask(options: Options, mask: Any, q: Any, k: Any, stream: int | None = None) -> Options:
    """Return the options of a call on q and k, with a plan's arrays and offsets."""
    if not isinstance(mask, MaskPlan):
        raise InvalidArgumentError(
            f"mask is a {type(mask).__name__}, but must be a treadle.MaskPlan; make one with "
            "MaskPlan.from_dense or another of its from_ methods"
        )
    if mask._q_offsets is not None and options.q_offsets is not None:
        given, planned = (getattr(x, "shape", None) for x in (options.q_offsets, mask._q_offsets))
        if given is not None and planned is not None and math.prod(given) != planned[0]:
            raise InvalidArgumentError(
                f"q_offsets has shape {tuple(given)}, but mask is a plan for {planned[0]} offsets"
            )
    elif mask._q_offsets is not None:
        options = options._replace(q_offsets=beside(q, mask._q_offsets))
        if options.max_q_length is None:
            options = options._replace(max_q_length=mask._max_q_length)
    if options.kv_offsets is None and options.page_table is None:
        options = options._replace(kv_offsets=beside(q, mask._kv_offsets))
    _check_length("q", q, mask.q_length, mask._q_offsets is not None, options.layout)
    if options.page_table is None and options.kv_starts is None:
        _check_length("k", k, mask.kv_length, mask._kv_offsets is not None, options.layout)
    arrays: tuple[Any, ...] = (mask._by_queries, mask._by_keys, mask._intervals, mask._bits)
    if mask._stream is not None and not sys.modules["torch"].compiler.is_dynamo_compiling():
        _sources().share_with_stream(
            (*arrays, mask._q_offsets, mask._kv_offsets), mask._stream, stream
        )
    if is_dtensor(q):
        arrays = tuple(beside(q, array) for array in arrays)
    return options._replace(
        mask_by_queries=arrays[0],
        mask_by_keys=arrays[1],
        mask_intervals=arrays[2],
        mask_bits=arrays[3],
        mask_block=mask._block_size,
    )


def _check_length(name: str, array: Any, length: int, packed: bool, layout: str) -> None:
    """Leave any other rank to the extension. A packed array under a dense plan has no length."""
    shape = getattr(array, "shape", ())
    if len(shape) != (3 if packed else 4):
        return
    rows = shape[0 if packed else 2 if layout == "bhsd" else 1]
    if rows != length:
        raise InvalidArgumentError(f"{name} has {rows} rows, but mask is a plan for {length}")


def _sources() -> Any:
    import treadle.torch._mask as sources

    return sources


def _owned(array: Any) -> Any:
    """Return a copy, so that the caller may change or free the array."""
    if array is None:
        return None
    if hasattr(array, "record_stream"):
        return _sources().read_on_current_stream(array).clone()
    copy = framework_of(type(array)).copy(array)
    return array if copy is None else copy


def _shape_of(name: str, array: Any, rank: int) -> tuple[int, ...]:
    shape = getattr(array, "shape", None)
    if shape is None or len(shape) != rank:
        found = f"is a {type(array).__name__}" if shape is None else f"has shape {tuple(shape)}"
        raise InvalidArgumentError(f"{name} {found}, but must be an array of {rank} dims")
    return tuple(shape)


def _count(name: str, value: Any) -> int:
    if not hasattr(type(value), "__index__") or value < 0:
        raise InvalidArgumentError(f"{name} is {value!r}, but must be an integer, 0 or more")
    return value  # type: ignore[no-any-return]


def _ceil_div(value: int, step: int) -> int:
    return (value + step - 1) // step
