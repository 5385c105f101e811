"""Attention with an FP8 Q: its inputs, and the call in bfloat16 that they stand for.

Descales have four significant bits, as FP8 values have at most, so their products are exact in
bfloat16. The bounds of that type's reference then hold, with those of the last rounding added.
The exception is a GPU's copy of packed keys, for 256 queries or more: Q then takes K's descale too,
so one of the two must be a power of two.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import treadle
from harness.backward import attention_backward, backward_arguments, poisoned_gradients
from harness.case import Case
from harness.check import attention, describe_mismatch, poisoned_results, tanh_error
from harness.gradients import Bounded, expected_gradients
from harness.memory import guards_are_intact, placed, poisoned
from harness.reference import Arguments, axis_size, expected, page_table, sequences, used_positions

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
CONVERTED = "converted"
OUTPUT_OPTIONS = ("out_dtype", "out_scale", "out_amax", "engine")


@dataclass(frozen=True, kw_only=True, repr=False)
class Float8Case(Case):
    float8: torch.dtype = E4M3
    descales: str | None = "bh"
    # Of Q's descale. By default as many as K has.
    descale_heads: int | None = None
    # MXFP8 in place of the descales: for Q, K and V, the axis "s" or "d" that the blocks run along.
    blocks: str | None = None
    out_dtype: torch.dtype = torch.bfloat16
    out_scale: float | None = None
    amax: bool = True

    def arguments(self) -> Arguments:
        arguments = Case.arguments(replace(self, cache_dtype=self.float8, descales=None))
        arguments["q"] = self._stored(arguments["q"].cpu().to(self.float8))
        random = torch.Generator().manual_seed(self.seed + 2)
        for place, name in enumerate("qkv"):
            if self.blocks is not None:
                shape, axis = list(arguments[name].shape), self.layout.index(self.blocks[place])
                shape[axis] = -(-shape[axis] // 32)
                exponents = torch.randint(125, 129, shape, generator=random, dtype=torch.uint8)
                stored = placed(exponents, gaps=self.gaps).view(torch.float8_e8m0fnu)
                arguments[f"{name}_descale"] = stored
            elif self.descales is not None:
                heads = axis_size(arguments, "v" if name == "v" else "k", "h")
                heads = self.descale_heads or heads if name == "q" else heads
                shape = {"": [], "h": [heads], "bh": [self._batch_size(), heads]}[self.descales]
                descales = torch.randint(5, 16, shape, generator=random) / 8
                arguments[f"{name}_descale"] = placed(descales, gaps=self.gaps)
        if self.out_scale is not None:
            arguments["out_scale"] = placed(torch.tensor([float(self.out_scale)]))
        if self.amax:
            arguments["out_amax"] = poisoned([1], torch.float32)
        return arguments | {"out_dtype": self.out_dtype}


def as_float8(case: Case, **changes: Any) -> Float8Case:
    """Takes a case such as `packed` and `serving` give."""
    return Float8Case(**vars(case) | {"descales": "bh"} | changes)


def descaled(arguments: Arguments, name: str) -> Tensor:
    """Returns "q", "k" or "v" in bfloat16. It must not be paged."""
    values, descale = arguments[name].float(), arguments.get(f"{name}_descale")
    if descale is None:
        return values.bfloat16()
    if descale.dtype == torch.float8_e8m0fnu:
        factors = (descale.view(torch.uint8).float() - 127).exp2()
        for axis, size in enumerate(values.shape):
            if factors.shape[axis] != size:
                factors = factors.repeat_interleave(32, axis).narrow(axis, 0, size)
        return (values * factors).bfloat16()

    where, heads = (
        sequences(arguments, "q" if name == "q" else "kv"),
        axis_size(arguments, name, "h"),
    )
    table = torch.atleast_2d(descale)
    table = table.repeat_interleave(heads // table.shape[1], 1).expand(len(where.lengths), heads)
    if where.rows is None:
        return (values * table.unsqueeze(arguments["layout"].index("s"))[..., None]).bfloat16()
    used = used_positions(where.lengths, where.rows.shape[1])
    values[where.rows[used]] *= table[used.nonzero()[:, 0], :, None]
    return values.bfloat16()


def widened(arguments: Arguments) -> Arguments:
    """Returns the same call in bfloat16, but for pools of pages."""
    wide = {name: value for name, value in arguments.items() if name not in OUTPUT_OPTIONS}
    for name in "qkv":
        if page_table(arguments, name) is None:
            wide[name] = descaled(arguments, name)
            wide.pop(f"{name}_descale", None)
    return wide


def stored(exact: Bounded, scale: float, dtype: torch.dtype) -> Bounded:
    """Returns what is owed once a result has been scaled and rounded. Exact zeros stay exact."""
    element = torch.finfo(dtype)
    value, bound = exact.value * scale, exact.bound * abs(scale)
    rounding = element.eps / 2 * (value.abs() + bound).clamp(min=element.smallest_normal)
    return Bounded(value.clamp(-element.max, element.max), bound + rounding * (bound > 0))


def amax_mismatch(name: str, actual: Tensor, exact: Bounded) -> str:
    sizes = torch.cat([exact.value.abs().flatten(), exact.value.new_zeros(1)])
    bounds = torch.cat([exact.bound.flatten(), sizes[-1:]])
    low, high = (sizes - bounds).max(), (sizes + bounds).max()
    return describe_mismatch(name, actual.view(1), (high + low)[None] / 2, (high - low)[None] / 2)


def run_float8(arguments: Arguments, engine: str, *, gaps: bool = False) -> tuple[Tensor, Tensor]:
    """Returns O and LSE, having checked the engine and that nothing around them was written."""
    results = poisoned_results(arguments, gaps=gaps)
    results["out"] = poisoned(results["out"].shape, arguments["out_dtype"], gaps=gaps)
    attention(**arguments | results)
    assert treadle.last_engine() == engine
    assert guards_are_intact(results["out"]), "bytes outside the output were written"
    assert guards_are_intact(results["lse"]), "bytes outside the LSE were written"
    return results["out"], results["lse"]


def assert_output_matches(arguments: Arguments, out: Tensor, exact: Bounded, report: str) -> None:
    """`exact` is O before its scale and its last rounding. `report` has any other faults."""
    wanted = stored(exact, float(arguments.get("out_scale", 1)), out.dtype)
    report += describe_mismatch("out", out, wanted.value, wanted.bound)
    if "out_amax" in arguments:
        report += amax_mismatch("out_amax", arguments["out_amax"], exact)
    if report:
        raise AssertionError(report)


def check_converted(case: Float8Case) -> Tensor:
    """Runs the forward pass by conversion, asserts that it matches, and returns O."""
    arguments = case.arguments() | {"engine": CONVERTED}
    out, lse = run_float8(arguments, CONVERTED, gaps=case.gaps)
    wanted = expected(widened(arguments), tanh_error=tanh_error(torch.bfloat16))
    report = describe_mismatch("lse", lse, wanted.lse, wanted.lse_bound)
    assert_output_matches(arguments, out, Bounded(wanted.out, wanted.out_bound), report)
    return out


def check_converted_backward(case: Float8Case) -> None:
    narrow = {name: x for name, x in case.arguments().items() if name not in OUTPUT_OPTIONS}
    wide = backward_arguments(case, widened(narrow))
    buffers = poisoned_gradients(wide, case)
    results = {name: wide[name] for name in ("out", "grad_out")}
    if case.out_dtype == torch.float16:
        results = {name: placed(x.half(), gaps=case.gaps) for name, x in results.items()}
        # What float16 holds only as a subnormal is no longer the same number.
        wide |= {name: x.bfloat16() for name, x in results.items()}
        buffers |= {f"grad_{x}": buffers[f"grad_{x}"].view(torch.float16) for x in "qkv"}
    attention_backward(**wide | narrow | results | buffers)
    assert treadle.last_engine() == CONVERTED
    report = ""
    for name, exact in expected_gradients(wide, tanh_error=tanh_error(torch.bfloat16)).items():
        actual = buffers[f"grad_{name}"]
        assert guards_are_intact(actual), f"bytes outside grad_{name} were written"
        wanted = stored(exact, 1, actual.dtype) if actual.dtype == torch.float16 else exact
        report += describe_mismatch(f"grad_{name}", actual, wanted.value, wanted.bound)
    if report:
        raise AssertionError(f"{case}\n{report}")
