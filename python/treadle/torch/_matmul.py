"""The operators treadle::matmul and treadle::activation_backward, and the former's derivative."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from treadle import _core
from treadle._dtensors import is_dtensor, on_shards, row_letters
from treadle._errors import InvalidArgumentError, UnsupportedError
from treadle._matmul import GATED, NO_CONSTANTS
from treadle._quantized import arrays_of
from treadle._torch_state import is_differentiated
from treadle.torch._operators import autocast

# The results are contiguous whatever the inputs' strides.
_TAGS = (torch.Tag.pt2_compliant_tag,)

_library = torch.library.Library("treadle", "FRAGMENT")
# It returns the result and, with `keeps`, each argument of the activation.
_library.define(
    "matmul(Tensor a, Tensor b, Tensor? bias, str? activation, float[] constants, "
    "bool interleaved, bool allow_tf32, str? dtype, bool keeps) -> Tensor[]",
    tags=_TAGS,
)
# It returns the gradient of a @ b + bias, from that of the result, or of the result @ weights.
_library.define(
    "activation_backward(Tensor grad_out, Tensor? weights, Tensor[] kept, str activation, "
    "float[] constants, bool interleaved) -> Tensor",
    tags=_TAGS,
)
_forward = torch.ops.treadle.matmul.default
activation_backward = torch.ops.treadle.activation_backward.default


def matmul(
    arrays: tuple[Any, Any, Any], options: tuple[Any, ...], out: Any, forward: Any = _forward
) -> Any:
    """Serve `treadle.matmul` where PyTorch has to see the call."""
    a, b, bias = arrays
    for name, array in (("b", arrays_of(b)[0]), ("bias", bias), ("out", out)):
        if not isinstance(array, Tensor) and (array is not None or name == "b"):
            raise InvalidArgumentError(
                f"{name} is a {type(array).__name__}, but must be a tensor, as PyTorch follows a"
            )
    keeps = is_differentiated(torch, (*arrays, out))
    a, b = (autocast(x) if isinstance(x, Tensor) else x for x in (a, b))
    if out is None:
        return forward(a, b, bias, *options, keeps)[0]
    if keeps:
        raise InvalidArgumentError("out is given, but must be None when a gradient is recorded")
    dtype = options[-1] or name_of(out.dtype)
    result = forward(a, b, bias, *options[:-1], dtype, False)[0]
    if (out.shape, out.dtype, out.device) != (result.shape, result.dtype, result.device):
        raise InvalidArgumentError(
            f"out has shape {tuple(out.shape)} and type {out.dtype} on {out.device}, but must have "
            f"{tuple(result.shape)} and {result.dtype} on {result.device}"
        )
    return out.copy_(result)


def name_of(dtype: torch.dtype) -> str:
    """Return Treadle's name for the type."""
    return str(dtype).removeprefix("torch.")


def wide_type(a: Tensor, b: Tensor) -> torch.dtype:
    """Return the type in which gradients meet these operands."""
    return next((x.dtype for x in (a, b) if x.dtype.itemsize > 1), torch.float32)


def product_type(a: Tensor, b: Tensor, bias: Any, is_activated: bool = False) -> torch.dtype:
    """Return the type of a result for which none was given."""
    is_real = is_activated or any(x is not None and x.is_floating_point() for x in (a, b, bias))
    return wide_type(a, b) if is_real else torch.int32


def _run_forward(*arguments: Any) -> list[Tensor]:
    return _core.matmul(*arguments, None, None)


