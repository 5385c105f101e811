"""Results that come in parts. Only the rows that get several are widened to float32."""

import torch
from torch import Tensor

import treadle
from treadle.distributed._arguments import wide_zeros
from treadle.distributed._rows import Rows, cut

# Each merge reads and writes the float32 result, so a few parts wait to share one.
_PARTS_IN_A_MERGE = 4


class Merged:
    """Attention over some keys, into which that over others is merged in the given rows."""

    def __init__(self, out: Tensor, lse: Tensor, rows: Rows) -> None:
        self._out, self._lse, self._rows = out, lse, rows
        self._wide = rows.take(out).to(torch.promote_types(out.dtype, torch.float32))
        self._wide_lse = rows.take(lse, 2)
        self._places = range(0)
        # The first is the result so far at those places.
        self._parts: list[tuple[Tensor, Tensor]] = []

    def add(self, rows: range, out: Tensor, lse: Tensor) -> None:
        if (places := self._rows.places(rows)) != self._places:
            self._write_back()
            self._places = places
            self._parts = [(cut(self._wide, places), cut(self._wide_lse, places, 2))]
        self._parts.append((out, lse))
        if len(self._parts) > _PARTS_IN_A_MERGE:
            self._merge()

    def finish(self) -> tuple[Tensor, Tensor]:
        self._write_back()
        self._rows.put(self._out, self._wide)
        self._rows.put(self._lse, self._wide_lse, 2)
        return self._out, self._lse

    def _merge(self) -> None:
        if len(self._parts) > 1:
            self._parts = [treadle.merge_attention(*zip(*self._parts, strict=True))]

    def _write_back(self) -> None:
        self._merge()
        for out, lse in self._parts:
            cut(self._wide, self._places).copy_(out)
            cut(self._wide_lse, self._places, 2).copy_(lse)


class Sum:
    """A gradient whose `shared` rows get several parts, and every other row one."""

    def __init__(self, like: Tensor, shared: Rows) -> None:
        self._total, self._shared = like.new_empty(like.shape), shared
        self._wide = wide_zeros(cut(like, range(shared.count)))

    def add(self, rows: range, part: Tensor) -> None:
        for run, is_shared in self._shared.split(rows):
            values = part.narrow(1, run.start - rows.start, len(run))
            if is_shared:
                cut(self._wide, self._shared.places(run)).add_(values)
            else:
                cut(self._total, run).copy_(values)

    def finish(self) -> Tensor:
        self._shared.put(self._total, self._wide)
        return self._total
