"""Adds norms to a graph. Their gradients come from autograd, in float64."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from harness.fusion import Fusion, Value, name_of, rounded, widened
from treadle import _core

Scalar = float | Value


class Normed(NamedTuple):
    output: Value
    mean: Value | None
    inv_std: Value | None
    running_mean: Value | None
    running_variance: Value | None


def _handle(x: Value | float | None) -> object:
    return x.handle if isinstance(x, Value) else x


def _wanted(x: Value | float | None, default: float = 0.0) -> Tensor | float:
    return x.wanted if isinstance(x, Value) else default if x is None else x


def _values(handles: Sequence[object], wanted: Sequence[Tensor | None]) -> list[Value | None]:
    return [handle and Value(handle, one) for handle, one in zip(handles, wanted, strict=True)]


def moments(x: Tensor, axes: Sequence[int], subtract_mean: bool) -> tuple[Tensor, Tensor]:
    mean = x.mean(axes, keepdim=True) if subtract_mean else x.new_zeros(())
    return mean, (x - mean).square().mean(axes, keepdim=True)


def assert_close(
    found: Tensor, wanted: Tensor, bits: float, message: str = "", size: float = 0
) -> None:
    """Allows half a last bit for storing, and `bits` of the arithmetic's on the largest element.

    `size` stands in for that element where a whole result may cancel to 0.
    """
    arithmetic = torch.float64 if found.dtype == torch.float64 else torch.float32
    largest = max(float(wanted.nan_to_num(0).abs().max()) if wanted.numel() else 0, size)
    stored = torch.finfo(found.dtype)
    torch.testing.assert_close(
        widened(found.detach().cpu()),
        wanted,
        rtol=stored.eps / 2,
        atol=bits * torch.finfo(arithmetic).eps * largest + stored.smallest_normal * stored.eps / 2,
        equal_nan=True,
        msg=lambda text: f"{text}\n{message}",
    )


class Norms(Fusion):
    """Results are left unrounded, so a test casts with `stored` or a type that it then checks."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def random(
        self, shape: Sequence[int], dtype: torch.dtype, mean: float = 0.0, **layout: object
    ) -> Value:
        values = torch.randn(tuple(shape), generator=self._generator, dtype=torch.float64)
        return self.input((values + mean).to(dtype), **layout)

    def stored(self, x: Value, dtype: torch.dtype) -> Value:
        return Value(self.call("identity", x, dtype=dtype).handle, x.wanted)

    def norm(
        self,
        x: Value,
        axes: Sequence[int] = (-1,),
        *,
        subtract_mean: bool = True,
        scale: Value | None = None,
        bias: Value | None = None,
        epsilon: Scalar = 1e-5,
        dtype: torch.dtype | None = None,
        running: tuple[Value, Value, Scalar] | None = None,
        statistics: tuple[Value | None, Value] | None = None,
    ) -> Normed:
        handles = self.graph.norm(
            x.handle,
            axes,
            subtract_mean,
            *map(_handle, (scale, bias, epsilon)),
            name_of(dtype),
            running and tuple(map(_handle, running)),
            statistics and tuple(map(_handle, statistics)),
        )
        self.graph.describe(handles[0])
        mean, variance = moments(x.wanted, axes, subtract_mean)
        inv_std = (variance + _wanted(epsilon)).rsqrt()
        if statistics:
            mean, inv_std = map(_wanted, statistics)
        output = (x.wanted - mean) * inv_std * _wanted(scale, 1.0) + _wanted(bias)
        successors = [None, None]
        if running:
            *olds, momentum = map(_wanted, running)
            count = math.prod(x.wanted.shape[axis] for axis in axes)
            news = (mean, variance * count / max(count - 1, 1))
            successors = [
                ((1 - momentum) * old + momentum * new).reshape(old.shape)
                for old, new in zip(olds, news, strict=True)
            ]
        return Normed(*_values(handles, [output, mean, inv_std, *successors]))

    def norm_backward(
        self,
        grad_output: Value,
        x: Value,
        axes: Sequence[int] = (-1,),
        *,
        subtract_mean: bool = True,
        scale: Value | None = None,
        bias_dims: Sequence[int] | None = None,
    ) -> list[Value | None]:
        """Adds the statistics as inputs, and returns the gradients of x, the scale and the bias."""
        leaf = x.wanted.clone().requires_grad_()
        factor = (scale.wanted.clone() if scale else leaf.new_ones(())).requires_grad_()
        bias = leaf.new_zeros(factor.shape if bias_dims is None else bias_dims).requires_grad_()
        mean, variance = moments(leaf, axes, subtract_mean)
        inv_std = (variance + 1e-5).rsqrt()
        output = (leaf - mean) * inv_std * factor + bias
        wanted = torch.autograd.grad(output, (leaf, factor, bias), grad_output.wanted)

        held = torch.promote_types(self.dtype(x), torch.float32)
        handles = self.graph.norm_backward(
            grad_output.handle,
            x.handle,
            axes,
            self.input(mean.detach().to(held)).handle if subtract_mean else None,
            self.input(inv_std.detach().to(held)).handle,
            _handle(scale),
            bias_dims,
        )
        return _values(handles, wanted)

    def outputs(self, *values: Value | None, **layout: object) -> list[Tensor]:
        return [self.output(x, **layout) for x in values if x is not None]

    def results(self) -> list[Tensor]:
        return [tensor for _, tensor in self._outputs]

    def check_norms(self, bits: float = 8, size: float = 0, **knobs: int) -> _core.Plan:
        plan = self.run(**knobs)
        for number, (x, tensor) in enumerate(self._outputs):
            # FP8 saturates.
            most = rounded(torch.tensor(math.inf), tensor.dtype)
            message = f"output {number} of\n{plan.explain()}"
            assert_close(tensor, x.wanted.clamp(-most, most), bits, message, size)
        return plan


class Kind(NamedTuple):
    dims: tuple[int, ...]
    axes: tuple[int, ...]
    parameters: tuple[int, ...]
    subtract_mean: bool = True
    order: tuple[int, ...] | None = None
    # Whether rows are innermost in memory, so that a pass is one step.
    is_held: bool = True


def assert_one_kernel(plan, is_held=True):
    assert (plan.explain().startswith("step 0: norm") and len(plan.engines()) == 1) == is_held


def forward(kind, dtype, parameter_dtype, seed=0, **layout):
    norms = Norms(seed)
    x = norms.random(kind.dims, dtype, mean=1.5, order=kind.order, **layout)
    scale, bias = (norms.random(kind.parameters, parameter_dtype) for _ in range(2))
    result = norms.norm(x, kind.axes, subtract_mean=kind.subtract_mean, scale=scale, bias=bias)
    norms.output(result.output, order=kind.order, **layout)
    norms.outputs(result.mean, result.inv_std)
    return norms


def backward(kind, dtype, parameter_dtype, seed=0, **layout):
    norms = Norms(seed)
    x = norms.random(kind.dims, dtype, mean=1.5, order=kind.order, **layout)
    grad = norms.random(kind.dims, dtype, order=kind.order)
    scale = norms.random(kind.parameters, parameter_dtype)
    grad_x, *others = norms.norm_backward(
        grad, x, kind.axes, subtract_mean=kind.subtract_mean, scale=scale
    )
    norms.output(grad_x, order=kind.order, **layout)
    norms.outputs(*others)
    return norms
