"""`pygraph`'s normalisations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from treadle.cudnn import _enums
from treadle.cudnn._recorder import Recorder, numbered
from treadle.cudnn._tensor import tensor

Method = Callable[..., list[Any]]

_NOT_SET = _enums.data_type.NOT_SET
_GRADIENTS = ("DX", "DSCALE", "DBIAS")
# The order of positional arguments since release 1.29.
_PHASE_LAST = ("input", "scale", "bias", "epsilon", "norm_forward_phase")


def _forward(operation: str, *statistics: str) -> Method:
    def method(
        self: Recorder,
        norm_forward_phase: Any,
        input: tensor,
        scale: tensor,
        bias: tensor | None = None,
        epsilon: tensor | None = None,
        compute_data_type: Any = _NOT_SET,
        name: str = "",
    ) -> list[Any]:
        """Return Y and the statistics, which are None unless the phase is TRAINING."""
        phase = _enums.norm_forward_phase(norm_forward_phase)
        results = ["Y", *(role if phase is phase.TRAINING else None for role in statistics)]
        inputs = {"input": input, "scale": scale, "bias": bias, "epsilon": epsilon}
        attributes = {"phase": phase.value or None}
        return self._add(operation, name, compute_data_type, inputs, results, attributes)

    @functools.wraps(method)
    def in_either_order(self: Recorder, *positional: Any, **keywords: Any) -> list[Any]:
        if positional and (isinstance(positional[0], tensor) or hasattr(positional[0], "shape")):
            if len(positional) > len(_PHASE_LAST):
                raise TypeError(f"{operation} takes only {', '.join(_PHASE_LAST)} by position")
            return method(self, **dict(zip(_PHASE_LAST, positional, strict=False)), **keywords)
        return method(self, *positional, **keywords)

    return in_either_order


def _backward(operation: str) -> Method:
    def method(
        self: Recorder,
        grad: tensor,
        input: tensor,
        scale: tensor,
        mean: tensor | None = None,
        inv_variance: tensor | None = None,
        compute_data_type: Any = _NOT_SET,
        name: str = "",
    ) -> list[Any]:
        """Return the gradients of the input, the scale and the bias."""
        inputs = {
            "grad": grad,
            "input": input,
            "scale": scale,
            "mean": mean,
            "inv_variance": inv_variance,
        }
        return self._add(operation, name, compute_data_type, inputs, _GRADIENTS)

    return method


class Norm(Recorder):
    layernorm = _forward("layernorm", "MEAN", "INV_VARIANCE")
    adalayernorm = _forward("adalayernorm", "MEAN", "INV_VARIANCE")
    instancenorm = _forward("instancenorm", "MEAN", "INV_VARIANCE")
    rmsnorm = _forward("rmsnorm", "INV_VARIANCE")

    layernorm_backward = _backward("layernorm_backward")
    adalayernorm_backward = _backward("adalayernorm_backward")
    instancenorm_backward = _backward("instancenorm_backward")

    def rmsnorm_backward(
        self,
        grad: tensor,
        input: tensor,
        scale: tensor,
        inv_variance: tensor,
        has_dbias: bool = True,
        compute_data_type: Any = _NOT_SET,
        name: str = "",
    ) -> list[Any]:
        inputs = {"grad": grad, "input": input, "scale": scale, "inv_variance": inv_variance}
        results = ("DX", "Dscale", "Dbias" if has_dbias else None)
        return self._add("rmsnorm_backward", name, compute_data_type, inputs, results)

    def batchnorm(
        self,
        input: tensor,
        scale: tensor,
        bias: tensor,
        in_running_mean: tensor | None = None,
        in_running_var: tensor | None = None,
        epsilon: tensor | None = None,
        momentum: tensor | None = None,
        peer_stats: Sequence[tensor] = (),
        compute_data_type: Any = _NOT_SET,
        name: str = "",
    ) -> list[Any]:
        """Return Y, the mean, the inverse variance, and the next running mean and variance."""
        inputs = {
            "input": input, "scale": scale, "bias": bias, "epsilon": epsilon, "momentum": momentum,
            "in_running_mean": in_running_mean, "in_running_var": in_running_var,
            **numbered(peer_stats, "peer_stats."),
        }  # fmt: skip
        running = (
            (None, None) if in_running_mean is None else ("NEXT_RUNNING_MEAN", "NEXT_RUNNING_VAR")
        )
        results = ("Y", "MEAN", "INV_VARIANCE", *running)
        return self._add("batchnorm", name, compute_data_type, inputs, results)

    def batchnorm_inference(
        self,
        input: tensor,
        mean: tensor,
        inv_variance: tensor,
        scale: tensor,
        bias: tensor,
        compute_data_type: Any = _NOT_SET,
        name: str = "",
    ) -> tensor:
        inputs = {
            "input": input,
            "mean": mean,
            "inv_variance": inv_variance,
            "scale": scale,
            "bias": bias,
        }
        return self._add_one("batchnorm_inference", name, compute_data_type, inputs, "Y")

    def batchnorm_backward(
        self,
        grad: tensor,
        input: tensor,
        scale: tensor,
        mean: tensor,
        inv_variance: tensor,
        peer_stats: Sequence[tensor] = (),
        compute_data_type: Any = _NOT_SET,
        name: str = "",
    ) -> list[Any]:
        inputs = {
            "grad": grad, "input": input, "scale": scale, "mean": mean,
            "inv_variance": inv_variance, **numbered(peer_stats, "peer_stats."),
        }  # fmt: skip
        return self._add("batchnorm_backward", name, compute_data_type, inputs, _GRADIENTS)

    def genstats(
        self, input: tensor, compute_data_type: Any = _NOT_SET, name: str = ""
    ) -> list[Any]:
        """Return each channel's sum and sum of squares."""
        return self._add("genstats", name, compute_data_type, {"input": input}, ("SUM", "SQ_SUM"))
