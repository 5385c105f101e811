"""LayerNorm and RMSNorm."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from treadle._errors import InvalidArgumentError
from treadle.jax._call import BATCH, Call, as_arrays, option_words
from treadle.jax._transforms import Backward, apply

# A graph takes one more, which is for the batch.
_MOST_DIMS = 7
_NAMES = ("x", "weight", "bias", "residual", "out", "total", "mean", "inv_std")


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply_batched(call: Call, backward: Backward, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Give every array a batch of 1 before the dims of x, for `vmap` to enlarge."""
    call.result_types(arrays)  # Its messages then quote the caller's shapes.
    batched = [jnp.expand_dims(x, range(arrays[0].ndim + 1 - x.ndim)) for x in arrays]
    return tuple(x[0] for x in apply(call, backward, *batched))


def _norm(operation: str, statistics: tuple[str, ...], eps: float, **given: Any) -> Any:
    arrays = as_arrays(**given)
    shape, has_residual = arrays["x"].shape if "x" in arrays else (), "residual" in arrays
    if not 1 <= len(shape) <= _MOST_DIMS:
        raise InvalidArgumentError(f"x has {len(shape)} dims, but must have 1 to {_MOST_DIMS}")
    for name, array in arrays.items():
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise InvalidArgumentError(f"{name} has type {array.dtype}, but must have a float type")
    if has_residual and arrays["residual"].shape != shape:
        raise InvalidArgumentError(
            f"residual has shape {arrays['residual'].shape}, but must have x's shape {shape}"
        )
    rows = BATCH + "".join(chr(ord("i") + axis) for axis in range(len(shape) - 1))
    letters = tuple((name, rows) for name in _NAMES)
    summed, names = (("x", "residual"), ("out", "total")) if has_residual else ((), ("out",))
    call = Call(operation, option_words({"eps": (eps, float)}), letters, tuple(arrays), names)
    results = _apply_batched(call, Backward(statistics + names[1:], summed), *arrays.values())
    return results if has_residual else results[0]


def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    residual: ArrayLike | None = None,
) -> Any:
    """Compute `(x - mean) / sqrt(variance + eps) * weight + bias` over the last dim.

    The arguments and results are those of `treadle.layer_norm`. It is differentiable once in every
    array.
    """
    statistics = ("mean", "inv_std")
    return _norm("layer_norm", statistics, eps, x=x, weight=weight, bias=bias, residual=residual)


def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    residual: ArrayLike | None = None,
) -> Any:
    """Compute `x / sqrt(mean(x * x) + eps) * weight + bias` over the last dim.

    The arguments and results are those of `layer_norm`.
    """
    return _norm("rms_norm", ("inv_std",), eps, x=x, weight=weight, bias=bias, residual=residual)
