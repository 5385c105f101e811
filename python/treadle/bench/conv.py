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
from treadle import _core, _tuning
from treadle.bench import floor
from treadle.bench.contest import differentiated, not_a_peer, time_contenders
from treadle.bench.graphs import Handle, planned
from treadle.bench.results import TREADLE, Result, Row, summarise
from treadle.bench.timing import Call, Schedule

Inputs = dict[str, Tensor]


def _normalized(graph: _core.Graph, x: Handle, scale: Handle, shift: Handle) -> Handle:
    scaled = graph.pointwise("mul", [x, scale], None, {})
    shifted = graph.pointwise("add", [scaled, shift], None, {})
    return graph.pointwise("relu", [shifted], "bfloat16", {})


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
    # With a scale, a bias and ReLU on the image, as batch norm leaves them.
    has_prologue: bool = False
    engine: str = ""

    @property
    def name(self) -> str:
        kind = "depthwise" if self.groups == self.channels else "conv2d"
        kind = "scale+bias+ReLU+" * self.has_prologue + kind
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
        if self.has_prologue:
            return inputs | {name: draw(1, self.channels, 1, 1) for name in ("scale", "shift")}
        return inputs | ({"bias": draw(self.filters)} if self.is_fused else {})

    def with_pytorch(self, inputs: Inputs) -> Call:
        def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            y = functional.conv2d(x, weight, bias, self.stride, self.taps // 2, 1, self.groups)
            return y.relu_() if self.is_fused else y

        if self.has_prologue:
            # The peer gets one pass too, by Treadle's pointwise kernel.
            x, weight, *rest = inputs.values()
            run, (image,) = planned(lambda graph, x: [_normalized(graph, *x)], [x, *rest], {})
            step: Call = lambda: (run(), {"out": convolve(image, weight)})[1]  # noqa: E731
        else:
            step = differentiated(convolve, inputs)

        def with_timed_algorithms() -> Any:
            with torch.backends.cudnn.flags(enabled=True, benchmark=True):
                return step()

        return with_timed_algorithms

    def _describe(self, graph: _core.Graph, inputs: Sequence[Handle]) -> list[Handle]:
        x, weight, *rest = inputs
        window = ([self.stride] * 2, [1, 1], [self.taps // 2] * 2, [self.taps // 2] * 2)
        image = _normalized(graph, x, *rest)
        return [graph.conv("forward", image, weight, [], window, False, "bfloat16", False)]

    def with_treadle(self, inputs: Inputs, **knobs: int) -> Call:
        if self.has_prologue:
            _, filters, side, _ = self.shapes["grad_out"]
            strides = (side * side * filters, 1, side * filters, filters)
            run, (out,) = planned(self._describe, [*inputs.values()], knobs, self.engine, strides)
            return lambda: (run(), {"out": out})[1]
        activation = "relu" if self.is_fused else None
        options: dict[str, Any] = {"stride": self.stride, "padding": self.taps // 2}
        step = differentiated(partial(treadle.conv, activation=activation, **options), inputs)

        def pinned() -> Any:
            # Autograd's own thread would not see the pin, and would compile all rows in turn.
            with _tuning.engine(self.engine), torch.autograd.set_multithreading_enabled(False):
                return step()

        return pinned


DENSE = (
    Work(128, 64, 64, 56, 3),
    Work(128, 256, 256, 14, 3),
    Work(8, 512, 512, 128, 3),
    Work(128, 512, 512, 28, 1),
)
DEPTHWISE = Work(128, 384, 384, 28, 3, groups=384)
# Layers of ResNet and DenseNet.
AFTER_NORMS = (
    Work(128, 256, 64, 56, 1),
    Work(128, 512, 128, 28, 1),
    Work(128, 64, 256, 56, 1),
    Work(128, 256, 512, 56, 1, 2),
    Work(128, 128, 32, 56, 3),
    Work(128, 256, 256, 14, 3),
)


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
    work = replace(work, engine=args.engine if work.groups == 1 else "")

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


def prologue_rows(args: argparse.Namespace) -> list[Row]:
    return [_row(replace(work, has_prologue=True), args) for work in AFTER_NORMS]


def random_rows(args: argparse.Namespace) -> list[Row]:
    return [_row(work, args) for work in random_work(args.seed)]
