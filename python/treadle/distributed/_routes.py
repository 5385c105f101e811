"""How the rows of a mixture of experts travel to their experts and back."""

import functools
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from treadle.distributed._peers import Peers, Transfer
from treadle.distributed._rows import constant


def _experts_by_stage(count: int, stages: int) -> list[slice]:
    return [slice(*x) for x in pairwise(count * stage // stages for stage in range(stages + 1))]


@functools.lru_cache(maxsize=64)
def _destinations(held: tuple[int, ...], stages: int, device: Any) -> Tensor:
    """Return each expert's key in the sort and its number in its stage, and then those of none."""
    table = [
        (stage * len(held) + rank, number)
        for rank, count in enumerate(held)
        for stage, experts in enumerate(_experts_by_stage(count, stages))
        for number in range(experts.stop - experts.start)
    ]
    return constant([*table, (stages * len(held), 0)], device, torch.int32)


class Routes:
    """Where each of this rank's choices of an expert goes.

    Every rank works through its experts in stages. The choices are sorted by stage and then by
    rank, and those of no expert come last.
    """

    def __init__(self, peers: Peers, experts: Tensor, held: Sequence[int], stages: int) -> None:
        self.peers, self.stages, self._choices = peers, stages, experts.shape
        self.own_experts = _experts_by_stage(held[peers.rank], stages)
        chosen, total = experts.flatten(), sum(held)
        chosen = chosen.where((chosen >= 0) & (chosen < total), total)
        keys, numbers = _destinations(tuple(held), stages, experts.device)[chosen].T
        keys, self._order = keys.sort(stable=True)
        self._numbers, self._tokens = numbers[self._order, None], self._order // experts.shape[1]
        self._places = torch.empty_like(self._order)
        self._places[self._order] = torch.arange(len(keys), device=keys.device)

        every_key = torch.arange(stages * peers.size + 1, dtype=keys.dtype, device=keys.device)
        starts = torch.searchsorted(keys, every_key)
        sent, ones = starts.diff().view(stages, peers.size), [1] * peers.size
        (received,) = peers.all_to_all([sent.T], ones, ones).wait()
        self._sent, self._received = torch.stack([sent, received.T]).tolist()
        self._starts = [0, *accumulate(map(sum, self._sent))]

    def rows(self, stage: int) -> slice:
        """Return the sorted choices of a stage."""
        return slice(*self._starts[stage : stage + 2])

    def send(self, stage: int, by_token: Tensor, scores: Tensor | None = None) -> Transfer:
        """Send each choice's row, and with `scores` its expert and its score too."""
        rows = self.rows(stage)
        tensors = [by_token.index_select(0, self._tokens[rows])]
        if scores is not None:
            tensors += [self._numbers[rows], scores.flatten()[self._order[rows], None]]
        return self.peers.all_to_all(tensors, self._sent[stage], self._received[stage])

    def send_back(self, stage: int, tensors: Sequence[Tensor]) -> Transfer:
        return self.peers.all_to_all(tensors, self._received[stage], self._sent[stage])

    def new_rows(self, like: Tensor, columns: int) -> Tensor:
        """Return a row for each sorted choice, with zeros for those of no expert."""
        rows = like.new_empty(len(self._order), columns)
        rows[self._starts[-1] :] = 0
        return rows

    def by_choice(self, rows: Tensor) -> Tensor:
        return rows[self._places].view(self._choices)

    def by_token(self, rows: Tensor) -> Tensor:
        """Add up each token's rows, in float32 at least and in a fixed order."""
        if rows.numel() == 0:
            return rows.new_zeros(self._choices[0], rows.shape[1])
        return torch.nn.functional.embedding_bag(self._places.view(self._choices), rows, mode="sum")
