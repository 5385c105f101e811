"""Both passes of attention around a ring. Tensors are (B, tokens, heads, size)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import treadle
from treadle.distributed._partial_results import Merged, Sum
from treadle.distributed._peers import Peers, Transfer
from treadle.distributed._pipeline import pipeline
from treadle.distributed._ring_plan import Call, RingPlan
from treadle.distributed._rows import cut, resized


@dataclass(frozen=True)
class Ring:
    peers: Peers
    plan: RingPlan
    # Of `treadle.attention`, but for the mask.
    options: Mapping[str, Any]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Sequence[Tensor]:
        """Return the output and the LSE."""
        plan = self.plan
        result: Merged

        def start() -> None:
            nonlocal result
            if len(plan.own) == 1:
                out, lse = self._attend(plan.own[0], q, (k, v), sinks)
                result = Merged(out, lse, plan.merged_queries)
            else:
                result = Merged(*_without_keys(q, v, sinks), plan.merged_queries)
                attend(plan.own, (k, v))

        def attend(calls: Sequence[Call], keys: Sequence[Tensor]) -> None:
            for call in calls:
                result.add(call.queries, *self._attend(call, q, keys, None))

        pipeline(
            len(plan.steps),
            lambda step: self._fetch(step, k, v),
            lambda step, keys: attend(plan.steps[step].calls, keys),
            first=start,
        )
        return result.finish()

    def backward(self, saved: Sequence[Tensor], sinks: Tensor | None, grad: Tensor) -> list[Any]:
        """Return the gradients of q, k, v and the sinks, given q, k, v, the output and the LSE."""
        plan, (q, k, v, out, lse) = self.plan, saved
        by_query = q, out, lse, grad
        if len(plan.own) == 1 and not plan.steps:
            return self._differentiate(plan.own[0], by_query, (k, v), sinks)
        grad_q, own_sums = Sum(q, plan.shared_queries), [Sum(x, plan.shared_keys) for x in (k, v)]

        def differentiate(call: Call, keys: Sequence[Tensor]) -> list[Tensor]:
            gradients = self._differentiate(call, by_query, keys, None)
            grad_q.add(call.queries, gradients[0])
            return gradients[1:3]

        def add_up(calls: Sequence[Call], keys: Sequence[Tensor], sums: Sequence[Sum]) -> None:
            for call in calls:
                for total, part in zip(sums, differentiate(call, keys), strict=True):
                    total.add(call.keys, part)

        def work(number: int, keys: list[Tensor]) -> Transfer:
            step = plan.steps[number]
            if len(step.calls) == 1:
                parts = differentiate(step.calls[0], keys)
            else:
                sums = [Sum(x, step.shared_keys) for x in keys]
                add_up(step.calls, keys, sums)
                parts = [total.finish() for total in sums]
            # The kernels give parts in the type of k. So they travel, and their owner adds them.
            shapes = [(step.target, resized(x, step.sent.count)) for x in (k, v)]
            return self.peers.exchange([(step.source, part) for part in parts], shapes, k)

        def store(number: int, parts: list[Tensor]) -> None:
            sent = plan.steps[number].sent
            for total, part in zip(own_sums, parts, strict=True):
                for run in sent.runs:
                    total.add(run, cut(part, sent.places(run)))

        pipeline(
            len(plan.steps),
            lambda step: self._fetch(step, k, v),
            work,
            store,
            first=lambda: add_up(plan.own_first, (k, v), own_sums),
            last=lambda: add_up(plan.own_last, (k, v), own_sums),
        )
        grad_sinks = None
        if sinks is not None:
            no_keys = Call(range(q.shape[1]), range(0), (None, None), {})
            grad_sinks = self._differentiate(no_keys, by_query, (k, v), sinks)[3]
        return [*(total.finish() for total in (grad_q, *own_sums)), grad_sinks]

    def _fetch(self, number: int, k: Tensor, v: Tensor) -> Transfer:
        step = self.plan.steps[number]
        sends = [(step.target, step.sent.take(x)) for x in (k, v)]
        shapes = [(step.source, resized(x, step.received)) for x in (k, v)]
        return self.peers.exchange(sends, shapes, k)

    def _keywords(self, call: Call, sinks: Tensor | None) -> dict[str, Any]:
        mask = {"diagonal": "top_left", "window": call.window}
        return {**self.options, **call.packing, **mask, "sinks": sinks}

    def _attend(self, call: Call, q: Tensor, keys: Sequence[Tensor], sinks: Any) -> list[Tensor]:
        inputs = _for_launch(call, cut(q, call.queries), *(cut(x, call.keys) for x in keys))
        results = treadle.attention(*inputs, return_lse=True, **self._keywords(call, sinks))
        return _from_launch(call, *results)

    def _differentiate(
        self, call: Call, by_query: Sequence[Tensor], keys: Sequence[Tensor], sinks: Any
    ) -> list[Any]:
        (q, out, lse, grad), rows = by_query, call.queries
        inputs = (cut(q, rows), *(cut(x, call.keys) for x in keys))
        found = treadle.attention_backward(
            *_for_launch(call, *inputs, cut(out, rows), cut(lse, rows, 2), cut(grad, rows)),
            sinks_gradient=sinks is not None,
            **self._keywords(call, sinks),
        )
        return [*_from_launch(call, found.q, found.k, found.v), found.sinks]


def _without_keys(q: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    batch, tokens, heads, _ = q.shape
    dtype = torch.promote_types(q.dtype, torch.float32)
    lse = q.new_full((batch, heads, tokens), -math.inf, dtype=dtype)
    if sinks is not None:
        lse.copy_(sinks[:, None])
    return q.new_zeros(batch, tokens, heads, v.shape[3]), lse


def _for_launch(call: Call, *tensors: Tensor) -> list[Tensor]:
    """A packed batch has no batch dim."""
    return [x[0] if call.packing else x for x in tensors]


def _from_launch(call: Call, *tensors: Tensor) -> list[Tensor]:
    return [x[None] if call.packing else x for x in tensors]
