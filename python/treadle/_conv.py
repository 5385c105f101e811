"""Convolution and pooling over one to three spatial dims."""

import contextlib
from collections.abc import Sequence
from typing import Any

from treadle import _core
from treadle._errors import InvalidArgumentError
from treadle._frameworks import Array, use_stream
from treadle._matmul import UNGATED, activation_constants, needs_operator
from treadle._quantized import type_name

Steps = int | Sequence[int]
Padding = int | Sequence[int | Sequence[int]]
# As PoolMode numbers them.
_MAX, _AVERAGE, _AVERAGE_WITH_PADDING = range(3)


def _is_small_integer(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and abs(value) < 2**62


def _steps(name: str, value: Any) -> list[int]:
    values = list(value) if isinstance(value, (tuple, list)) else [value]
    if not values or not all(_is_small_integer(x) for x in values):
        raise InvalidArgumentError(
            f"{name} is {value!r}, but must be an integer, or one for each spatial dim"
        )
    return values


def _window(stride: Any, dilation: Any, padding: Any) -> list[list[int]]:
    """Return the lists that python/bindings/conv.cpp describes."""
    sides = padding if isinstance(padding, (tuple, list)) else [padding]
    pairs = [x if isinstance(x, (tuple, list)) else (x, x) for x in sides]
    if not pairs or not all(len(x) == 2 and all(_is_small_integer(n) for n in x) for x in pairs):
        raise InvalidArgumentError(
            f"padding is {padding!r}, but must be an integer, or for each spatial dim an integer "
            "or a pair (before, after)"
        )
    before, after = [x[0] for x in pairs], [x[1] for x in pairs]
    return [_steps("stride", stride), _steps("dilation", dilation), before, after]


def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Steps = 1,
    padding: Padding = 0,
    dilation: Steps = 1,
    residual: Array | None = None,
    activation: str | None = None,
    dtype: Any = None,
    allow_tf32: bool = False,
    stream: int | None = None,
) -> Any:
    """Compute `activation(conv(x, weight) + bias + residual)`, rounded once.

    With PyTorch tensors it is differentiable in every array, follows autocast and can be compiled.

    Args:
        x: (N, C, ...) with one to three spatial dims and any strides. Channels-last is fastest.
        weight: (K, C / groups, ...), from which the groups follow. It is not flipped.
        bias: (K,).
        stride: One number, or one for each spatial dim.
        padding: Likewise, and a dim's entry may be a pair (before, after). It is zeros.
        dilation: As `stride`.
        residual: In the shape of the result.
        activation: As for `matmul`.
        dtype: As for `matmul`.
        allow_tf32: As for `matmul`.
        stream: As for `attention`.

    Returns:
        (N, K, ...), which is channels-last if x or the weight is, and otherwise contiguous.

    Raises:
        InvalidArgumentError: An argument is wrong.
        UnsupportedError: No engine serves the request.
    """
    arrays = (x, weight, bias, residual)
    window = _window(stride, dilation, padding)
    constants = activation_constants(activation, (None, *UNGATED), {})
    options = (activation, constants, None if dtype is None else type_name(dtype), allow_tf32)
    with contextlib.nullcontext() if stream is None else use_stream(x, stream):
        if needs_operator(arrays):
            import treadle.torch._conv as operators

            return operators.conv(arrays, window, options)
        return _core.conv(*arrays, window, *options, None, False, stream)[0]


def _pool(x: Any, size: Any, steps: tuple[Any, Any, Any], mode: int, stream: int | None) -> Any:
    stride, dilation, padding = steps
    sizes = _steps("size", size)
    window = [*_window(sizes if stride is None else stride, dilation, padding), sizes]
    with contextlib.nullcontext() if stream is None else use_stream(x, stream):
        if needs_operator((x,)):
            import treadle.torch._conv as operators

            return operators.pool(x, window, mode)
        return _core.pool(x, None, window, mode, None, stream)


def max_pool(
    x: Array,
    size: Steps,
    *,
    stride: Steps | None = None,
    padding: Padding = 0,
    dilation: Steps = 1,
    stream: int | None = None,
) -> Any:
    """Take the greatest value in each window of `size`. NaN is the greatest, and padding is -inf.

    The stride is `size` unless it is given. The other arguments, the result's layout and the
    errors are those of `conv`. The gradient goes to each window's first maximum.
    """
    return _pool(x, size, (stride, dilation, padding), _MAX, stream)


def avg_pool(
    x: Array,
    size: Steps,
    *,
    stride: Steps | None = None,
    padding: Padding = 0,
    count_padding: bool = True,
    stream: int | None = None,
) -> Any:
    """Take the mean of each window of `size`, in which padding counts as zeros or not at all.

    The other arguments are those of `max_pool`.
    """
    if not isinstance(count_padding, bool):
        raise InvalidArgumentError(f"count_padding is {count_padding!r}, but must be a bool")
    mode = _AVERAGE_WITH_PADDING if count_padding else _AVERAGE
    return _pool(x, size, (stride, 1, padding), mode, stream)
