"""The forward suites of heads above 256, and of decoding with latent attention (MLA)."""

import argparse
from dataclasses import replace
from random import Random

from treadle.bench import floor
from treadle.bench.attention import decode, speed, training
from treadle.bench.attention.cache_work import CacheWork
from treadle.bench.attention.work import Work
from treadle.bench.results import Result, Row

_FEW_HEADS = CacheWork((4096,) * 64, heads=16, kv_heads=1, size=576, latent=512, page_size=64)
_MANY_HEADS = replace(_FEW_HEADS, heads=128)
# Recorded like the times in `decode.LISTED`.
LATENT: dict[CacheWork, dict[str, float]] = {
    _FEW_HEADS: {"flashmla": 121},
    _MANY_HEADS: {"flashmla": 139},
    replace(_FEW_HEADS, fp8=True): {},
    replace(_MANY_HEADS, queries=2): {},
}


def listed_rows(args: argparse.Namespace) -> list[Row]:
    listed = Work(1, 8192, 8, 8, 512, causal=True)
    recorded = {"torch": 5046.0} if speed.records_apply() else None
    return [
        speed.timed_row(listed, args, ["torch"], recorded=recorded),
        speed.timed_row(replace(listed, size=264), args, ["torch"]),
    ]


def random_rows(args: argparse.Namespace) -> list[Row]:
    works = training.wide_work(args.seed)
    return [speed.timed_row(replace(work, backward=False), args, ["torch"]) for work in works]


def _latent_row(work: CacheWork, args: argparse.Namespace) -> Row:
    def fill(result: Result) -> None:
        result.recorded = dict(LATENT.get(work, {})) if speed.records_apply() else {}
        if work == _FEW_HEADS:
            # Memory bounds this row, and arithmetic the other.
            result.expected_drift = decode.RECORDED_CEILING / floor.limits(args.rounds).ceiling
        decode.time_work(work, args, [], result)

    return Row(work.name, fill, work.warm_up)


def latent_rows(args: argparse.Namespace) -> list[Row]:
    return [_latent_row(work, args) for work in LATENT]


def random_latent_work(seed: int) -> list[CacheWork]:
    """Return eight batches of unequal lengths that nobody tuned for."""
    random, works = Random(seed), []
    for _ in range(8):
        longest, batch = round(2 ** random.uniform(9, 14)), round(2 ** random.uniform(0, 6))
        work = replace(
            _FEW_HEADS,
            lengths=tuple(random.randint(longest // 4, longest) for _ in range(batch)),
            heads=random.choice([16, 20, 32, 64, 96, 128]),
            queries=random.randint(1, 4),
            page_size=random.choice([1, 16, 64, 128]),
        )
        works.append(work)
    return works


def random_latent_rows(args: argparse.Namespace) -> list[Row]:
    return [_latent_row(work, args) for work in random_latent_work(args.seed)]
