"""Top-k, DeepSeek's indexer and LMSD."""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

import treadle
from treadle.bench import floor
from treadle.bench.attention.speed import records_apply
from treadle.bench.contest import admit, compare_outputs, not_a_peer
from treadle.bench.results import TREADLE, Result, Row
from treadle.bench.timing import Call, Schedule, make_timer, race

# The reference computes only so many of the last queries.
CHECKED_QUERIES = 16


class Work(Protocol):
    @property
    def name(self) -> str: ...
    def measure_into(self, result: Result) -> None:
        """Set the FLOPs or the bytes."""

    def inputs(self, draw: Callable[..., Tensor]) -> list[Tensor]: ...
    def contenders(self) -> Mapping[str, Callable[..., Any]]:
        """Return Treadle's function of the inputs, and the usual peers'."""

    def check(self, output: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return part of Treadle's output, and what PyTorch computes for that part."""


def _inputs(work: Work, device: str, seed: int) -> list[Tensor]:
    generator = torch.Generator(device).manual_seed(seed)
    return work.inputs(
        partial(torch.randn, dtype=torch.bfloat16, device=device, generator=generator)
    )


def fill(
    result: Result, work: Work, peers: Any, schedule: Schedule, device: str, seed: int
) -> None:
    """Time the contenders, and check Treadle's result against the work's own reference."""
    inputs, ways = _inputs(work, device, seed), work.contenders()

    def entry(name: str) -> Call:
        return partial(ways[name], *inputs) if name in ways else not_a_peer()

    entries = {
        name: partial(entry, name) for name in (ways if peers is None else [TREADLE, *peers])
    }
    timers = admit(result, entries, lambda call: make_timer(call, device))
    work.measure_into(result)
    result.measured = race(timers, schedule)
    ours, wanted = work.check(timers[TREADLE].output, *inputs)
    compare_outputs(result, {TREADLE: ours.detach(), "the reference": wanted.detach()})


def row_of(work: Work, args: argparse.Namespace) -> Row:
    def fill_on_gpu(result: Result) -> None:
        result.recorded = dict(_RECORDED.get(work, {})) if records_apply() else {}
        fill(result, work, args.peers, Schedule(args.rounds), "cuda", args.seed)
        result.limits = floor.limits(args.rounds) if result.bytes else None

    def compile_kernels() -> None:
        work.contenders()[TREADLE](*_inputs(work, "cuda", args.seed))

    return Row(work.name, fill_on_gpu, compile_kernels)


def with_gradients(function: Callable[..., Tensor], count: int) -> Callable[..., Any]:
    """Differentiate a function in its first `count` inputs. A last one is the result's gradient."""

    def step(*inputs: Tensor) -> tuple[Tensor, ...]:
        leaves = [x.detach().requires_grad_() for x in inputs[:count]]
        with torch.enable_grad():
            result = function(*leaves, *inputs[count:-1])
            return tuple(torch.autograd.grad(result, leaves, inputs[-1].to(result.dtype)))

    return step


@dataclass(frozen=True)
class TopK:
    rows: int
    columns: int
    k: int

    @property
    def name(self) -> str:
        return f"top-{self.k} of {self.rows}x{self.columns} fp32"

    def measure_into(self, result: Result) -> None:
        result.bytes = self.rows * (4 * self.columns + 8 * self.k)

    def inputs(self, draw: Callable[..., Tensor]) -> list[Tensor]:
        return [draw(self.rows, self.columns, dtype=torch.float32)]

    def contenders(self) -> Mapping[str, Callable[..., Any]]:
        return {
            TREADLE: partial(treadle.top_k, k=self.k),
            "torch": partial(torch.topk, k=self.k, sorted=False),
        }

    def check(self, output: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        chosen = inputs[0].gather(1, output[1].long())
        return chosen.sort(descending=True).values, inputs[0].topk(self.k).values


@dataclass(frozen=True)
class Indexer:
    """The queries are the last tokens of each sequence."""

    batch: int
    queries: int
    keys: int
    heads: int = 64
    size: int = 128
    float8: bool = False
    top_k: int = 0
    # Each query's own keys, drawn at random.
    listed: int = 0
    backward: bool = False

    @property
    def name(self) -> str:
        words = [f"indexer B{self.batch} Sq{self.queries} Sk{self.keys} H{self.heads} D{self.size}"]
        words += ["fp8"] * self.float8 + [f"top{self.top_k}"] * bool(self.top_k)
        words += [f"listed{self.listed}"] * bool(self.listed)
        return " ".join([*words, "fwd+bwd" if self.backward else "fwd"])

    def measure_into(self, result: Result) -> None:
        pairs = self.batch * self.queries * (self.listed or self.keys - (self.queries - 1) / 2)
        result.flops = round(2 * pairs * self.heads * self.size * (3 if self.backward else 1))
        if self.queries == 1:
            result.bytes = self.batch * self.keys * (self.size * (2 - self.float8) + 4)

    def inputs(self, draw: Callable[..., Tensor]) -> list[Tensor]:
        rows = (self.batch, self.queries)
        dtype = torch.float8_e4m3fn if self.float8 else torch.bfloat16
        q, k = draw(*rows, self.heads, self.size), draw(self.batch, self.keys, self.size)
        positions = q.new_full((self.batch,), self.keys - self.queries, dtype=torch.int32)
        wide = partial(draw, dtype=torch.float32)
        indices = (torch.special.ndtr(wide(*rows, self.listed)) * (self.keys - self.queries)).int()
        inputs = [q.to(dtype), k.to(dtype), wide(*rows, self.heads), positions, indices]
        inputs.append(wide(self.batch, self.keys).abs())
        return [*inputs, wide(*rows, self.listed or self.keys)] if self.backward else inputs

    def _run(self, q: Tensor, k: Tensor, weights: Tensor, *others: Tensor) -> Any:
        options = {"q_positions": others[0], "k_descale": others[2] if self.float8 else None}
        if self.top_k:
            return treadle.indexer_top_k(q, k, weights, self.top_k, **options)[0]
        indices = others[1] if self.listed else None
        return treadle.indexer_scores(q, k, weights, indices=indices, **options)

    def contenders(self) -> Mapping[str, Callable[..., Any]]:
        return {TREADLE: with_gradients(self._run, 3) if self.backward else self._run}

    def check(self, output: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        last = (-1, slice(-CHECKED_QUERIES, None))
        q, k = inputs[0][last].float().requires_grad_(), inputs[1][-1].float()
        with torch.enable_grad():
            scores = ((q @ k.T).relu() * inputs[2][last][..., None]).sum(1)
            scores = scores * inputs[5][-1] if self.float8 else scores
            is_hidden = torch.ones_like(scores, dtype=torch.bool).triu(self.keys - len(q) + 1)
            scores = scores.masked_fill(is_hidden, -torch.inf)
            scores = scores.gather(1, inputs[4][last].long()) if self.listed else scores
        if self.backward:
            return output[0][last], torch.autograd.grad(scores, q, inputs[-1][last])[0]
        ours = output[last]
        if self.top_k:
            ours, scores = ours.sort(descending=True).values, scores.topk(self.top_k).values
        return ours.nan_to_num(neginf=0).bfloat16(), scores.nan_to_num(neginf=0)


@dataclass(frozen=True)
class Lmsd:
    """u is a quarter of a wider tensor, as HSTU's projection leaves it."""

    rows: int
    width: int
    # With dropout and all three segments.
    is_full: bool = True
    backward: bool = False

    @property
    def name(self) -> str:
        words = [f"LMSD {self.rows}x{self.width}"] + ["dropout concat"] * self.is_full
        return " ".join([*words, "fwd+bwd" if self.backward else "fwd"])

    def measure_into(self, result: Result) -> None:
        forward = 11 if self.is_full else 6
        result.bytes = self.rows * self.width * (forward + self.backward * (forward + 4))

    def inputs(self, draw: Callable[..., Tensor]) -> list[Tensor]:
        u = draw(self.rows, 4 * self.width)[:, : self.width]
        inputs = [draw(u.shape), u, draw(self.width), draw(self.width)]
        inputs.append(torch.arange(2, device=u.device))
        return inputs + [draw(self.rows, self.width * (1 + 2 * self.is_full))] * self.backward

    def _with_treadle(self, *inputs: Tensor) -> Any:
        full: dict[str, Any] = {"dropout": 0.1, "concat_u": True, "concat_x": True}
        return treadle.lmsd(*inputs[:4], rng_state=inputs[4], **(full if self.is_full else {}))

    def _undropped(self, x: Tensor, u: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        gate = functional.silu(u)
        product = functional.layer_norm(x, x.shape[-1:], weight, bias, 1e-6) * gate
        return torch.cat([gate, x, product], -1) if self.is_full else product

    def _with_pytorch(self, *inputs: Tensor) -> Tensor:
        return functional.dropout(self._undropped(*inputs[:4]), 0.1 * self.is_full)

    def contenders(self) -> Mapping[str, Callable[..., Any]]:
        ways = {TREADLE: self._with_treadle, "torch": self._with_pytorch}
        return {name: with_gradients(f, 4) if self.backward else f for name, f in ways.items()}

    def check(self, output: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        last = slice(-1024, None)
        factors = (self._with_treadle(*inputs)[last] != 0) / (1 - 0.1 * self.is_full)
        parts = [x[last].float() for x in inputs[:2]] + [x.float() for x in inputs[2:4]]
        if self.backward:
            step = with_gradients(self._undropped, 4)
            return output[0][last], step(*parts, inputs[-1][last] * factors)[0]
        return output[last], self._undropped(*parts) * factors


# Microseconds on an H100 SXM.
_RECORDED: dict[object, dict[str, float]] = {TopK(4096, 32768, 2048): {"torch": 1727}}
_PREFILL = Indexer(1, 4096, 32768, float8=True)
_INDEXERS = (
    _PREFILL,
    replace(_PREFILL, float8=False),
    replace(_PREFILL, top_k=2048),
    Indexer(1, 8192, 8192, float8=True),
    Indexer(64, 1, 32768, float8=True),
    Indexer(1, 4096, 32768, listed=2048),
    Indexer(1, 4096, 32768, listed=2048, backward=True),
    Indexer(1, 4096, 4096, backward=True),
)


def top_k_rows(args: argparse.Namespace) -> list[Row]:
    random = Random(args.seed)
    works = [TopK(4096, 32768, 2048), TopK(64, 131072, 2048), TopK(131072, 1024, 16)]
    for _ in range(6):
        columns = round(2 ** random.uniform(10, 17))
        k = round(2 ** random.uniform(3, min(columns.bit_length() - 3, 12)))
        works.append(TopK(round(2 ** random.uniform(24, 27) / columns), columns, k))
    return [row_of(work, args) for work in works]


def indexer_rows(args: argparse.Namespace) -> list[Row]:
    return [row_of(work, args) for work in _INDEXERS]


def random_indexer_rows(args: argparse.Namespace) -> list[Row]:
    random, works = Random(args.seed), []
    for index in range(9):
        queries = random.randrange(1000, 5000)
        shape = (random.randint(1, 3), queries, queries + random.randrange(20000))
        heads, size = random.choice([16, 32, 48, 64]), random.choice([64, 128])
        works.append(Indexer(*shape, heads, size, float8=index % 3 == 0, backward=index % 3 == 2))
    return [row_of(work, args) for work in works]


def lmsd_rows(args: argparse.Namespace) -> list[Row]:
    random = Random(args.seed)
    works = [Lmsd(262144, 512), Lmsd(262144, 512, is_full=False)]
    for width in (8 * random.randrange(16, 256) for _ in range(3)):
        works.append(Lmsd(round(2 ** random.uniform(25, 27) / width), width, random.random() < 0.7))
    return [row_of(replace(work, backward=x), args) for work in works for x in (False, True)]
