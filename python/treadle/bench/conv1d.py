"""Causal convolutions, against FLA and PyTorch."""

import argparse
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import treadle
from treadle.bench import floor
from treadle.bench.attention.speed import records_apply
from treadle.bench.contest import Entries, RefusedError, differentiated, not_a_peer, time_contenders
from treadle.bench.results import TREADLE, Result, Row
from treadle.bench.timing import Call, Schedule

DIRECT, UPDATE, B2B, FFT = "conv1d", "conv1d update", "b2b conv1d", "FFT conv"
# TB/s of the GPU on which the peers' times were recorded.
_RECORDED_CEILING = 3.03
_MIXER_WIDTH = 7

# By the names of the function's arguments, and grad_out for a training step.
Inputs = dict[str, Tensor]


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    padded = functional.pad(x, (weight.shape[1] - 1, 0))
    return functional.conv1d(padded, weight[:, None], bias, groups=len(weight))


def _direct(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.silu(_conv(x, weight, bias))


def _b2b(x: Tensor, projection: Tensor, mixer: Tensor, skip: Tensor) -> Tensor:
    gate, first, second = _conv(x, projection).unflatten(1, (-1, 3)).unbind(2)
    z = first * second
    return gate * (_conv(z, mixer) + skip[:, None] * z)


def _fft(x: Tensor, weight: Tensor) -> Tensor:
    size = x.shape[-1] + weight.shape[-1]
    spectrum = torch.fft.rfft(x.float(), size) * torch.fft.rfft(weight.float(), size)
    out: Tensor = torch.fft.irfft(spectrum, size)
    return out[..., : x.shape[-1]].to(x.dtype)


def _update(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    state.copy_(torch.cat([state[..., 1:], x[..., None]], -1))
    return functional.silu((state.float() * weight).sum(-1) + bias).to(x.dtype)


@dataclass(frozen=True)
class Work:
    form: str
    batch: int
    tokens: int
    channels: int
    width: int
    backward: bool = False
    channels_last: bool = False
    dtype: torch.dtype = torch.bfloat16

    @property
    def name(self) -> str:
        shape = f"B{self.batch} S{self.tokens} C{self.channels} W{self.width}"
        words = [self.form, shape] + ["channels-last"] * self.channels_last
        return " ".join([*words, "fwd+bwd" if self.backward else "fwd"])

    @property
    def bytes(self) -> int:
        x = 3 if self.form == B2B else 1
        tensors = x + 1 + self.backward * (2 * x + 1) + (self.form == UPDATE) * 2 * self.width
        row = tensors * self.batch * self.tokens + (1 + 2 * self.backward) * self.width
        return row * self.channels * int(self.dtype.itemsize)

    def inputs(self, device: str, seed: int) -> Inputs:
        generator = torch.Generator(device).manual_seed(seed)
        draw = partial(torch.randn, dtype=self.dtype, device=device, generator=generator)

        def large(channels: int) -> Tensor:
            if self.channels_last:
                return draw(self.batch, self.tokens, channels).mT
            return draw(self.batch, channels, self.tokens)

        rows = self.channels * (3 if self.form == B2B else 1)
        x, weight = large(rows), draw(rows, self.width) * self.width**-0.5
        inputs = {"x": x, "weight": weight}
        if self.form == B2B:
            mixer, skip = draw(self.channels, _MIXER_WIDTH), draw(self.channels)
            inputs = {"x": x, "projection": weight, "mixer": mixer, "skip": skip}
        elif self.form != FFT:
            inputs["bias"] = draw(self.channels)
        if self.form == UPDATE:
            # A state that is full of x stays as it is, however often each contender runs.
            inputs |= {"x": x[..., 0], "state": x.repeat(1, 1, self.width)}
        return inputs | ({"grad_out": large(self.channels)} if self.backward else {})

    def _pytorch_function(self) -> Callable[..., Tensor]:
        functions: dict[str, Callable[..., Tensor]]
        functions = {DIRECT: _direct, UPDATE: _update, B2B: _b2b, FFT: _fft}
        return functions[self.form]

    def with_pytorch(self, inputs: Inputs) -> Call:
        return differentiated(self._pytorch_function(), inputs)

    def in_float32(self, inputs: Inputs) -> Any:
        return self.with_pytorch({name: x.float() for name, x in inputs.items()})()

    def compiled(self, inputs: Inputs) -> Call:
        torch.compiler.reset()
        return differentiated(torch.compile(self._pytorch_function(), dynamic=False), inputs)

    def with_fla(self, inputs: Inputs) -> Call:
        if self.form != DIRECT or not self.channels_last:
            raise RefusedError("is timed on channels-last conv1d only")
        conv = importlib.import_module("fla.modules.convolution").causal_conv1d
        if conv.__module__.startswith("treadle."):
            raise RefusedError("the package named fla is treadle.fla")
        return differentiated(lambda x, **rest: conv(x.mT, **rest, activation="silu")[0].mT, inputs)

    def with_treadle(self, inputs: Inputs) -> Call:
        functions: dict[str, Callable[..., Tensor]] = {
            DIRECT: partial(treadle.causal_conv1d, activation="silu"),
            UPDATE: partial(treadle.causal_conv1d_update, activation="silu"),
            B2B: treadle.b2b_causal_conv1d,
            FFT: treadle.fft_causal_conv1d,
        }
        return differentiated(functions[self.form], inputs)


_SHORT = Work(DIRECT, 4, 8192, 4096, 4, channels_last=True)
_LONG = Work(FFT, 4, 8192, 2048, 8192)
# Microseconds on an H100 SXM.
LISTED: dict[Work, dict[str, float]] = {
    _SHORT: {"fla": 214},
    replace(_SHORT, backward=True): {"fla": 1240},
    _LONG: {"torch": 3050},
}
_KINDS = (
    replace(_SHORT, channels_last=False),
    Work(DIRECT, 4, 8192, 1024, 128),
    Work(B2B, 4, 8192, 2048, 3),
    Work(FFT, 1, 65536, 512, 65536),
)


def random_work(seed: int) -> list[Work]:
    """Return eight shapes that nobody tuned for, in both layouts and both directions."""
    random, works = Random(seed), []
    for index in range(8):
        batch, channels = random.randint(1, 8), 8 * random.randint(64, 1024)
        tokens = round(2 ** random.uniform(25, 27) / batch / channels)
        width = random.randint(2, 4)
        works.append(Work(DIRECT, batch, tokens, channels, width, index % 2 == 1, index % 4 < 2))
    return works


def entries(work: Work, peers: Sequence[str], inputs: Inputs) -> Entries:
    ways = {
        TREADLE: work.with_treadle,
        "fla": work.with_fla,
        "torch": work.with_pytorch,
        "compiled": work.compiled,
    }
    return {x: partial(ways[x], inputs) if x in ways else not_a_peer for x in [TREADLE, *peers]}


def _row(work: Work, args: argparse.Namespace) -> Row:
    def fill(result: Result) -> None:
        result.bytes, result.limits = work.bytes, floor.limits(args.rounds)
        result.recorded = dict(LISTED.get(work, {})) if records_apply() else {}
        result.expected_drift = _RECORDED_CEILING / result.limits.ceiling
        inputs = work.inputs("cuda", args.seed)
        usual = ["torch"] if work.form == FFT else ["fla"]
        contenders = entries(work, usual if args.peers is None else args.peers, inputs)
        reference = partial(work.in_float32, inputs)
        time_contenders(result, contenders, Schedule(args.rounds), "cuda", reference=reference)

    return Row(work.name, fill, lambda: work.with_treadle(work.inputs("cuda", args.seed))())


def listed_rows(args: argparse.Namespace) -> list[Row]:
    return [_row(work, args) for work in LISTED]


def kind_rows(args: argparse.Namespace) -> list[Row]:
    works = [replace(work, backward=x) for work in _KINDS for x in (False, True)]
    works += [replace(_LONG, backward=True), Work(UPDATE, 256, 1, 8192, 4)]
    return [_row(work, args) for work in works]


def random_rows(args: argparse.Namespace) -> list[Row]:
    return [_row(work, args) for work in random_work(args.seed)]
