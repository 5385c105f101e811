"""Graphs with groups of rows, and their values in float64."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from harness import device, memory
from harness.fusion import REDUCTIONS, Fusion, Value, name_of, rounded


def bounds_of(offsets: Tensor, rows: int, are_starts: bool = False) -> list[int]:
    """Clamps the offsets as Treadle documents."""
    given = offsets.tolist() + ([rows] if are_starts else [])
    return list(itertools.accumulate((min(max(x, 0), rows) for x in given), max))


def gathered(x: Tensor, indices: Tensor | None) -> Tensor:
    if indices is None:
        return x.double()
    padded = torch.cat([x.double(), x.new_zeros((1, x.shape[1]), dtype=torch.float64)])
    return padded[torch.where((indices >= 0) & (indices < len(x)), indices, len(x))]


def handle(x: Value | None) -> object:
    return None if x is None else x.handle


def wanted(x: Value | None) -> Tensor | None:
    return None if x is None else x.wanted


class Grouped(Fusion):
    """A row that no group gives is wanted as NaN, which is what poison reads as."""

    def indices(self, values: Sequence[int] | Tensor, dtype: torch.dtype = torch.int32) -> Value:
        return self.input(torch.as_tensor(values, dtype=torch.int64).to(dtype))

    def offsets(self, sizes: Sequence[int], first: int = 0, dtype=torch.int32) -> Value:
        return self.indices(list(itertools.accumulate(sizes, initial=first)), dtype)

    def grouped_matmul(
        self,
        a: Value,
        b: Value,
        offsets: Value,
        dtype: torch.dtype | None = None,
        *,
        are_starts: bool = False,
        gather: Value | None = None,
        scatter: Value | None = None,
        result_rows: int | None = None,
        scale: Value | None = None,
        bias: Value | None = None,
    ) -> Value:
        self._engines |= {device.ENGINE, "narrow"}
        rows, (experts, _, columns) = gathered(a.wanted, wanted(gather)), b.wanted.shape
        height = len(rows) if result_rows is None else result_rows
        result = torch.full((height, columns), math.nan, dtype=torch.float64)
        targets = torch.arange(len(rows)) if scatter is None else scatter.wanted
        bounds = bounds_of(offsets.wanted, len(rows), are_starts)
        for group, (start, end) in enumerate(itertools.pairwise(bounds)):
            part = rows[start:end] @ b.wanted[group % experts].double()
            if scale is not None:
                part = part * scale.wanted.expand(experts, -1)[group % experts]
            if bias is not None:
                part = part + bias.wanted.expand(experts, -1)[group % experts]
            to = targets[start:end]
            is_inside = (to >= 0) & (to < height)
            result[to[is_inside]] = part[is_inside]
        made = self.graph.grouped_matmul(
            *map(handle, (a, b, offsets)),
            are_starts,
            *map(handle, (gather, scatter)),
            result_rows,
            *map(handle, (scale, bias)),
            name_of(dtype),
        )
        return Value(made, rounded(result, dtype))

    def weight_gradient(
        self,
        a: Value,
        b: Value,
        offsets: Value,
        dtype: torch.dtype | None = None,
        *,
        are_starts: bool = False,
        gather_a: Value | None = None,
        gather_b: Value | None = None,
    ) -> Value:
        self._engines.add(device.ENGINE)
        left, right = gathered(a.wanted, wanted(gather_a)), gathered(b.wanted, wanted(gather_b))
        bounds = bounds_of(offsets.wanted, len(left), are_starts)
        result = left.new_zeros(len(bounds) - 1, left.shape[1], right.shape[1])
        for group, (start, end) in enumerate(itertools.pairwise(bounds)):
            result[group] = left[start:end].T @ right[start:end]
        made = self.graph.grouped_weight_gradient(
            *map(handle, (a, b, offsets)),
            are_starts,
            *map(handle, (gather_a, gather_b)),
            name_of(dtype),
        )
        return Value(made, rounded(result, dtype))

    def grouped_reduce(
        self,
        name: str,
        x: Value,
        offsets: Value,
        dtype: torch.dtype | None = None,
        *,
        are_starts: bool = False,
        gather: Value | None = None,
        weights: Value | None = None,
        over_columns: bool = False,
    ) -> Value:
        rows = gathered(x.wanted, wanted(gather))
        rows = rows if weights is None else rows * weights.wanted[:, None]
        bounds = bounds_of(offsets.wanted, len(rows), are_starts)
        result = rows.new_empty(len(bounds) - 1, 1 if over_columns else rows.shape[1])
        for group, (start, end) in enumerate(itertools.pairwise(bounds)):
            part = rows[start:end]
            result[group] = REDUCTIONS[name](part.flatten() if over_columns else part.T)
        options = are_starts, handle(gather), handle(weights), over_columns, name_of(dtype)
        return Value(self.graph.grouped_reduce(name, x.handle, offsets.handle, *options), result)

    def route_top_k(self, logits: Value, k: int) -> list[Value]:
        pairs = zip(self.graph.route_top_k(logits.handle, k), top_k(logits.wanted, k), strict=True)
        return [Value(*pair) for pair in pairs]

    def sort_by_expert(
        self, experts: Value, count: int, scores: Value | None = None
    ) -> list[Value]:
        """Returns the offsets, the tokens, the rows and, if there are scores, the sorted ones."""
        is_kept = ((experts.wanted >= 0) & (experts.wanted < count)).flatten()
        buckets, order = torch.where(is_kept, experts.wanted.flatten(), count).sort(stable=True)
        results = [
            torch.searchsorted(buckets, torch.arange(count + 1)),
            torch.where(buckets < count, order // max(experts.wanted.shape[1], 1), -1),
            torch.where(is_kept, order.argsort(), -1).view_as(experts.wanted),
        ]
        if scores is not None:
            results.append(torch.where(buckets < count, scores.wanted.flatten()[order], 0))
        made = self.graph.sort_by_expert(experts.handle, count, handle(scores))
        return [Value(*pair) for pair in zip(made, results, strict=False)]

    def combine_rows(
        self, x: Value, rows: Value, scores: Value | None = None, dtype: torch.dtype | None = None
    ) -> Value:
        is_there = (rows.wanted >= 0) & (rows.wanted < len(x.wanted))
        factors = torch.where(is_there, 1 if scores is None else scores.wanted, 0)
        terms = gathered(x.wanted, rows.wanted) * factors[..., None]
        made = self.graph.combine_rows(x.handle, rows.handle, handle(scores), name_of(dtype))
        return Value(made, terms.sum(1))


def top_k(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    ranked = logits.double().sort(dim=-1, descending=True, stable=True)
    return ranked.indices[..., :k], ranked.values[..., :k].softmax(-1)


def rows_are_untouched(output: Tensor, x: Value) -> bool:
    """Whether the rows that are wanted as NaN still hold poison, and not a NaN that was made."""
    rows = output.cpu()[x.wanted.isnan().all(-1)]
    return bool((rows.flatten().view(torch.uint8) == memory.POISON).all())
