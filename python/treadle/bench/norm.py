"""Norms, against PyTorch's operators and against what torch.compile makes of them."""

import argparse
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random

import torch
from torch import Tensor
from torch.nn import functional

import treadle
from treadle import _core
from treadle.bench import floor
from treadle.bench.attention.speed import records_apply
from treadle.bench.contest import Entries, Outputs, differentiated, not_a_peer, time_contenders
from treadle.bench.graphs import Handle, name_of, planned
from treadle.bench.results import TREADLE, Result, Row
from treadle.bench.timing import Call, Schedule

LAYER, RMS, ADAPTIVE = "LayerNorm", "RMSNorm", "adaptive LayerNorm"
BATCH, INSTANCE = "batch norm", "instance norm"
_IMAGE_AXES = {BATCH: (0, 2, 3), INSTANCE: (2, 3)}
_EPSILON = 1e-5

# By name: x and whichever of weight, bias, residual and grad_out the work has.
Inputs = dict[str, Tensor]


def _with_pytorch(
    kind: str, x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
) -> tuple[Tensor, ...]:
    if residual is not None:
        x = x + residual
    if kind == BATCH:
        out = functional.batch_norm(x, None, None, weight, bias, training=True, eps=_EPSILON)
    elif kind == INSTANCE:
        out = functional.instance_norm(x, None, None, weight, bias, eps=_EPSILON)
    elif kind == RMS:
        out = functional.rms_norm(x, x.shape[-1:], weight, _EPSILON)
    elif kind == ADAPTIVE and bias is not None:
        out = torch.addcmul(bias, functional.layer_norm(x, x.shape[-1:], eps=_EPSILON), weight)
    else:
        out = functional.layer_norm(x, x.shape[-1:], weight, bias, _EPSILON)
    return (out,) if residual is None else (out, x)


def _image_step(axes: Sequence[int], inputs: Inputs) -> Call:
    x, weight, bias = inputs["x"], *(inputs[name].view(-1, 1, 1) for name in ("weight", "bias"))

    def describe(graph: _core.Graph, handles: Sequence[Handle]) -> Sequence[Handle]:
        return graph.norm(handles[0], axes, True, *handles[1:], _EPSILON, None, None, None)[:3]

    forward, (out, *statistics) = planned(describe, [x, weight, bias], {})
    outputs, passes = {"out": out}, [forward]
    if "grad_out" in inputs:
        backward, gradients = planned(
            lambda graph, handles: graph.norm_backward(*handles[:2], axes, *handles[2:], None),
            [inputs["grad_out"], x, *statistics, weight],
            {},
        )
        passes.append(backward)
        for name, gradient in zip(("x", "weight", "bias"), gradients, strict=True):
            outputs[f"grad_{name}"] = gradient.view_as(inputs[name])

    def call() -> Outputs:
        for one in passes:
            one()
        return outputs

    return call


@dataclass(frozen=True)
class Work:
    kind: str
    shape: tuple[int, ...]
    backward: bool = False
    residual: bool = False
    channels_last: bool = False
    dtype: torch.dtype = torch.bfloat16

    @property
    def name(self) -> str:
        words = [self.kind, "x".join(map(str, self.shape))]
        words += ["residual"] * self.residual + ["NHWC"] * self.channels_last
        words += [name_of(self.dtype)] * (self.dtype != torch.bfloat16)
        return " ".join([*words, "fwd+bwd" if self.backward else "fwd"])

    @property
    def bytes(self) -> int:
        tensors = 2 + 2 * self.residual + self.backward * (3 + self.residual)
        return tensors * math.prod(self.shape) * int(self.dtype.itemsize)

    def inputs(self, device: str, seed: int) -> Inputs:
        generator = torch.Generator(device).manual_seed(seed)
        draw = partial(torch.randn, dtype=self.dtype, device=device, generator=generator)
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        large = ["x"] + ["residual"] * self.residual + ["grad_out"] * self.backward
        inputs = {name: draw(self.shape).contiguous(memory_format=layout) for name in large}
        for name in ["weight"] + ["bias"] * (self.kind != RMS):
            if self.kind in _IMAGE_AXES:
                inputs[name] = draw(self.shape[1], dtype=torch.float32)
            elif self.kind == ADAPTIVE:
                inputs[name] = draw(self.shape[0], 1, self.shape[-1])
            else:
                inputs[name] = draw(self.shape[-1])
        return inputs

    def with_pytorch(self, inputs: Inputs) -> Call:
        return differentiated(partial(_with_pytorch, self.kind), inputs)

    def reference(self, inputs: Inputs) -> Call:
        """PyTorch's image norms give float32 gradients that have only the precision of x."""
        if self.kind not in _IMAGE_AXES:
            return self.with_pytorch(inputs)
        return lambda: self.with_pytorch({name: x.double() for name, x in inputs.items()})()

    def compiled(self, inputs: Inputs) -> Call:
        # Otherwise Dynamo gives up on the function after a few shapes.
        torch.compiler.reset()
        function = torch.compile(_with_pytorch, fullgraph=True, dynamic=False)
        return differentiated(partial(function, self.kind), inputs)

    def with_treadle(self, inputs: Inputs) -> Call:
        if self.kind in _IMAGE_AXES:
            return _image_step(_IMAGE_AXES[self.kind], inputs)
        function = treadle.rms_norm if self.kind == RMS else treadle.layer_norm
        return differentiated(partial(function, eps=_EPSILON), inputs)


