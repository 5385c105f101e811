"""The twin of `jax.nn.dot_product_attention`."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from treadle._errors import InvalidArgumentError
from treadle.jax._call import Call, as_arrays, option_words
from treadle.jax._transforms import Backward, apply

_LENGTHS = ("query_seq_lengths", "key_value_seq_lengths")
_LETTERS = (
    *((name, "b.h") for name in ("query", "key", "value", "out")),
    *((name, "bh") for name in ("bias", "mask", "lse")),
    *((name, "b") for name in _LENGTHS),
)


def _window(size: Any) -> tuple[Any, Any]:
    if not isinstance(size, tuple | list):
        return size, size
    if len(size) != 2:
        raise InvalidArgumentError(
            f"local_window_size is {size!r}, but must be an integer or a pair (left, right)"
        )
    return size[0], size[1]


def _as_treadle_takes(name: str, array: jax.Array) -> jax.Array:
    if name in _LENGTHS:
        return array
    if name == "mask" and array.dtype != bool:
        raise InvalidArgumentError(
            f"mask has type {array.dtype}, but must be bool; pass what is to be added as bias"
        )
    # JAX adds any bias, where Treadle would take booleans for a mask.
    if name == "bias" and not jnp.issubdtype(array.dtype, jnp.floating):
        array = array.astype(jnp.float32)
    return jnp.expand_dims(array, range(4 - array.ndim))


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
    deterministic: bool = False,
    engine: str | None = None,
) -> Any:
    """Compute `jax.nn.dot_product_attention` with Treadle's kernels.

    It is differentiable once in the query, key, value and bias. A row that sees no key gives 0.

    Args:
        query: (B, T, N, H), or without B.
        key: (B, S, K, H), in the query's type. K divides N.
        value: Like the key, though its head size may differ.
        bias: Added to the scaled scores. It broadcasts to (B, N, T, S).
        mask: Booleans that broadcast likewise, and keep a score where true.
        scale: By default 1 / sqrt(H). A traced one multiplies the query beforehand.
        is_causal: Query i sees the keys up to key i.
        query_seq_lengths: int32 (B,). Rows past a length give 0.
        key_value_seq_lengths: int32 (B,). Keys past a length are hidden.
        local_window_size: How many keys query i sees left and right of key i, or one count of both.
        implementation: None and "cudnn" run Treadle. "xla" calls JAX's own function.
        return_residual: Return each row's log-sum-exp too.
        deterministic: Makes the gradients bit-identical from run to run.
        engine: Use this engine or fail.

    Returns:
        The output, or (output, residual). The residual is (B, T, N) in the query's type, and no
        gradient passes through it.

    Raises:
        InvalidArgumentError: An argument is wrong.
        UnsupportedError: No engine serves the request.
    """
    lengths = dict(zip(_LENGTHS, (query_seq_lengths, key_value_seq_lengths), strict=True))
    if implementation == "xla" and not deterministic and engine is None:
        return jax.nn.dot_product_attention(
            query, key, value, bias, mask, scale=scale, is_causal=is_causal, **lengths,
            local_window_size=local_window_size, implementation="xla",
            return_residual=return_residual,
        )  # fmt: skip
    if implementation not in (None, "cudnn"):
        raise InvalidArgumentError(
            f"implementation is {implementation!r}, but must be None or 'cudnn' for Treadle, or "
            "'xla' without deterministic and engine for JAX's own"
        )
    given = as_arrays(query=query, key=key, value=value, bias=bias, mask=mask, **lengths)
    arrays = {name: _as_treadle_takes(name, x) for name, x in given.items()}
    if isinstance(scale, jax.core.Tracer) and scale.ndim == 0 and query is not None:
        scaled = arrays["query"].astype(float) * scale.astype(float)
        arrays["query"], scale = scaled.astype(given["query"].dtype), 1.0
    left, right = _window(local_window_size)
    options = {
        "scale": (scale, float),
        "is_causal": (is_causal, bool),
        "window_left": (left, int),
        "window_right": (right, int),
        "deterministic": (deterministic, bool),
        "engine": (engine, str),
    }
    results = ("out", "lse") if return_residual else ("out",)
    call = Call("attention", option_words(options), _LETTERS, tuple(arrays), results)
    out, *lse = apply(call, Backward(saved=("out", "lse")), *arrays.values())
    added = tuple(range(4 - given["query"].ndim))
    if not return_residual:
        return out.squeeze(added)
    residual = jax.lax.stop_gradient(lse[0]).swapaxes(1, 2).astype(out.dtype)
    return out.squeeze(added), residual.squeeze(added[:3])
