"""The suites of what each way to keep a KV cache costs, against Treadle's plainest way."""

import argparse
import functools
from collections.abc import Callable
from dataclasses import replace
from random import Random

import torch

import treadle
from treadle.bench import floor
from treadle.bench.attention import decode
from treadle.bench.attention.cache_work import FP8, CacheWork
from treadle.bench.attention.work import Inputs
from treadle.bench.contest import Entries, time_contenders
from treadle.bench.results import TREADLE, Result, Row
from treadle.bench.timing import Call, Schedule

# Sets up the call that a piece of work is compared with, given the device and the seed.
Baseline = Callable[[CacheWork, str, int], Call]

_LONG = CacheWork((32768,), capacity=131072)
_PREFILL = CacheWork((8192,) * 2, queries=8192)
_CHUNK = CacheWork((16384,) * 4, queries=1024)
_SKEWED = CacheWork((65536,) + (512,) * 63, page_size=16)
_MIXED = CacheWork((8192,) * 2 + (4096,) * 62, queries=(1024,) * 2 + (1,) * 62, page_size=16)


def _call(inputs: Inputs) -> Call:
    return functools.partial(treadle.attention, **inputs)


def _dense(work: CacheWork, device: str, seed: int) -> Call:
    return _call(replace(work, page_size=None, hnd=False).inputs(device, seed))


def _bf16(work: CacheWork, device: str, seed: int) -> Call:
    inputs = replace(work, fp8=False).inputs(device, seed)
    return _call(inputs | {name: inputs[name].to(FP8).to(torch.bfloat16) for name in "kv"})


def _plain(work: CacheWork, device: str, seed: int) -> Call:
    return (_bf16 if work.fp8 else _dense)(replace(work, page_size=None), device, seed)


def _default(work: CacheWork, device: str, seed: int) -> Call:
    return _call(replace(work, batch_invariant=False).inputs(device, seed))


def _apart(work: CacheWork, device: str, seed: int) -> Call:
    """One call for the prompts, which come first in a paged batch, and one for the decoding."""
    inputs = work.inputs(device, seed)
    count = work.q_lengths.index(1)
    q, tokens = inputs["q"], sum(work.q_lengths[:count])
    out = torch.empty_like(q)
    prompts = inputs | {"q": q[:tokens], "out": out[:tokens]}
    prompts["q_offsets"] = inputs["q_offsets"][: count + 1]
    decoding = {name: inputs[name] for name in ("k", "v", "causal")}
    decoding |= {"q": q[tokens:, None], "out": out[tokens:, None]}
    for name in ("kv_lengths", "page_table"):
        prompts[name], decoding[name] = inputs[name][:count], inputs[name][count:].clone()

    def call() -> torch.Tensor:
        treadle.attention(**prompts)
        treadle.attention(**decoding)
        return out

    return call


BASELINES: dict[str, Baseline] = {
    "dense": _dense,
    "bf16": _bf16,
    "plain": _plain,
    "default": _default,
    "apart": _apart,
}


def _paged(plain: CacheWork, *others: CacheWork) -> list[CacheWork]:
    return [
        *(replace(work, page_size=16) for work in (plain, *others)),
        replace(plain, page_size=16, hnd=True),
        replace(plain, page_size=1),
        replace(plain, page_size=256),
    ]


def comparisons() -> list[tuple[CacheWork, str]]:
    """Return each piece of work with the name of its baseline."""
    many, small = CacheWork((512,) * 256), CacheWork((3000,) * 16, 64, 8, 64)
    paged = _paged(decode.LARGE, _LONG, many, small)
    paged += _paged(_PREFILL, _CHUNK, replace(small, queries=512))
    fp8 = (decode.LARGE, replace(decode.LARGE, page_size=16), _PREFILL)
    invariant = (decode.LARGE, _LONG, CacheWork((1024,), capacity=8192), _CHUNK)
    return [
        *((work, "dense") for work in paged),
        *((replace(work, fp8=True), "bf16") for work in fp8),
        *((replace(work, batch_invariant=True), "default") for work in invariant),
        (_MIXED, "apart"),
    ]


def entries(work: CacheWork, baseline: str, device: str, seed: int) -> Entries:
    return {
        TREADLE: lambda: _call(work.inputs(device, seed)),
        baseline: functools.partial(BASELINES[baseline], work, device, seed),
    }


def _compared_row(work: CacheWork, baseline: str, args: argparse.Namespace) -> Row:
    contenders = entries(work, baseline, "cuda", args.seed)

    def fill(result: Result) -> None:
        if work.queries == 1:
            result.bytes, result.limits = work.bytes, floor.limits(args.rounds)
        else:
            result.flops = work.flops
        time_contenders(result, contenders, Schedule(args.rounds), "cuda")
        # The baseline is Treadle too, so its refusal is a failure.
        result.error = result.refused.get(baseline, result.error)

    def warm_up() -> None:
        for set_up in contenders.values():
            set_up()()

    kind = "decode" if work.queries == 1 else "mixed" if 1 in work.q_lengths else "prefill"
    return Row(f"{kind} {work.name}", fill, warm_up)


def rows(args: argparse.Namespace) -> list[Row]:
    skewed = functools.partial(decode.time_work, _SKEWED, args, [])
    return [
        *(_compared_row(work, baseline, args) for work, baseline in comparisons()),
        Row(f"decode {_SKEWED.name}", skewed, _SKEWED.warm_up),
    ]


def random_prefill_work(seed: int) -> list[CacheWork]:
    """Return steps of a server: a few chunks of prompts, and in every other, decoding too."""
    random, works = Random(seed), []
    for index in range(12):
        queries = [round(2 ** random.uniform(6, 11)) for _ in range(random.randint(1, 4))]
        lengths = [count + round(2 ** random.uniform(11, 15)) for count in queries]
        for _ in range(random.randint(8, 40) if index % 2 else 0):
            queries.append(1)
            lengths.append(round(2 ** random.uniform(8, 12)))
        kv_heads, group = random.choice([2, 4, 8]), random.choice([1, 4, 4, 7, 8])
        size, fp8 = (64, 128, 256)[index % 3], index % 4 >= 2
        work = CacheWork(tuple(lengths), kv_heads * group, kv_heads, size, queries=tuple(queries))
        page_size = random.choice([1, 16] if fp8 else [1, 1, 4])
        works.append(replace(work, page_size=page_size, fp8=fp8))
    return works


def prefill_rows(args: argparse.Namespace) -> list[Row]:
    chunks = [CacheWork((16384,) * 4, queries=count) for count in (64, 256, 2048)]
    others = [replace(_CHUNK, heads=64, size=64), replace(_CHUNK, heads=16, kv_heads=4, size=256)]
    listed = [
        replace(work, page_size=16 if fp8 else 1, fp8=fp8)
        for fp8 in (False, True)
        for work in (_PREFILL, *chunks, *others)
    ]
    return [_compared_row(work, "plain", args) for work in listed + random_prefill_work(args.seed)]
