"""The suites of mask plans, block-sparse attention and HSTU."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor

import treadle
from treadle import MaskPlan
from treadle.bench import floor
from treadle.bench.attention import peers, speed, training
from treadle.bench.attention.work import Inputs, Work
from treadle.bench.contest import OUTPUT, Entries, named, relative_error, time_contenders
from treadle.bench.results import TREADLE, Result, Row
from treadle.bench.timing import Call, Schedule

BUILT_IN = "built-in"


def step(function: Callable[..., Tensor], inputs: Inputs) -> Call:
    """Return the forward pass, or with `grad_out` a training step."""
    return peers.set_up(lambda given: partial(function, **given), inputs)


def intervals_of(work: Work, device: str) -> Tensor:
    """Return the work's causal mask and documents as intervals, in one long row."""
    lengths = torch.tensor(work.documents or (work.length,))
    starts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
    return torch.stack([starts, torch.arange(work.length) + 1], -1).int().to(device)[None, None]


def as_plan(work: Work, inputs: Inputs) -> Call:
    """Return the call in which a plan says all that `causal` and the offsets say."""
    rows = {k: v for k, v in inputs.items() if k in ("q", "k", "v", "grad_out")}
    plan = MaskPlan.from_intervals(intervals_of(work, str(inputs["q"].device)), work.length)
    if not work.documents:
        return step(treadle.attention, rows | {"mask": plan})
    return step(lambda q, k, v: treadle.attention(q[None], k[None], v[None], mask=plan)[0], rows)


def plan_entries(
    work: Work, inputs: Inputs, named_peers: Sequence[str] | None, with_built_in: bool
) -> Entries:
    entries = peers.entries(inputs, named_peers, [])
    built_in = {BUILT_IN: entries[TREADLE]} if with_built_in else {}
    return {**entries, **built_in, TREADLE: partial(as_plan, work, inputs)}


def _plan_row(work: Work, args: argparse.Namespace, recorded: dict[str, float]) -> Row:
    def fill(result: Result) -> None:
        inputs = work.inputs("cuda", args.seed)
        result.flops, result.recorded = work.flops, recorded if speed.records_apply() else {}
        # With documents the peer is FlexAttention, and otherwise Treadle's own causal mask.
        entries = plan_entries(work, inputs, args.peers, not recorded)
        reference = step(treadle.attention, inputs)
        time_contenders(result, entries, Schedule(args.rounds), "cuda", reference=reference)

    return Row(f"{work.name} as a plan", fill, lambda: as_plan(work, work.inputs("cuda", 0))())


def _planning_row(work: Work, args: argparse.Namespace) -> Row:
    def set_up() -> Call:
        intervals = intervals_of(work, "cuda")
        return lambda: MaskPlan.from_intervals(intervals, work.length)._by_keys

    def fill(result: Result) -> None:
        time_contenders(result, {TREADLE: set_up}, Schedule(args.rounds), "cuda")

    return Row(f"planning {len(work.documents or ())} documents T{work.length}", fill, None)


def plan_rows(args: argparse.Namespace) -> list[Row]:
    rows = []
    for work, records in (speed.LISTED | training.LISTED).items():
        if work.causal and not work.window and work.length <= 16384:
            rows.append(_plan_row(work, args, {"flex": records["flex"]} if work.documents else {}))
    return [*rows, _planning_row(next(x for x in speed.LISTED if x.documents), args)]


