"""The costs around the kernel: compiling, loading, planning, host time and memory."""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import treadle
from treadle.bench.attention import peers
from treadle.bench.attention.work import Work
from treadle.bench.contest import measure_memory
from treadle.bench.results import TREADLE, Result, Row, first_line
from treadle.bench.timing import Call

# Small enough that the GPU keeps up with the host.
_SMALL = Work(1, 128, 8, 2, 64, causal=True)
_LARGE = Work(2, 8192, 32, 8, 128, causal=True)
# Few enough that the launch queue never fills.
_CALLS_IN_A_ROW = 100
# Enough that neither warming up nor a short disturbance reaches the median.
_BATCHES = 301


def _first_calls(cache: str) -> dict[str, float]:
    environment = {"TREADLE_CACHE_DIR": cache, "PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.run(
        [sys.executable, "-m", "treadle.bench.attention.first_calls"],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    if child.returncode != 0:
        raise RuntimeError(child.stderr.strip().rpartition("\n")[2] or "the process was killed")
    found: dict[str, float] = json.loads(child.stdout.splitlines()[-1])
    return found


@functools.cache
def _fresh_processes() -> dict[str, dict[str, float]]:
    """Start a process on an empty cache, then another on what that left."""
    with tempfile.TemporaryDirectory() as cache:
        return {"compiled": _first_calls(cache), "loaded_from_disk": _first_calls(cache)}


def _fetch_kernel(source: str, which: str, result: Result) -> None:
    found = _fresh_processes()[source]
    result.unit, result.measured[TREADLE] = "ms", found[which]
    if found[source] < 2 or found[source] != found["compiled"] + found["loaded_from_disk"]:
        result.error = f"every kernel should have been {source}, but the process reports {found}"


def _host_microseconds(batches: Sequence[Sequence[Call]]) -> float:
    """Return the median over the batches of the host's time for each call."""
    times = []
    for calls in batches:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for call in calls:
            call()
        times.append((time.perf_counter() - start) * 1e6 / len(calls))
    torch.cuda.synchronize()
    return statistics.median(times)


def _treadle_call(work: Work, *, give_out: bool) -> Call:
    inputs = work.inputs("cuda", seed=0)
    q, k, v = (inputs[name] for name in "qkv")
    out = torch.empty_like(q) if give_out else None
    return lambda: treadle.attention(q, k, v, causal=True, out=out)


def _cudnn_call(work: Work) -> Call:
    inputs = work.inputs("cuda", seed=0)
    q, k, v = (inputs[name].transpose(1, 2) for name in "qkv")
    attend = torch.nn.functional.scaled_dot_product_attention
    return lambda: attend(q, k, v, is_causal=True, enable_gqa=True)


def _time_cudnn(args: argparse.Namespace, batches: list[list[Call]], result: Result) -> None:
    """Choose the backend once, so that the choosing is not timed."""
    if args.peers is not None and "cudnn" not in args.peers:
        return
    try:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            result.measured["cudnn"] = _host_microseconds(batches)
    except RuntimeError as error:
        result.refused["cudnn"] = first_line(error)


def _new_length(args: argparse.Namespace, result: Result) -> None:
    works = [replace(_SMALL, length=1001 + 2 * step) for step in range(101)]
    _treadle_call(works.pop(), give_out=True)()
    before = treadle.kernel_counts()
    batches = [[_treadle_call(work, give_out=True)] for work in works]
    result.measured[TREADLE] = _host_microseconds(batches)
    if (after := treadle.kernel_counts()) != before:
        result.error = f"new lengths needed new kernels: {before} became {after}"
    _time_cudnn(args, [[_cudnn_call(work)] for work in works[:5]], result)


def _host_time(args: argparse.Namespace, give_out: bool, result: Result) -> None:
    call = _treadle_call(_SMALL, give_out=give_out)
    result.measured[TREADLE] = _host_microseconds([[call] * _CALLS_IN_A_ROW] * _BATCHES)
    if not give_out:
        _time_cudnn(args, [[_cudnn_call(_SMALL)] * _CALLS_IN_A_ROW] * _BATCHES, result)


def _peak_memory(args: argparse.Namespace, result: Result) -> None:
    measure_memory(result, peers.entries(_LARGE.inputs("cuda", args.seed), args.peers, ["cudnn"]))


def rows(args: argparse.Namespace) -> list[Row]:
    bind = functools.partial
    return [
        Row("compile a process's first kernel", bind(_fetch_kernel, "compiled", "first")),
        Row("compile another kernel", bind(_fetch_kernel, "compiled", "next")),
        Row("load a process's first kernel", bind(_fetch_kernel, "loaded_from_disk", "first")),
        Row("load another kernel", bind(_fetch_kernel, "loaded_from_disk", "next")),
        Row("first call at a new length", bind(_new_length, args)),
        Row("host time of a call with out=", bind(_host_time, args, True)),
        Row("host time of a call", bind(_host_time, args, False)),
        Row(f"peak memory with the output, {_LARGE.name}", bind(_peak_memory, args)),
    ]
