"""Runs contenders on one piece of work, whatever the operation."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import torch

from treadle.bench.results import TREADLE, Result, first_line
from treadle.bench.timing import Call, Schedule, make_timer, race

T = TypeVar("T")

# By contender, a function that sets up its call or raises to refuse the work.
Entries = Mapping[str, Callable[[], Call]]
# By name, the results of a call that has several.
Outputs = dict[str, torch.Tensor]
OUTPUT = "the output"


class RefusedError(Exception):
    """A peer lacks a feature that the row needs."""


def not_a_peer(*_inputs: object) -> Call:
    """Stand in for a peer that was asked for, but that the suite does not have."""
    raise RefusedError("is not a peer in this suite")


def differentiated(
    forward: Callable[..., torch.Tensor | tuple[torch.Tensor, ...]],
    inputs: Mapping[str, torch.Tensor],
) -> Call:
    """Return a call of `forward`, and of its backward pass if `inputs` has a grad_out."""
    grad = inputs.get("grad_out")
    leaves = {
        name: tensor.detach().requires_grad_(grad is not None)
        for name, tensor in inputs.items()
        if tensor is not grad
    }

    def call() -> Outputs:
        with torch.set_grad_enabled(grad is not None):
            results = forward(**leaves)
            results = results if isinstance(results, tuple) else (results,)
            outputs = dict(zip(("out", "total"), (x.detach() for x in results), strict=False))
            if grad is not None:
                found = torch.autograd.grad(results, list(leaves.values()), [grad] * len(results))
                outputs |= {f"grad_{name}": x for name, x in zip(leaves, found, strict=True)}
        return outputs

    return call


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
    wanted = wanted if wanted.dtype == torch.float64 else wanted.float()
    norm = torch.linalg.vector_norm
    return float(norm(actual.to(wanted.dtype) - wanted, order) / norm(wanted, order))


def named(output: torch.Tensor | Outputs) -> Outputs:
    return output if isinstance(output, dict) else {OUTPUT: output}


def _pairs(
    outputs: Mapping[str, torch.Tensor | Outputs],
) -> Iterator[tuple[str, str, torch.Tensor, torch.Tensor]]:
    """Yield each peer with the name of each result, Treadle's value and the peer's."""
    for peer, theirs in outputs.items():
        if peer != TREADLE:
            for name, ours in named(outputs[TREADLE]).items():
                yield peer, name, ours, named(theirs)[name]


def compare_outputs(result: Result, outputs: Mapping[str, torch.Tensor | Outputs]) -> None:
    """Fail the row if a peer's result is further from Treadle's than rounding explains."""
    for peer, name, ours, theirs in _pairs(outputs):
        tolerance = max(2 * torch.finfo(ours.dtype).eps, 1e-4) if ours.is_floating_point() else 0
        overall = relative_error(ours, theirs)
        result.differences[peer] = max(overall, result.differences.get(peer, 0))
        # One wrong row hardly moves the L2 norm.
        largest = relative_error(ours, theirs, torch.inf)
        if not (overall <= tolerance and largest <= 2 * tolerance):
            result.error = (
                f"{name} differs from {peer}'s by {overall:.1e} in the L2 norm "
                f"and {largest:.1e} in the maximum norm"
            )


def compare_norms(result: Result, outputs: Mapping[str, torch.Tensor | Outputs]) -> None:
    """For contenders that draw their own random numbers, and so agree only on average."""
    for peer, name, ours, theirs in _pairs(outputs):
        difference = abs(float(ours.float().norm() / theirs.float().norm()) - 1)
        result.differences[peer] = max(difference, result.differences.get(peer, 0))
        if not difference <= 0.02:
            result.error = f"the norm of {name} differs from {peer}'s by {difference:.1%}"


def time_contenders(
    result: Result,
    entries: Entries,
    schedule: Schedule,
    device: str,
    *,
    random: bool = False,
    reference: Call | None = None,
    trusts_peers: bool = True,
) -> None:
    """Time the contenders, and check that what the timed calls wrote agrees.

    Without a trusted peer, Treadle's output is checked against `reference`, which is not timed.
    """
    timers = admit(result, entries, lambda call: make_timer(call, device))
    result.measured = race(timers, schedule)
    outputs = {
        name: timer.output for name, timer in timers.items() if trusts_peers or name == TREADLE
    }
    if reference is not None and len(outputs) == 1:
        outputs["the reference"] = reference()
    (compare_norms if random else compare_outputs)(result, outputs)


def measure_memory(result: Result, entries: Entries) -> None:
    """Record the most GPU memory that each call holds at once, its results included."""

    def mebibytes(call: Call) -> float:
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        call()
        return float(torch.cuda.max_memory_allocated() - before) / 2**20

    result.unit, result.measured = "MiB", admit(result, entries, mebibytes)
