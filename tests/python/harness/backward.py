"""Calls the backward pass on the device under test, and compares with the reference."""

from math import nan
from typing import Any

import pytest
import torch
from torch import Tensor

import treadle
from harness import device, emulator
from harness.case import Case, unused_rows
from harness.check import check, describe_mismatch, tanh_error
from harness.gradients import differentiable, expected_gradients
from harness.memory import guards_are_intact, placed, poisoned
from harness.reference import Arguments, exact, expected

# By the name of the input.
Gradients = dict[str, Tensor]

REPEATS = {"cuda": 50, "cpu": 3, "emulator": 3}[device.NAME]

MODES = [pytest.param(False, id="default"), pytest.param(True, id="deterministic")]
# The CPU engine has one algorithm, which serves both modes. Random combinations ask it for each.
both_modes = pytest.mark.parametrize(
    "deterministic", device.sample(MODES, emulator=MODES, cpu=MODES[1:])
)
# For a feature that is compiled in. The emulator meets it in the other mode in combinations.
sampled_modes = pytest.mark.parametrize(
    "deterministic", device.sample(MODES, emulator=MODES[:1], cpu=MODES[:1])
)


def attention_backward(**arguments: Any) -> Any:
    """treadle.attention_backward, on tensors in `device.MEMORY`. The emulator needs buffers."""
    if device.NAME != "emulator":
        return treadle.attention_backward(**arguments)
    with emulator.on_device(arguments) as wrapped:
        return treadle.attention_backward(**wrapped)


def backward_arguments(
    case: Case, arguments: Arguments | None = None, *, own_forward: bool = False
) -> Arguments:
    """Adds O, LSE and their gradients, with NaN outside the sequences, to the case's arguments.

    O and LSE are the reference's, so that only the backward pass is tested, unless `own_forward`.
    """
    arguments = case.arguments() if arguments is None else arguments
    if own_forward:
        out, lse = check(arguments)
    else:
        wanted, dtype = expected(arguments, bound=exact), arguments["q"].dtype
        out, lse = wanted.out.to(dtype), wanted.lse.to(torch.promote_types(dtype, torch.float32))
    random = torch.Generator().manual_seed(case.seed + 1)
    added = {"out": out, "lse": lse}
    for name in ("out", "lse") if case.lse_gradient else ("out",):
        added[f"grad_{name}"] = torch.randn(added[name].shape, generator=random).to(added[name])

    unused = unused_rows(arguments, "q")
    for name, values in added.items():
        tensor = added[name] = placed(values, gaps=case.gaps)
        if name.endswith("lse"):
            tensor.masked_fill_(unused[..., None, :], nan)
        else:
            rows = tensor if tensor.dim() == 3 else tensor.transpose(1, case.layout.index("s"))
            rows.masked_fill_(unused[..., None, None], nan)
    return arguments | added | {"deterministic": case.deterministic}


def poisoned_gradients(arguments: Arguments, case: Case | None = None) -> Arguments:
    """Returns the options that make a call write into poison, stored like each input."""
    case = case or Case()
    buffers = {}
    for name in differentiable(arguments):
        if name != "bias" or case.bias_gradient:
            tensor = arguments[name]
            outer = sorted(range(tensor.dim() - 1), key=lambda axis: -tensor.stride(axis))
            order = [*outer, tensor.dim() - 1]
            buffer = poisoned(tensor.shape, tensor.dtype, order=order, gaps=case.gaps)
            buffers[f"grad_{name}"] = buffer
    return buffers


def backward_engine(arguments: Arguments) -> str:
    if arguments.get("engine") is not None or device.ENGINE != "sm90":
        return arguments.get("engine") or device.ENGINE
    if arguments["q"].dtype == torch.float32:
        return "sm80"
    is_wide = max(arguments[x].shape[-1] for x in "qv") > 256
    if is_wide:
        return "sm90_wide" if arguments.get("mask") is None else "sm80"
    return device.ENGINE


def run_backward(arguments: Arguments, case: Case | None = None) -> Gradients:
    """Returns the gradients, having checked the engine and that nothing around them was written."""
    buffers = poisoned_gradients(arguments, case)
    arguments = buffers | arguments
    attention_backward(**arguments)
    assert treadle.last_engine() == backward_engine(arguments)
    for name in buffers:
        assert guards_are_intact(arguments[name]), f"bytes outside {name} were written"
    return {name.removeprefix("grad_"): arguments[name] for name in buffers}


def assert_gradients_match(
    arguments: Arguments, gradients: Gradients, *, label: object = ""
) -> None:
    wanted = expected_gradients(arguments, tanh_error=tanh_error(arguments["q"].dtype))
    report = "".join(
        describe_mismatch(f"grad_{name}", actual, wanted[name].value, wanted[name].bound)
        for name, actual in gradients.items()
    )
    if report:
        raise AssertionError(f"{label}\n{report}".strip())


def check_backward(
    case: Case, arguments: Arguments | None = None, *, own_forward: bool = False
) -> Gradients:
    """Runs the backward pass, asserts that it matches the reference, and returns the gradients.

    `arguments` replace the case's own. They are the forward pass's, or all of the backward's.
    """
    if arguments is None or "grad_out" not in arguments:
        arguments = backward_arguments(case, arguments, own_forward=own_forward)
    gradients = run_backward(arguments, case)
    assert_gradients_match(arguments, gradients, label=repr(case))
    return gradients


def assert_repeats_bit_for_bit(arguments: Arguments, case: Case) -> None:
    first = run_backward(arguments)
    busy = torch.ones(2048, 2048, dtype=torch.bfloat16, device=device.MEMORY)
    rival = torch.cuda.Stream() if device.NAME == "cuda" else None
    same = []
    for run in range(REPEATS):
        if rival is not None and run % 2 == 0:
            with torch.cuda.stream(rival):
                busy @ busy
        if device.NAME == "emulator":
            emulator.set_seed(run + 1)
        buffers = poisoned_gradients(arguments)
        attention_backward(**arguments, **buffers)
        same.append(torch.stack([(buffers[f"grad_{x}"] == first[x]).all() for x in first]))
    steady = dict(zip(first, torch.stack(same).all(0).tolist(), strict=True))
    assert all(steady.values()), f"{case!r}: {steady}"
