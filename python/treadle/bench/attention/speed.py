"""The timed suites."""

import argparse
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from random import Random

import torch

from treadle.bench.attention import peers
from treadle.bench.attention.work import Work
from treadle.bench.contest import time_contenders
from treadle.bench.results import Result, Row
from treadle.bench.timing import Schedule

# It is compared with FlashAttention-2 alone, the one peer that has the same instructions.
_PORTABLE = "sm80"
_DOCUMENTS = (6000, 3500, 2048, 1500, 1000, 700, 512, 400, 300, 200, 128, 64, 31, 1)

# Peers' microseconds by this benchmark's method on an H100 80GB HBM3 (SXM), with CUDA 13.0,
# PyTorch 2.11, cuDNN 9.19 and FlashAttention-3 of August 2026.
LISTED: dict[Work, dict[str, float]] = {
    Work(16, 1024, 32, 8, 128, causal=True): {"fa3": 267, "cudnn": 295, "fa2": 517},
    Work(2, 8192, 32, 8, 128, causal=True): {"fa3": 1499, "cudnn": 1751, "fa2": 3254},
    Work(1, 32768, 32, 8, 128, causal=True): {"fa3": 11556, "cudnn": 13082, "fa2": 24478},
    Work(2, 8192, 16, 16, 128): {"fa3": 1503, "cudnn": 1634, "fa2": 3060},
    Work(32, 512, 16, 16, 64): {"fa3": 111, "cudnn": 94.4, "fa2": 138},
    Work(2, 8192, 64, 8, 64, causal=True): {"fa3": 1991, "cudnn": 2344, "fa2": 3597},
    Work(2, 8192, 64, 8, 64, causal=True, window=128): {"fa3": 311},
    Work(2, 4096, 32, 32, 192, 128, causal=True): {"fa3": 509, "cudnn": 606},
    Work(2, 8192, 16, 2, 256, causal=True): {"fa3": 1399, "cudnn": 1634, "fa2": 3577},
    Work(1, 16384, 32, 8, 128, causal=True, documents=_DOCUMENTS): {"fa3": 748, "flex": 1408},
}


def _gpu_peers(work: Work, engine: str) -> list[str]:
    # On dense work, varlen would only time FlashAttention-2 a second time.
    varlen = ["varlen"] if work.window or work.documents else []
    if engine == _PORTABLE:
        return varlen or ["fa2"]
    return ["cudnn", "fa2", "fa3", "flash_attn", *varlen]


def timed_row(
    work: Work,
    args: argparse.Namespace,
    usual_peers: Sequence[str],
    *,
    device: str = "cuda",
    recorded: Mapping[str, float] | None = None,
) -> Row:
    def fill(result: Result) -> None:
        result.flops, result.recorded = work.flops, dict(recorded or {})
        inputs = work.inputs(device, args.seed)
        entries = peers.entries(inputs, args.peers, usual_peers, engine=args.engine)
        time_contenders(result, entries, Schedule(args.rounds), device, random=work.dropout > 0)

    warm_up = functools.partial(work.warm_up, change=functools.partial(peers.pinned, args.engine))
    return Row(work.name, fill, warm_up if device == "cuda" else None)


def records_apply() -> bool:
    """An H200 has the same arithmetic. Rows that are bound by memory are scaled to its own."""
    return any(model in torch.cuda.get_device_name() for model in ("H100", "H200"))


def recorded_rows(table: Mapping[Work, dict[str, float]], args: argparse.Namespace) -> list[Row]:
    applies = args.engine != _PORTABLE and records_apply()
    return [
        timed_row(work, args, _gpu_peers(work, args.engine), recorded=records if applies else None)
        for work, records in table.items()
    ]


def listed_rows(args: argparse.Namespace) -> list[Row]:
    return recorded_rows(LISTED, args)


def random_work(seed: int) -> list[Work]:
    """Return twenty shapes that nobody tuned for. Every other one is causal."""
    random, works = Random(seed), []
    for index in range(20):
        length = round(2 ** random.uniform(8, 13.3)) | 1
        kv_heads, group = random.choice([1, 2, 3, 5, 7, 8, 12]), random.choice([1, 1, 2, 3, 4, 7])
        heads, size = kv_heads * group, random.randrange(32, 257, 8)
        # Enough rows to fill a GPU, as real batches do.
        batch = max(round(2 ** random.uniform(16.5, 19) / (length * heads)), 1)
        works.append(Work(batch, length, heads, kv_heads, size, causal=index % 2 == 0))
    return works


def random_peer(args: argparse.Namespace) -> str:
    return "fa2" if args.engine == _PORTABLE else "cudnn"


def random_rows(args: argparse.Namespace) -> list[Row]:
    return [timed_row(work, args, [random_peer(args)]) for work in random_work(args.seed)]


def feature_rows(args: argparse.Namespace) -> list[Row]:
    plain = Work(4, 2048, 16, 16, 128)
    works = [
        plain,
        replace(plain, bias=True),
        replace(plain, softcap=30.0),
        replace(plain, alibi=True),
        replace(plain, sinks=True),
        replace(plain, kv_lengths=(2048, 1531, 1000, 377)),
    ]
    return [timed_row(work, args, _gpu_peers(work, args.engine)) for work in works]


def cpu_rows(args: argparse.Namespace) -> list[Row]:
    works = [
        Work(8, 128, 12, 12, 64),
        Work(1, 1024, 8, 8, 64),
        Work(1, 2048, 8, 2, 128, causal=True),
        Work(3, 333, 6, 2, 72, causal=True),
        Work(1, 1024, 4, 4, 256),
    ]
    return [
        timed_row(replace(x, dtype=torch.float32), args, ["torch"], device="cpu") for x in works
    ]
