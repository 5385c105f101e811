"""DeepSeek's sparse attention: seeded inputs, a float64 reference and its error bounds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf, nan
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import treadle
from harness import device, emulator
from harness.check import describe_mismatch
from harness.gradients import Bounded, product_bound, sum_bound, transposed
from harness.memory import guards_are_intact, placed, poisoned
from harness.reference import Arguments, accumulator_roundoff, smallest_step, softmax_lse


@dataclass(frozen=True, kw_only=True)
class SparseCase:
    tokens: int = 3
    heads: int = 16
    d: int = 576
    dv: int | None = None
    keys: int = 100
    slots: int = 70
    dtype: torch.dtype = torch.bfloat16
    scale: float | None = None
    lengths: Sequence[int] | None = None
    # Each query's indices. By default they are random, with repeats and a tenth outside kv.
    indices: Sequence[Sequence[int]] | None = None
    sinks: bool = False
    gaps: bool = False
    seed: int = 0

    def arguments(self) -> Arguments:
        """Rows of kv that no query uses hold NaN."""
        random = torch.Generator().manual_seed(self.seed)
        if self.indices is None:
            margin = self.keys // 20 + 1
            shape = (len(self.lengths or range(self.tokens)), self.slots)
            indices = torch.randint(-margin, self.keys + margin, shape, generator=random)
        else:
            indices = torch.tensor(self.indices)
        q = torch.randn(len(indices), self.heads, self.d, generator=random)
        arguments = {"q": q.to(self.dtype), "indices": indices.int()}
        if self.lengths is not None:
            arguments["lengths"] = torch.tensor(self.lengths, dtype=torch.int32)
        if self.sinks:
            arguments["sinks"] = 3 + 2 * torch.randn(self.heads, generator=random)
        used = torch.zeros(self.keys + 1, 1, dtype=torch.bool)
        used[keys_of(arguments, self.keys)] = True
        kv = torch.randn(self.keys, self.d, generator=random).where(used[:-1], nan)
        arguments["kv"] = kv.to(self.dtype)
        stored = {name: placed(x, gaps=self.gaps) for name, x in arguments.items()}
        return stored | {"scale": self.scale, "v_size": self.dv}


def keys_of(arguments: Arguments, count: int) -> Tensor:
    """Returns the indices, with `count` for each that is skipped."""
    indices = arguments["indices"].long()
    skipped = (indices < 0) | (indices >= count)
    if arguments.get("lengths") is not None:
        slots = torch.arange(indices.shape[1], device=indices.device)
        skipped |= slots >= arguments["lengths"][:, None]
    return indices.masked_fill(skipped, count)


def table_of(arguments: Arguments) -> Tensor:
    """Returns the rows in float64, with their scales and tails."""
    kv = arguments["kv"].double()
    if (scales := arguments.get("kv_scales")) is not None:
        kv = kv * scales.double().repeat_interleave(kv.shape[1] // scales.shape[1], 1)
    if (tail := arguments.get("kv_tail")) is not None:
        kv = torch.cat([kv, tail.double()], 1)
    return kv


class Reference:
    """The forward pass in float64. `leaves` stand in for q, kv and sinks."""

    def __init__(self, arguments: Arguments) -> None:
        self.dtype = arguments["q"].dtype
        self.roundoff = accumulator_roundoff(self.dtype)
        q, kv = arguments["q"].detach().double(), table_of(arguments).detach()
        self.leaves = {"q": q.requires_grad_(), "kv": kv.requires_grad_()}
        self.sink = q.new_full((1, 1), -inf)
        if arguments.get("sinks") is not None:
            self.leaves["sinks"] = arguments["sinks"].detach().double().requires_grad_()
            self.sink = self.leaves["sinks"][:, None]
        size = q.shape[-1]
        self.scale = size**-0.5 if arguments.get("scale") is None else arguments["scale"]
        keys = keys_of(arguments, len(kv))
        self.rows = pad(kv, (0, 0, 0, 1))[keys]
        self.values = self.rows[..., : arguments.get("v_size") or min(size, 512)]
        skipped = keys[:, None] == len(kv)
        self.scores = (q @ self.rows.mT * self.scale).masked_fill(skipped, -inf)
        self.weights, self.total_lse = softmax_lse(self.scores, self.sink)
        self.out = self.weights @ self.values
        with torch.no_grad():
            magnitudes = q.abs() @ self.rows.abs().mT * abs(self.scale)
            self.score_errors = self.roundoff * (size + 8) * magnitudes
            self.row_error = pad(self.score_errors, (0, 1)).amax(
                -1, keepdim=True
            ) + self.roundoff * (8 * self.total_lse.abs().nan_to_num(0, 0) + 32 + keys.shape[1] / 8)

    def lse(self, slots: int | None = None) -> Tensor:
        lse = self.scores.detach()[..., :slots].logsumexp(-1)
        return lse.masked_fill(lse == -inf, inf)

    def bounded_weights(self) -> Bounded:
        p = self.weights.detach()
        error = (self.score_errors + self.row_error).expm1()
        return Bounded(p, p * error + p.clamp(max=smallest_step(self.dtype)))

    def results(self, indexer_topk: int) -> dict[str, Bounded]:
        bound = product_bound(self.bounded_weights(), self.values.detach(), 1, self.dtype)
        row_max = pad(self.scores.detach(), (0, 1), value=-inf).amax(-1)
        statistics = {"lse": self.lse(), "row_max": row_max}
        if indexer_topk:
            statistics["indexer_lse"] = self.lse(indexer_topk)
        return {"out": stored(self.out.detach(), bound, self.dtype)} | {
            name: Bounded(x, self.row_error[..., 0]) for name, x in statistics.items()
        }

    def gradients(self, out: Tensor, grad_out: Tensor, sinks: Tensor | None) -> dict[str, Bounded]:
        """P and dS are rounded once, and so is each slot's term of dKV."""
        grad_out, leaves = grad_out.double(), list(self.leaves.values())
        values = torch.autograd.grad((self.out * grad_out).sum(), leaves, retain_graph=True)
        with torch.no_grad():
            p, dot_roundoff = self.bounded_weights(), (grad_out.shape[-1] + 8) * self.roundoff
            delta = (grad_out * self.out).sum(-1, keepdim=True)
            delta_bound = (grad_out * (out.double() - self.out)).sum(-1, keepdim=True).abs()
            delta_bound += dot_roundoff * (grad_out * self.out).abs().sum(-1, keepdim=True)
            difference = grad_out @ self.values.mT - delta
            slack = dot_roundoff * (grad_out.abs() @ self.values.abs().mT) + delta_bound
            ds = p.value * difference * self.scale
            ds_bound = (p.bound * difference.abs() + (p.value + p.bound) * slack) * abs(self.scale)
            ds = Bounded(ds, ds_bound + ds.abs().clamp(max=smallest_step(self.dtype)))
            q, extra = self.leaves["q"], (0, self.rows.shape[-1] - grad_out.shape[-1])
            terms = stored(
                ds.value.mT @ q + pad(p.value.mT @ grad_out, extra),
                product_bound(transposed(ds), q, 1, self.dtype)
                + pad(product_bound(transposed(p), grad_out, 1, self.dtype), extra),
                self.dtype,
            )
            adding = self.roundoff * (32 + self.rows[..., 0].numel() / 8) * terms.value.abs()
            bounds = [product_bound(ds, self.rows, 1, self.dtype)]
        # The rows are copies of kv's, so autograd sums their bounds into place.
        bounds += torch.autograd.grad((self.rows * (terms.bound + adding)).sum(), leaves[1])
        types = [self.dtype, self.dtype]
        if sinks is not None:
            share = (self.sink - self.total_lse).exp().nan_to_num(0).detach()
            error = share * (2 * self.row_error).expm1() * delta.abs() + share * delta_bound
            summed = sum_bound(
                Bounded(share * delta, error), lambda x, _: x.sum((0, 2)), len(q), 0, self.dtype
            )
            bounds, types = [*bounds, summed], [*types, sinks.dtype]
        return dict(zip(self.leaves, map(stored, values, bounds, types), strict=True))


