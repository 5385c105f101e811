"""The suites of a training step: its time, the cost of determinism, and its memory."""

import argparse
import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random

import torch

from treadle.bench.attention import peers, speed
from treadle.bench.attention.work import Work
from treadle.bench.contest import admit, measure_memory, time_contenders
from treadle.bench.results import TREADLE, Result, Row
from treadle.bench.timing import Call, Schedule

_REPEATS = 50
_DRAWS = 6

# Recorded like the times in `speed.LISTED`, on the same shapes in the same order.
_RECORDS: list[dict[str, float]] = [
    {"fa3": 1548, "cudnn": 1542, "fa2": 2348},
    {"fa3": 6137, "cudnn": 6982, "fa2": 12738},
    {"fa3": 49218, "cudnn": 54715, "fa2": 91782},
    {"fa3": 5786, "cudnn": 6390, "fa2": 12090},
    {"fa3": 403, "cudnn": 449, "fa2": 582},
    {"fa3": 7088, "cudnn": 9001, "fa2": 14018},
    {"fa3": 1314},
    {"fa3": 2592, "cudnn": 2684},
    {"fa3": 7329, "cudnn": 8430, "fa2": 14627},
    {"fa3": 3234, "flex": 5566},
]
LISTED = {replace(x, backward=True): y for x, y in zip(speed.LISTED, _RECORDS, strict=True)}

_PLAIN = Work(4, 2048, 16, 16, 128, bhsd=True)
FEATURES: dict[Work, dict[str, float]] = {
    replace(_PLAIN, bias=True): {"cudnn": 500},
    replace(_PLAIN, bias=True, backward=True): {"cudnn": 1779},
    replace(_PLAIN, dropout=0.1): {"cudnn": 486},
    replace(_PLAIN, dropout=0.1, backward=True): {"cudnn": 1386},
}


def listed_rows(args: argparse.Namespace) -> list[Row]:
    return speed.recorded_rows(LISTED, args)


def feature_rows(args: argparse.Namespace) -> list[Row]:
    return speed.recorded_rows(FEATURES, args)


def random_work(seed: int, served: Callable[[Work], bool]) -> list[Work]:
    """Return steps on the forward pass's random shapes, drawing again those that are not served."""
    draws = (speed.random_work(seed + 1000 * draw) for draw in range(_DRAWS))
    choices = ([replace(x, backward=True) for x in row] for row in zip(*draws, strict=True))
    return [next(filter(served, works), works[0]) for works in choices]


def random_rows(args: argparse.Namespace) -> list[Row]:
    usual = [speed.random_peer(args)]

    def cudnn_serves(work: Work) -> bool:
        if "cudnn" not in (usual if args.peers is None else args.peers):
            return True
        # cuDNN keeps the plans that it makes here, so the timed row does not pay for them again.
        entry = peers.entries(work.inputs("cuda", args.seed), ["cudnn"], [])["cudnn"]
        return bool(admit(Result(work.name), {"cudnn": entry}, lambda call: call()))

    return [speed.timed_row(x, args, usual) for x in random_work(args.seed, cudnn_serves)]


def wide_work(seed: int) -> list[Work]:
    """Return eight steps with heads above 256 that nobody tuned for. Every other one is causal."""
    random, works = Random(seed), []
    for index in range(8):
        length = round(2 ** random.uniform(9, 13.5)) | 1
        kv_heads, group = random.choice([1, 2, 3, 8]), random.choice([1, 2, 4, 7])
        heads, size = kv_heads * group, random.randrange(264, 513, 8)
        batch = max(round(2 ** random.uniform(15, 17) / (length * heads)), 1)
        work = Work(batch, length, heads, kv_heads, size, causal=index % 2 == 0)
        works.append(replace(work, backward=True))
    return works


def wide_rows(args: argparse.Namespace) -> list[Row]:
    listed = Work(1, 8192, 8, 8, 512, causal=True, backward=True)
    recorded = {"torch": 53589.0} if speed.records_apply() else None
    return [
        speed.timed_row(listed, args, ["torch"], recorded=recorded),
        speed.timed_row(replace(listed, size=264), args, ["torch"]),
    ]


def wide_random_rows(args: argparse.Namespace) -> list[Row]:
    return [speed.timed_row(work, args, ["torch"]) for work in wide_work(args.seed)]


def varying(step: Call) -> list[str]:
    """Name the results of a step that are not the same in every run."""
    first = step()
    runs = (step() for _ in range(_REPEATS - 1))
    return sorted({x for run in runs for x in first if not torch.equal(run[x], first[x])})


def _time_determinism(args: argparse.Namespace, work: Work, result: Result) -> None:
    inputs = work.inputs("cuda", args.seed)
    entries = {
        name: peers.entries(inputs | {"deterministic": name == TREADLE}, [], [])[TREADLE]
        for name in (TREADLE, "default")
    }
    result.flops = work.flops
    time_contenders(result, entries, Schedule(args.rounds), "cuda")
    if names := varying(entries[TREADLE]()):
        result.error = f"{', '.join(names)} changed within {_REPEATS} runs"


def deterministic_rows(args: argparse.Namespace) -> list[Row]:
    def warm_up(work: Work) -> None:
        work.warm_up(deterministic=True)
        work.warm_up()

    bind = functools.partial
    return [Row(x.name, bind(_time_determinism, args, x), bind(warm_up, x)) for x in LISTED]


def slowdown(results: Sequence[Result]) -> list[str]:
    rows = [(1 / x.ratio - 1, x.name) for x in results if x.ratio and x.error is None]
    if not rows:
        return []
    mean, (worst, name) = statistics.mean(extra for extra, _ in rows), max(rows)
    return [
        f"slowdown: mean {mean:.1%}, worst {worst:.1%} ({name}); "
        f"{len(rows)} rows gave the same bits {_REPEATS} times"
    ]


def memory_rows(args: argparse.Namespace) -> list[Row]:
    def fill(work: Work, result: Result) -> None:
        usual = ["varlen" if work.window or work.documents else "fa2"]
        measure_memory(result, peers.entries(work.inputs("cuda", args.seed), args.peers, usual))

    return [Row(work.name, functools.partial(fill, work), work.warm_up) for work in LISTED]
