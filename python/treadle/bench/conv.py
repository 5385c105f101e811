"""Convolutions, against cuDNN through PyTorch."""

import argparse
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import treadle
from treadle.bench import floor
from treadle.bench.contest import differentiated, not_a_peer, time_contenders
from treadle.bench.results import TREADLE, Result, Row, summarise
from treadle.bench.timing import Call, Schedule

Inputs = dict[str, Tensor]


@dataclass(frozen=True)
class Work:
    """Square, channels-last and bfloat16, with the padding that keeps the size at stride 1."""

    batch: int
    channels: int
    filters: int
    size: int
    taps: int
    stride: int = 1
    groups: int = 1
    backward: bool = False
    # With a bias and ReLU.
    is_fused: bool = False

    @property
    def name(self) -> str:
        kind = "depthwise" if self.groups == self.channels else "conv2d"
        words = [f"{kind} N{self.batch} C{self.channels} K{self.filters}"]
        words += [f"{self.size}x{self.size} {self.taps}x{self.taps}"]
        words += [f"stride {self.stride}"] * (self.stride > 1) + ["bias ReLU"] * self.is_fused
        return " ".join([*words, "fwd+bwd" if self.backward else "fwd"])

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        side = (self.size + self.taps // 2 * 2 - self.taps) // self.stride + 1
        return {
            "x": (self.batch, self.channels, self.size, self.size),
            "weight": (self.filters, self.channels // self.groups, self.taps, self.taps),
            "grad_out": (self.batch, self.filters, side, side),
        }

    @property
    def flops(self) -> int:
        products = math.prod(self.shapes["grad_out"]) * math.prod(self.shapes["weight"][1:])
        return 2 * products * (3 if self.backward else 1)

    @property
    def bytes(self) -> int:
        return 2 * sum(map(math.prod, self.shapes.values())) * (3 if self.backward else 1)

    def inputs(self, device: str, seed: int) -> Inputs:
        generator = torch.Generator(device).manual_seed(seed)
        draw = partial(torch.randn, dtype=torch.bfloat16, device=device, generator=generator)
        inputs = {
            name: draw(first, *rest, channels).movedim(-1, 1)
            for name, (first, channels, *rest) in self.shapes.items()
            if self.backward or name != "grad_out"
        }
        inputs["weight"] *= math.prod(self.shapes["weight"][1:]) ** -0.5
        return inputs | ({"bias": draw(self.filters)} if self.is_fused else {})

    def with_pytorch(self, inputs: Inputs) -> Call:
        def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            y = functional.conv2d(x, weight, bias, self.stride, self.taps // 2, 1, self.groups)
            return y.relu_() if self.is_fused else y

        step = differentiated(convolve, inputs)

        def with_timed_algorithms() -> Any:
            with torch.backends.cudnn.flags(enabled=True, benchmark=True):
                return step()

        return with_timed_algorithms

    def with_treadle(self, inputs: Inputs) -> Call:
        activation = "relu" if self.is_fused else None
        options: dict[str, Any] = {"stride": self.stride, "padding": self.taps // 2}
        return differentiated(partial(treadle.conv, activation=activation, **options), inputs)


DENSE = (
    Work(128, 64, 64, 56, 3),
    Work(128, 256, 256, 14, 3),
    Work(8, 512, 512, 128, 3),
    Work(128, 512, 512, 28, 1),
)
DEPTHWISE = Work(128, 384, 384, 28, 3, groups=384)


def resnet50(batch: int = 128) -> list[Work]:
    """Return its distinct layers."""
    layers = [Work(batch, 3, 64, 224, 7, 2)]
    channels, size = 64, 56
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        wide, small = 4 * width, size // stride
        layers += [
            Work(batch, channels, width, size, 1),
            Work(batch, width, width, size, 3, stride),
            Work(batch, channels, wide, size, 1, stride),
            Work(batch, width, wide, small, 1),
            Work(batch, wide, width, small, 1),
            Work(batch, width, width, small, 3),
        ]
        channels, size = wide, small
    return list(dict.fromkeys(layers))


def random_work(seed: int) -> list[Work]:
    """Return twelve layers that nobody tuned for, the last two of them depthwise."""
    random, works = Random(seed), []
    for index in range(12):
        channels, filters = 8 * random.randint(4, 96), 8 * random.randint(4, 96)
        size, stride = random.randint(7, 96), random.choice([1, 1, 2])
        batch = max(round(2 ** random.uniform(22, 25) / channels / size**2), 1)
        work = Work(batch, channels, filters, size, random.choice([1, 3, 3, 5]), stride)
        if index >= 10:
            work = replace(work, filters=channels, groups=channels, taps=random.choice([3, 5, 7]))
        works.append(replace(work, backward=index % 2 == 1))
    return works


def _row(work: Work, args: argparse.Namespace) -> Row:
    def fill(result: Result) -> None:
        if work.groups > 1:
            result.bytes, result.limits = work.bytes, floor.limits(args.rounds)
        else:
            result.flops = work.flops
        inputs = work.inputs("cuda", args.seed)
        ways = {TREADLE: work.with_treadle, "cudnn": work.with_pytorch}
        names = [TREADLE, *(["cudnn"] if args.peers is None else args.peers)]
        entries = {x: partial(ways.get(x, not_a_peer), inputs) for x in names}
        reference = work.with_pytorch(inputs)
        time_contenders(result, entries, Schedule(args.rounds), "cuda", reference=reference)

    def warm_up() -> None:
        # Autograd's one thread would compile all the rows' gradients in turn.
        with torch.autograd.set_multithreading_enabled(False):
            work.with_treadle(work.inputs("cuda", args.seed))()

    return Row(work.name, fill, warm_up)


def dense_mean(results: Sequence[Result]) -> list[str]:
    dense = summarise([x for x in results if x.flops])
    if dense is None:
        return []
    return [f"dense rows: geometric mean {dense.geometric_mean:.3f}; worst {dense.worst_ratio:.3f}"]


def total_time(results: Sequence[Result]) -> list[str]:
    rows = [x for x in results if x.ratio and x.error is None]
    if not rows:
        return []
    ours = sum(x.measured[TREADLE] for x in rows)
    theirs = sum(min(x.peers.values()) for x in rows)
    return [f"all {len(rows)} rows: {ours:.0f} us against {theirs:.0f}, ratio {theirs / ours:.3f}"]


def listed_rows(args: argparse.Namespace) -> list[Row]:
    works = [replace(work, backward=x) for work in DENSE for x in (False, True)]
    return [_row(work, args) for work in [*works, DEPTHWISE]]


def resnet_rows(args: argparse.Namespace) -> list[Row]:
    return [_row(replace(work, backward=True), args) for work in resnet50()]


def fused_rows(args: argparse.Namespace) -> list[Row]:
    return [_row(replace(work, is_fused=True), args) for work in [*DENSE, DEPTHWISE]]


def random_rows(args: argparse.Namespace) -> list[Row]:
    return [_row(work, args) for work in random_work(args.seed)]
