"""The operators of convolution and pooling, and their derivatives."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import _core
from treadle._errors import InvalidArgumentError, UnsupportedError
from treadle._torch_state import is_differentiated
from treadle.torch._matmul import activation_backward, name_of, product_type, wide_type
from treadle.torch._operators import autocast

# A result's layout is an argument, so it does not depend on the inputs' strides.
_TAGS = (torch.Tag.pt2_compliant_tag,)

_library = torch.library.Library("treadle", "FRAGMENT")
# A window is the lists of python/bindings/conv.cpp end to end, with an entry for each spatial dim.
# It returns the result and, with `keeps`, the argument of the activation.
_library.define(
    "conv(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, int[] window, str? activation, "
    "float[] constants, str? dtype, bool allow_tf32, bool channels_last, bool keeps) -> Tensor[]",
    tags=_TAGS,
)
# `shape` is that of the result if grad_out has all `filters`, and not a shard's.
_library.define(
    "conv_gradient(Tensor grad_out, Tensor other, SymInt[] shape, SymInt filters, "
    "bool is_of_weight, int[] window, str dtype, bool allow_tf32, bool channels_last) -> Tensor",
    tags=_TAGS,
)
# With grad_out, it returns the gradient of x.
_library.define(
    "pool(Tensor x, Tensor? grad_out, int[] window, int mode, bool channels_last) -> Tensor",
    tags=_TAGS,
)
_conv = torch.ops.treadle.conv.default
_gradient = torch.ops.treadle.conv_gradient.default
_pool = torch.ops.treadle.pool.default


def _is_channels_last(x: Tensor) -> bool:
    return x.ndim > 2 and bool(x.stride(1) == 1 and x.shape[1] > 1 and math.prod(x.shape[2:]) > 1)


def _joined(x: Tensor, lists: Sequence[list[int]]) -> list[int]:
    rank = x.ndim - 2
    if not 1 <= rank <= 3 or any(len(one) not in (1, rank) for one in lists):
        raise InvalidArgumentError(
            f"x has shape {tuple(x.shape)}, but needs one to three spatial dims, and the window's "
            "arguments one entry for each"
        )
    return [value for one in lists for value in (one * rank)[:rank]]


def _split(x: Tensor, window: Sequence[int]) -> list[Sequence[int]]:
    rank = x.ndim - 2
    return [window[i : i + rank] for i in range(0, len(window), rank)]


def conv(arrays: tuple[Any, ...], window: Sequence[list[int]], options: tuple[Any, ...]) -> Any:
    """Serve `treadle.conv` where PyTorch has to see the call."""
    x, weight, bias, residual = arrays
    for name, array in (("weight", weight), ("bias", bias), ("residual", residual)):
        if not isinstance(array, Tensor) and (array is not None or name == "weight"):
            raise InvalidArgumentError(
                f"{name} is a {type(array).__name__}, but must be a tensor, as PyTorch follows x"
            )
    # ReLU's result tells its derivative.
    keeps = is_differentiated(torch, arrays) and options[0] not in (None, "relu")
    layout = _is_channels_last(x) or _is_channels_last(weight)
    operands = (autocast(x), autocast(weight), bias, residual)
    return _conv(*operands, _joined(x, window), *options, layout, keeps)[0]


def pool(x: Tensor, window: Sequence[list[int]], mode: int) -> Any:
    """Serve `treadle.max_pool` or `treadle.avg_pool` where PyTorch has to see the call."""
    return _pool(x, None, _joined(x, window), mode, _is_channels_last(x))


def _empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype, channels_last: bool) -> Tensor:
    if not channels_last:
        return like.new_empty(shape, dtype=dtype)
    return like.new_empty((shape[0], *shape[2:], shape[1]), dtype=dtype).movedim(-1, 1)


def _windows(x: Tensor, lists: Sequence[Sequence[int]]) -> list[int]:
    return [
        (size + before + after - (taps - 1) * dilation - 1) // stride + 1
        for size, stride, dilation, before, after, taps in zip(x.shape[2:], *lists, strict=True)
    ]


def _run_conv(x: Tensor, weight: Tensor, bias: Any, residual: Any, window: Any, *rest: Any) -> Any:
    return _core.conv(x, weight, bias, residual, _split(x, window), *rest, None)


def _fake_conv(x: Tensor, weight: Tensor, bias: Any, residual: Any, *rest: Any) -> list[Tensor]:
    window, activation, _constants, dtype, _allow_tf32, channels_last, keeps = rest
    shape = (x.shape[0], weight.shape[0], *_windows(x, [*_split(x, window), weight.shape[2:]]))
    is_real = activation is not None or (residual is not None and residual.is_floating_point())
    own = product_type(x, weight, bias, is_real)
    types = [own if dtype is None else getattr(torch, dtype)] + [own] * keeps
    return [_empty(x, shape, one, channels_last) for one in types]


def _gradient_shape(
    grad: Tensor, other: Tensor, shape: Sequence[int], filters: int, is_of_weight: bool
) -> list[int]:
    """Return the result's shape where grad may have only some of the batch and of the filters."""
    if is_of_weight:
        return [grad.shape[1], *shape[1:]]
    has_all_groups = shape[1] == other.shape[1] or grad.shape[1] == filters
    channels = shape[1] if has_all_groups else shape[1] * grad.shape[1] // filters
    return [grad.shape[0], channels, *shape[2:]]