def fake_forward(a: Tensor, b: Tensor, bias: Tensor | None, *options: Any) -> list[Tensor]:
    """Return empty tensors like the results of treadle::matmul."""
    activation, _constants, _interleaved, _allow_tf32, dtype, keeps = options
    shape = [*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1]]
    if b.ndim > 1:
        shape.append(b.shape[-1] // 2 if activation in GATED else b.shape[-1])
    own = product_type(a, b, bias, activation is not None)
    kept = 0 if activation is None or not keeps else 2 if activation in GATED else 1
    types = [own if dtype is None else getattr(torch, dtype)] + [own] * kept
    return [a.new_empty(shape, dtype=x) for x in types]


def _empty_gradient(grad_out: Tensor, weights: Any, kept: Sequence[Tensor], *_: Any) -> Tensor:
    shape = kept[0].shape
    return kept[0].new_empty(shape if len(kept) == 1 else (*shape[:-1], 2 * shape[-1]))


def note_arguments(ctx: Any, inputs: Sequence[Any]) -> None:
    """Keep what `find_gradients` needs besides tensors."""
    a, b, bias, *ctx.activation, ctx.allow_tf32, _dtype, _keeps = inputs
    ctx.layouts = [None if x is None else (x.shape, x.dtype) for x in (a, b, bias)]
    ctx.wide_type = wide_type(a, b)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    note_arguments(ctx, inputs)
    ctx.set_materialize_grads(False)
    a, b = inputs[:2]
    # The kept sums stay differentiable, so that a second derivative reaches its refusal.
    ctx.save_for_backward(
        a if b.requires_grad else None, b if a.requires_grad else None, *output[1:]
    )


def _summed(x: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Sum over the dims along which `shape` is broadcast, and round once."""
    padded = [1] * (x.ndim - len(shape)) + list(shape)
    if axes := [axis for axis, size in enumerate(padded) if size == 1]:
        x = x.sum(axes, dtype=dtype if dtype.itemsize > x.dtype.itemsize else None)
    return x.reshape(shape).to(dtype)


def _summed_product(
    left: Tensor, right: Tensor, shape: torch.Size, dtype: torch.dtype, allow_tf32: bool
) -> Tensor:
    """Return left @ right as the gradient of an operand, which has this shape as a matrix."""
    if len(shape) == 2 and left.ndim > 2 and is_dtensor(left):
        # PyTorch cannot join dims that are cut without a transfer.
        batch = row_letters(left)[:-2]
        local = partial(_summed_product, shape=shape, dtype=dtype, allow_tf32=allow_tf32)
        return on_shards(local, f"{batch}mk,{batch}kn->mn", left, right)
    if len(shape) == 2 and left.ndim > 2:
        # The batch joins the depth, which spares a product for each of its entries.
        left, right = left.mT.flatten(0, -2).mT, right.flatten(0, -2)
    is_summed = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]) != shape[:-2]
    own = name_of(torch.float32 if is_summed and dtype != torch.float64 else dtype)
    product = _forward(left, right, None, None, NO_CONSTANTS, False, allow_tf32, own, False)[0]
    return _summed(product, shape, dtype) if is_summed else product


def find_gradients(ctx: Any, saved: Sequence[Any], grad: Any, needs: Sequence[bool]) -> list[Any]:
    """Return those of a, b and the bias, from a, b and the kept sums."""
    a, b, *kept = saved
    (a_shape, a_type), (b_shape, b_type), bias_layout = ctx.layouts
    found: list[Tensor | None] = [None] * 3
    if grad is None:
        return found
    if ctx.activation[0] is not None:
        if not kept:
            raise UnsupportedError("this matmul was traced without gradients; trace it with them")
        grad = activation_backward(grad, None, kept, *ctx.activation)
    if needs[2]:
        found[2] = _summed(grad, *bias_layout)

    # Vectors become matrices.
    grad, left, right = grad.to(ctx.wide_type), a_shape, b_shape
    if len(b_shape) == 1:
        grad, right = grad.unsqueeze(-1), (*b_shape, 1)
    if len(a_shape) == 1:
        grad, left = grad.unsqueeze(-2), (1, *a_shape)
    if needs[0]:
        found[0] = _summed_product(grad, b.view(right).mT, left, a_type, ctx.allow_tf32).view(
            a_shape
        )
    if needs[1]:
        found[1] = _summed_product(a.view(left).mT, grad, right, b_type, ctx.allow_tf32).view(
            b_shape
        )
    return found


def _differentiate(ctx: Any, gradients: Sequence[Any]) -> tuple[Any, ...]:
    return *find_gradients(ctx, ctx.saved_tensors, gradients[0], ctx.needs_input_grad), *[None] * 6


def _refuse_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise UnsupportedError(
        "Treadle's fused activations have no second derivative; for double backward apply "
        "PyTorch's to the result of treadle.matmul"
    )


for _operator, _kernel, _fake in (
    (_forward, _run_forward, fake_forward),
    (activation_backward, _core.activation_backward, _empty_gradient),
):
    torch.library.register_kernel(_operator, None, _kernel, lib=_library)
    torch.library.register_fake(_operator, _fake, lib=_library)
torch.library.register_autograd(_forward, _differentiate, setup_context=_save, lib=_library)
torch.library.register_autograd(activation_backward, _refuse_second_derivative, lib=_library)
