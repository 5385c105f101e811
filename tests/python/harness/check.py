"""Calls Treadle on the device under test, and compares with the reference element by element."""

from math import gcd
from typing import Any

import torch
from torch import Tensor

import treadle
from harness import device, emulator
from harness.case import Case
from harness.memory import guards_are_intact, poisoned
from harness.reference import Arguments, axis_size, expected, extent, has_cache


def attention(**arguments: Any) -> Any:
    """treadle.attention, on tensors in `device.MEMORY`. The emulator needs `out`."""
    if device.NAME != "emulator":
        return treadle.attention(**arguments)
    with emulator.on_device(arguments) as wrapped:
        return treadle.attention(**wrapped)


def forward_engine(arguments: Arguments) -> str:
    """Returns the engine that the planner owes a forward call."""
    if device.ENGINE != "sm90" or arguments.get("engine") is not None:
        return arguments.get("engine") or device.ENGINE
    if arguments["q"].dtype == torch.float32:
        return "sm80"
    if max(arguments[x].shape[-1] for x in "qv") > 256 or arguments.get("qv") is not None:
        return (
            "sm90_wide" if arguments.get("mask") is None and "divisor" not in arguments else "sm80"
        )
    if arguments.get("mask") is not None:
        return device.ENGINE
    sq, skv = extent(arguments, "q"), min(extent(arguments, name) for name in "kv")
    if arguments.get("batch_invariant"):
        group = gcd(*(axis_size(arguments, "q", "h") // axis_size(arguments, x, "h") for x in "kv"))
        decodes = sq <= max(1, 16 // group)
    else:
        decodes = sq <= 16 and (skv > sq or has_cache(arguments))
    return device.DECODE_ENGINE if decodes else device.ENGINE


def kernels_fetched() -> int:
    counts = treadle.kernel_counts()
    return counts.compiled + counts.loaded_from_disk


def poisoned_results(arguments: Arguments, *, gaps: bool = False) -> Arguments:
    """Returns the options that make a call write O and LSE into poison."""
    q, v = arguments["q"], arguments["v"]
    if q.dim() == 3:
        lse_shape = [q.shape[1], q.shape[0]]
    else:
        lse_shape = [q.shape[arguments.get("layout", "bshd").index(axis)] for axis in "bhs"]
    lse_dtype = torch.float64 if q.dtype == torch.float64 else torch.float32
    return {
        "out": poisoned((*q.shape[:-1], v.shape[-1]), q.dtype, gaps=gaps),
        "lse": poisoned(lse_shape, lse_dtype, gaps=gaps),
        "return_lse": True,
    }


def run(arguments: Arguments, *, gaps: bool = False) -> tuple[Tensor, Tensor]:
    """Returns O and LSE, having checked the engine and that nothing around them was written."""
    arguments = poisoned_results(arguments, gaps=gaps) | arguments
    attention(**arguments)
    assert treadle.last_engine() == forward_engine(arguments)
    assert guards_are_intact(arguments["out"]), "bytes outside the output were written"
    assert guards_are_intact(arguments["lse"]), "bytes outside the LSE were written"
    return arguments["out"], arguments["lse"]


def describe_mismatch(name: str, actual: Tensor, wanted: Tensor, bound: Tensor) -> str:
    """Says where the wrong elements lie, which usually names the faulty tile; "" if none is."""
    assert actual.shape == wanted.shape
    actual = actual.double()
    wrong = ~((actual == wanted) | ((actual - wanted).abs() <= bound))
    if not wrong.any():
        return ""
    places = wrong.nonzero().cpu()
    lines = [
        f"{name} {list(actual.shape)}: {len(places)} of {actual.numel()} wrong, "
        f"{int(actual.isnan().sum())} NaN or unwritten"
    ]
    for axis, column in enumerate(places.T):
        indices = column.unique().tolist()
        shown = indices if len(indices) <= 12 else [*indices[:10], "...", indices[-1]]
        lines.append(f"  axis {axis}: {len(indices)} indices: {' '.join(map(str, shown))}")
    for place in places[:: max(len(places) // 3, 1)][:3].tolist():
        got, want, most = (x[tuple(place)].item() for x in (actual, wanted, bound))
        lines.append(f"  {place}: {got:.7g}, expected {want:.7g} +- {most:.2g}")
    return "\n".join(lines) + "\n"


def tanh_error(dtype: torch.dtype) -> float:
    """The GPU caps bfloat16 scores with the tanh.approx instruction."""
    return 2.0**-11 if device.NAME != "cpu" and dtype == torch.bfloat16 else 0


def assert_matches(
    arguments: Arguments, out: Tensor, lse: Tensor | None = None, *, label: object = ""
) -> None:
    wanted = expected(arguments, tanh_error=tanh_error(out.dtype))
    report = describe_mismatch("out", out, wanted.out, wanted.out_bound)
    if lse is not None:
        report += describe_mismatch("lse", lse, wanted.lse, wanted.lse_bound)
    if report:
        raise AssertionError(f"{label}\n{report}".strip())


def check(call: Case | Arguments) -> tuple[Tensor, Tensor]:
    """Runs a call, asserts that it matches the reference, and returns O and LSE."""
    if isinstance(call, Case):
        arguments, gaps, label = call.arguments(), call.gaps, repr(call)
    else:
        arguments, gaps, label = call, False, ""
    out, lse = run(arguments, gaps=gaps)
    assert_matches(arguments, out, lse, label=label)
    return out, lse
