"""The shapes and options at which attention graphs are timed."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import Literal

import torch

from treadle.bench.frontend.attention import Sdpa
from treadle.bench.frontend.program import row
from treadle.bench.results import Row

LISTED = (
    # Text encoders: padded with dropout, packed, with a mask as a bias, and with a learnt bias.
    Sdpa(32, 512, 512, 16, 16, 64, batching="padded", dropout=0.1, dtype=torch.float16),
    Sdpa(256, 128, 128, 12, 12, 64, batching="ragged"),
    Sdpa(64, 384, 384, 12, 12, 64, bias="bk"),
    Sdpa(16, 512, 512, 16, 16, 64, order="bhsd", bias="hqk", dbias=True),
    # Graphs, each with a learnt bias of its own.
    Sdpa(16, 768, 768, 16, 16, 64, order="bhsd", bias="bhqk", dbias=True),
    # Images: patches, windows with a bias, and latents on a prompt.
    Sdpa(256, 197, 197, 12, 12, 64),
    Sdpa(64, 257, 257, 16, 16, 80),
    Sdpa(2048, 64, 64, 4, 4, 32, order="bhsd", bias="hqk"),
    Sdpa(4096, 49, 49, 3, 3, 32, order="bhsd"),
    Sdpa(8, 4096, 77, 10, 10, 64, dtype=torch.float16),
    Sdpa(4, 4096, 4096, 8, 8, 40, dtype=torch.float16),
    # Video, along time.
    Sdpa(2048, 16, 16, 8, 8, 64),
    # Proteins' pairs.
    Sdpa(256, 256, 256, 4, 4, 32, order="bhsd", bias="hqk", dbias=True),
    # Language models in training.
    Sdpa(4, 2048, 2048, 32, 32, 128, order="sbhd", causal=True, dropout=0.1),
    Sdpa(8, 4096, 4096, 32, 8, 128, causal=True, batching="ragged"),
    Sdpa(2, 4096, 4096, 32, 8, 128, causal=True, deterministic=True),
    Sdpa(4, 2048, 2048, 16, 16, 128, causal=True, alibi=True),
    Sdpa(2, 4096, 4096, 64, 8, 64, causal=True, window=128, sinks=True),
    Sdpa(2, 4096, 4096, 8, 4, 256, causal=True, softcap=50),
    # Serving: prompts, chunks of them and single tokens.
    Sdpa(8, 2048, 2048, 32, 8, 128, causal=True, batching="paged", page=16),
    Sdpa(16, 256, 8192, 32, 8, 128, causal=True, batching="paged", page=64),
    Sdpa(64, 1, 4096, 32, 8, 128, batching="paged", page=16),
    Sdpa(16, 1, 1500, 20, 20, 64, order="bhsd", dtype=torch.float16),
)


def _random_shape(random: Random) -> Sdpa:
    keys = round(2 ** random.uniform(5, 12.5))
    queries = random.choice([keys, keys, round(keys ** random.uniform(0.3, 1))])
    kv_heads, group = random.choice([1, 2, 3, 4, 8, 12]), random.choice([1, 1, 2, 4, 7])
    batch = round(2 ** random.uniform(15, 19) / (keys * kv_heads * group))
    size = random.choice([32, 48, 64, 64, 72, 96, 128, 128, 128])
    return Sdpa(max(batch, 1), queries, keys, kv_heads * group, kv_heads, size)


def random_work(seed: int) -> list[Sdpa]:
    """Return each of the sets of options on two shapes that nobody tuned for."""
    random, works = Random(seed), []
    for _ in range(2):
        square = [_random_shape(random) for _ in range(2)]
        square = [replace(work, queries=work.keys, causal=True) for work in square]
        works += [
            replace(_random_shape(random), order=random.choice(["bhsd", "sbhd"])),
            replace(_random_shape(random), batching="padded", causal=random.random() < 0.5),
            replace(_random_shape(random), batching="ragged", causal=random.random() < 0.5),
            replace(_random_shape(random), batching="paged", page=2 ** random.randrange(8)),
            replace(_random_shape(random), bias=random.choice(["hqk", "bqk", "bhqk", "qk"])),
            replace(_random_shape(random), dropout=0.1, dtype=torch.float16),
            replace(_random_shape(random), deterministic=True),
            replace(square[0], window=round(square[0].keys ** random.uniform(0.5, 1))),
            replace(square[1], alibi=True),
        ]
    return works


def small_work(seed: int) -> list[Sdpa]:
    """Return batches so small that launches and idle SMs count as much as arithmetic."""
    random, works = Random(seed), []
    for index in range(16):
        keys, size = round(2 ** random.uniform(7, 11)), (64, 128)[index % 2]
        queries = random.choice([keys, keys, round(keys ** random.uniform(0.5, 1))])
        kv_heads, group = random.choice([1, 2, 4, 8, 12]), random.choice([1, 1, 2, 4, 8])
        batch = max(round(2 ** random.uniform(12, 15) / (keys * kv_heads * group)), 1)
        work = Sdpa(batch, queries, keys, kv_heads * group, kv_heads, size)
        batching: Literal["dense", "padded"] = "padded" if index % 8 > 5 else "dense"
        works.append(replace(work, causal=random.random() < 0.5, batching=batching))
    return works


def _rows(works: Sequence[Sdpa], args: argparse.Namespace) -> list[Row]:
    passes = [one for work in works for one in work.both_passes()]
    return [
        row(
            work,
            args,
            flops=work.flops,
            random=work.dropout > 0,
            reference=work.reference if work.softcap or not work.trusts_cudnn else None,
            trusts_cudnn=work.trusts_cudnn,
        )
        for work in passes
    ]


def listed_rows(args: argparse.Namespace) -> list[Row]:
    return _rows(LISTED, args)


def random_rows(args: argparse.Namespace) -> list[Row]:
    return _rows(random_work(args.seed), args)


def small_rows(args: argparse.Namespace) -> list[Row]:
    return _rows(small_work(args.seed), args)
