"""Matmul with a fused bias and activation, and the gated MLP that is made of two."""

import contextlib
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

from treadle import _core
from treadle._errors import InvalidArgumentError
from treadle._frameworks import Array, use_stream
from treadle._quantized import Quantized, arrays_of, type_name
from treadle._torch_state import is_differentiated, is_intercepted

UNGATED = ("relu", "gelu", "gelu_tanh", "silu", "squared_relu")
GATED = ("swiglu", "clamped_swiglu", "geglu", "geglu_tanh", "situ_glu")
# The defaults, in the order that python/bindings/activation.cpp reads them.
_CONSTANTS: dict[str | None, dict[str, float]] = {
    "squared_relu": {"limit": math.inf},
    "clamped_swiglu": {"alpha": 1.702, "limit": 7.0, "offset": 1.0},
    "situ_glu": {"gate_limit": 4.0, "up_limit": 25.0},
}
# PyTorch's autograd would take an empty list for one of tensors.
NO_CONSTANTS = [0.0]


def activation_constants(
    activation: Any, choices: tuple[str | None, ...], given: Mapping[str, float]
) -> list[float]:
    """Check an activation's name, and return its constants with those given."""
    if activation not in choices:
        raise InvalidArgumentError(f"activation is {activation!r}, but must be one of {choices}")
    defaults = _CONSTANTS.get(activation, {})
    for name, value in given.items():
        if name not in defaults:
            raise InvalidArgumentError(
                f"constants has {name!r}, but those of {activation} are {list(defaults)}"
            )
        is_limit = name.endswith("limit")
        if not isinstance(value, (int, float)) or not (
            value > 0 if is_limit else abs(value) < math.inf
        ):
            expected = "a positive number" if is_limit else "a finite number"
            raise InvalidArgumentError(f"constants[{name!r}] is {value!r}, but must be {expected}")
    values = [float(given.get(name, default)) for name, default in defaults.items()]
    return values or NO_CONSTANTS


def mlp_constants(activation: Any, constants: Any, interleaved: Any) -> list[float]:
    """Check the arguments that describe an MLP's activation, and return its constants."""
    if not isinstance(constants, (Mapping, type(None))):
        raise InvalidArgumentError(f"constants is {constants!r}, but must be a mapping or None")
    values = activation_constants(activation, GATED + UNGATED, constants or {})
    if interleaved is not False and (interleaved is not True or activation not in GATED):
        raise InvalidArgumentError(
            f"interleaved is {interleaved!r}, but must be False, or True with a gated activation"
        )
    return values


def needs_operator(arrays: tuple[Any, ...]) -> bool:
    """Tell whether PyTorch has to see a call on these arrays, or autocast is on."""
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and isinstance(arrays[0], torch.Tensor)
        and (
            is_intercepted(torch, arrays)
            or is_differentiated(torch, arrays)
            or torch._C._is_any_autocast_enabled()
        )
    )


def _matmul(
    arrays: tuple[Any, Any, Any], options: tuple[Any, ...], out: Any, stream: int | None
) -> Any:
    """`options` is (activation, constants, interleaved, allow_tf32, the name of a type)."""
    a, b, bias = arrays
    is_quantized = isinstance(a, Quantized) or isinstance(b, Quantized)
    seen = (*arrays_of(a), *arrays_of(b), bias, out) if is_quantized else (*arrays, out)
    with contextlib.nullcontext() if stream is None else use_stream(seen[0], stream):
        if needs_operator(seen):
            import treadle.torch._matmul as operators

            if not is_quantized:
                return operators.matmul(arrays, options, out)
            import treadle.torch._quantized as quantized_operators

            return operators.matmul(arrays, options, out, quantized_operators.matmul)
        return _core.matmul(*arrays, *options, False, out, stream)[0]


