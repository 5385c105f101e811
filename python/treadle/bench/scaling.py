"""Estimates a training step on many GPUs from one rank's kernels on this one.

The rank runs `treadle.distributed` as it would in a group, but no data moves. In place of each
transfer, a kernel on a second stream holds SMs, as NCCL's would, for as long as the link takes.
"""

import argparse
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle import _core, distributed
from treadle.bench.results import TREADLE, Result, Row
from treadle.distributed._attention import SM_MARGIN
from treadle.distributed._peers import Facts, History, Peers, Shape, Transfer

GPUS_IN_A_NODE = 8
# Bytes a microsecond, each way, for each GPU of a DGX H100: NVLink 4, and a 400 Gb/s adapter.
NVLINK, NETWORK = 450e3, 50e3
# Assumed: the share of those that a transfer gets, and the microseconds that it takes to start.
EFFICIENCY, LATENCY = 0.8, 20.0
# Assumed: the bytes a microsecond that NCCL moves each way with one SM, which is half of what it
# copies within an H200, and the SMs that it takes if it is not limited.
SM_RATE, UNLIMITED_SMS = 21e3, 16

MILLION = 1 << 20
_QUERY_HEADS, _KEY_HEADS, _HEAD_SIZE = 32, 8, 128
_EXPERTS, _TOP_K, _HIDDEN, _EXPERT_WIDTH = 128, 8, 2048, 768
_MOST_RUNS = 3


class Passage(NamedTuple):
    """The microseconds at which a transfer was started, ended and was awaited, and its length."""

    started: float
    ended: float
    awaited: float
    duration: float


class _Arrived(Transfer):
    def __init__(self, received: list[Tensor], wait: Callable[[], None]) -> None:
        self._received, self._wait = received, wait

    def wait(self) -> list[Tensor]:
        self._wait()
        return list(self._received)


class SimulatedRank(Peers):
    """A rank whose peers are like it, and send it random numbers or what it sends them.

    Attributes:
        transfer_sms: The SMs that a transfer holds. With 0, messages arrive at once.
        sm_margin: For attention.
    """

    def __init__(self, rank: int, size: int, device: str) -> None:
        self.rank, self.size = rank, size
        self.transfer_sms = 0
        self.sm_margin: int | None = None
        self._history = History()
        self._link = None if device == "cpu" else torch.cuda.Stream(device, priority=-1)
        self._passages: list[tuple[Any, Any, Any, float]] = []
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

    def record(self, step: Callable[[], object]) -> tuple[float, list[Passage]]:
        """Return the microseconds that a step takes, and its transfers."""
        self._passages.clear()
        start = self._now()
        step()
        end = self._now()
        if self._link is not None:
            torch.cuda.synchronize()

        def since_start(mark: Any) -> float:
            on_host = self._link is None
            return float((mark - start) * 1e6 if on_host else start.elapsed_time(mark) * 1e3)

        return since_start(end), [
            Passage._make([*map(since_start, x[:3]), x[3]]) for x in self._passages
        ]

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
        if not busy or not self.transfer_sms:
            return 0
        return max(busy, (inside + outside) / SM_RATE / self.transfer_sms) + LATENCY

    def _start(self, received: list[Tensor], duration: float) -> Transfer:
        if not duration:
            return _Arrived(received, lambda: None)
        started = ended = self._now()
        if (link := self._link) is not None:
            link.wait_event(started)
            nanoseconds = round(duration * 1e3)
            _core.hold_sms(link.device_index, self.transfer_sms, nanoseconds, link.cuda_stream)
            ended = self._now(link)

        def wait() -> None:
            self._passages.append((started, ended, self._now(), duration))
            if link is not None:
                ended.wait()

        return _Arrived(received, wait)

    def _now(self, stream: Any = None) -> Any:
        if self._link is None:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(stream)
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

    @property
    def is_ring(self) -> bool:
        """Whether all keys go round, for which the manual limits NCCL to the default margin."""
        return False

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
        warm = set()

        def median(transfer_sms: int, sm_margin: int | None) -> tuple[float, list[Passage]]:
            rank.transfer_sms, rank.sm_margin = transfer_sms, sm_margin
            if sm_margin not in warm:
                rank.record(step)  # It compiles, plans and takes memory from the driver.
                warm.add(sm_margin)
            runs = sorted(rank.record(step) for _ in range(min(rounds, _MOST_RUNS)))
            microseconds, passages = runs[len(runs) // 2]
            return microseconds * self.scale, passages

        result.step, passages = median(SM_MARGIN if self.is_ring else UNLIMITED_SMS, None)
        result.transfers = sum(x.duration for x in passages) * self.scale
        result.exposed = sum(max(x.ended - x.awaited, 0) for x in passages) * self.scale
        if self.is_ring:
            result.step_without_margin = median(UNLIMITED_SMS, 0)[0]
        result.flops, result.measured[TREADLE] = self.flops, median(0, 0)[0]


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

    @property
    def is_ring(self) -> bool:
        return self.window is None and self.team < self.gpus

    def layer(self, rank: SimulatedRank, normal: Normal) -> Layer:
        shards = distributed.Shards(self.tokens, rank, balanced=self.window is None)
        q, k, v = (
            normal(1, self.tokens // self.gpus, heads // self.scale, _HEAD_SIZE)
            for heads in (_QUERY_HEADS, _KEY_HEADS, _KEY_HEADS)
        )
        window = (self.window and self.window - 1, None)
        options: dict[str, Any] = {"causal": True, "window": window, "head_parallel": self.team}
        return lambda: distributed.attention(
            q, k, v, shards=shards, sm_margin=rank.sm_margin, **options
        ), [q, k, v]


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


class Convolution(Work):
    kind = "conv1d"

    def layer(self, rank: SimulatedRank, normal: Normal) -> Layer:
        shards = distributed.Shards(self.tokens, rank, balanced=False)
        channels = _QUERY_HEADS * _HEAD_SIZE
        x, weight = normal(1, self.tokens // self.gpus, channels), normal(channels, 4)
        return (
            lambda: distributed.causal_conv1d(x.mT, weight, shards=shards, activation="silu").mT,
            [x, weight],
        )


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
    *(Convolution(gpus) for gpus in (8, 64, 512)),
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
        f"of which a transfer gets {EFFICIENCY:.0%} after {LATENCY:.0f} us, and at most "
        f"{SM_RATE / 1e3:.1f} GB/s for each SM that it holds:",
        f"{SM_MARGIN} in a ring with a margin, and otherwise {UNLIMITED_SMS}.",
        f"{'':40}{'alone':>12}{'transfers':>12}{'exposed':>12}{'step':>12}{'no margin':>12}",
    ]
    for x in results:
        if TREADLE in x.measured:
            times = x.measured[TREADLE], x.transfers, x.exposed, x.step, x.step_without_margin
            cells = "".join(f"{time / 1e3:9.2f} ms" for time in times if time is not None)
            lines.append(f"{x.name:40}{cells}")
    return lines
