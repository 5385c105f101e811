"""The causal convolutions in float64, and a check of one call in both directions against them."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import treadle
from harness import device, emulator, memory
from harness.check import describe_mismatch
from treadle import _core, _tuning
from treadle._causal_conv import Arrays

ENGINE = "cpu" if device.NAME == "cpu" else "cuda"
FLOATS = Arrays._fields[:5]
FIRST, LAST = (0, 1, 2), (0, 2, 1)

Tensors = dict[str, Tensor]


def filtered(joined: Tensor, weight: Tensor, count: int) -> Tensor:
    """The last `count` outputs, for inputs that include their history."""
    start = joined.shape[-1] - count - (weight.shape[1] - 1)
    terms = (tap[:, None] * joined[..., start + j :][..., :count] for j, tap in enumerate(weight.T))
    return sum(terms, joined.new_zeros(()))


def plain(x: Tensor, weight: Tensor) -> Tensor:
    return filtered(functional.pad(x, (weight.shape[1] - 1, 0)), weight, x.shape[-1])


def spans(inputs: Tensors) -> list[tuple[int, int, int]]:
    """Each sequence's batch entry, start and end."""
    batch, _, tokens = inputs["x"].shape
    if "offsets" in inputs:
        bounds = inputs["offsets"].clamp(0, tokens).tolist()
        return [(0, start, end) for start, end in itertools.pairwise(bounds)]
    if "sequence_ids" not in inputs:
        return [(entry, 0, tokens) for entry in range(batch)]
    found = []
    for entry, ids in enumerate(inputs["sequence_ids"]):
        ends = ids.unique_consecutive(return_counts=True)[1].cumsum(0).tolist()
        found += [(entry, start, end) for start, end in itertools.pairwise([0, *ends])]
    return found


def direct(inputs: Tensors, activate: Callable[[Tensor], Tensor], length: int) -> list[Tensor]:
    x, weight = inputs["x"], inputs["weight"]
    out, states = x[..., :0].sum() + torch.zeros_like(x), [x.new_zeros(0, x.shape[1], length)]
    for number, (entry, start, end) in enumerate(spans(inputs)):
        history = inputs["state"][number] if "state" in inputs else x.new_zeros(x.shape[1], length)
        joined = torch.cat([history, x[entry, :, start:end]], 1)
        z = filtered(joined, weight, end - start)
        out[entry, :, start:end] = activate(z + inputs["bias"][:, None] if "bias" in inputs else z)
        states.append(joined[None, :, end - start :])
    return [out, torch.cat(states)]


def back_to_back(x: Tensor, projection: Tensor, mixer: Tensor, skip: Tensor) -> Tensor:
    projected = plain(x, projection)
    z = projected[:, 1::3] * projected[:, 2::3]
    return projected[:, 0::3] * (plain(z, mixer) + skip[:, None] * z)


def by_fft(x: Tensor, weight: Tensor) -> Tensor:
    size = x.shape[-1] + weight.shape[-1]
    spectrum = torch.fft.rfft(x, size) * torch.fft.rfft(weight, size)
    out: Tensor = torch.fft.irfft(spectrum, size)
    return out[..., : x.shape[-1]]


def call(form: str, arrays: Sequence[Tensor | None], silu: bool, length: int | None) -> None:
    """Runs the extension on a tensor or None for each of its roles, which are 17."""
    with emulator.Registry() as registry:
        given: list[Any] = [
            emulator.DeviceArray(x, registry) if x is not None and device.NAME == "emulator" else x
            for x in (*arrays, *[None] * (17 - len(arrays)))
        ]
        _core.causal_conv(form, tuple(given), silu, length, False, None)
    assert treadle.last_engine() == ENGINE


def assert_close(name: str, actual: Tensor, wanted: Tensor, slack: Tensor | float) -> None:
    """Allows one rounding to the result's type, beside `slack`."""
    limits = torch.finfo(actual.dtype)
    bound = limits.eps * 0.51 * (wanted.abs() + limits.smallest_normal) + slack
    mismatch = describe_mismatch(name, actual.cpu(), wanted, bound)
    assert not mismatch, mismatch


