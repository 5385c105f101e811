"""Training steps in JAX, against `jax.nn.dot_product_attention`."""

import argparse
import functools
import os
import time
from collections.abc import Callable
from typing import Any

import torch

from treadle.bench.attention.peers import GRADIENTS
from treadle.bench.attention.training import LISTED
from treadle.bench.attention.work import Work
from treadle.bench.contest import OUTPUT, Outputs, admit, compare_outputs, not_a_peer
from treadle.bench.results import TREADLE, Result, Row
from treadle.bench.timing import Call, Schedule, race

_PEERS = ("cudnn", "xla")


class QueueTimer:
    """Times calls that are queued back to back, as JAX lends no stream to record events on."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.output = self._run(1)[1]
        self._seconds = self._run(1)[0]

    def burst(self, seconds: float) -> list[float]:
        count = max(round(seconds / self._seconds), 1)
        return [self._run(count)[0] / count * 1e6]

    def _run(self, count: int) -> tuple[float, Any]:
        start = time.perf_counter()
        for _ in range(count):
            results = self._call()
        for result in results:
            result.block_until_ready()
        return time.perf_counter() - start, results


def _step(work: Work, contender: str, engine: str = "") -> Callable[..., Any]:
    import jax

    from treadle.jax import dot_product_attention

    window = (work.window - 1, 0) if work.window else None

    def theirs(q: Any, k: Any, v: Any, **options: Any) -> Any:
        # JAX takes only values that are as wide as the keys.
        v = jax.numpy.pad(v, [(0, 0)] * 3 + [(0, work.size - work.v_size)])
        out = jax.nn.dot_product_attention(q, k, v, implementation=contender, **options)
        return out[..., : work.v_size]

    ours = functools.partial(dot_product_attention, engine=engine or None)
    attend = ours if contender == TREADLE else theirs

    def step(q: Any, k: Any, v: Any, grad_out: Any) -> tuple[Any, ...]:
        forward = functools.partial(attend, is_causal=work.causal, local_window_size=window)
        out, pull_back = jax.vjp(forward, q, k, v)
        return out, *pull_back(grad_out)

    compiled: Callable[..., Any] = jax.jit(step)
    return compiled


def timed_row(work: Work, args: argparse.Namespace, device: str = "cuda") -> Row:
    def fill(result: Result) -> None:
        # PyTorch makes the data and compares the results, on the same GPU.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        import jax

        inputs = work.inputs(device, args.seed)
        arrays = [jax.dlpack.from_dlpack(inputs[name]) for name in ("q", "k", "v", "grad_out")]

        def set_up(contender: str) -> Call:
            if contender not in (TREADLE, *_PEERS):
                return not_a_peer()
            return functools.partial(_step(work, contender, args.engine), *arrays)

        def outputs(timer: QueueTimer) -> Outputs:
            return dict(
                zip((OUTPUT, *GRADIENTS), map(torch.from_dlpack, timer.output), strict=True)
            )

        contenders = [TREADLE, *(["cudnn"] if args.peers is None else args.peers)]
        timers = admit(result, {x: functools.partial(set_up, x) for x in contenders}, QueueTimer)
        result.flops, result.measured = work.flops, race(timers, Schedule(args.rounds))
        compare_outputs(result, {name: outputs(timer) for name, timer in timers.items()})

    return Row(work.name, fill, work.warm_up if device == "cuda" else None)


def rows(args: argparse.Namespace) -> list[Row]:
    return [timed_row(work, args) for work in LISTED if not work.documents]
