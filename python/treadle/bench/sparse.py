"""DeepSeek's sparse attention, with each query's keys drawn uniformly."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random

import torch
from torch import Tensor

import treadle
from treadle.bench.attention.speed import records_apply
from treadle.bench.contest import Entries, Outputs, not_a_peer, time_contenders
from treadle.bench.results import TREADLE, Result, Row
from treadle.bench.timing import Call, Schedule

# PyTorch gathers the rows of this many queries at a time.
_CHUNK = 64


def _in_float8(kv: Tensor) -> dict[str, Tensor]:
    runs = kv[:, :512].float().unflatten(1, (4, -1))
    scales = runs.abs().amax(-1) / 448
    narrow = runs.div_(scales[..., None]).flatten(1).to(torch.float8_e4m3fn)
    parts = {"kv": narrow, "kv_scales": scales, "kv_tail": kv[:, 512:]}
    as_bytes = [x.view(torch.uint8) for x in parts.values()]
    views = torch.cat(as_bytes, 1).split([x.shape[1] for x in as_bytes], 1)
    return {name: view.view(x.dtype) for (name, x), view in zip(parts.items(), views, strict=True)}


@dataclass(frozen=True)
class Work:
    tokens: int
    keys: int
    heads: int
    size: int
    slots: int
    # The backward pass alone.
    backward: bool = False
    dtype: torch.dtype = torch.bfloat16
    # FlashMLA's cache, whose rows are 512 columns of FP8, their four scales and the other columns.
    fp8: bool = False

    @property
    def name(self) -> str:
        shape = f"Sq{self.tokens} Skv{self.keys} H{self.heads} D{self.size} top{self.slots}"
        return f"DSA {shape}{' fp8' * self.fp8} {'bwd' if self.backward else 'fwd'}"

    @property
    def v_size(self) -> int:
        return min(self.size, 512)

    @property
    def flops(self) -> int:
        columns = 3 * self.size + 2 * self.v_size if self.backward else self.size + self.v_size
        return 2 * self.tokens * self.heads * self.slots * columns

    def inputs(self, device: str, seed: int) -> dict[str, Tensor]:
        generator = torch.Generator(device).manual_seed(seed)
        draw = partial(torch.randn, dtype=self.dtype, device=device, generator=generator)
        ranks = torch.rand(self.tokens, self.keys, device=device, generator=generator)
        inputs = {
            "q": draw(self.tokens, self.heads, self.size),
            "kv": draw(self.keys, self.size),
            "indices": ranks.topk(self.slots).indices.int(),
        }
        if self.backward:
            inputs["grad_out"] = draw(self.tokens, self.heads, self.v_size)
        if self.fp8:
            inputs |= _in_float8(inputs["kv"])
        return inputs

    def with_treadle(self, inputs: dict[str, Tensor]) -> Call:
        given = inputs["q"], inputs["kv"], inputs["indices"]
        if self.fp8:
            parts = {"kv_scales": inputs["kv_scales"], "kv_tail": inputs["kv_tail"]}
            return partial(treadle.sparse_attention, *given, **parts)
        if not self.backward:
            return partial(treadle.sparse_attention, *given)
        out, statistics = treadle.sparse_attention(*given, return_statistics=True)

        def call() -> Outputs:
            saved = out, statistics.lse, inputs["grad_out"]
            grad_q, grad_kv, _ = treadle.sparse_attention_backward(*given, *saved)
            return {"dQ": grad_q, "dKV": grad_kv}

        return call

    def in_float32(self, inputs: dict[str, Tensor]) -> Tensor | Outputs:
        kv, results = inputs["kv"].float().requires_grad_(self.backward), []
        if self.fp8:
            kv = kv.unflatten(1, (4, -1)).mul_(inputs["kv_scales"][..., None]).flatten(1)
            kv = torch.cat([kv, inputs["kv_tail"]], 1)
        for first in range(0, self.tokens, _CHUNK):
            chunk = slice(first, first + _CHUNK)
            q = inputs["q"][chunk].float().requires_grad_(self.backward)
            with torch.enable_grad():
                rows = kv[inputs["indices"][chunk]]
                out = (q @ rows.mT * self.size**-0.5).softmax(-1) @ rows[..., : self.v_size]
                if self.backward:
                    (out * inputs["grad_out"][chunk]).sum().backward()
            results.append(out if q.grad is None else q.grad)
        joined = torch.cat(results)
        return joined if kv.grad is None else {"dQ": joined, "dKV": kv.grad}


_LARGE = Work(4096, 32768, 128, 576, 2048)
_SMALL = Work(4096, 32768, 64, 512, 512)
# Two new tokens for each of 128 sequences, whose caches have 4096 rows each.
_DECODE = Work(256, 128 * 4096, 128, 576, 2048)
# Microseconds on an H100 SXM.
LISTED: dict[Work, dict[str, float]] = {
    _LARGE: {"flashmla": 3757},
    _SMALL: {"flashmla": 592},
    _DECODE: {},
    replace(_DECODE, fp8=True): {},
    replace(_LARGE, backward=True): {},
    replace(_SMALL, backward=True): {},
}


def random_work(seed: int) -> list[Work]:
    """Return eight shapes that nobody tuned for. Every other one is a backward pass."""
    random, works = Random(seed), []
    for index in range(8):
        tokens, keys = random.randint(500, 4000), random.randint(3000, 70000)
        heads, size = 16 * random.randint(1, 8), random.choice([512, 576])
        works.append(Work(tokens, keys, heads, size, random.randint(100, 2500), index % 2 == 1))
    return works


def entries(work: Work, peers: Sequence[str], inputs: dict[str, Tensor]) -> Entries:
    return {TREADLE: partial(work.with_treadle, inputs), **dict.fromkeys(peers, not_a_peer)}


def _row(work: Work, args: argparse.Namespace) -> Row:
    def fill(result: Result) -> None:
        result.flops = work.flops
        result.recorded = dict(LISTED.get(work, {})) if records_apply() else {}
        inputs = work.inputs("cuda", args.seed)
        contenders = entries(work, args.peers or [], inputs)
        reference = partial(work.in_float32, inputs)
        time_contenders(result, contenders, Schedule(args.rounds), "cuda", reference=reference)

    def warm_up() -> None:
        work.with_treadle(replace(work, tokens=256).inputs("cuda", args.seed))()

    return Row(work.name, fill, warm_up)


def listed_rows(args: argparse.Namespace) -> list[Row]:
    return [_row(work, args) for work in LISTED]


def random_rows(args: argparse.Namespace) -> list[Row]:
    return [_row(work, args) for work in random_work(args.seed)]
