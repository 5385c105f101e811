"""Matmul, alone and with a prologue or an epilogue, against cuBLAS."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from treadle import _core
from treadle.bench import pointwise
from treadle.bench.contest import Entries, not_a_peer, time_contenders
from treadle.bench.graphs import Handle, name_of, planned
from treadle.bench.results import TREADLE, Result, Row
from treadle.bench.timing import Call, Schedule

PLAIN, SWIGLU, GELU = "matmul", "matmul+SwiGLU", "matmul+bias+GELU"
SCALED = "scale+matmul"
FP8 = torch.float8_e4m3fn
ORDERS = ("rc", "rr", "cr", "cc")


def _with_pytorch(kind: str, a: Tensor, b: Tensor, *bias: Tensor) -> Tensor:
    if a.dtype == FP8:
        return a.bfloat16() @ b.bfloat16()
    if a.dtype == torch.int8:
        return (a.double() @ b.double()).int()
    if kind == SCALED:
        return (a * bias[0]) @ b
    if kind == GELU:
        return functional.gelu(torch.addmm(*bias, a, b), approximate="tanh")
    return pointwise.KINDS["swiglu"].with_pytorch(a @ b) if kind == SWIGLU else a @ b


def _in_tf32(call: Call) -> Any:
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        return call()
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


@dataclass(frozen=True)
class Work:
    kind: str
    m: int
    n: int
    k: int
    # Whether A and B lie by rows or by columns. A linear layer is "rc".
    orders: str = "rc"
    dtype: torch.dtype = torch.bfloat16
    allow_tf32: bool = False
    engine: str = ""

    @property
    def name(self) -> str:
        suffix = "" if self.dtype == torch.bfloat16 else f" {name_of(self.dtype)}"
        suffix += " as TF32" * self.allow_tf32
        return f"{self.kind} {self.m}x{self.n}x{self.k} {self.orders}{suffix}"

    @property
    def result_dtype(self) -> torch.dtype:
        return {FP8: torch.bfloat16, torch.int8: torch.int32}.get(self.dtype, self.dtype)

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    def inputs(self, device: str, seed: int) -> list[Tensor]:
        generator = torch.Generator(device).manual_seed(seed)
        source = partial(torch.randint, -128, 128) if self.dtype == torch.int8 else torch.randn
        draw = partial(source, dtype=self.result_dtype, device=device, generator=generator)
        a, b = (
            draw(shape) if order == "r" else draw(shape[::-1]).t()
            for shape, order in zip([(self.m, self.k), (self.k, self.n)], self.orders, strict=True)
        )
        if self.allow_tf32:
            # TF32 holds these, so contenders agree however they round.
            a, b = a.half(), b.half()
        if self.kind == PLAIN:
            return [a.to(self.dtype), b.to(self.dtype)]
        if self.kind == SCALED:
            return [a, b, draw(self.k)]
        # Keeps the sums where the activation bends.
        b *= self.k**-0.5
        return [a, b, draw(self.n)] if self.kind == GELU else [a, b]

    def _describe(self, graph: _core.Graph, inputs: Sequence[Handle]) -> list[Handle]:
        dtype = name_of(self.result_dtype)
        if self.kind == SCALED:
            scaled = graph.pointwise("mul", [inputs[0], inputs[2]], dtype, {})
            return [graph.matmul(scaled, inputs[1], dtype)]
        own = dtype if self.kind == PLAIN else None
        product = graph.matmul(inputs[0], inputs[1], own, self.allow_tf32)
        if self.kind == SWIGLU:
            return [pointwise.KINDS["swiglu"].describe(graph, [product], dtype)]
        if self.kind == GELU:
            biased = graph.pointwise("add", [product, inputs[2]], None, {})
            return [graph.pointwise("gelu_tanh", [biased], dtype, {})]
        return [product]

    def with_treadle(self, inputs: Sequence[Tensor], **knobs: int) -> Call:
        run, (result,) = planned(self._describe, inputs, knobs, self.engine)

        def call() -> Tensor:
            run()
            return result

        return call

    def with_pytorch(self, inputs: Sequence[Tensor]) -> Call:
        return partial(_with_pytorch, self.kind, *inputs)

    def compiled(self, inputs: Sequence[Tensor]) -> Call:
        torch.compiler.reset()
        function = torch.compile(_with_pytorch, fullgraph=True, dynamic=False)
        return partial(function, self.kind, *inputs)

    def with_cublas(self, inputs: Sequence[Tensor]) -> Call:
        """cuBLASLt fuses GELU. Other work is one more pass, by Treadle's pointwise kernel."""
        a, b = inputs[:2]
        if self.dtype == FP8:
            one = torch.ones((), device=a.device)
            return partial(torch._scaled_mm, a, b, one, one, out_dtype=self.result_dtype)
        if self.dtype == torch.int8:
            return partial(torch._int_mm, a, b)
        if self.kind == GELU:
            return partial(torch._addmm_activation, inputs[2], a, b, use_gelu=True)
        if self.kind == SCALED:
            scale, (scaled,) = planned(
                lambda graph, x: [graph.pointwise("mul", x, name_of(a.dtype), {})], inputs[::2], {}
            )
            return lambda: (scale(), scaled @ b)[1]
        multiply = partial(torch.mm, a, b, out=a.new_empty(self.m, self.n))
        if self.kind == PLAIN:
            return partial(_in_tf32, multiply) if self.allow_tf32 else multiply
        gate = pointwise.Work("swiglu", self.m, self.n // 2, self.dtype).with_treadle([multiply()])
        return lambda: (multiply(), gate())[1]


LISTED = (
    Work(PLAIN, 8192, 8192, 8192),
    Work(PLAIN, 4096, 4096, 4096),
    Work(PLAIN, 16, 14336, 4096),
    Work(PLAIN, 128, 4096, 14336),
    Work(PLAIN, 8192, 8192, 8192, dtype=FP8),
    Work(SWIGLU, 8192, 28672, 4096),
    Work(GELU, 8192, 16384, 4096),
    Work(GELU, 16384, 3072, 768),
)


def random_work(seed: int) -> list[Work]:
    """Return thirty shapes that nobody tuned for. Each fifth has one odd size."""
    random, works = Random(seed), []
    for index in range(30):
        sizes = [8 * round(2 ** random.uniform(least, 14) / 8) for least in (4, 10, 10)]
        sizes[random.randrange(3)] += random.randrange(1, 8, 2) * (index % 5 == 4)
        m, n, k = sizes
        works.append(Work(PLAIN, m, n, k, ORDERS[index % len(ORDERS)]))
    return works


def type_work(seed: int) -> list[Work]:
    """Return a large square and three random shapes in each type besides the 16-bit ones."""
    random, works = Random(seed), []
    types = [(torch.float32, False), (torch.float32, True), (torch.int8, False)]
    for dtype, allow_tf32 in [*types, (torch.float64, False)]:
        works.append(Work(PLAIN, 4096, 4096, 4096, "rc", dtype, allow_tf32))
        # cuBLAS is fast on int8 in one order only.
        for orders in ["rc"] * 3 if dtype == torch.int8 else ORDERS[1:]:
            m, n, k = (16 * round(2 ** random.uniform(least, 13) / 16) for least in (5, 10, 10))
            works.append(Work(PLAIN, m, n, k, orders, dtype, allow_tf32))
    return works


def prologue_work(seed: int) -> list[Work]:
    """Return products whose A is scaled by columns: three listed, and five random."""
    random = Random(seed)
    works = [Work(SCALED, 32768, n, 4096) for n in (64, 256, 4096)]
    for _ in range(5):
        m, n, k = (8 * round(2 ** random.uniform(*x) / 8) for x in [(10, 15), (4, 10), (10, 13)])
        works.append(Work(SCALED, m, n, k))
    return works


def entries(work: Work, peers: Sequence[str], inputs: Sequence[Tensor]) -> Entries:
    ways = {
        TREADLE: work.with_treadle,
        "cublas": work.with_cublas,
        "torch": work.with_pytorch,
        "compiled": work.compiled,
    }
    return {x: partial(ways[x], inputs) if x in ways else not_a_peer for x in [TREADLE, *peers]}


def _row(work: Work, args: argparse.Namespace, schedule: Schedule) -> Row:
    work = replace(work, engine=args.engine)

    def fill(result: Result) -> None:
        result.flops, inputs = work.flops, work.inputs("cuda", args.seed)
        contenders = entries(work, ["cublas"] if args.peers is None else args.peers, inputs)
        time_contenders(result, contenders, schedule, "cuda", reference=work.with_pytorch(inputs))

    return Row(work.name, fill, lambda: work.with_treadle(work.inputs("cuda", args.seed)))


def listed_rows(args: argparse.Namespace) -> list[Row]:
    return [_row(work, args, Schedule(args.rounds)) for work in LISTED]


def _brief(args: argparse.Namespace) -> Schedule:
    """Return a fifth of the usual burst and rest, for a suite with many rows."""
    return Schedule(args.rounds, Schedule.burst_seconds / 5, Schedule.rest_seconds / 5)


def random_rows(args: argparse.Namespace) -> list[Row]:
    return [_row(work, args, _brief(args)) for work in random_work(args.seed)]


def type_rows(args: argparse.Namespace) -> list[Row]:
    return [_row(work, args, _brief(args)) for work in type_work(args.seed)]


def prologue_rows(args: argparse.Namespace) -> list[Row]:
    return [_row(work, args, _brief(args)) for work in prologue_work(args.seed)]
