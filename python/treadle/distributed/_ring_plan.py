"""What one rank of a ring sends, receives and computes at each step.

At the step of distance d a rank sends keys to the rank d after it, and gets those of the rank d
before it. Keys go straight from their owner, so only those that some query sees travel.
"""

import itertools
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from treadle.distributed._layout import Layout, Piece
from treadle.distributed._rows import Rows, constant

Window = tuple[int | None, int | None]
_UNMASKED: Window = (None, None)


class Block(NamedTuple):
    """Rows of queries that see rows of keys, through a window about the top-left diagonal."""

    queries: range
    keys: range
    window: Window


class Call(NamedTuple):
    """One launch on slices of the queries and keys. Several blocks make it a packed batch."""

    queries: range
    keys: range
    window: Window
    packing: dict[str, Any]


@dataclass(frozen=True)
class Step:
    target: int
    sent: Rows
    source: int
    received: int
    # On the keys received, of which several calls may read some.
    calls: list[Call]
    shared_keys: Rows


def _reach(queries: Piece, window: Window, chain: Sequence[Piece]) -> tuple[int, int]:
    """Return the bounds of the tokens that some query of the piece sees."""
    (left, right), start, stop = window, chain[0].start, chain[-1].stop
    return (
        start if left is None else max(start, queries.start - left),
        stop if right is None else min(stop, queries.stop + right),
    )


def _block(queries: Piece, keys: Piece, window: Window) -> Block | None:
    """Return what one piece sees of another, without the rows of either that play no part."""
    left, right = window
    q_start, q_stop = _reach(keys, (right, left), [queries])
    k_start, k_stop = _reach(queries, window, [keys])
    if q_start >= q_stop or k_start >= k_stop:
        return None
    # Blocks on the diagonal keep the window as it is, so that they can share a launch.
    if shift := q_start - k_start:
        left = None if left is None or q_stop - 1 - k_start <= left else left - shift
        right = None if right is None or k_stop - 1 - q_start <= right else right + shift
    return Block(queries.rows(q_start, q_stop), keys.rows(k_start, k_stop), (left, right))


def _union(a: Block, b: Block) -> Block | None:
    if a.window == b.window == _UNMASKED:
        if a.queries == b.queries and a.keys.stop == b.keys.start:
            return a._replace(keys=range(a.keys.start, b.keys.stop))
        if a.keys == b.keys and a.queries.stop == b.queries.start:
            return a._replace(queries=range(a.queries.start, b.queries.stop))
    return None


def _calls(blocks: Iterable[Block], packs: bool, device: Any) -> list[Call]:
    joined: list[Block] = []
    for block in blocks:
        while joined and (union := _union(joined[-1], block)):
            block = union
            joined.pop()
        joined.append(block)
    groups: dict[Window, list[list[Block]]] = defaultdict(list)
    for block in joined:
        # The sequences of a packed batch must follow each other, in queries and in keys.
        for group in groups[block.window] if packs else ():
            end = group[-1]
            if end.queries.stop <= block.queries.start and end.keys.stop <= block.keys.start:
                group.append(block)
                break
        else:
            groups[block.window].append([block])
    return [_call(group, device) for alike in groups.values() for group in alike]


def _call(blocks: Sequence[Block], device: Any) -> Call:
    hulls, packing = [], {}
    for side, ranges in (("q", [x.queries for x in blocks]), ("kv", [x.keys for x in blocks])):
        start, stop = ranges[0].start, ranges[-1].stop
        hulls.append(range(start, stop))
        if len(blocks) > 1:
            offsets = [*(x.start - start for x in ranges), stop - start]
            packing[f"{side}_offsets"] = constant(offsets, device, torch.int32)
            packing[f"{side}_lengths"] = constant([len(x) for x in ranges], device, torch.int32)
    return Call(hulls[0], hulls[1], blocks[0].window, packing)


def _distances(layout: Layout, window: Window) -> list[int]:
    """Return the steps at which any rank has work. All skip the same, to keep one order."""
    ranks = len(layout.held)
    found = {0}
    for chain in layout.chains:
        starts = [piece.start for piece in chain]
        for piece in reversed(chain):
            if len(found) == ranks:
                break
            start, stop = _reach(piece, window, chain)
            seen = chain[bisect_right(starts, start) - 1 : bisect_left(starts, stop)]
            found.update((piece.rank - keys.rank) % ranks for keys in seen)
    return sorted(found)[1:]


def _halves(pieces: Sequence[Piece], middle: int) -> tuple[list[Piece], list[Piece]]:
    """Return the pieces before a row, and those from it on."""
    cuts = [(x, x.start + min(max(middle - x.row, 0), x.length)) for x in pieces]
    return (
        [x._replace(stop=token) for x, token in cuts],
        [x._replace(start=token, row=x.row + token - x.start) for x, token in cuts],
    )


class RingPlan:
    """The calls on a rank's own keys, and its steps.

    Args:
        members: The rank in the process group of each rank of the layout.
    """

    def __init__(
        self, layout: Layout, rank: int, members: Sequence[int], window: Window, device: Any
    ) -> None:
        held, packs = layout.held[rank], len(layout.chains) > 1

        def blocks_by_source(pieces: Sequence[Piece]) -> dict[int, list[Block]]:
            found = defaultdict(list)
            for queries in pieces:
                for keys in layout.chains[queries.document]:
                    if queries.length and (block := _block(queries, keys, window)):
                        found[keys.rank].append(block)
            return found

        blocks, wanted = blocks_by_source(held), defaultdict(list)
        for keys in held:
            for queries in layout.chains[keys.document]:
                if block := _block(queries, keys, window):
                    wanted[queries.rank].append(block.keys)

        self.steps: list[Step] = []
        for distance in _distances(layout, window):
            target, source = (rank + distance) % len(members), (rank - distance) % len(members)
            message = Rows(x.keys for x in blocks[source])
            placed = (x._replace(keys=message.places(x.keys)) for x in blocks[source])
            sent, calls = Rows(wanted[target]), _calls(placed, packs, device)
            shared = Rows.overlap(call.keys for call in calls)
            self.steps.append(
                Step(members[target], sent, members[source], message.count, calls, shared)
            )
        remote = [call for step in self.steps for call in step.calls]

        self.own = _calls(blocks[rank], packs, device)
        # A single call covers every row, so the others are merged into its result.
        merged = remote if len(self.own) == 1 else self.own
        self.merged_queries = Rows(call.queries for call in merged)

        # The backward pass has a transfer to cover at each end, and so does its own keys in two.
        halves = _halves(held, layout.counts[rank] // 2) if self.steps else (held, [])
        self.own_first, self.own_last = (
            _calls(blocks_by_source(half)[rank], packs, device) for half in halves
        )
        own, returned = self.own_first + self.own_last, (x.sent.runs for x in self.steps)
        self.shared_queries = Rows.overlap(call.queries for call in own + remote)
        self.shared_keys = Rows.overlap(itertools.chain((call.keys for call in own), *returned))