@dataclass(frozen=True)
class Blocks:
    """Each block of queries in each head sees a share of the blocks of keys, drawn at random."""

    work: Work
    block: int
    density: float

    @property
    def name(self) -> str:
        return self.work.name.replace("full", f"blocks of {self.block}, {self.density:.0%} seen")

    @property
    def flops(self) -> int:
        return self.work.flops * self._slots // self._blocks

    @property
    def _blocks(self) -> int:
        return -(-self.work.length // self.block)

    @property
    def _slots(self) -> int:
        return max(round(self._blocks * self.density), 1)

    def lists(self, device: str, seed: int) -> Tensor:
        shape = (self.work.batch, self.work.heads, self._blocks, self._blocks)
        draws = torch.rand(
            shape, generator=torch.Generator(device).manual_seed(seed), device=device
        )
        return draws.topk(self._slots).indices.int()

    def call(self, device: str, seed: int) -> Call:
        """Planning is timed too, since the lists change with every call."""
        lists, length = self.lists(device, seed), self.work.length

        def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
            plan = MaskPlan.from_blocks(lists, length, length, block_size=self.block)
            return treadle.attention(q, k, v, mask=plan, **options)

        return step(attend, self.work.inputs(device, seed))

    def first_rows(self, device: str, seed: int) -> Tensor:
        """Return what the first block of queries owes, from PyTorch."""
        q, k, v = (self.work.inputs(device, seed)[x].transpose(1, 2) for x in "qkv")
        owner = torch.arange(self.work.length, device=device) // self.block
        visible = (self.lists(device, seed)[:, :, :1, :, None] == owner).any(-2)
        attend = torch.nn.functional.scaled_dot_product_attention
        out: Tensor = attend(q[:, :, : self.block], k, v, visible, enable_gqa=True)
        return out.transpose(1, 2)


@dataclass(frozen=True)
class Hstu:
    """Packed and causal. `work.documents` are the lengths of the keys."""

    work: Work
    one_query: bool = False

    @property
    def name(self) -> str:
        return f"HSTU {'one query ' * self.one_query}{self.work.name}"

    @property
    def flops(self) -> int:
        return self.work.flops

    def inputs(self, device: str, seed: int) -> Inputs:
        inputs, lengths = self.work.inputs(device, seed), self.work.documents or ()
        inputs |= {"divisor": max(lengths), "max_q_length": max(lengths)}
        if self.one_query:
            offsets = torch.arange(len(lengths) + 1, dtype=torch.int32, device=device)
            inputs |= {"q": inputs["q"][: len(lengths)], "q_offsets": offsets, "max_q_length": 1}
        return inputs

    def call(self, device: str, seed: int) -> Call:
        return step(treadle.hstu_attention, self.inputs(device, seed))

    def first_rows(self, device: str, seed: int) -> Tensor:
        """Return what the first queries owe, from PyTorch."""
        inputs, keys = self.inputs(device, seed), (self.work.documents or (0,))[0]
        queries = 1 if self.one_query else min(keys, 256)
        q, (k, v) = inputs["q"][:queries].float(), (inputs[x][:keys].float() for x in "kv")
        scores = torch.einsum("ihd,jhd->hij", q, k) * self.work.size**-0.5
        weights = torch.nn.functional.silu(scores).tril(keys if self.one_query else 0)
        return torch.einsum("hij,jhd->ihd", weights, v) / float(inputs["divisor"])


def time_and_check(
    result: Result, case: Blocks | Hstu, schedule: Schedule, device: str, seed: int
) -> None:
    """No peer runs, and a whole reference would not fit, so the first rows are checked."""
    call = case.call(device, seed)
    time_contenders(result, {TREADLE: lambda: call}, schedule, device)
    wanted = case.first_rows(device, seed)
    out = named(call())[OUTPUT][tuple(map(slice, wanted.shape))]
    error = result.differences["the reference"] = relative_error(out, wanted)
    if not error <= 2 * torch.finfo(out.dtype).eps:
        result.error = f"the first rows differ from PyTorch's by {error:.1e} in the L2 norm"


def _row(case: Blocks | Hstu, args: argparse.Namespace, published: float | None = None) -> Row:
    """`published` is a peer's TFLOPS."""

    def fill(result: Result) -> None:
        if isinstance(case, Hstu) and case.one_query:
            result.bytes = 4 * case.work.length * case.work.heads * case.work.size
            result.limits = floor.limits(args.rounds)
        else:
            result.flops = case.flops
        if published and speed.records_apply():
            result.recorded = {"published": case.flops / published / 1e6}
        time_and_check(result, case, Schedule(args.rounds), "cuda", args.seed)

    return Row(case.name, fill, lambda: case.call("cuda", 0)())


def block_rows(args: argparse.Namespace) -> list[Row]:
    works = [Work(1, 40960, 16, 16, 128, backward=x) for x in (False, True)]
    return [_row(Blocks(work, block, 0.1), args) for block in (64, 128) for work in works]


def _packed(lengths: Sequence[int], heads: int, size: int, backward: bool = False) -> Work:
    shape = (1, sum(lengths), heads, heads, size)
    return Work(*shape, causal=True, documents=tuple(lengths), backward=backward)


# TFLOPS forward and backward, as published for NVIDIA's kernels on an H100. The batch is ours.
_HSTU_RATES = {64: (483, 426), 128: (571, 490), 256: (651, 391)}


def hstu_rows(args: argparse.Namespace) -> list[Row]:
    rows = []
    for size, (forward, backward) in _HSTU_RATES.items():
        for trains, rate in ((False, forward), (True, 3.5 / (1 / forward + 2.5 / backward))):
            rows.append(_row(Hstu(_packed([16384] * 4, 4, size, trains)), args, rate))
    decodes = [Hstu(_packed([2048] * 256, 4, size), one_query=True) for size in (32, 64, 128, 256)]
    return rows + [_row(case, args) for case in decodes]


def random_cases(seed: int) -> list[Work | Blocks | Hstu]:
    """Return four shapes of each kind that nobody tuned for. Every other one trains."""
    random = Random(seed)
    cases: list[Work | Blocks | Hstu] = []
    for index in range(4):
        trains, size = index % 2 == 1, random.choice([64, 128, 128, 256])
        lengths = [round(2 ** random.uniform(5, 13)) for _ in range(random.randint(8, 24))]
        heads = random.choice([3, 4, 8, 12])
        documents = _packed(lengths, heads, size, trains)
        cases.append(replace(documents, heads=heads * random.choice([1, 2, 4])))
        dense = Work(1, random.randint(8000, 50000), heads, heads, min(size, 128), backward=trains)
        cases.append(Blocks(dense, (64, 128)[index // 2], random.uniform(0.05, 0.3)))
        cases.append(Hstu(_packed(lengths * 4, heads, size, trains), one_query=index == 2))
    return cases


def random_rows(args: argparse.Namespace) -> list[Row]:
    cases = random_cases(args.seed)
    return [_plan_row(x, args, {}) if isinstance(x, Work) else _row(x, args) for x in cases]
