"""Score functions against the options that Treadle has built in."""

import argparse
import functools
from dataclasses import replace
from typing import Any

import torch

from treadle.bench.attention import peers, speed
from treadle.bench.attention.work import Inputs, Work
from treadle.bench.contest import time_contenders
from treadle.bench.results import TREADLE, Result, Row
from treadle.bench.timing import Schedule

_RANDOM_SHAPES = 3


def as_function(inputs: Inputs) -> Inputs:
    """Return the same call with its soft cap or ALiBi written as a `score_mod`."""
    others = dict(inputs)
    cap, slopes = others.pop("softcap", None), others.pop("alibi_slopes", None)

    def capped(score: Any, batch: Any, head: Any, row: Any, key: Any) -> Any:
        return cap * torch.tanh(score / cap)

    def sloped(score: Any, batch: Any, head: Any, row: Any, key: Any) -> Any:
        return score - slopes[head] * (row - key).abs()

    return others | {"score_mod": capped if slopes is None else sloped}


def _entries(work: Work, args: argparse.Namespace) -> dict[str, Any]:
    inputs = work.inputs("cuda", args.seed)
    entries = dict(peers.entries(inputs, args.peers, []))
    return entries | {"built-in": entries[TREADLE], **peers.entries(as_function(inputs), [], [])}


def rows(args: argparse.Namespace) -> list[Row]:
    def fill(work: Work, result: Result) -> None:
        result.flops = work.flops
        time_contenders(result, _entries(work, args), Schedule(args.rounds), "cuda")

    def warm_up(work: Work) -> None:
        work.warm_up(change=as_function)
        work.warm_up()

    capped = Work(4, 2048, 16, 16, 128, softcap=30.0)
    works = [
        capped,
        replace(capped, dtype=torch.float16),
        Work(2, 8192, 64, 8, 64, causal=True, softcap=30.0),
        Work(2, 8192, 16, 8, 256, causal=True, softcap=50.0),
        replace(capped, softcap=None, alibi=True),
    ]
    works += [replace(work, backward=True) for work in works]
    works += [replace(x, softcap=20.0) for x in speed.random_work(args.seed)[:_RANDOM_SHAPES]]
    return [Row(x.name, functools.partial(fill, x), functools.partial(warm_up, x)) for x in works]
