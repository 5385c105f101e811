"""LayerNorm and RMSNorm."""

import contextlib
import sys
from typing import Any

from treadle import _core
from treadle._frameworks import Array, use_stream
from treadle._torch_state import is_differentiated, is_intercepted

_NO_BUFFERS = (None,) * 4


def _norm(arrays: tuple[Any, ...], eps: float, subtract_mean: bool, stream: int | None) -> Any:
    torch = sys.modules.get("torch")
    with contextlib.nullcontext() if stream is None else use_stream(arrays[0], stream):
        if (
            torch is not None
            and isinstance(arrays[0], torch.Tensor)
            and (is_intercepted(torch, arrays) or is_differentiated(torch, arrays))
        ):
            import treadle.torch._norm as operators

            out, total = operators.norm(arrays, eps, subtract_mean)
        else:
            out, total = _core.norm(*arrays, eps, subtract_mean, _NO_BUFFERS, stream)
    return out if arrays[3] is None else (out, total)


def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    residual: Array | None = None,
    stream: int | None = None,
) -> Any:
    """Compute `(x - mean) / sqrt(variance + eps) * weight + bias` over the last dim.

    With PyTorch tensors it is differentiable in every array, and can be compiled.

    Args:
        x: Of any float type. The arithmetic is in float32, or float64 if x is.
        weight: Of any float type. It broadcasts to x, so (B, 1, E) gives adaptive LayerNorm.
        bias: Likewise.
        eps: Compiled in, so each new value compiles a kernel.
        residual: In the shape of x. Their sum, in the residual's type, is normalised in x's place.
        stream: As for `attention`.

    Returns:
        The result, contiguous and in the type of x. With a residual, (result, x + residual).

    Raises:
        InvalidArgumentError: An argument is wrong.
        UnsupportedError: No engine serves the request.
    """
    return _norm((x, weight, bias, residual), eps, True, stream)


def rms_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    residual: Array | None = None,
    stream: int | None = None,
) -> Any:
    """Compute `x / sqrt(mean(x * x) + eps) * weight + bias` over the last dim.

    The arguments and results are those of `layer_norm`.
    """
    return _norm((x, weight, bias, residual), eps, False, stream)
