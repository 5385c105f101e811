"""Which rank holds which tokens."""

import hashlib
import heapq
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

# A document is spread over all ranks only if it is longer than a rank's share, and than this share
# of all tokens. A shorter one would cost more in transfers and launches than it saves in waiting.
_SMALLEST_SPREAD = 1 / 16


class Piece(NamedTuple):
    """Tokens of one document that lie together on one rank, from its row `row` on."""

    start: int
    stop: int
    document: int
    rank: int
    row: int = 0

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def tokens(self) -> range:
        return range(self.start, self.stop)

    def rows(self, start: int, stop: int) -> range:
        """Return the rows of those of its tokens."""
        return range(self.row + start - self.start, self.row + stop - self.start)

    @property
    def all_rows(self) -> range:
        return self.rows(self.start, self.stop)


class Layout:
    """The pieces in order, by document in `chains` and by rank in `held`. None is empty."""

    def __init__(self, pieces: Iterable[Piece], documents: int, ranks: int) -> None:
        self.chains: list[list[Piece]] = [[] for _ in range(documents)]
        self.held: list[list[Piece]] = [[] for _ in range(ranks)]
        self.counts = [0] * ranks
        for piece in sorted(x for x in pieces if x.length):
            chain, held = self.chains[piece.document], self.held[piece.rank]
            if chain and chain[-1].rank == piece.rank:
                chain[-1] = held[-1] = chain[-1]._replace(stop=piece.stop)
            else:
                chain.append(piece._replace(row=self.counts[piece.rank]))
                held.append(chain[-1])
            self.counts[piece.rank] += piece.length
        self.digest = hashlib.sha256(repr(self.chains).encode()).hexdigest()[:12]

    def in_teams(self, size: int) -> "Layout":
        """Return the layout in which each `size` consecutive ranks count as one."""
        pieces = (x._replace(rank=x.rank // size) for held in self.held for x in held)
        return Layout(pieces, len(self.chains), len(self.held) // size)


def spread(lengths: Sequence[int], ranks: int, balanced: bool) -> Layout:
    """Give all ranks as many tokens, to within one, and if `balanced` about as much causal work."""
    starts = [0, *accumulate(lengths)]
    pieces: list[Piece] = []
    placed = 0

    def shares(tokens: int) -> list[int]:
        nonlocal placed
        # The ranks take the tokens that are left over in turn.
        extra = [(rank - placed) % ranks < tokens % ranks for rank in range(ranks)]
        placed += tokens
        return [tokens // ranks + one for one in extra]

    short = []
    for document, length in enumerate(lengths):
        if not balanced or length <= starts[-1] * max(1 / ranks, _SMALLEST_SPREAD):
            short.append(document)
            continue
        own = list(enumerate(shares(length)))
        early = [(rank, share // 2) for rank, share in own]
        late = [(rank, share - share // 2) for rank, share in reversed(own)]
        start = starts[document]
        for rank, count in early + late:
            pieces.append(Piece(start, start + count, document, rank))
            start += count

    rank, room = 0, shares(sum(lengths[document] for document in short))
    for document in _dealt(short, lengths, ranks) if balanced else short:
        start, stop = starts[document : document + 2]
        while start < stop:
            count = min(stop - start, room[rank])
            pieces.append(Piece(start, start + count, document, rank))
            start += count
            room[rank] -= count
            rank += room[rank] == 0
    return Layout(pieces, len(lengths), ranks)


def _dealt(documents: Sequence[int], lengths: Sequence[int], ranks: int) -> list[int]:
    """Order the documents so that every rank's stretch has a like mix of lengths."""
    hands: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for document in sorted(documents, key=lambda x: -lengths[x]):
        load, rank = loads[0]
        hands[rank].append(document)
        heapq.heapreplace(loads, (load + lengths[document], rank))
    return [document for hand in hands for document in hand]
