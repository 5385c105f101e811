"""Consecutive ranks that trade their tokens for heads, by all-to-all."""

from collections.abc import Sequence

from torch import Tensor

from treadle.distributed._layout import Layout
from treadle.distributed._peers import Peers, Transfer
from treadle.distributed._rows import Rows, resized


class Team:
    """At each of some stages, every member has all the team's tokens for a few of the heads."""

    def __init__(self, peers: Peers, layout: Layout, size: int) -> None:
        self._peers, self._size = peers, size
        self.number, self.member = divmod(peers.rank, size)
        self.layout = layout.in_teams(size)
        self._count = self.layout.counts[self.number]
        self._ranks = range(self.number * size, (self.number + 1) * size)
        tokens = Rows(x.tokens for x in self.layout.held[self.number])
        self._rows = [
            Rows(tokens.places(x.tokens) for x in layout.held[rank]) for rank in self._ranks
        ]

    def heads(self, count: int, member: int, stage: int, stages: int) -> slice:
        """Return a member's heads at a stage. If there are too few, several members share one."""
        parts = self._size * stages
        first = (member * stages + stage) * count // parts
        return slice(first, first + max(count // parts, 1))

    def start_spreading(self, tensors: Sequence[Tensor], stage: int, stages: int) -> Transfer:
        """Send each member its heads of this rank's tokens."""
        sends, shapes = [], []
        for x in tensors:
            for member, rank in enumerate(self._ranks):
                part = x[:, :, self.heads(x.shape[2], member, stage, stages)]
                sends.append((rank, part))
                shapes.append((rank, resized(part, self._rows[member].count)))
        return self._peers.exchange(sends, shapes, tensors[0])

    def finish_spreading(self, received: Sequence[Tensor]) -> list[Tensor]:
        """Return each tensor with the team's tokens in order."""
        wholes = [x.new_empty(resized(x, self._count)) for x in received[:: self._size]]
        for number, part in enumerate(received):
            self._rows[number % self._size].put(wholes[number // self._size], part)
        return wholes

    def start_returning(self, tensors: Sequence[Tensor]) -> Transfer:
        """Send each member its tokens of this rank's heads."""
        members = list(zip(self._ranks, self._rows, strict=True))
        sends = [(rank, rows.take(x)) for x in tensors for rank, rows in members]
        count = self._rows[self.member].count
        shapes = [(rank, resized(x, count)) for x in tensors for rank in self._ranks]
        return self._peers.exchange(sends, shapes, tensors[0])

    def finish_returning(
        self, received: Sequence[Tensor], results: Sequence[Tensor], stage: int, stages: int
    ) -> None:
        """Write to the results, or add to those whose heads are shared."""
        for number, part in enumerate(received):
            result = results[number // self._size]
            place = result[:, :, self.heads(result.shape[2], number % self._size, stage, stages)]
            (place.add_ if self.shares_heads(result) else place.copy_)(part)

    def shares_heads(self, tensor: Tensor) -> bool:
        return bool(tensor.shape[2] < self._size)
