"""The delta rules, against flash-linear-attention (FLA) or its recorded times."""

import argparse
import importlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import treadle
from treadle.bench import floor
from treadle.bench.attention.speed import records_apply
from treadle.bench.contest import (
    Entries,
    Outputs,
    RefusedError,
    admit,
    differentiated,
    not_a_peer,
    relative_error,
)
from treadle.bench.results import TREADLE, Result, Row
from treadle.bench.timing import Call, Schedule, make_timer, race

GDN, KDA, GDN2, GDP = "GDN", "KDA", "GDN-2", "GDP"
_FLA_NAMES = {GDN: "gated_delta_rule", KDA: "kda", GDN2: "gdn2", GDP: "gated_delta_product"}
_GATES = ("grad_beta", "grad_decay", "grad_write", "grad_a_log", "grad_dt_bias")

# By the names of `treadle.delta_rule`, and grad_out for a training step.
Inputs = dict[str, Tensor]


def error_limit(name: str) -> float:
    """The relative L2 error that a result may have against the exact recurrence."""
    return 0.02 if name in _GATES else 0.012 if name.startswith("grad_") else 0.006


def recurrence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    decay: Tensor,
    initial_state: Tensor,
    write: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output and the final state, token by token. It normalises q and k."""
    updates, group = k.shape[1] // q.shape[1], v.shape[2] // q.shape[2]
    q, k = (x * (x.square().sum(3, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(group, 2) for x in (q, k))
    write = beta if write is None else write
    beta, write, decay = (x if x.dim() == 4 else x[..., None] for x in (beta, write, decay))
    rows = (k[..., None], (beta * k)[..., None, :], (write * v)[..., None, :])
    steps = zip(*(x.unbind(1) for x in rows), strict=True)
    state, outputs = initial_state, []
    for query, kept in zip(
        q[..., None, :].unbind(1), decay.exp()[..., None].unbind(1), strict=True
    ):
        state = kept * state
        for key, erased, written in islice(steps, updates):
            state = torch.addcmul(state, key, written - erased @ state)
        outputs.append(query @ state)
    return torch.cat(outputs, 2).transpose(1, 2) * q.shape[3] ** -0.5, state


@dataclass(frozen=True)
class Work:
    """Q and K are normalised in the kernel. One token is a decode step, which has a state."""

    kind: str
    batch: int
    tokens: int
    heads: int
    size: int = 128
    backward: bool = False
    # Value heads for each head of Q and K.
    group: int = 1
    transposed: bool = False

    @property
    def updates(self) -> int:
        return 2 if self.kind == GDP else 1

    @property
    def name(self) -> str:
        heads = f"H{self.heads}" + f"/{self.heads // self.group}" * (self.group > 1)
        step = "decode" if self.tokens == 1 else "fwd+bwd" if self.backward else "fwd"
        order = " transposed" * self.transposed
        return f"{self.kind} B{self.batch} S{self.tokens} {heads} D{self.size} {step}{order}"

    @property
    def bytes(self) -> int:
        """A training step reads its inputs twice, and writes their gradients."""
        inputs = self.inputs("meta", 0)
        given = sum(x.nbytes for name, x in inputs.items() if name != "grad_out")
        out = inputs["v"].nbytes // self.updates
        state = inputs["initial_state"].nbytes if self.tokens == 1 else 0
        return int(3 * given + 2 * out if self.backward else given + out + state)

    def inputs(self, device: str, seed: int) -> Inputs:
        generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)

        def draw(rows: int, *rest: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
            return torch.randn(
                self.batch, rows, *rest, dtype=dtype, device=device, generator=generator
            )

        rows, size = self.tokens * self.updates, self.size
        channels = [size] * (self.kind in (KDA, GDN2))
        logits = draw(self.tokens, self.heads, *channels, dtype=torch.float32)
        inputs = {
            "q": draw(self.tokens, self.heads // self.group, size),
            "k": draw(rows, self.heads // self.group, size),
            "v": draw(rows, self.heads, size),
            "decay": functional.logsigmoid(logits.add_(3)),
            "beta": draw(rows, self.heads, *[size] * (self.kind == GDN2)).sigmoid_(),
        }
        if self.kind == GDN2:
            inputs["write"] = draw(rows, self.heads, size).sigmoid_()
        if self.tokens == 1:
            inputs["initial_state"] = draw(self.heads, size, size, dtype=torch.float32)
        if self.backward:
            inputs["grad_out"] = draw(self.tokens, self.heads, size)
        return inputs

    def with_treadle(self, inputs: Inputs, engine: str | None = None) -> Call:
        function = partial(
            treadle.delta_rule, updates_per_token=self.updates, normalize_qk=True, engine=engine,
            update_state=self.tokens == 1, transposed_states=self.transposed,
        )  # fmt: skip
        return differentiated(function, inputs)

    def with_fla(self, inputs: Inputs) -> Call:
        name, options = _FLA_NAMES[self.kind], dict[str, Any](use_qk_l2norm_in_kernel=True)
        prefix = "fused_recurrent" if self.tokens == 1 else "chunk"
        function = getattr(importlib.import_module(f"fla.ops.{name}"), f"{prefix}_{name}")
        if function.__module__.startswith("treadle."):
            raise RefusedError("the package named fla is treadle.fla")
        if self.tokens == 1:
            options |= {"output_final_state": True, "state_v_first": self.transposed}
        if self.kind == GDP:
            options["num_householder"] = self.updates
        names = {"decay": "g", "write": "w", "beta": "b" if self.kind == GDN2 else "beta"}

        def forward(**given: Tensor) -> Any:
            return function(**{names.get(a, a): b for a, b in given.items()}, **options)[0]

        return differentiated(forward, inputs)

    def with_pytorch(self, inputs: Inputs) -> Call:
        if self.tokens > 1:
            raise RefusedError("is a peer for decode only")

        def decode(**given: Tensor) -> Tensor:
            state = given.pop("initial_state")
            wide = {name: x.float() for name, x in given.items()}
            return recurrence(**wide, initial_state=state.mT if self.transposed else state)[
                0
            ].bfloat16()

        return differentiated(decode, inputs)


# FLA's microseconds on an H100 SXM.
LISTED: dict[Work, float] = {
    Work(GDN, 4, 8192, 32): 2422,
    Work(GDN, 4, 8192, 32, backward=True): 8692,
    Work(GDN, 1, 32768, 8): 1089,
    Work(GDN, 1, 32768, 8, backward=True): 4011,
    Work(KDA, 4, 8192, 32): 4580,
    Work(KDA, 4, 8192, 32, backward=True): 21964,
    Work(KDA, 1, 32768, 8): 1765,
    Work(KDA, 1, 32768, 8, backward=True): 7236,
}
_VARIANTS = [
    Work(kind, 4, 8192, 32, backward=backward)
    for backward in (False, True)
    for kind in (KDA, GDN2, GDN, GDP)
]
_DECODES = (
    Work(GDN, 256, 1, 32, group=2),
    Work(GDN, 256, 1, 32, group=2, transposed=True),
    Work(KDA, 256, 1, 32),
    Work(GDN2, 256, 1, 32),
    Work(GDP, 256, 1, 32),
    Work(GDN, 1, 1, 32, group=2),
)


def random_work(seed: int) -> list[Work]:
    """Return twelve shapes that nobody tuned for: a forward pass, a step and a decode of each."""
    random, works = Random(seed), []
    for index in range(12):
        kind, size = list(_FLA_NAMES)[index // 3], random.choice([32, 64, 96, 128, 128, 192, 256])
        group = random.choice([1, 2]) if kind in (GDN, KDA) else 1
        heads, tokens = group * random.randint(2, 12), round(2 ** random.uniform(8, 14)) | 1
        batch = max(round(2 ** random.uniform(17, 19) / (tokens * heads)), 1)
        if index % 3 == 2:
            batch, tokens = random.randint(32, 400), 1
        works.append(Work(kind, batch, tokens, heads, size, index % 3 == 1, group))
    return works


def compare(result: Result, ours: Outputs, peer: str, theirs: Outputs) -> None:
    """Allow each of the two its relative L2 error against the exact recurrence."""
    for name, value in ours.items():
        error = relative_error(value, theirs[name])
        result.differences[peer] = max(error, result.differences.get(peer, 0))
        if not error <= 2 * error_limit(name):
            result.error = f"{name} differs from {peer}'s by {error:.1e} in the L2 norm"


def contest(result: Result, work: Work, args: argparse.Namespace, device: str) -> None:
    """Check the contenders on a first call, since decoding changes the state, and time them."""
    inputs = work.inputs(device, args.seed)
    ours = partial(work.with_treadle, engine=args.engine or None)
    ways: dict[str, Any] = {TREADLE: ours, "fla": work.with_fla, "torch": work.with_pytorch}
    peers = ["fla"] if args.peers is None else args.peers
    entries: Entries = {x: partial(ways.get(x, not_a_peer), inputs) for x in [*peers, TREADLE]}
    if work.tokens == 1:
        reference = work.with_pytorch(inputs)()
    else:
        reference = work.with_treadle(inputs, device)()
    outputs = admit(result, entries, lambda call: call())
    found = outputs.pop(TREADLE)
    for peer, theirs in (outputs | {"the recurrence": reference}).items():
        compare(result, found, peer, theirs)
    entries = {name: set_up for name, set_up in entries.items() if name not in result.refused}
    timers = admit(result, entries, lambda call: make_timer(call, device))
    result.measured = race(timers, Schedule(args.rounds))


def _row(work: Work, args: argparse.Namespace) -> Row:
    def fill(result: Result) -> None:
        result.bytes, result.limits = work.bytes, floor.limits(args.rounds)
        result.recorded = {"fla": LISTED[work]} if work in LISTED and records_apply() else {}
        contest(result, work, args, "cuda")

    def warm_up() -> None:
        brief = replace(work, batch=1, tokens=min(work.tokens, 256))
        for engine in dict.fromkeys([args.engine or None, "cuda"]):
            brief.with_treadle(brief.inputs("cuda", args.seed), engine)()

    return Row(work.name, fill, warm_up)


def listed_rows(args: argparse.Namespace) -> list[Row]:
    return [_row(work, args) for work in LISTED]


def variant_rows(args: argparse.Namespace) -> list[Row]:
    return [_row(work, args) for work in _VARIANTS]


def decode_rows(args: argparse.Namespace) -> list[Row]:
    return [_row(work, args) for work in _DECODES]


def random_rows(args: argparse.Namespace) -> list[Row]:
    return [_row(work, args) for work in random_work(args.seed)]


def variant_costs(results: Sequence[Result]) -> list[str]:
    times = {x.name: x.measured[TREADLE] for x in results if TREADLE in x.measured}
    return [
        f"{work.name}: {times[work.name] / times[base.name]:.2f} times {base.kind}'s time"
        for base, work in zip(_VARIANTS[::2], _VARIANTS[1::2], strict=True)
        if work.name in times and base.name in times
    ]