def stored(value: Tensor, bound: Tensor, dtype: torch.dtype) -> Bounded:
    """What no weight reaches is exactly 0."""
    rounding = torch.finfo(dtype).eps / 2 * (value.abs() + bound) + smallest_step(dtype)
    return Bounded(value, bound + rounding * (bound > 0))


def on_device(function: Callable[..., Any], arguments: Arguments) -> Any:
    if device.NAME != "emulator":
        return function(**arguments)
    with emulator.on_device(arguments) as wrapped:
        return function(**wrapped)


def assert_within(actual: dict[str, Tensor], wanted: dict[str, Bounded]) -> None:
    report = "".join(
        describe_mismatch(name, actual[name], x.value, x.bound) for name, x in wanted.items()
    )
    assert not report, report


def check_sparse(arguments: Arguments, *, engine: str = device.ENGINE) -> dict[str, Tensor]:
    """Runs the forward pass, asserts that it matches the reference, and returns its results."""
    out, statistics = on_device(treadle.sparse_attention, arguments | {"return_statistics": True})
    assert treadle.last_engine() == engine
    results = {name: x for name, x in {"out": out, **statistics._asdict()}.items() if x is not None}
    if device.NAME == "emulator":
        results = {name: emulator.to_host(x) for name, x in results.items()}
    assert_within(results, Reference(arguments).results(arguments.get("indexer_topk", 0)))
    return results


def run_sparse_backward(arguments: Arguments, *, gaps: bool = False) -> dict[str, Tensor]:
    """Returns the gradients, having checked the engine and that nothing around them was written."""
    inputs = {name: arguments[name] for name in ("q", "kv", "sinks") if name in arguments}
    gradients = {name: poisoned(x.shape, x.dtype, gaps=gaps) for name, x in inputs.items()}
    buffers = {f"grad_{name}": x for name, x in gradients.items()}
    on_device(treadle.sparse_attention_backward, arguments | buffers)
    assert treadle.last_engine() == device.ENGINE
    assert all(map(guards_are_intact, gradients.values()))
    return gradients


def check_sparse_backward(
    case: SparseCase, arguments: Arguments | None = None
) -> tuple[Arguments, dict[str, Tensor]]:
    """Checks the backward pass on the reference's O and LSE. Returns its arguments and results."""
    arguments = arguments or case.arguments()
    reference = Reference(arguments)
    out = reference.out.detach().to(case.dtype)
    random = torch.Generator().manual_seed(case.seed + 1)
    added = {
        "out": out,
        "lse": reference.lse().to(torch.promote_types(case.dtype, torch.float32)),
        "grad_out": torch.randn(out.shape, generator=random).to(out),
    }
    arguments = {name: x for name, x in arguments.items() if name != "v_size"}
    arguments |= {name: placed(x, gaps=case.gaps) for name, x in added.items()}
    gradients = run_sparse_backward(arguments, gaps=case.gaps)
    assert_within(gradients, reference.gradients(out, added["grad_out"], arguments.get("sinks")))
    return arguments, gradients
