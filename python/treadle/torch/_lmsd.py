"""The operators treadle::lmsd and treadle::lmsd_backward, and the former's derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import _core
from treadle._errors import UnsupportedError
from treadle.torch._operators import deliver
from treadle.torch._selection import require_tensors

# The results are contiguous whatever the inputs' strides.
_TAGS = (torch.Tag.pt2_compliant_tag,)
_INPUTS = "Tensor x, Tensor u, Tensor weight, Tensor bias"
_OPTIONS = "float eps, float dropout, bool silu, bool concat_u, bool concat_x"

_library = torch.library.Library("treadle", "FRAGMENT")
# It returns y, mean, inv_std and, with dropout, the mask.
_library.define(f"lmsd({_INPUTS}, Tensor? rng_state, {_OPTIONS}) -> Tensor[]", tags=_TAGS)
# It returns the gradients of x, u, the bias and, if wanted, the weight.
_library.define(
    f"lmsd_backward({_INPUTS}, Tensor mean, Tensor inv_std, Tensor? mask, Tensor grad_y, "
    f"{_OPTIONS}, bool for_weight) -> Tensor[]",
    tags=_TAGS,
)
_forward = torch.ops.treadle.lmsd.default
_backward = torch.ops.treadle.lmsd_backward.default


def lmsd(arrays: tuple[Any, ...], options: tuple[Any, ...]) -> list[Tensor]:
    """Serve `treadle.lmsd` where PyTorch has to see the call."""
    require_tensors(("x", "u", "weight", "bias", "rng_state"), arrays)
    return list(_forward(*arrays, *options))


def backward(
    arrays: tuple[Any, ...], options: tuple[Any, ...], buffers: tuple[Any, ...]
) -> list[Any]:
    """Serve `run_backward` likewise."""
    gradients = _backward(*arrays, *options, len(buffers) == 4)
    names = ("grad_x", "grad_u", "grad_bias", "grad_weight")
    return [deliver(*each) for each in zip(names, gradients, buffers, strict=False)]


def _run_forward(*arguments: Any) -> list[Tensor]:
    return _core.lmsd(arguments[:5], arguments[5:])


def _empty_results(x: Tensor, *rest: Any) -> list[Tensor]:
    dropout, _silu, concat_u, concat_x = rest[-4:]
    rows, width = x.shape
    wide = torch.promote_types(x.dtype, torch.float32)
    statistics = [x.new_empty(rows, dtype=wide) for _ in range(2)]
    mask = [x.new_empty(x.shape, dtype=torch.int8)] if dropout else []
    return [x.new_empty(rows, width * (1 + concat_u + concat_x)), *statistics, *mask]


def _run_backward(*arguments: Any) -> list[Tensor]:
    return _core.lmsd_backward(arguments[:8], arguments[8:-1], (None,) * (3 + arguments[-1]))


def _empty_gradients(
    x: Tensor, u: Tensor, weight: Tensor, bias: Tensor, *rest: Any
) -> list[Tensor]:
    return [of.new_empty(of.shape) for of in (x, u, bias, weight)[: 3 + rest[-1]]]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[5:]
    ctx.save_for_backward(*inputs[:4], *[*output, None][1:4])


def _differentiate(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Any, ...]:
    if gradients[0] is None:
        return (None,) * 10
    found = _backward(*ctx.saved_tensors, gradients[0], *ctx.options, ctx.needs_input_grad[2])
    x, u, bias, weight = [*found, None][:4]
    return (x, u, weight, bias, *[None] * 6)


def _refuse_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise UnsupportedError("treadle.lmsd has no second derivative")


for _operator, _kernel, _fake in (
    (_forward, _run_forward, _empty_results),
    (_backward, _run_backward, _empty_gradients),
):
    torch.library.register_kernel(_operator, None, _kernel, lib=_library)
    torch.library.register_fake(_operator, _fake, lib=_library)
torch.library.register_autograd(_forward, _differentiate, setup_context=_save, lib=_library)
torch.library.register_autograd(_backward, _refuse_second_derivative, lib=_library)
