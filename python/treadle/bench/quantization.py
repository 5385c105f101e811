"""Quantisation against the memory's ceiling, and matmuls of quantised operands against cuBLAS."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor

import treadle
from treadle._quantized import arrays_of
from treadle.bench import floor
from treadle.bench.contest import Entries, RefusedError, not_a_peer, relative_error, time_contenders
from treadle.bench.results import TREADLE, Result, Row
from treadle.bench.timing import Call, Schedule

BF16 = torch.bfloat16
# By name: the format, its options, and the relative error that a round trip may have.
FORMATS: dict[str, tuple[str, dict[str, Any], float]] = {
    "fp8 1x128": ("fp8", {"block": (1, 128)}, 0.03),
    "fp8 128x1": ("fp8", {"block": (128, 1)}, 0.03),
    "fp8 128x128": ("fp8", {"block": (128, 128)}, 0.03),
    "fp8 per row": ("fp8", {"block": (1, None)}, 0.03),
    "fp8 per tensor": ("fp8", {}, 0.03),
    "mxfp8": ("mxfp8", {}, 0.03),
    "mxfp8 32x1 swizzled": ("mxfp8", {"block": (32, 1), "swizzled": True}, 0.03),
    "mxfp4": ("mxfp4", {}, 0.13),
    "nvfp4": ("nvfp4", {}, 0.11),
}


def _drawn(shape: Sequence[int], device: str, seed: int) -> Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, dtype=BF16, device=device, generator=generator)


def _quantized(x: Tensor, name: str) -> Any:
    return x if name == "bf16" else treadle.quantize(x, FORMATS[name][0], **FORMATS[name][1])


def _bytes_of(x: Any) -> int:
    return sum(one.nbytes for one in arrays_of(x) if one is not None)


def _brief(args: argparse.Namespace) -> Schedule:
    return Schedule(args.rounds, Schedule.burst_seconds / 5, Schedule.rest_seconds / 5)


@dataclass(frozen=True)
class Conversion:
    is_dequantize: bool
    format: str
    rows: int
    columns: int
    # Whether the bfloat16 tensor lies by columns where the values lie by rows, or the reverse.
    transposes: bool = False

    @property
    def name(self) -> str:
        verb = "dequantize" if self.is_dequantize else "quantize"
        return f"{verb} {self.format} {self.rows}x{self.columns}" + " transposed" * self.transposes

    def fill(self, result: Result, schedule: Schedule, device: str, seed: int) -> None:
        """Each byte counts once, even where the amax needs a pass of its own."""
        x = _drawn((self.rows, self.columns), device, seed)
        x = x.T if self.transposes else x
        q = _quantized(x, self.format)
        result.bytes = x.nbytes + _bytes_of(q)
        if self.is_dequantize and self.transposes:
            x, q = x.T, q.T
        written: list[Any] = []

        def call() -> None:
            is_back = self.is_dequantize
            written[:] = [treadle.dequantize(q, BF16) if is_back else _quantized(x, self.format)]

        time_contenders(result, {TREADLE: lambda: call}, schedule, device)
        back = written[0] if self.is_dequantize else treadle.dequantize(written[0])
        if not (error := relative_error(back, x)) <= FORMATS[self.format][2]:
            result.error = f"the round trip differs from the input by {error:.1e} in the L2 norm"


def conversions(seed: int) -> list[Conversion]:
    """Return the listed rows, and then eight shapes that nobody tuned for."""
    both = ("fp8 1x128", "mxfp8", "mxfp4", "nvfp4")
    works = [Conversion(False, name, 16384, 8192) for name in FORMATS]
    works += [Conversion(True, name, 16384, 8192) for name in both]
    works += [
        Conversion(is_back, name, 16384, 8192, True)
        for is_back in (False, True)
        for name in both[::2]
    ]
    random = Random(seed)
    for index in range(8):
        columns = 32 * round(2 ** random.uniform(4, 9))
        rows = round(2 ** random.uniform(25, 27) / columns)
        works.append(Conversion(index % 2 == 1, random.choice(list(FORMATS)), rows, columns))
    return works


def conversion_rows(args: argparse.Namespace) -> list[Row]:
    def row(work: Conversion) -> Row:
        def fill(result: Result) -> None:
            result.limits = floor.limits(args.rounds)
            work.fill(result, _brief(args), "cuda", args.seed)

        return Row(work.name, fill)

    return [row(work) for work in conversions(args.seed)]


@dataclass(frozen=True)
class Product:
    """A linear layer. Each format is one of `FORMATS`, or "bf16"."""

    of_input: str
    of_weight: str
    m: int
    n: int
    k: int
    is_listed: bool = field(default=True, kw_only=True)

    @property
    def name(self) -> str:
        return f"{self.of_input} by {self.of_weight} {self.m}x{self.n}x{self.k}"

    def operands(self, device: str, seed: int) -> tuple[Any, Any]:
        x, weight = (
            _drawn((self.m, self.k), device, seed),
            _drawn((self.n, self.k), device, seed + 1),
        )
        return _quantized(x, self.of_input), _quantized(weight, self.of_weight)

    def with_treadle(self, x: Any, weight: Any) -> Call:
        return partial(treadle.matmul, x, weight.T, dtype=BF16)

    def in_bfloat16(self, x: Any, weight: Any) -> Call:
        """cuBLAS, on operands that were dequantised beforehand."""
        a, b = (
            one if isinstance(one, Tensor) else treadle.dequantize(one, BF16) for one in (x, weight)
        )
        return partial(torch.mm, a, b.T)

    def with_scaled_mm(self, x: Any, weight: Any) -> Call:
        if (self.of_input, self.of_weight) != ("fp8 1x128", "fp8 128x128"):
            raise RefusedError("takes only FP8 in blocks of 1x128 by 128x128 here")
        if weight.scales.shape[1] % 4:
            raise RefusedError(
                "reads the weight's scales as if they were padded to a multiple of 4"
            )
        # It wants the input's scales by columns.
        scales = x.scales.T.contiguous().T, weight.scales.T
        return partial(torch._scaled_mm, x.values, weight.values.T, *scales, out_dtype=BF16)

    def entries(self, peers: Sequence[str], operands: tuple[Any, Any]) -> Entries:
        ways = {
            TREADLE: self.with_treadle,
            "cublas": self.in_bfloat16,
            "torch": self.with_scaled_mm,
        }
        return {
            x: partial(ways[x], *operands) if x in ways else not_a_peer for x in [TREADLE, *peers]
        }


def products(seed: int) -> list[Product]:
    """Return the listed rows, and then fifteen shapes that nobody tuned for."""
    blocks, weights = ("fp8 1x128", "fp8 128x128"), ("mxfp4", "nvfp4", "fp8 128x128")
    works = [Product(*blocks, size, size, size) for size in (8192, 4096)]
    works.append(Product("mxfp8", "mxfp8", 8192, 8192, 8192))
    works += [Product("bf16", name, 16, 14336, 4096) for name in weights]
    random = Random(seed)

    def size(step: int, least: float, most: float) -> int:
        return int(step * round(2 ** random.uniform(least, most) / step))

    for _ in range(6):
        sizes = size(4, 9, 13.5), size(16, 10, 13.5), size(128, 10, 13.5)
        works.append(Product(*blocks, *sizes, is_listed=False))
    for name in weights * 3:
        sizes = size(1, 0, 7), size(16, 11, 14.5), size(128, 11, 14)
        works.append(Product("bf16", name, *sizes, is_listed=False))
    return works


def product_rows(args: argparse.Namespace) -> list[Row]:
    def row(work: Product) -> Row:
        def fill(result: Result) -> None:
            result.flops, operands = 2 * work.m * work.n * work.k, work.operands("cuda", args.seed)
            usual = ["cublas", "torch"] if work.of_input == "fp8 1x128" else ["cublas"]
            entries = work.entries(usual if args.peers is None else args.peers, operands)
            schedule = Schedule(args.rounds) if work.is_listed else _brief(args)
            reference = work.in_bfloat16(*operands)
            time_contenders(result, entries, schedule, "cuda", reference=reference)

        return Row(work.name, fill, lambda: work.with_treadle(*work.operands("cuda", args.seed))())

    return [row(work) for work in products(args.seed)]
