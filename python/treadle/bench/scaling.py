"""Estimates a training step on many GPUs from one rank's kernels on this one.

The rank runs `treadle.distributed` as it would in a group, but its messages arrive at once. The
moments at which it starts and awaits them are recorded, and replayed against the links' speeds.
"""

import argparse
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle import distributed
from treadle.bench.results import TREADLE, Result, Row
from treadle.distributed._peers import Facts, History, Peers, Shape, Transfer

GPUS_IN_A_NODE = 8
# Bytes a microsecond, each way, for each GPU of a DGX H100: NVLink 4, and a 400 Gb/s adapter.
NVLINK, NETWORK = 450e3, 50e3
# Assumed: the share of those that a transfer gets, and the microseconds that it takes to start.
EFFICIENCY, LATENCY = 0.8, 20.0

MILLION = 1 << 20
_QUERY_HEADS, _KEY_HEADS, _HEAD_SIZE = 32, 8, 128
_EXPERTS, _TOP_K, _HIDDEN, _EXPERT_WIDTH = 128, 8, 2048, 768
_MOST_RUNS = 3


class Event(NamedTuple):
    """At this microsecond a transfer starts and takes so long, or with None is awaited."""

    moment: float
    transfer: int
    duration: float | None


def exposed_time(events: Sequence[Event]) -> float:
    """Return how long the kernels would wait, with transfers running one after another."""
    waited = free = 0.0
    ends: dict[int, float] = {}
    for moment, transfer, duration in events:
        now = moment + waited
        if duration is None:
            waited += max(ends[transfer] - now, 0)
        else:
            free = ends[transfer] = max(now, free) + duration
    return waited


class _Arrived(Transfer):
    def __init__(self, received: list[Tensor], note_wait: Callable[[], None]) -> None:
        self._received, self._note_wait = received, note_wait

    def wait(self) -> list[Tensor]:
        self._note_wait()
        return list(self._received)


