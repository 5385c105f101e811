"""The suites of decoding against peers."""

import argparse
import functools
import importlib
from collections.abc import Callable, Sequence
from random import Random
from typing import Any

from torch.nn.attention import SDPBackend

from treadle.bench import floor
from treadle.bench.attention import peers, speed
from treadle.bench.attention.cache_work import CacheWork
from treadle.bench.attention.work import Inputs
from treadle.bench.contest import RefusedError, time_contenders
from treadle.bench.results import Result, Row, drifts
from treadle.bench.timing import Call, Schedule

LARGE = CacheWork((4096,) * 64)

# Recorded like the times in `speed.LISTED`, on a card that read memory at this many TB/s.
RECORDED_CEILING = 3.03
LISTED: dict[CacheWork, dict[str, float]] = {
    CacheWork((128,), capacity=8192): {"cudnn": 8.4, "fa2": 10.3, "fa3": 13.9},
    CacheWork((1024,), capacity=8192): {"cudnn": 10.2, "fa2": 13.8, "fa3": 17.0},
    CacheWork((4096,), capacity=8192): {"cudnn": 14.5, "fa2": 22.8, "fa3": 21.8},
    CacheWork((131072,)): {"cudnn": 181, "fa2": 191, "fa3": 197},
    CacheWork((4096,) * 8): {"cudnn": 50.7, "fa2": 55.0, "fa3": 59.4},
    LARGE: {"cudnn": 353, "fa2": 405, "fa3": 370},
    CacheWork((4096,) * 64, page_size=16): {"fa3": 366},
    CacheWork((512,) * 256, page_size=16): {"fa3": 204},
}

# Powers of two, and odd lengths between them, which would show a step in the curve.
LENGTHS = sorted({*(2**x for x in range(18)), *(3 * 2**x + 1 for x in range(5, 16))})


def _sliced(backend: SDPBackend | None, inputs: Inputs) -> Call:
    """PyTorch's function is told the length on the host, which favours it."""
    peers.serve_only(inputs, "kv_lengths")
    length, *others = inputs["kv_lengths"].unique().tolist()
    if others or (inputs["causal"] and inputs["q"].shape[1] > 1):
        raise RefusedError("takes neither unequal lengths nor a bottom-right diagonal")
    live = {name: inputs[name][:, :length] for name in "kv"}
    return peers.sdpa(backend, {"q": inputs["q"], **live, "causal": False})


def _flash_attention_3(inputs: Inputs) -> Call:
    peers.serve_only(inputs, "kv_lengths", "page_table")
    attend = importlib.import_module(peers.MODULES["fa3"]).flash_attn_with_kvcache
    options = {"cache_seqlens": inputs["kv_lengths"], "page_table": inputs.get("page_table")}
    return functools.partial(attend, *map(inputs.get, "qkv"), causal=inputs["causal"], **options)


PEERS: dict[str, Callable[[Inputs], Call]] = {
    "cudnn": functools.partial(_sliced, SDPBackend.CUDNN_ATTENTION),
    "fa2": functools.partial(_sliced, SDPBackend.FLASH_ATTENTION),
    "fa3": _flash_attention_3,
    "torch": functools.partial(_sliced, None),
}


def time_work(
    work: CacheWork, args: argparse.Namespace, usual_peers: Sequence[str], result: Result
) -> None:
    result.bytes, result.limits = work.bytes, floor.limits(args.rounds)
    inputs = work.inputs("cuda", args.seed)
    entries = peers.entries(inputs, args.peers, usual_peers, PEERS, args.engine)
    reference = functools.partial(work.reference, "cuda", args.seed)
    time_contenders(result, entries, Schedule(args.rounds), "cuda", reference=reference)


def _row(work: CacheWork, args: argparse.Namespace, fill: Callable[[Result], None]) -> Row:
    return Row(work.name, fill, functools.partial(work.warm_up, args.engine))


def listed_rows(args: argparse.Namespace) -> list[Row]:
    results: dict[CacheWork, Result] = {}

    def fill(work: CacheWork, result: Result) -> None:
        results[work] = result
        result.recorded = dict(LISTED[work]) if speed.records_apply() else {}
        if work.page_size:
            # These rows are bound by memory, unlike the short ones, so the best drift counts.
            dense = drifts(results[LARGE]) if LARGE in results else []
            by_ceiling = RECORDED_CEILING / floor.limits(args.rounds).ceiling
            result.expected_drift = min(dense, default=by_ceiling)
        time_work(work, args, ["fa3"] if work.page_size else ["cudnn", "fa2", "fa3"], result)

    return [_row(work, args, functools.partial(fill, work)) for work in LISTED]


def random_work(seed: int) -> list[CacheWork]:
    """Return twenty shapes that nobody tuned for. Every fourth has several queries."""
    random, works = Random(seed), []
    for index in range(20):
        length = round(2 ** random.uniform(7, 15.5)) | 1
        kv_heads, group = (
            random.choice([1, 2, 3, 4, 8, 12]),
            random.choice([1, 2, 3, 4, 5, 7, 8, 16]),
        )
        size = random.choice([64, 128, random.randrange(32, 257, 8)])
        # At most a gigabyte of live keys and values.
        most = min(256, max(2**28 // (length * kv_heads * size), 1))
        batch, capacity = round(most ** random.random()), round(length * random.uniform(1, 2))
        shape: dict[str, Any] = {"heads": kv_heads * group, "kv_heads": kv_heads, "size": size}
        if index % 4 == 3:
            # PyTorch cannot ask cuDNN for a bottom-right diagonal, so neither side masks.
            shape |= {"queries": random.randint(2, 16), "causal": False}
        works.append(CacheWork((length,) * batch, capacity=capacity, **shape))
    return works


def random_rows(args: argparse.Namespace) -> list[Row]:
    bind = functools.partial
    works = random_work(args.seed)
    return [_row(x, args, bind(time_work, x, args, ["cudnn"])) for x in works]


def length_rows(args: argparse.Namespace) -> list[Row]:
    def fill(work: CacheWork, result: Result) -> None:
        (result.length,) = work.lengths
        time_work(work, args, ["cudnn"], result)

    works = [CacheWork((length,), capacity=LENGTHS[-1]) for length in LENGTHS]
    return [_row(work, args, functools.partial(fill, work)) for work in works]
