"""Runs contenders on one piece of work, whatever the operation."""

import warnings
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from treadle.bench.results import TREADLE, Result, first_line
from treadle.bench.timing import Call, Schedule, make_timer, race

T = TypeVar("T")

# By contender, a function that sets up its call or raises to refuse the work.
Entries = Mapping[str, Callable[[], Call]]


class RefusedError(Exception):
    """A peer lacks a feature that the row needs."""


def admit(result: Result, entries: Entries, start: Callable[[Call], T]) -> dict[str, T]:
    """Start each contender's call. A peer that raises has refused; Treadle must not."""
    started = {}
    for name, set_up in entries.items():
        try:
            # PyTorch warns once for each backend that it passes over.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                started[name] = start(set_up())
        except Exception as error:
            if name == TREADLE:
                raise
            result.refused[name] = first_line(error)
    return started


def relative_error(actual: torch.Tensor, wanted: torch.Tensor, order: float = 2) -> float:
    wanted = wanted.to(torch.promote_types(wanted.dtype, torch.float32))
    norm = torch.linalg.vector_norm
    return float(norm(actual - wanted, order) / norm(wanted, order))


def compare_outputs(result: Result, outputs: Mapping[str, torch.Tensor]) -> None:
    """Fail the row if a peer's output is further from Treadle's than rounding explains."""
    ours = outputs[TREADLE]
    tolerance = max(2 * torch.finfo(ours.dtype).eps, 1e-4)
    for name, theirs in outputs.items():
        if name == TREADLE:
            continue
        result.differences[name] = overall = relative_error(ours, theirs)
        # One wrong row hardly moves the L2 norm.
        largest = relative_error(ours, theirs, torch.inf)
        if not (overall <= tolerance and largest <= 2 * tolerance):
            result.error = (
                f"the output differs from {name}'s by {overall:.1e} in the L2 norm "
                f"and {largest:.1e} in the maximum norm"
            )


def time_contenders(result: Result, entries: Entries, schedule: Schedule, device: str) -> None:
    """Time the contenders, and check that what the timed calls wrote agrees."""
    timers = admit(result, entries, lambda call: make_timer(call, device))
    result.measured = race(timers, schedule)
    compare_outputs(result, {name: timer.output for name, timer in timers.items()})