class SimulatedRank(Peers):
    """A rank whose peers are like it, and send it random numbers or what it sends them."""

    def __init__(self, rank: int, size: int, device: str) -> None:
        self.rank, self.size, self._device = rank, size, device
        self._history = History()
        self._marks: list[tuple[Any, int, float | None]] = []
        self._noise: dict[Any, Tensor] = {}

    def agree(self, name: str, like: Any, check: Callable[[], Facts], number: int = 0) -> list[int]:
        check()
        return [number] * self.size

    def exchange(
        self,
        sends: Sequence[tuple[int, Tensor]],
        receives: Sequence[tuple[int, Shape]],
        like: Tensor,
    ) -> Transfer:
        sent = [(peer, x if peer == self.rank else x.contiguous()) for peer, x in sends]
        received = [(peer, self._random(tuple(shape), like)) for peer, shape in receives]
        loads = ([(peer, x.nbytes) for peer, x in messages] for messages in (sent, received))
        return self._start([x for _, x in received], max(map(self._duration, loads)))

    def all_to_all(
        self, tensors: Sequence[Tensor], sent_rows: list[int], received_rows: list[int]
    ) -> Transfer:
        row_bytes = sum(x.shape[1:].numel() * x.itemsize for x in tensors)
        load = [(peer, rows * row_bytes) for peer, rows in enumerate(sent_rows)]
        return self._start([x.contiguous() for x in tensors], self._duration(load))

    def record(self, step: Callable[[], object]) -> tuple[float, list[Event]]:
        """Return the microseconds that a step takes, and its events."""
        self._marks.clear()
        start = self._now()
        step()
        end = self._now()
        if self._device != "cpu":
            torch.cuda.synchronize()

        def since_start(mark: Any) -> float:
            on_host = self._device == "cpu"
            return float((mark - start) * 1e6 if on_host else start.elapsed_time(mark) * 1e3)

        events = [Event(since_start(mark), number, time) for mark, number, time in self._marks]
        return since_start(end), events

    def _random(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        if (shape, like.dtype) not in self._noise:
            # A transition's matrix must not make a state grow.
            scale = 1 / _HEAD_SIZE if like.dtype == torch.float32 else 1
            self._noise[shape, like.dtype] = like.new_empty(shape).normal_(std=scale)
        return self._noise[shape, like.dtype]

    def _duration(self, load: Sequence[tuple[int, int]]) -> float:
        """Return the time of so many bytes to or from each peer, on both links at once."""
        inside = outside = 0
        for peer, size in load:
            if peer // GPUS_IN_A_NODE != self.rank // GPUS_IN_A_NODE:
                outside += size
            elif peer != self.rank:
                inside += size
        busy = max(inside / NVLINK, outside / NETWORK) / EFFICIENCY
        return busy and busy + LATENCY

    def _start(self, received: list[Tensor], duration: float) -> Transfer:
        number = len(self._marks)
        self._marks.append((self._now(), number, duration))
        return _Arrived(received, lambda: self._marks.append((self._now(), number, None)))

    def _now(self) -> Any:
        if self._device == "cpu":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


# A layer's result as a function of nothing, and the inputs that get gradients.
Layer = tuple[Callable[[], Tensor], list[Tensor]]
Normal = Callable[..., Tensor]


@dataclass(frozen=True)
class Work:
    """Both passes of one layer. Heads are independent, so of a slow one `1 / scale` are timed."""

    gpus: int
    tokens: int = MILLION
    scale: int = 1

    @property
    def kind(self) -> str:
        raise NotImplementedError

    @property
    def name(self) -> str:
        return f"{self.kind}, {self.gpus} GPUs, T{self.tokens}"

    @property
    def flops(self) -> int | None:
        """Of one rank."""
        return None

    @property
    def rank(self) -> int:
        """One that has as much to receive as any."""
        return self.gpus // 2

    def layer(self, rank: SimulatedRank, normal: Normal) -> Layer:
        raise NotImplementedError

    def prepare(self, device: str) -> tuple[SimulatedRank, Callable[[], object]]:
        """Return the rank and its step."""

        def normal(*shape: int, std: float = 1.0) -> Tensor:
            values = torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=std)
            return values.requires_grad_()

        rank = SimulatedRank(self.rank, self.gpus, device)
        forward, inputs = self.layer(rank, normal)
        grad = normal(*inputs[0].shape).detach()

        def step() -> object:
            with torch.enable_grad():
                return torch.autograd.grad(forward(), inputs, grad)

        return rank, step

    def fill(self, result: Result, rounds: int, device: str = "cuda") -> None:
        rank, step = self.prepare(device)
        # The first step compiles, plans and takes memory from the driver.
        runs = [rank.record(step) for _ in range(1 + min(rounds, _MOST_RUNS))][1:]
        kernels, events = sorted(runs, key=lambda run: run[0])[len(runs) // 2]
        result.flops, result.measured[TREADLE] = self.flops, kernels * self.scale
        result.transfers = sum(event.duration or 0 for event in events) * self.scale
        result.exposed = exposed_time(events) * self.scale


@dataclass(frozen=True)
class Attention(Work):
    team: int = 1
    window: int | None = None

    @property
    def kind(self) -> str:
        if self.window is not None:
            return f"window of {self.window}"
        return {1: "ring", self.gpus: "all-to-all"}.get(self.team, f"ring of teams of {self.team}")

    @property
    def flops(self) -> int:
        pairs = self.tokens // self.gpus * (self.window or self.tokens // 2)
        return 14 * pairs * _QUERY_HEADS * _HEAD_SIZE

    @property
    def rank(self) -> int:
        return super().rank if self.window else 0

    def layer(self, rank: SimulatedRank, normal: Normal) -> Layer:
        shards = distributed.Shards(self.tokens, rank, balanced=self.window is None)
        q, k, v = (
            normal(1, self.tokens // self.gpus, heads // self.scale, _HEAD_SIZE)
            for heads in (_QUERY_HEADS, _KEY_HEADS, _KEY_HEADS)
        )
        window = (self.window and self.window - 1, None)
        options: dict[str, Any] = {"causal": True, "window": window, "head_parallel": self.team}
        return lambda: distributed.attention(q, k, v, shards=shards, **options), [q, k, v]


class DeltaNet(Work):
    kind = "GDN"

    def layer(self, rank: SimulatedRank, normal: Normal) -> Layer:
        shards = distributed.Shards(self.tokens, rank, balanced=False)
        rows = 1, self.tokens // self.gpus, _QUERY_HEADS // self.scale
        q, k, v = (normal(*rows, _HEAD_SIZE) for _ in range(3))
        beta, decay = normal(*rows), normal(*rows)
        options: dict[str, Any] = {"decay": decay, "decay_activation": "softplus"}
        options |= {"beta_activation": "sigmoid", "normalize_qk": True}
        inputs = [q, k, v, beta, decay]
        return lambda: distributed.delta_rule(q, k, v, beta, shards=shards, **options), inputs


class Experts(Work):
    kind = "MoE"

    @property
    def flops(self) -> int:
        return 18 * self.tokens // self.gpus * _TOP_K * _HIDDEN * _EXPERT_WIDTH

    def layer(self, rank: SimulatedRank, normal: Normal) -> Layer:
        tokens, held = self.tokens // self.gpus, max(_EXPERTS // self.gpus, 1)
        x, logits = normal(tokens, _HIDDEN), normal(tokens, held * self.gpus)
        w1 = normal(held, _HIDDEN, 2 * _EXPERT_WIDTH, std=_HIDDEN**-0.5)
        w2 = normal(held, _EXPERT_WIDTH, _HIDDEN, std=_EXPERT_WIDTH**-0.5)
        inputs = [x, w1, w2, logits]
        return lambda: distributed.moe(x, w1, w2, group=rank, logits=logits, top_k=_TOP_K), inputs


WORK = (
    Attention(8, scale=8),
    Attention(64),
    Attention(512),
    Attention(512, team=8),
    Attention(8, MILLION // 8, team=8),
    *(Attention(gpus, window=4096) for gpus in (8, 64, 512)),
    *(DeltaNet(gpus) for gpus in (8, 64, 512)),
    *(Experts(gpus, 16384 * gpus) for gpus in (8, 64, 512)),
)


def rows(args: argparse.Namespace) -> list[Row]:
    return [Row(work.name, functools.partial(work.fill, rounds=args.rounds)) for work in WORK]


def remarks(results: Sequence[Result]) -> list[str]:
    """Return the estimate. The table above it has what was measured."""
    lines = [
        "",
        f"ESTIMATE, not run on several GPUs. Links: {NVLINK / 1e3:.0f} GB/s within a node of "
        f"{GPUS_IN_A_NODE} and {NETWORK / 1e3:.0f} GB/s between nodes,",
        f"of which a transfer gets {EFFICIENCY:.0%} after {LATENCY:.0f} us.",
        f"{'':40}{'kernels':>12}{'transfers':>12}{'exposed':>12}{'step':>12}{'no overlap':>12}",
    ]
    for x in results:
        if x.transfers is not None and x.exposed is not None:
            kernels = x.measured[TREADLE]
            times = (kernels, x.transfers, x.exposed, kernels + x.exposed, kernels + x.transfers)
            cells = "".join(f"{time / 1e3:9.2f} ms" for time in times)
            lines.append(f"{x.name:40}{cells}")
    return lines
