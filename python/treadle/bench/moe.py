"""A mixture of experts whose routing is given, against one made of `torch._grouped_mm`."""

import argparse
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import treadle
from treadle.bench import floor
from treadle.bench.attention.speed import records_apply
from treadle.bench.contest import Entries, not_a_peer, relative_error, time_contenders
from treadle.bench.results import TREADLE, Result, Row
from treadle.bench.timing import Call, Schedule

Inputs = dict[str, Any]
# Both operands of both products have 3 bits of mantissa.
_FP8_ERROR = 0.1


class _Permute(torch.autograd.Function):  # type: ignore[misc]
    """Its gradient is a gather too, where that of indexing would take atomic sums."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return rows[order]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return grad[ctx.saved_tensors[0]], None, None


def _dispatch(x: Tensor, order: Tensor, inverse: Tensor, k: int) -> Any:
    return _Permute.apply(x[:, None].expand(-1, k, -1).flatten(0, 1), order, inverse)


def _swiglu(sums: Tensor) -> Tensor:
    gate, up = sums.chunk(2, -1)
    return functional.silu(gate) * up


def _combine(rows: Tensor, scores: Tensor, order: Tensor, inverse: Tensor, k: int) -> Any:
    terms = _Permute.apply(rows, inverse, order).unflatten(0, (-1, k))
    return (terms * scores.float().view(-1, k, 1)).sum(1).to(rows.dtype)


_PASSES: tuple[Any, ...] = (_dispatch, _swiglu, _combine)


def _with_pytorch(passes: Any, x: Tensor, w1: Tensor, w2: Tensor, **routing: Tensor) -> Any:
    dispatch, activate, combine = passes
    experts, k = routing["experts"], routing["experts"].shape[1]
    ranked, order = experts.flatten().sort(stable=True)
    inverse = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    every = torch.arange(len(w1), dtype=ranked.dtype, device=x.device)
    ends = torch.searchsorted(ranked, every, right=True, out_int32=True)
    hidden = activate(torch._grouped_mm(dispatch(x, order, inverse, k), w1, ends))
    return combine(torch._grouped_mm(hidden, w2, ends), routing["scores"], order, inverse, k)


@functools.cache
def _passes_for_any_size() -> tuple[Any, ...]:
    """Compile the passes between the products once for each k."""
    compiled = [torch.compile(one, fullgraph=True, dynamic=True) for one in _PASSES]
    # An integer would be a symbol otherwise, and the sums over k would not be unrolled.
    return tuple(map(torch._dynamo.config.patch(specialize_int=True), compiled))


def _step(layer: Callable[..., Any], inputs: Inputs) -> Call:
    if "grad_out" not in inputs:
        return partial(layer, **inputs)

    def call() -> dict[str, Tensor]:
        # A leaf belongs to the stream that made it, so a captured step must make its own.
        leaves = {x: inputs[x].detach().requires_grad_() for x in ("x", "w1", "w2", "scores")}
        with torch.enable_grad():
            out = layer(**leaves, experts=inputs["experts"])
            gradients = torch.autograd.grad(out, list(leaves.values()), inputs["grad_out"])
        named = zip(leaves, gradients, strict=True)
        return {"the output": out.detach(), **{f"d{x}": y for x, y in named}}

    return call


@dataclass(frozen=True)
class Work:
    tokens: int
    experts: int
    k: int
    hidden: int
    width: int
    backward: bool = False
    # The deviation of a bias on each expert's unit-normal logits.
    skew: float = 0
    fp8: bool = False

    @property
    def name(self) -> str:
        shape = f"T{self.tokens} E{self.experts} top{self.k} {self.hidden}x{self.width}"
        marks = f" skew{self.skew:.1f}" * bool(self.skew) + " fp8" * self.fp8
        return f"MoE {shape}{marks} {'fwd+bwd' if self.backward else 'fwd'}"

    @property
    def flops(self) -> int:
        return (18 if self.backward else 6) * self.tokens * self.k * self.hidden * self.width

    def inputs(self, device: str, seed: int) -> Inputs:
        generator = torch.Generator(device).manual_seed(seed)
        draw = partial(torch.randn, dtype=torch.bfloat16, device=device, generator=generator)
        logits = draw(self.tokens, self.experts, dtype=torch.float32)
        best, experts = (logits + self.skew * draw(self.experts)).topk(self.k)
        inputs = {
            "x": draw(self.tokens, self.hidden),
            # As linear layers keep them.
            "w1": draw(self.experts, 2 * self.width, self.hidden).mul_(self.hidden**-0.5).mT,
            "w2": draw(self.experts, self.hidden, self.width).mul_(self.width**-0.5).mT,
            "experts": experts.int(),
            "scores": best.softmax(-1).bfloat16(),
        }
        return inputs | ({"grad_out": draw(self.tokens, self.hidden)} if self.backward else {})

    def with_treadle(self, inputs: Inputs) -> Call:
        for name in ("w1", "w2") if self.fp8 else ():
            inputs = inputs | {name: treadle.quantize(inputs[name].mT, "fp8", block=(128, 128)).mT}
        return _step(treadle.moe, inputs)

    def with_pytorch(self, inputs: Inputs) -> Call:
        return _step(partial(_with_pytorch, _PASSES), inputs)

    def compiled(self, inputs: Inputs) -> Call:
        """Compile a listed shape whole. The others share their kernels, which saves minutes."""
        if replace(self, backward=False) not in LISTED:
            return _step(partial(_with_pytorch, _passes_for_any_size()), inputs)
        layer = torch.compile(_with_pytorch, fullgraph=True, dynamic=False)
        return _step(partial(layer, _PASSES), inputs)


# Microseconds on an H100 SXM.
LISTED: dict[Work, dict[str, float]] = {
    Work(16384, 128, 8, 2048, 768): {"compiled": 3214},
    Work(64, 128, 8, 2048, 768): {"compiled": 481},
}


def random_work(seed: int) -> list[Work]:
    """Return nine layers that nobody tuned for, with uneven routing. Each third is trained."""
    random, works = Random(seed), []
    for index in range(9):
        backward = index % 3 == 2
        k = 8 if backward else random.choice([2, 4, 8])
        experts = round(k * 2 ** random.uniform(2, 4.5))
        hidden, width = (64 * round(2 ** random.uniform(x, x + 2)) for x in (4, 3))
        tokens = round(2 ** random.uniform(11 if backward else 4, 14))
        works.append(Work(tokens, experts, k, hidden, width, backward, random.uniform(0.2, 0.6)))
    return works


def entries(work: Work, peers: Sequence[str], inputs: Inputs) -> Entries:
    ways = {
        TREADLE: work.with_treadle,
        "bf16": replace(work, fp8=False).with_treadle,
        "torch": work.with_pytorch,
        "compiled": work.compiled,
    }
    return {x: partial(ways[x], inputs) if x in ways else not_a_peer for x in [TREADLE, *peers]}


def time_fp8(result: Result, contenders: Entries, schedule: Schedule, device: str) -> None:
    """Time the layer on FP8 weights, which agrees with its peers only as far as FP8 allows."""
    time_contenders(result, contenders, schedule, device, random=True)
    for peer in result.differences:
        error = result.differences[peer] = relative_error(
            *(contenders[x]()() for x in (TREADLE, peer))
        )
        if not error <= _FP8_ERROR:
            result.error = f"the output differs from {peer}'s by {error:.1e} in the L2 norm"


def _row(work: Work, args: argparse.Namespace, schedule: Schedule) -> Row:
    def fill(result: Result) -> None:
        result.flops, inputs = work.flops, work.inputs("cuda", args.seed)
        result.recorded = dict(LISTED.get(work, {})) if records_apply() else {}
        # With so few rows for each expert, reading the weights takes longer than the products.
        if work.tokens * work.k < 64 * work.experts and not work.backward:
            used = len(inputs["experts"].unique())
            result.bytes = used * 3 * work.hidden * work.width * (1 if work.fp8 else 2)
            result.limits = floor.limits(args.rounds)
        usual = ["bf16" if work.fp8 else "compiled"]
        contenders = entries(work, usual if args.peers is None else args.peers, inputs)
        if work.fp8:
            time_fp8(result, contenders, schedule, "cuda")
        else:
            reference = work.with_pytorch(inputs)
            time_contenders(result, contenders, schedule, "cuda", reference=reference)

    return Row(work.name, fill, lambda: work.with_treadle(work.inputs("cuda", args.seed))())


def listed_rows(args: argparse.Namespace) -> list[Row]:
    return [_row(work, args, Schedule(args.rounds)) for work in LISTED]


def training_rows(args: argparse.Namespace) -> list[Row]:
    return [_row(replace(next(iter(LISTED)), backward=True), args, Schedule(args.rounds))]


def _brief(args: argparse.Namespace) -> Schedule:
    return Schedule(args.rounds, Schedule.burst_seconds / 5, Schedule.rest_seconds / 5)


def random_rows(args: argparse.Namespace) -> list[Row]:
    return [_row(work, args, _brief(args)) for work in random_work(args.seed)]


def fp8_rows(args: argparse.Namespace) -> list[Row]:
    rows = [_row(replace(work, fp8=True), args, Schedule(args.rounds)) for work in LISTED]
    for work in random_work(args.seed)[1::3]:
        hidden, width = (128 * -(-size // 128) for size in (work.hidden, work.width))
        rows.append(_row(replace(work, hidden=hidden, width=width, fp8=True), args, _brief(args)))
    return rows