# Microseconds on an H100 SXM.
LISTED: dict[Work, dict[str, float]] = {
    Work(RMS, (32768, 4096)): {"compiled": 179, "torch": 258},
    Work(RMS, (32768, 4096), backward=True): {"compiled": 504, "torch": 893},
    Work(LAYER, (32768, 4096)): {"compiled": 195, "torch": 236},
    Work(LAYER, (32768, 4096), backward=True): {"compiled": 529, "torch": 903},
}
_WIDTHS = (128, 256, 768, 1536, 2880, 5120, 8192, 12288, 16384, 32768)
_KINDS = (
    Work(RMS, (16384, 4096), residual=True),
    Work(LAYER, (16384, 4096), dtype=torch.float32),
    Work(RMS, (64, 4096)),
    Work(ADAPTIVE, (16, 4096, 1152)),
    Work(INSTANCE, (16, 256, 128, 128)),
    Work(BATCH, (128, 256, 56, 56)),
    Work(BATCH, (128, 256, 56, 56), channels_last=True),
)


def random_work(seed: int) -> list[Work]:
    """Return twelve shapes that nobody tuned for. The last two have odd widths."""
    random, works = Random(seed), []
    for index in range(12):
        width = round(2 ** random.uniform(4, 12 if index < 10 else 10)) * 8
        width += (index >= 10) * random.randrange(1, 8, 2)
        shape = (round(2 ** random.uniform(25, 27) / width), width)
        kind, residual = random.choice([LAYER, RMS]), random.random() < 0.25
        works.append(Work(kind, shape, backward=index % 2 == 1, residual=residual))
    return works


def entries(work: Work, peers: Sequence[str], inputs: Inputs) -> Entries:
    ways = {TREADLE: work.with_treadle, "torch": work.with_pytorch, "compiled": work.compiled}
    return {x: partial(ways[x], inputs) if x in ways else not_a_peer for x in [TREADLE, *peers]}


def _row(work: Work, args: argparse.Namespace, usual_peers: Sequence[str] = ("torch",)) -> Row:
    def fill(result: Result) -> None:
        result.bytes, result.limits = work.bytes, floor.limits(args.rounds)
        result.recorded = dict(LISTED.get(work, {})) if records_apply() else {}
        inputs = work.inputs("cuda", args.seed)
        contenders = entries(work, usual_peers if args.peers is None else args.peers, inputs)
        time_contenders(
            result,
            contenders,
            Schedule(args.rounds),
            "cuda",
            reference=work.reference(inputs),
            trusts_peers=work.kind not in _IMAGE_AXES,
        )

    return Row(work.name, fill, lambda: work.with_treadle(work.inputs("cuda", args.seed))())


def listed_rows(args: argparse.Namespace) -> list[Row]:
    return [_row(work, args, ["compiled", "torch"]) for work in LISTED]


def width_rows(args: argparse.Namespace) -> list[Row]:
    return [_row(Work(kind, (2**27 // n, n)), args) for kind in (RMS, LAYER) for n in _WIDTHS]


def kind_rows(args: argparse.Namespace) -> list[Row]:
    return [_row(replace(work, backward=x), args) for work in _KINDS for x in (False, True)]


def random_rows(args: argparse.Namespace) -> list[Row]:
    return [_row(work, args) for work in random_work(args.seed)]
