"""The least time in which this GPU can move some bytes."""

import functools
from collections.abc import Sequence

import torch

from treadle.bench.results import Limits, Result
from treadle.bench.timing import measure

# Enough that a kernel's start and end hardly count.
_BYTES = 3 << 29


@functools.cache
def limits(rounds: int) -> Limits:
    one, buffer = torch.empty(1, device="cuda"), torch.randn(_BYTES // 4, device="cuda")
    readers = {"whole": buffer.sum, "by rows": lambda: buffer.view(-1, 8192).sum(1)}
    times = measure({"empty": lambda: one.fill_(1), **readers}, rounds=rounds)
    reading = min(times[name] for name in readers) - times["empty"]
    return Limits(empty_kernel=times["empty"], ceiling=_BYTES / reading * 1e-6)


def remarks(results: Sequence[Result]) -> list[str]:
    found = [x.limits for x in results if x.limits]
    return [
        f"floor: an empty kernel, {x.empty_kernel:.2f} us, and the bytes at the ceiling, "
        f"{x.ceiling:.2f} TB/s"
        for x in found[:1]
    ]
