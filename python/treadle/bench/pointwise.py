"""Pointwise graphs, reductions and transposes, against PyTorch's eager operators."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random

import torch
from torch import Tensor
from torch.nn import functional

from treadle import _core
from treadle.bench import floor
from treadle.bench.contest import Entries, not_a_peer, time_contenders
from treadle.bench.graphs import Handle, name_of, planned
from treadle.bench.results import TREADLE, Result, Row
from treadle.bench.timing import Call, Schedule


def _bias_gelu_residual(graph: _core.Graph, inputs: Sequence[Handle], dtype: str) -> Handle:
    biased = graph.pointwise("add", inputs[:2], None, {})
    activated = graph.pointwise("gelu", [biased], None, {})
    return graph.pointwise("add", [activated, inputs[2]], dtype, {})


def _swiglu(graph: _core.Graph, inputs: Sequence[Handle], dtype: str) -> Handle:
    half = graph.describe(inputs[0])[1][1] // 2
    gate = graph.slice(inputs[0], [slice(None), slice(half)])
    up = graph.slice(inputs[0], [slice(None), slice(half, None)])
    return graph.pointwise("mul", [graph.pointwise("swish", [gate], None, {}), up], dtype, {})


@dataclass(frozen=True)
class Kind:
    # The shapes of the inputs, and the count of elements read and written, given (rows, columns).
    shapes: Callable[[int, int], list[tuple[int, ...]]]
    elements: Callable[[int, int], int]
    describe: Callable[[_core.Graph, Sequence[Handle], str], Handle]
    with_pytorch: Callable[..., Tensor]


def _reduction(mode: str, axes: list[int], with_pytorch: Callable[..., Tensor]) -> Kind:
    return Kind(
        lambda m, n: [(m, n)],
        lambda m, n: m * n + (1 if 0 in axes else m) * (1 if 1 in axes else n),
        lambda graph, inputs, dtype: graph.reduce(mode, inputs[0], axes, dtype),
        partial(with_pytorch, dim=axes, keepdim=True),
    )


KINDS = {
    "bias+gelu+residual": Kind(
        lambda m, n: [(m, n), (n,), (m, n)],
        lambda m, n: 3 * m * n + n,
        _bias_gelu_residual,
        lambda x, bias, residual: functional.gelu(x + bias) + residual,
    ),
    "swiglu": Kind(
        lambda m, n: [(m, 2 * n)],
        lambda m, n: 3 * m * n,
        _swiglu,
        lambda x: functional.silu(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1],
    ),
    "fp8 cast": Kind(
        lambda m, n: [(m, n)],
        lambda m, n: 3 * m * n // 2,
        lambda graph, inputs, _: graph.pointwise("identity", inputs, "float8_e4m3fn", {}),
        lambda x: x.to(torch.float8_e4m3fn),
    ),
    "transpose": Kind(
        lambda m, n: [(m, n)],
        lambda m, n: 2 * m * n,
        lambda graph, inputs, _: graph.transpose(inputs[0], [1, 0]),
        lambda x: x.t().contiguous(),
    ),
    "row sums": _reduction("sum", [1], torch.sum),
    "column sums": _reduction("sum", [0], torch.sum),
    "amax": _reduction("abs_max", [0, 1], partial(torch.linalg.vector_norm, ord=torch.inf)),
}


@dataclass(frozen=True)
class Work:
    kind: str
    rows: int
    columns: int
    dtype: torch.dtype = torch.bfloat16

    @property
    def name(self) -> str:
        suffix = "" if self.dtype == torch.bfloat16 else f" {name_of(self.dtype)}"
        return f"{self.kind} {self.rows}x{self.columns}{suffix}"

    @property
    def bytes(self) -> int:
        return KINDS[self.kind].elements(self.rows, self.columns) * int(self.dtype.itemsize)

    def inputs(self, device: str, seed: int) -> list[Tensor]:
        generator = torch.Generator(device).manual_seed(seed)
        draw = partial(torch.randn, dtype=self.dtype, device=device, generator=generator)
        return [draw(shape) for shape in KINDS[self.kind].shapes(self.rows, self.columns)]

    def with_pytorch(self, inputs: Sequence[Tensor]) -> Call:
        return partial(KINDS[self.kind].with_pytorch, *inputs)

    def with_treadle(self, inputs: Sequence[Tensor], **knobs: int) -> Call:
        describe, dtype = KINDS[self.kind].describe, name_of(self.dtype)
        run, (result,) = planned(lambda graph, x: [describe(graph, x, dtype)], inputs, knobs)

        def call() -> Tensor:
            run()
            return result

        return call


LISTED = (
    Work("bias+gelu+residual", 16384, 4096),
    Work("bias+gelu+residual", 8192, 14336),
    Work("bias+gelu+residual", 65536, 768, torch.float16),
    Work("bias+gelu+residual", 8192, 4096, torch.float32),
    Work("bias+gelu+residual", 64, 4096),
    Work("swiglu", 8192, 14336),
    *(Work(kind, 16384, 8192) for kind in list(KINDS)[2:]),
)


def random_work(seed: int) -> list[Work]:
    """Return two shapes of each kind that nobody tuned for. The second has an odd width."""
    random, works = Random(seed), []
    for kind in KINDS:
        for is_odd in (False, True):
            columns = round(2 ** random.uniform(3, 11)) * 8 + is_odd * random.randrange(1, 8, 2)
            works.append(Work(kind, round(2 ** random.uniform(25, 27) / columns), columns))
    return works


def entries(work: Work, args: argparse.Namespace, inputs: Sequence[Tensor]) -> Entries:
    ways = {
        TREADLE: partial(work.with_treadle, inputs),
        "torch": partial(work.with_pytorch, inputs),
    }
    names = [TREADLE, *(["torch"] if args.peers is None else args.peers)]
    return {name: ways.get(name, not_a_peer) for name in names}


def _row(work: Work, args: argparse.Namespace) -> Row:
    def fill(result: Result) -> None:
        result.bytes, result.limits = work.bytes, floor.limits(args.rounds)
        inputs = work.inputs("cuda", args.seed)
        contenders, reference = entries(work, args, inputs), work.with_pytorch(inputs)
        time_contenders(result, contenders, Schedule(args.rounds), "cuda", reference=reference)

    return Row(work.name, fill)


def listed_rows(args: argparse.Namespace) -> list[Row]:
    return [_row(work, args) for work in LISTED]


def random_rows(args: argparse.Namespace) -> list[Row]:
    return [_row(work, args) for work in random_work(args.seed)]