def matmul(
    a: Array | Quantized,
    b: Array | Quantized,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    dtype: Any = None,
    allow_tf32: bool = False,
    out: Array | None = None,
    stream: int | None = None,
) -> Any:
    """Compute `activation(a @ b + bias)`, rounded once.

    With PyTorch tensors it is differentiable in every array, follows autocast and can be compiled.
    Either operand may be a `Quantized`, which counts as 8 bits here and has no gradient.

    Args:
        a: (..., M, K), with any strides. Vectors and batches are as in `torch.matmul`.
        b: (..., K, N). Of the type of a, unless one of them has 8 bits.
        bias: Of any type. It broadcasts to the product.
        activation: "relu", "gelu", "gelu_tanh", "silu" or "squared_relu".
        dtype: The result's type or its name. By default it is that of `out`, or else of the wider
            operand. Two 8-bit operands give float32, or int32 if all the work is on integers.
        allow_tf32: Lets a GPU round float32 operands to 10 bits of mantissa, which is several
            times as fast. It holds for the gradients too.
        out: Receives the result. It may share no memory with the others, and takes no gradient.
        stream: As for `attention`.

    Returns:
        `out`, or a new contiguous array.

    Raises:
        InvalidArgumentError: An argument is wrong.
        UnsupportedError: No engine serves the request.
    """
    constants = activation_constants(activation, (None, *UNGATED), {})
    if not isinstance(allow_tf32, bool):
        raise InvalidArgumentError(f"allow_tf32 is {allow_tf32!r}, but must be a bool")
    options = (activation, constants, False, allow_tf32, type_name(dtype))
    return _matmul((a, b, bias), options, out, stream)


def _hidden_type(x: Any, w1: Any, w2: Any) -> str | None:
    if not (isinstance(x, Quantized) and isinstance(w1, Quantized)):
        return None
    own = None if isinstance(w2, Quantized) else type_name(getattr(w2, "dtype", None))
    return own if own in ("float16", "float32", "float64") else "bfloat16"


def both_products(
    multiply: Callable[..., list[Any]],
    arrays: tuple[Any, ...],
    activation: tuple[Any, ...],
    hidden_type: str | None = None,
) -> list[Any]:
    """Return the results of an MLP's second matmul, and then those of its first."""
    names = "x, w1 and bias1"
    try:
        first = multiply(arrays[:3], *activation, False, hidden_type)
        names = "the activation, w2 and bias2"
        return multiply((first[0], *arrays[3:]), None, NO_CONSTANTS, False, False, None) + first
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{error} (a, b and bias are {names})") from None


def _has_fused_backward(arrays: tuple[Any, ...]) -> bool:
    """Tell whether autograd wants the activation's gradient, and one matmul can make it."""
    torch = sys.modules.get("torch")
    x, w1, bias1, w2, bias2 = arrays
    return (
        torch is not None
        and is_differentiated(torch, arrays[:3])
        and all(isinstance(one, torch.Tensor) for one in (x, w1, w2))
        and all(one is None or isinstance(one, torch.Tensor) for one in (bias1, bias2))
        and min(x.ndim, w1.ndim) >= 2
        and w2.ndim == 2
    )


def gated_mlp(
    x: Array | Quantized,
    w1: Array | Quantized,
    w2: Array | Quantized,
    *,
    bias1: Array | None = None,
    bias2: Array | None = None,
    activation: str = "swiglu",
    constants: Mapping[str, float] | None = None,
    interleaved: bool = False,
    stream: int | None = None,
) -> Any:
    """Compute `activation(x @ w1 + bias1) @ w2 + bias2`, as two fused calls of `matmul`.

    Any of x, w1 and w2 may be a `Quantized`. If the first two are, the activation is rounded to
    bfloat16, or to the type of w2 if that is an array of floats.

    Args:
        x: (..., D).
        w1: (D, 2 * I): the gate's columns, then the up projection's. (D, I) if there is no gate.
        w2: (I, D_out).
        bias1: Has a value for each column of w1.
        bias2: Has one for each column of w2.
        activation: "swiglu", "clamped_swiglu", "geglu", "geglu_tanh" or "situ_glu"; or one of
            `matmul`'s, which have no gate.
        constants: Replace the activation's own: `alpha`, `limit` and `offset` of "clamped_swiglu",
            `gate_limit` and `up_limit` of "situ_glu", and `limit` of "squared_relu". They are
            compiled in.
        interleaved: The gate has the even columns of w1, and the up projection the odd ones.
        stream: As for `attention`.

    Raises:
        InvalidArgumentError: An argument is wrong.
        UnsupportedError: No engine serves the request.
    """
    options = activation, mlp_constants(activation, constants, interleaved), interleaved
    arrays: tuple[Any, ...] = x, w1, bias1, w2, bias2
    if _has_fused_backward(arrays):
        import treadle.torch._gated_mlp as operators

        with contextlib.nullcontext() if stream is None else use_stream(arrays[0], stream):
            return operators.gated_mlp(arrays, options)

    def multiply(operands: tuple[Any, Any, Any], *own: Any) -> list[Any]:
        return [_matmul(operands, own, None, stream)]

    return both_products(multiply, arrays, options, _hidden_type(x, w1, w2))[0]
