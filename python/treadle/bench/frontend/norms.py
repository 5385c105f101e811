"""Norms as cuDNN Frontend's users write them, with the fusions that cuDNN offers."""

import argparse
import math
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor

from treadle.bench.contest import Outputs
from treadle.bench.frontend.program import Inputs, Program, row
from treadle.bench.graphs import name_of
from treadle.bench.results import Row

LAYER, RMS, ADAPTIVE = "layernorm", "rmsnorm", "adalayernorm"
INSTANCE, BATCH = "instancenorm", "batchnorm"
TRAINING, INFERENCE, BACKWARD = "fwd", "inference", "bwd"
# The first is added before a norm of rows, and to the gradient after it. RELU has a mask of bits,
# and ADD_RELU adds a residual before that. CENTRED adds 1 to the scale. FP8 has an amax.
RESIDUAL, RELU, ADD_RELU, CENTRED, FP8 = "residual", "relu", "add+relu", "centred", "fp8"
_EPSILON, _MOMENTUM = 1e-5, 0.125


def _channels_last(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    strides = [math.prod(shape[axis + 1 :]) * shape[1] for axis in range(2, len(shape))]
    return torch.empty_strided(
        shape, (math.prod(shape[1:]), 1, *strides), dtype=dtype, device="meta"
    )


def _bits(mask: Tensor) -> Tensor:
    """The flags that the first eighth of a BOOLEAN tensor's memory holds."""
    packed = mask.view(torch.uint8).as_strided((mask.numel() // 8, 1), (1, 1))
    flags = packed >> torch.arange(8, dtype=torch.uint8, device=mask.device) & 1
    return flags.as_strided(mask.shape, mask.stride())


@dataclass(frozen=True)
class Work:
    kind: str
    # (rows, width), (batch, rows, width) if adaptive, or (N, C, H, W).
    shape: tuple[int, ...]
    phase: str = TRAINING
    fusion: str = ""
    dtype: torch.dtype = torch.bfloat16
    channels_first: bool = False

    @property
    def name(self) -> str:
        words = [self.kind, "x".join(map(str, self.shape)), self.fusion]
        words += ["NCHW"] * self.channels_first
        words += [name_of(self.dtype)] * (self.dtype != torch.bfloat16)
        return " ".join(filter(None, [*words, self.phase]))

    @property
    def bytes(self) -> int:
        """Of the tensors as large as x, each moved once."""
        is_backward, size = self.phase == BACKWARD, int(self.dtype.itemsize)
        more = {RESIDUAL: size * (2 - is_backward), RELU: 1 / 8, ADD_RELU: size + 1 / 8}
        each = size * (2 + is_backward) + {**more, FP8: 1 - size}.get(self.fusion, 0)
        return round(each * math.prod(self.shape))

    @property
    def _axes(self) -> tuple[int, ...]:
        return {ADAPTIVE: (2,), INSTANCE: (2, 3), BATCH: (0, 2, 3)}.get(self.kind, (1,))

    def _like(self, dtype: torch.dtype, without: tuple[int, ...] = ()) -> Tensor:
        """A meta tensor laid out like x, with 1 for the dims `without`."""
        padded = (*self.shape, 1, 1) if len(self.shape) == 2 else self.shape
        shape = tuple(1 if axis in without else size for axis, size in enumerate(padded))
        if self.kind == ADAPTIVE or self.channels_first:
            return torch.empty(shape, dtype=dtype, device="meta")
        return _channels_last(shape, dtype)

    def _moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.kind == RMS:
            return x.new_zeros(()), x.square().mean(self._axes, keepdim=True)
        variance, mean = torch.var_mean(x, self._axes, correction=0, keepdim=True)
        return mean, variance

    def inputs(self, device: str, seed: int) -> Inputs:
        generator = torch.Generator(device).manual_seed(seed)

        def empty(like: Tensor) -> Tensor:
            return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)

        def draw(like: Tensor) -> Tensor:
            return empty(like).normal_(0.5, generator=generator)

        large, statistic = self._like(self.dtype), self._like(torch.float32, self._axes)
        if self.kind in (INSTANCE, BATCH):
            small = self._like(torch.float32, (0, 2, 3))
        else:
            small = self._like(self.dtype, (1,) if self.kind == ADAPTIVE else (0,))
        inputs = {"x": draw(large), "scale": draw(small), "bias": draw(small)}
        if self.phase == BACKWARD or (self.kind, self.phase) == (BATCH, INFERENCE):
            mean, variance = self._moments(inputs["x"].float())
            inputs["mean"] = empty(statistic).copy_(mean)
            inputs["inv_std"] = empty(statistic).copy_(torch.rsqrt(variance + _EPSILON))
        elif self.kind == BATCH:
            inputs |= {"old_mean": draw(small), "old_variance": draw(small)}
        if self.phase == BACKWARD:
            inputs["grad"] = draw(large)
            if self.fusion in (RELU, ADD_RELU):
                bits = empty(self._like(torch.uint8)).random_(generator=generator)
                inputs["mask"] = bits.view(torch.bool)
        if self.fusion == RESIDUAL or (self.fusion == ADD_RELU and self.phase != BACKWARD):
            inputs["residual"] = draw(large)
        if self.fusion == FP8:
            inputs["factor"] = torch.full([1] * large.ndim, 4.0, device=device)
        return inputs

    def describe(self, program: Program, inputs: Inputs) -> None:
        (self._backward if self.phase == BACKWARD else self._forward)(program, inputs)

    def _number(self, program: Program, value: float) -> Any:
        return program.scalar(value, 3 if self.kind == ADAPTIVE else 4)

    def _scale(self, program: Program, inputs: Inputs) -> Any:
        scale = program.input(inputs["scale"])
        if self.fusion != CENTRED:
            return scale
        shifted = program.graph.add(scale, self._number(program, 1))
        return shifted.set_dim(scale.get_dim()).set_stride(scale.get_stride())

    def _normalised(self, program: Program, inputs: Inputs, x: Any) -> Any:
        graph, scale = program.graph, self._scale(program, inputs)
        bias = None if self.kind == RMS else program.input(inputs["bias"])
        if (self.kind, self.phase) == (BATCH, INFERENCE):
            given = (program.input(inputs[name]) for name in ("mean", "inv_std"))
            return graph.batchnorm_inference(x, *given, scale, bias)
        epsilon, names = self._number(program, _EPSILON), ["mean", "inv_std"][self.kind == RMS :]
        if self.kind == BATCH:
            old = (program.input(inputs[name]) for name in ("old_mean", "old_variance"))
            momentum = self._number(program, _MOMENTUM)
            y, *statistics = graph.batchnorm(x, scale, bias, *old, epsilon, momentum)
            names += ["running_mean", "running_variance"]
        else:
            phases = program.cudnn.norm_forward_phase
            phase = phases.TRAINING if self.phase == TRAINING else phases.INFERENCE
            y, *statistics = getattr(graph, self.kind)(
                norm_forward_phase=phase, input=x, scale=scale, bias=bias, epsilon=epsilon
            )
        if self.phase == TRAINING:
            for name, statistic in zip(names, statistics, strict=True):
                program.output(name, statistic, self._like(torch.float32, self._axes))
        return y

    def _forward(self, program: Program, inputs: Inputs) -> None:
        graph, x, large = program.graph, program.input(inputs["x"]), self._like(self.dtype)
        if self.fusion == RESIDUAL:
            x = graph.add(x, program.input(inputs["residual"]))
            program.output("total", x, large)
        y = self._normalised(program, inputs, x)
        if self.fusion == ADD_RELU:
            y = graph.add(y, program.input(inputs["residual"]))
        if self.fusion in (RELU, ADD_RELU):
            y = graph.relu(y)
            if self.phase == TRAINING:
                mask = graph.cmp_gt(y, self._number(program, 0))
                # Rounding decides the bits of results near zero.
                program.output("mask", mask, self._like(torch.bool), compared=False)
        if self.fusion == FP8:
            amax = graph.reduction(input=y, mode=program.cudnn.reduction_mode.AMAX)
            program.output("amax", amax, inputs["factor"])
            y, large = (
                graph.mul(y, program.input(inputs["factor"])),
                self._like(torch.float8_e4m3fn),
            )
        program.output("y", y, large)

    def _backward(self, program: Program, inputs: Inputs) -> None:
        graph, large = program.graph, self._like(self.dtype)
        grad, x, inv_std = (program.input(inputs[name]) for name in ("grad", "x", "inv_std"))
        scale = self._scale(program, inputs)
        if "mask" in inputs:
            grad = graph.mul(grad, program.input(inputs["mask"]))
            if self.kind == BATCH:
                grad.set_data_type(self.dtype)
        if self.fusion == ADD_RELU:
            program.output("grad_residual", grad, large)
        if self.kind == RMS:
            grad_x, *others = graph.rmsnorm_backward(grad, x, scale, inv_std, False)
        else:
            backward = getattr(graph, f"{self.kind}_backward")
            grad_x, *others = backward(grad, x, scale, program.input(inputs["mean"]), inv_std)
        if self.fusion == RESIDUAL:
            grad_x = graph.add(grad_x, program.input(inputs["residual"]))
        program.output("grad_x", grad_x, large)
        for name, gradient in zip(("grad_scale", "grad_bias"), others, strict=True):
            if gradient is not None:
                program.output(name, gradient, inputs["scale"])

    def reference(self, inputs: Inputs) -> Outputs:
        """From the definitions, in float64."""
        given = {name: x.double() for name, x in inputs.items() if name != "mask"}
        x, scale = given["x"], given["scale"] + (self.fusion == CENTRED)
        if self.phase == BACKWARD:
            grad = given["grad"] * (_bits(inputs["mask"]) if "mask" in inputs else 1)
            unit, scaled = (x - given["mean"]) * given["inv_std"], grad * scale
            mean = partial(torch.mean, dim=self._axes, keepdim=True)
            rest = scaled - unit * mean(scaled * unit) - (self.kind != RMS) * mean(scaled)
            return {
                "grad_x": rest * given["inv_std"] + given.get("residual", 0),
                "grad_scale": (grad * unit).sum_to_size(scale.shape),
                "grad_bias": grad.sum_to_size(scale.shape),
                "grad_residual": grad,
            }
        if self.fusion == RESIDUAL:
            x = (x + given["residual"]).to(self.dtype).double()
        centre, variance = self._moments(x)
        inv_std = torch.rsqrt(variance + _EPSILON)
        y = (x - centre) * inv_std * scale + (self.kind != RMS) * given["bias"]
        if self.fusion in (RELU, ADD_RELU):
            y = torch.relu(y + given.get("residual", 0))
        outputs = {"total": x, "mean": centre, "inv_std": inv_std, "amax": y.abs().max()}
        if "old_mean" in given:
            unbiased = variance / (1 - variance.numel() / x.numel())
            outputs["running_mean"] = given["old_mean"].lerp(centre, _MOMENTUM)
            outputs["running_variance"] = given["old_variance"].lerp(unbiased, _MOMENTUM)
        return outputs | {"y": y * given.get("factor", 1)}


_TRAINED = (
    Work(LAYER, (4096, 128), dtype=torch.float16),
    Work(LAYER, (400, 768)),
    Work(LAYER, (2048, 1024)),
    Work(LAYER, (16384, 768)),
    Work(LAYER, (4096, 12288)),
    Work(LAYER, (8192, 2048), dtype=torch.float32),
    Work(LAYER, (8192, 4096), fusion=CENTRED),
    Work(LAYER, (16384, 1024), fusion=RELU),
    Work(RMS, (256, 4096)),
    Work(RMS, (8192, 8192)),
    Work(RMS, (262144, 128)),
    Work(RMS, (8192, 4096), fusion=RESIDUAL),
    Work(ADAPTIVE, (8, 4096, 1152)),
    Work(INSTANCE, (16, 32, 64, 64), dtype=torch.float16),
    Work(INSTANCE, (8, 128, 128, 128)),
    # ResNet-50's.
    Work(BATCH, (64, 64, 112, 112), fusion=RELU),
    Work(BATCH, (64, 256, 56, 56), fusion=ADD_RELU),
    Work(BATCH, (64, 64, 56, 56)),
    Work(BATCH, (64, 512, 28, 28)),
    Work(BATCH, (64, 128, 28, 28), fusion=RELU),
    Work(BATCH, (64, 1024, 14, 14), fusion=ADD_RELU),
    Work(BATCH, (64, 256, 14, 14)),
    Work(BATCH, (64, 2048, 7, 7)),
    Work(BATCH, (64, 512, 7, 7), fusion=RELU),
    Work(BATCH, (32, 128, 28, 28), dtype=torch.float32, channels_first=True),
)
_FORWARD_ONLY = (
    Work(RMS, (1, 8192), INFERENCE),
    Work(RMS, (32, 4096), INFERENCE),
    Work(LAYER, (128, 1024), INFERENCE),
    Work(LAYER, (8192, 4096), fusion=FP8),
    Work(RMS, (8192, 8192), fusion=FP8),
    Work(BATCH, (64, 256, 56, 56), INFERENCE),
)


def random_work(seed: int) -> list[Work]:
    """Return ten shapes that nobody tuned for. The last norm of rows has an odd width."""
    random, works = Random(seed), []
    for index, kind in enumerate([BATCH] * 4 + [LAYER, RMS] * 3):
        elements, phase = 2 ** random.uniform(19, 26), random.choice([TRAINING, BACKWARD])
        shape: tuple[int, ...]
        if kind == BATCH:
            channels, side = round(2 ** random.uniform(1, 7)) * 8, random.randrange(5, 40)
            shape = (math.ceil(elements / channels / side**2), channels, side, side)
        else:
            width = round(2 ** random.uniform(4, 10)) * 8 + (index == 9)
            shape = (round(elements / width), width)
        works.append(Work(kind, shape, phase))
    return works


def all_work(seed: int) -> list[Work]:
    trained = [replace(work, phase=x) for work in _TRAINED for x in (TRAINING, BACKWARD)]
    return [*trained, *_FORWARD_ONLY, *random_work(seed)]


def rows(args: argparse.Namespace) -> list[Row]:
    # cuDNN 9.19 leaves a channels-last instance norm's gradient of the bias unwritten.
    return [
        row(x, args, bytes_moved=x.bytes, reference=x.reference, trusts_cudnn=x.kind != INSTANCE)
        for x in all_work(args.seed)
    ]