def _run_gradient(grad: Tensor, other: Tensor, *rest: Any) -> Any:
    is_of_weight, window, *options = rest[2:]
    shape = _gradient_shape(grad, other, *rest[:3])
    return _core.conv_gradient(grad, other, shape, _split(grad, window), is_of_weight, *options)


def _fake_gradient(grad: Tensor, other: Tensor, *rest: Any) -> Tensor:
    *_, dtype, _allow_tf32, channels_last = rest
    return _empty(
        grad, _gradient_shape(grad, other, *rest[:3]), getattr(torch, dtype), channels_last
    )


def _run_pool(x: Tensor, grad: Any, window: Any, *rest: Any) -> Any:
    return _core.pool(x, grad, _split(x, window), *rest, None)


def _fake_pool(x: Tensor, grad: Any, window: Any, mode: int, channels_last: bool) -> Tensor:
    shape = (*x.shape[:2], *_windows(x, _split(x, window))) if grad is None else x.shape
    return _empty(x, shape, x.dtype, channels_last)


def _save_conv(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    *arrays, ctx.window, ctx.activation, ctx.constants, _, ctx.allow_tf32, ctx.layout, _ = inputs
    x, weight = arrays[:2]
    ctx.types = [None if one is None else one.dtype for one in arrays]
    ctx.wide_type = wide_type(x, weight)
    ctx.operands = [(one.shape, _is_channels_last(one)) for one in (x, weight)]
    ctx.set_materialize_grads(False)
    kept = output[:1] if ctx.activation == "relu" else output[1:]
    ctx.save_for_backward(
        weight if x.requires_grad else None, x if weight.requires_grad else None, *kept
    )


def _differentiate_conv(ctx: Any, gradients: Sequence[Any]) -> tuple[Any, ...]:
    grad, (weight, x, *kept) = gradients[0], ctx.saved_tensors
    found: list[Tensor | None] = [None] * 11
    if grad is None:
        return tuple(found)
    if ctx.activation is not None:
        if not kept:
            raise UnsupportedError("this conv was traced without gradients; trace it with them")
        # The operator's result is contiguous.
        axis = -1 if ctx.layout else 1
        arguments = (grad.movedim(1, axis), None, [kept[0].movedim(1, axis)])
        grad = activation_backward(*arguments, ctx.activation, ctx.constants, False)
        grad = grad.movedim(axis, 1)
    for i, other in enumerate((weight, x)):
        if ctx.needs_input_grad[i]:
            shape, layout = ctx.operands[i]
            options = (i == 1, ctx.window, name_of(ctx.types[i]), ctx.allow_tf32, layout)
            found[i] = _gradient(grad.to(ctx.wide_type), other, shape, grad.shape[1], *options)
    if ctx.needs_input_grad[2]:
        widest = torch.promote_types(grad.dtype, ctx.types[2])
        found[2] = grad.sum([0, *range(2, grad.ndim)], dtype=widest).to(ctx.types[2])
    if ctx.needs_input_grad[3]:
        found[3] = grad.to(ctx.types[3])
    return tuple(found)


def _refuse_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise UnsupportedError(
        "Treadle's convolution and pooling have no second derivative; for double backward use "
        "PyTorch's"
    )


def _save_pool(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, grad, *ctx.options = inputs
    ctx.is_gradient = grad is not None
    ctx.save_for_backward(x)


def _differentiate_pool(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    if ctx.is_gradient:
        _refuse_second_derivative(ctx)
    return _pool(*ctx.saved_tensors, grad, *ctx.options), None, None, None, None


for _operator, _kernel, _fake, _derivative, _save in (
    (_conv, _run_conv, _fake_conv, _differentiate_conv, _save_conv),
    (_gradient, _run_gradient, _fake_gradient, _refuse_second_derivative, None),
    (_pool, _run_pool, _fake_pool, _differentiate_pool, _save_pool),
):
    torch.library.register_kernel(_operator, None, _kernel, lib=_library)
    torch.library.register_fake(_operator, _fake, lib=_library)
    torch.library.register_autograd(_operator, _derivative, setup_context=_save, lib=_library)
