"""Some of a tensor's rows."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

# Above this, one indexed copy is quicker than a copy for each run.
_MOST_SLICES = 16


def constant(numbers: Any, device: Any, dtype: Any = torch.int64) -> Tensor:
    """Return a tensor that is kept between calls, of which a later one may record gradients."""
    with torch.inference_mode(False):
        return torch.tensor(numbers, dtype=dtype, device=device)


def resized(tensor: Tensor, size: int, dim: int = 1) -> tuple[int, ...]:
    """Return the tensor's shape with another size at `dim`."""
    return (*tensor.shape[:dim], size, *tensor.shape[dim + 1 :])


def cut(tensor: Tensor, rows: range, dim: int = 1) -> Tensor:
    """Return a view of those rows."""
    return tensor.narrow(dim, rows.start, len(rows))


class Rows:
    """The union of some ranges, as runs in order."""

    def __init__(self, ranges: Iterable[range]) -> None:
        self.runs: list[range] = []
        for run in sorted(filter(None, ranges), key=lambda x: x.start):
            if self.runs and run.start <= self.runs[-1].stop:
                self.runs[-1] = range(self.runs[-1].start, max(self.runs[-1].stop, run.stop))
            else:
                self.runs.append(run)
        self._starts = [run.start for run in self.runs]
        self._before = [0, *accumulate(map(len, self.runs))]
        self.count = self._before[-1]
        self._indices: dict[Any, Tensor] = {}

    @staticmethod
    def overlap(ranges: Iterable[range]) -> "Rows":
        """Return the rows that are in more than one of the ranges."""
        found, reached = [], 0
        for run in sorted(ranges, key=lambda x: x.start):
            found.append(range(run.start, min(run.stop, reached)))
            reached = max(reached, run.stop)
        return Rows(found)

    def places(self, rows: range) -> range:
        """Return where a part of one run lies in what `take` gives."""
        run = bisect_right(self._starts, rows.start) - 1
        first = self._before[run] + rows.start - self._starts[run]
        return range(first, first + len(rows))

    def split(self, rows: range) -> Iterator[tuple[range, bool]]:
        """Yield the parts of a range, each with whether it is among these rows."""
        done = rows.start
        for run in self.runs:
            if inside := range(max(run.start, done), min(run.stop, rows.stop)):
                if done < inside.start:
                    yield range(done, inside.start), False
                yield inside, True
                done = inside.stop
        if done < rows.stop:
            yield range(done, rows.stop), False

    def take(self, tensor: Tensor, dim: int = 1) -> Tensor:
        """Return these rows together, which for a single run is a view."""
        if len(self.runs) > _MOST_SLICES:
            return tensor.index_select(dim, self._index(tensor.device))
        parts = [cut(tensor, run, dim) for run in self.runs or [range(0)]]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim)

    def put(self, tensor: Tensor, values: Tensor, dim: int = 1) -> None:
        """Undo `take`."""
        if len(self.runs) > _MOST_SLICES:
            tensor.index_copy_(dim, self._index(tensor.device), values.to(tensor.dtype))
            return
        for run in self.runs:
            cut(tensor, run, dim).copy_(cut(values, self.places(run), dim))

    def _index(self, device: Any) -> Tensor:
        if device not in self._indices:
            with torch.inference_mode(False):
                parts = [torch.arange(run.start, run.stop, device="cpu") for run in self.runs]
                self._indices[device] = torch.cat(parts).to(device)
        return self._indices[device]
