"""The operators treadle::norm and treadle::norm_backward, and the former's derivative."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import _core
from treadle._errors import InvalidArgumentError, UnsupportedError
from treadle._torch_state import is_differentiated, is_intercepted
from treadle.torch._wanted import with_gaps

# The results are contiguous whatever the inputs' strides.
_TAGS = (torch.Tag.pt2_compliant_tag,)

_library = torch.library.Library("treadle", "FRAGMENT")
# It returns out, x + residual, mean and inv_std. One that does not exist has no elements.
_library.define(
    "norm(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, float eps, bool subtract_mean) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    tags=_TAGS,
)
# It returns those of the gradients of x, weight and bias that are wanted.
_library.define(
    "norm_backward(Tensor x, Tensor? weight, Tensor? bias, Tensor? mean, Tensor inv_std, "
    "Tensor grad_out, Tensor? grad_total, bool[3] wanted) -> Tensor[]",
    tags=_TAGS,
)
_forward = torch.ops.treadle.norm.default
_backward = torch.ops.treadle.norm_backward.default


def norm(arrays: tuple[Any, ...], eps: float, subtract_mean: bool) -> Any:
    """Serve `treadle.layer_norm` or `treadle.rms_norm` where PyTorch has to see the call."""
    for name, array in zip(("weight", "bias", "residual"), arrays[1:], strict=True):
        if array is not None and not isinstance(array, Tensor):
            raise InvalidArgumentError(
                f"{name} is a {type(array).__name__}, but must be a tensor, as PyTorch follows x"
            )
    if not isinstance(eps, numbers.Real):
        raise InvalidArgumentError(f"eps is {eps!r}, but must be a number")
    return _forward(*arrays, eps, subtract_mean)[:2]


# The fake kernels also allocate for the real ones, so traced and real strides cannot disagree.
def _empty_results(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    _weight, _bias, residual, _eps, subtract_mean = rest
    total = x.new_empty(0) if residual is None else residual.new_empty(x.shape)
    rows, dtype = (*x.shape[:-1], 1), torch.promote_types(total.dtype, torch.float32)
    mean = x.new_empty(rows if subtract_mean else (0,), dtype=dtype)
    return x.new_empty(x.shape), total, mean, x.new_empty(rows, dtype=dtype)


def _run_forward(*arguments: Any) -> tuple[Tensor, ...]:
    out, total, mean, inv_std = results = _empty_results(*arguments)
    _core.norm(*arguments, (out, total, mean if arguments[-1] else None, inv_std), None)
    return results


def _empty_gradients(*arguments: Any) -> list[Tensor]:
    pairs = zip(arguments[:3], arguments[-1], strict=True)
    return [tensor.new_empty(tensor.shape) for tensor, is_wanted in pairs if is_wanted]


def _run_backward(*arguments: Any) -> list[Tensor]:
    x, weight, _bias, *others, wanted = arguments
    gradients = _empty_gradients(*arguments)
    _core.norm_backward(x, weight, *others, with_gaps(gradients, wanted))
    return gradients


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    x, weight, bias, residual, _eps, subtract_mean = inputs
    _out, total, mean, inv_std = output
    ctx.mark_non_differentiable(mean, inv_std, *([total] if residual is None else []))
    ctx.set_materialize_grads(False)
    ctx.x_type = x.dtype
    normalised = x if residual is None else total
    ctx.save_for_backward(normalised, weight, bias, mean if subtract_mean else None, inv_std)


def _differentiate(ctx: Any, grad_out: Any, grad_total: Any, *_: Any) -> tuple[Any, ...]:
    for_x, for_weight, for_bias, for_residual = ctx.needs_input_grad[:4]
    grad, grad_weight, grad_bias = grad_total, None, None
    if grad_out is not None:
        tensors = (*ctx.saved_tensors, grad_out, grad_total)
        wanted = [for_x or for_residual, for_weight, for_bias]
        is_seen = is_intercepted(torch, tensors) or is_differentiated(torch, tensors)
        gradients = (_backward if is_seen else _run_backward)(*tensors, wanted)
        grad, grad_weight, grad_bias = with_gaps(gradients, wanted)
    grad_x = grad.to(ctx.x_type) if for_x and grad is not None else None
    return grad_x, grad_weight, grad_bias, grad if for_residual else None, None, None


def _refuse_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise UnsupportedError(
        "Treadle's norms have no second derivative; for double backward use PyTorch's layer_norm "
        "or rms_norm"
    )


for _operator, _kernel, _fake in (
    (_forward, _run_forward, _empty_results),
    (_backward, _run_backward, _empty_gradients),
):
    torch.library.register_kernel(_operator, None, _kernel, lib=_library)
    torch.library.register_fake(_operator, _fake, lib=_library)
torch.library.register_autograd(_forward, _differentiate, setup_context=_save, lib=_library)
torch.library.register_autograd(_backward, _refuse_second_derivative, lib=_library)