@dataclass(frozen=True)
class Case:
    form: str = "direct"
    batch: int = 2
    channels: int = 24
    tokens: int = 75
    width: int = 4
    mixer_width: int = 7
    silu: bool = True
    bias: bool = True
    order: tuple[int, ...] = LAST
    gaps: bool = False
    dtype: torch.dtype = torch.bfloat16
    weight_dtype: torch.dtype | None = None
    offsets: tuple[int, ...] | None = None
    ids: bool = False
    initial: bool = False
    final: bool = False
    extra_columns: int = 0
    seed: int = 0

    @property
    def length(self) -> int:
        return self.width - 1 + self.extra_columns

    def inputs(self) -> Tensors:
        """Also the gradients at the results. Tokens of no sequence are NaN."""
        generator = torch.Generator().manual_seed(self.seed)
        small = self.weight_dtype or self.dtype

        def draw(dtype: torch.dtype, *shape: int, scale: float = 1, large: bool = False) -> Tensor:
            values = (torch.randn(shape, generator=generator) * scale).to(dtype)
            if large and self.offsets is not None:
                values[..., : max(self.offsets[0], 0)] = values[..., self.offsets[-1] :] = torch.nan
            return memory.placed(values, order=self.order if large else None, gaps=self.gaps)

        batch = self.batch if self.offsets is None else 1
        rows = self.channels * (3 if self.form == "b2b" else 1)
        count = batch if self.offsets is None else len(self.offsets) - 1
        inputs = {
            "x": draw(self.dtype, batch, rows, self.tokens, large=True),
            "weight": draw(small, rows, self.width, scale=self.width**-0.5),
            "grad_out": draw(self.dtype, batch, self.channels, self.tokens, large=True),
        }
        if self.form == "b2b":
            inputs["mixer"] = draw(small, self.channels, self.mixer_width, scale=0.4)
        if self.bias and self.form != "fft":
            inputs["bias"] = draw(small, self.channels)
        for name in ["state"] * self.initial + ["grad_state"] * self.final:
            inputs[name] = draw(
                small if self.initial else self.dtype, count, self.channels, self.length
            )
        if self.offsets is not None:
            inputs["offsets"] = memory.placed(torch.tensor(self.offsets, dtype=torch.int32))
        if self.ids:
            changes = torch.rand(batch, self.tokens, generator=generator) < min(
                0.2, 20 / self.tokens
            )
            inputs["sequence_ids"] = memory.placed(changes.cumsum(1) % 2, gaps=self.gaps)
        return inputs

    def reference(self, inputs: Tensors, magnitudes: bool = False) -> Tensors:
        """Results and gradients, or else bounds on the terms that make up each."""
        given = {
            name: (x.double().abs() if magnitudes else x.double()) if x.is_floating_point() else x
            for name, x in ((name, x.detach().cpu()) for name, x in inputs.items())
        }
        leaves = {name: given[name].requires_grad_() for name in FLOATS if name in given}
        if self.form == "b2b":
            results = [back_to_back(*(given[name] for name in ("x", "weight", "mixer", "bias")))]
        elif self.form == "fft":
            results = [by_fft(given["x"], given["weight"])]
        else:
            silu = (lambda z: z + z * z / 4) if magnitudes else functional.silu
            results = direct(given, silu if self.silu else torch.clone, self.length)
            del results[1 + self.final :]
        seeds = [given["grad_out"], *[given[name] for name in given if name == "grad_state"]]
        loss = sum((x * seed.nan_to_num()).sum() for x, seed in zip(results, seeds, strict=True))
        gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        found = dict(zip(("out", "final"), (x.detach() for x in results), strict=False))
        return found | dict(zip(leaves, gradients, strict=True))

    def run(self, inputs: Tensors, names: Sequence[str] | None = None, **knobs: int) -> Tensors:
        """Returns "out", "final", and each gradient under its input's name; or those of `names`."""
        models = {"out": inputs["grad_out"]} | {x: inputs[x] for x in FLOATS if x in inputs}
        if self.final:
            models["final"] = inputs["grad_state"]
        results = {
            name: memory.poisoned(
                x.shape, x.dtype, order=self.order if name in ("out", "x") else None, gaps=self.gaps
            )
            for name, x in models.items()
            if names is None or name in names
        }
        given = [inputs.get(name) for name in Arrays._fields]
        silu = self.silu and self.form == "direct"
        length = self.length if self.final else None
        with _tuning.knobs(**knobs):
            if "out" in results:
                forward = (None, None, results["out"], results.get("final"))
                call(self.form, (*given, *forward), silu, length)
            if results.keys() & FLOATS:
                seeds = (inputs["grad_out"], inputs.get("grad_state"), None, None)
                call(self.form, (*given, *seeds, *map(results.get, FLOATS)), silu, length)
        assert all(memory.guards_are_intact(x) for x in results.values())
        return results

    def compare(self, inputs: Tensors, results: Tensors) -> None:
        wanted, sizes = self.reference(inputs), self.reference(inputs, magnitudes=True)
        unit = 2**-48 if self.dtype == torch.float64 else 2**-21
        for name, actual in results.items():
            slack: Tensor | float = unit * sizes[name]
            if self.form == "fft":
                # A transform spreads its errors over the row.
                slack = 32 * unit * float(wanted[name].square().mean().sqrt())
            elif name == "x" and (self.initial or self.final) and ENGINE == "cuda":
                # The states' share is added to a rounded gradient.
                slack += torch.finfo(self.dtype).eps / 2 * sizes[name] * self._edges(inputs)
            assert_close(name, actual, wanted[name], slack)

    def check(self, names: Sequence[str] | None = None, **knobs: int) -> None:
        inputs = self.inputs()
        self.compare(inputs, self.run(inputs, names, **knobs))

    def _edges(self, inputs: Tensors) -> Tensor:
        edges = torch.zeros(inputs["x"].shape[0], 1, self.tokens)
        for entry, start, end in spans(inputs):
            edges[entry, :, start : start + self.width - 1] = 1
            edges[entry, :, max(end - self.length, start) : end] = 1
        return edges
