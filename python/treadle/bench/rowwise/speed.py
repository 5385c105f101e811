"""The rows of both suites."""

import argparse
from functools import partial
from random import Random

from treadle.bench import floor
from treadle.bench.contest import Entries, not_a_peer, time_contenders
from treadle.bench.results import TREADLE, Result, Row
from treadle.bench.rowwise.work import AppendWork, MergeWork
from treadle.bench.timing import Call, Schedule

Work = AppendWork | MergeWork

APPENDS = (
    AppendWork(1, 1, q_heads=32),
    AppendWork(64, 1),
    AppendWork(64, 1, q_heads=32),
    AppendWork(256, 1, q_heads=32, fp8=True),
    AppendWork(4, 8192),
    AppendWork(4, 8192, fp8=True),
    AppendWork(2, 8192, q_heads=32),
)
MERGES = (
    MergeWork(2, 64, 1),
    MergeWork(8, 256, 1),
    MergeWork(2, 2, 8192),
    MergeWork(4, 1, 8192),
    MergeWork(16, 1, 2048),
)


def random_work(seed: int) -> tuple[list[AppendWork], list[MergeWork]]:
    """Return six shapes of each operation that nobody tuned for. Every other one is a prefill."""
    random, appends, merges = Random(seed), [], []
    for index in range(6):
        batch, rows = random.randint(1, 256), random.randint(1, 4)
        if index % 2:
            batch, rows = random.randint(1, 5), random.randrange(501, 4000, 2)
        kv_heads, size = random.choice([1, 2, 3, 5, 8, 12]), random.randrange(32, 257, 16)
        heads, page_size = kv_heads * random.randint(1, 4), random.choice([1, 7, 16, 256])
        q_heads, fp8 = random.choice([0, heads]), random.random() < 0.3
        appends.append(AppendWork(batch, rows, kv_heads, size, page_size, q_heads, fp8))
        merges.append(MergeWork(random.randint(2, 6), batch, rows, heads, size))
    return appends, merges


def entries(work: Work, args: argparse.Namespace, device: str) -> Entries:
    """Each contender draws the same inputs for itself, since an append writes to them."""
    ways = {TREADLE: work.with_treadle, "torch": work.with_pytorch}

    def set_up(name: str) -> Call:
        return partial(ways[name], **work.inputs(device, args.seed))

    names = [TREADLE, *(["torch"] if args.peers is None else args.peers)]
    return {name: partial(set_up, name) if name in ways else not_a_peer for name in names}


def _row(work: Work, args: argparse.Namespace) -> Row:
    def fill(result: Result) -> None:
        result.bytes, result.limits = work.bytes, floor.limits(args.rounds)
        time_contenders(
            result, entries(work, args, "cuda"), Schedule(args.rounds), "cuda",
            reference=lambda: work.with_pytorch(**work.inputs("cuda", args.seed)),
        )  # fmt: skip

    return Row(work.name, fill, lambda: work.with_treadle(**work.inputs("cuda", args.seed)))


def append_rows(args: argparse.Namespace) -> list[Row]:
    return [_row(work, args) for work in (*APPENDS, *random_work(args.seed)[0])]


def merge_rows(args: argparse.Namespace) -> list[Row]:
    return [_row(work, args) for work in (*MERGES, *random_work(args.seed)[1])]
