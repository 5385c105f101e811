"""Calls HSTU attention, and compares with float64 element by element."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import treadle
from harness import device, emulator
from harness.backward import poisoned_gradients
from harness.case import Case, poison_padding
from harness.check import describe_mismatch, forward_engine, poisoned_results
from harness.gradients import Bounded, product_bound, pull_back, transposed
from harness.masks import Mask
from harness.memory import guards_are_intact, placed
from harness.reference import (
    Arguments,
    accumulator_roundoff,
    densify,
    scale_of,
    smallest_step,
    unpack,
    without_cache,
)

# The relative error of tanh.approx.
TANH_ERROR = 2.0**-11 if device.NAME != "cpu" else 0


def hstu_arguments(case: Case, divisor: float = 37.0) -> Arguments:
    dropped = ("diagonal", "softcap")
    return {k: v for k, v in case.arguments().items() if k not in dropped} | {"divisor": divisor}


def arriving_gradient(arguments: Arguments, gaps: bool = False) -> Tensor:
    """Has NaN outside the sequences."""
    q, v = arguments["q"], arguments["v"]
    values = torch.randn(*q.shape[:-1], v.shape[-1], generator=torch.Generator().manual_seed(1))
    gradient = placed(values.to(q.dtype), gaps=gaps)
    poison_padding(
        arguments | {"q": gradient, "k": arguments["k"].clone(), "v": v.clone(), "bias": None}
    )
    return gradient


def expected(arguments: Arguments, grad_out: Tensor | None = None) -> dict[str, Bounded]:
    """Returns what is owed for "out", and with `grad_out` for "q", "k" and "v"."""
    arguments = without_cache(arguments)
    dtype, divisor = arguments["q"].dtype, arguments["divisor"]
    leaves = {x: arguments[x].detach().double().requires_grad_() for x in "qkv"}
    leaves["out"] = leaves["q"].new_zeros(*leaves["q"].shape[:-1], leaves["v"].shape[-1])
    leaves["out"].requires_grad_()
    dense = densify(arguments | leaves, dtype, 0)
    visible = dense.scores.isfinite()
    scores = dense.scores.where(visible, 0)
    weights = torch.nn.functional.silu(scores) / divisor
    out, out_rows = weights @ dense.v, unpack(arguments | leaves, "out", dense.queries)

    with torch.no_grad():
        own_error = TANH_ERROR + 16 * accumulator_roundoff(dtype)
        # SiLU's slope is below 1.1, and its curvature at most 0.5.
        weight_bound = 1.1 * dense.errors + own_error * scores.abs() / 2 + smallest_step(dtype)
        bounded_weights = Bounded(weights, weight_bound * visible / divisor)
        out_bound = product_bound(bounded_weights, dense.v, 1, dtype)
    # The dense tensors are copies of the arguments' elements, so autograd puts theirs in place.
    values = {"out": pull_back([(out_rows, out.detach())], [leaves["out"]])[0]}
    bounds = {"out": pull_back([(out_rows, out_bound)], [leaves["out"]])[0]}

    if grad_out is not None:
        arriving = unpack(arguments | {"grad_out": grad_out}, "grad_out", dense.queries)
        with torch.no_grad():
            sigmoid = scores.sigmoid()
            slope = sigmoid * (1 + scores * (1 - sigmoid))
            slope_bound = dense.errors / 2 + own_error * (1 + scores.abs()) / 2
            dots = arriving @ dense.v.mT
            dot_roundoff = (dense.v.shape[-1] + 8) * accumulator_roundoff(dtype)
            dot_bound = dot_roundoff * (arriving.abs() @ dense.v.abs().mT)
            bound = dots.abs() * slope_bound + 1.1 * dot_bound + smallest_step(dtype)
            factor = visible.double() * (scale_of(arguments) / divisor)
            ds = Bounded(dots * slope * factor, bound * factor.abs())
            pairs = [
                (dense.q, product_bound(ds, dense.k, 1, dtype)),
                (dense.k, product_bound(transposed(ds), dense.q, 1, dtype)),
                (dense.v, product_bound(transposed(bounded_weights), arriving, 1, dtype)),
            ]
        inputs = [leaves[x] for x in "qkv"]
        values |= zip("qkv", pull_back([(out, arriving)], inputs), strict=True)
        bounds |= zip("qkv", pull_back(pairs, inputs), strict=True)

    def stored(value: Tensor, bound: Tensor) -> Bounded:
        """What no weight reaches is exactly 0."""
        rounding = torch.finfo(dtype).eps / 2 * (value.abs() + bound) + smallest_step(dtype)
        return Bounded(value, bound + rounding * (bound > 0))

    return {name: stored(values[name], bounds[name]) for name in values}


def assert_results_match(
    arguments: Arguments, results: dict[str, Tensor], grad_out: Tensor | None = None
) -> None:
    wanted = expected(arguments, grad_out)
    report = "".join(
        describe_mismatch(name, actual.detach(), wanted[name].value, wanted[name].bound)
        for name, actual in results.items()
    )
    assert not report, report


def call(function: Callable[..., Any], arguments: Arguments) -> None:
    if device.NAME != "emulator":
        function(**arguments)
        return
    with emulator.on_device(arguments) as wrapped:
        function(**wrapped)


def check_hstu(case: Case, mask: Mask | None = None) -> Tensor:
    arguments = hstu_arguments(case)
    out = poisoned_results(arguments, gaps=case.gaps)["out"]
    given = arguments | {"out": out, "mask": mask and mask.plan}
    call(treadle.hstu_attention, given)
    assert treadle.last_engine() == forward_engine(given)
    assert guards_are_intact(out), "bytes outside the output were written"
    assert_results_match(mask.as_bias(arguments) if mask else arguments, {"out": out})
    return out


def check_hstu_backward(case: Case, mask: Mask | None = None) -> dict[str, Tensor]:
    arguments = hstu_arguments(case)
    grad_out, buffers = arriving_gradient(arguments, case.gaps), poisoned_gradients(arguments, case)
    others = {"grad_out": grad_out, "mask": mask and mask.plan, "deterministic": case.deterministic}
    call(treadle.hstu_attention_backward, arguments | buffers | others)
    assert treadle.last_engine() == device.ENGINE
    assert all(map(guards_are_intact, buffers.values())), "bytes outside a gradient were written"
    gradients = {name.removeprefix("grad_"): buffer for name, buffer in buffers.items()}
    assert_results_match(mask.as_bias(arguments) if mask else arguments, gradients, grad_out)
    return gradients
