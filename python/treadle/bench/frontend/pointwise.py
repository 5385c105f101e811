"""Pointwise graphs and reductions as cuDNN Frontend's users write them, with nothing to fuse to."""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from treadle.bench.contest import Outputs
from treadle.bench.frontend.program import Inputs, Program, row
from treadle.bench.graphs import name_of
from treadle.bench.results import Row


@dataclass(frozen=True)
class Kind:
    # A letter for each tensor: like x (x), or with one element for each channel (c), for each
    # pixel (p) or in all (1). Results like x may be in FP8 (8) or have their channels first (t).
    inputs: str
    outputs: str
    describe: Callable[..., list[Any]]
    reference: Callable[..., list[Tensor]]


def _reduced(program: Program, x: Any, mode: str) -> Any:
    return program.graph.reduction(input=x, mode=getattr(program.cudnn.reduction_mode, mode))


KINDS = {
    "add": Kind("xx", "x", lambda p, a, b: [p.graph.add(a, b)], lambda a, b: [a + b]),
    "scale+bias+relu": Kind(
        "xcc",
        "x",
        lambda p, x, a, b: [p.graph.relu(p.graph.add(p.graph.mul(x, a), b))],
        lambda x, a, b: [torch.relu(x * a + b)],
    ),
    "bias+gelu+residual": Kind(
        "xcx",
        "x",
        lambda p, x, b, r: [p.graph.add(p.graph.gelu(p.graph.add(x, b)), r)],
        lambda x, b, r: [functional.gelu(x + b) + r],
    ),
    "swiglu": Kind(
        "xx",
        "x",
        lambda p, a, b: [p.graph.mul(p.graph.swish(a), b)],
        lambda a, b: [functional.silu(a) * b],
    ),
    "relu backward+bias": Kind(
        "xx",
        "xc",
        lambda p, g, x: [y := p.graph.relu_backward(g, x), _reduced(p, y, "ADD")],
        lambda g, x: [y := g * (x > 0), y.sum((0, 2, 3), keepdim=True)],
    ),
    "fp8 cast+amax": Kind(
        "x1",
        "81",
        lambda p, x, a: [p.graph.mul(x, a), _reduced(p, x, "AMAX")],
        lambda x, a: [x * a, x.abs().max()],
    ),
    "to channels first": Kind("x", "t", lambda p, x: [p.graph.identity(x)], lambda x: [x]),
    "max": Kind("x", "1", lambda p, x: [_reduced(p, x, "MAX")], lambda x: [x.max()]),
    "channel sums": Kind(
        "x", "c", lambda p, x: [_reduced(p, x, "ADD")], lambda x: [x.sum((0, 2, 3), keepdim=True)]
    ),
    "pixel sums": Kind(
        "x", "p", lambda p, x: [_reduced(p, x, "ADD")], lambda x: [x.sum(1, keepdim=True)]
    ),
}


@dataclass(frozen=True)
class Work:
    kind: str
    # (N, C, H, W), stored channels-last.
    shape: tuple[int, int, int, int]
    dtype: torch.dtype = torch.bfloat16

    @property
    def name(self) -> str:
        suffix = "" if self.dtype == torch.bfloat16 else f" {name_of(self.dtype)}"
        return f"{self.kind} {'x'.join(map(str, self.shape))}{suffix}"

    @property
    def bytes(self) -> int:
        kind = KINDS[self.kind]
        return sum(self._empty(letter, "meta").nbytes for letter in kind.inputs + kind.outputs)

    def _empty(self, letter: str, device: str) -> Tensor:
        n, c, h, w = self.shape
        small = {"c": (1, c, 1, 1), "p": (n, 1, h, w), "1": (1, 1, 1, 1)}
        dtype = torch.float8_e4m3fn if letter == "8" else self.dtype
        return torch.empty(
            small.get(letter, self.shape),
            dtype=torch.float32 if letter in small else dtype,
            device=device,
            memory_format=torch.contiguous_format if letter == "t" else torch.channels_last,
        )

    def inputs(self, device: str, seed: int) -> Inputs:
        generator = torch.Generator(device).manual_seed(seed)
        return {
            f"input {i}": self._empty(letter, device).normal_(generator=generator)
            for i, letter in enumerate(KINDS[self.kind].inputs)
        }

    def describe(self, program: Program, inputs: Inputs) -> None:
        kind = KINDS[self.kind]
        results = kind.describe(program, *map(program.input, inputs.values()))
        for i, (letter, result) in enumerate(zip(kind.outputs, results, strict=True)):
            program.output(f"result {i}", result, self._empty(letter, "meta"))

    def reference(self, inputs: Inputs) -> Outputs:
        results = KINDS[self.kind].reference(*(x.double() for x in inputs.values()))
        return {f"result {i}": result for i, result in enumerate(results)}


def all_work(seed: int) -> list[Work]:
    """Each kind on a large tensor, and on a seeded one that is mostly far smaller."""
    random, works = Random(seed), []
    for kind in KINDS:
        channels, side = round(2 ** random.uniform(1, 8)) * 8, random.randrange(5, 40)
        batch = math.ceil(2 ** random.uniform(16, 24) / channels / side**2)
        dtype = random.choice([torch.bfloat16, torch.float16, torch.float32])
        works += [Work(kind, (32, 1024, 32, 32)), Work(kind, (batch, channels, side, side), dtype)]
    return works


def rows(args: argparse.Namespace) -> list[Row]:
    return [row(x, args, bytes_moved=x.bytes, reference=x.reference) for x in all_work(args.seed)]
