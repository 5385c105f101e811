"""Depthwise causal convolutions."""

import contextlib
import sys
from typing import Any, Literal, NamedTuple

from treadle import _core
from treadle._errors import InvalidArgumentError
from treadle._frameworks import Array, use_stream
from treadle._torch_state import is_differentiated, is_intercepted

Activation = Literal["silu", "swish", "identity"] | None


class Arrays(NamedTuple):
    """The inputs of every form. The back-to-back form's projection is `weight`, its skip `bias`."""

    x: Any
    weight: Any
    bias: Any = None
    mixer: Any = None
    state: Any = None
    sequence_ids: Any = None
    offsets: Any = None
    slots: Any = None


# After the inputs, the extension takes the gradients at out and at the final state, those two
# results, and the gradients of the first five inputs.
_NO_BUFFERS = (None,) * 9


def _is_silu(activation: object) -> bool:
    if activation is not None and activation not in ("silu", "swish", "identity"):
        raise InvalidArgumentError(
            f'activation is {activation!r}, but must be None, "identity", "silu" or "swish"'
        )
    return activation in ("silu", "swish")


def _run(
    form: str,
    arrays: Arrays,
    stream: int | None,
    silu: bool = False,
    state_length: int | None = None,
    wants_state: bool = False,
) -> tuple[Any, Any]:
    torch = sys.modules.get("torch")
    with contextlib.nullcontext() if stream is None else use_stream(arrays.x, stream):
        if (
            torch is not None
            and isinstance(arrays.x, torch.Tensor)
            and (is_intercepted(torch, arrays) or is_differentiated(torch, arrays))
        ):
            import treadle.torch._causal_conv as operators

            return operators.run(form, arrays, silu, state_length, wants_state)
        everything = (*arrays, *_NO_BUFFERS)
        return _core.causal_conv(form, everything, silu, state_length, wants_state, stream)


def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: Activation = None,
    sequence_ids: Array | None = None,
    offsets: Array | None = None,
    initial_state: Array | None = None,
    return_final_state: bool = False,
    state_length: int | None = None,
    stream: int | None = None,
) -> Any:
    """Compute `activation(bias[d] + sum(weight[d, j] * x[b, d, t - (W - 1) + j] for j))`.

    With PyTorch tensors it is differentiable in every float array, and can be compiled.

    Args:
        x: (B, D, T), with any strides. Pass an array of (B, T, D) transposed; it is not copied.
        weight: (D, W), of any float type. The last tap meets the current token.
        bias: (D,), of any float type.
        activation: "silu" or "swish"; None or "identity".
        sequence_ids: Integers (B, T). A sequence starts wherever the id changes. It goes with
            neither offsets nor states.
        offsets: Integers (N + 1,), for N sequences packed into B = 1. Other tokens give 0.
        initial_state: (N, D, L) with L >= W - 1, oldest first: the inputs before each sequence.
        return_final_state: Also return the last L inputs of each history and sequence together.
        state_length: L, if there is no initial state. The default is W - 1.
        stream: As for `attention`.

    Returns:
        The result, in the type of x and with channels innermost if x has; or (result, final state).

    Raises:
        InvalidArgumentError: An argument is wrong.
        UnsupportedError: No engine serves the request.
    """
    arrays = Arrays(x, weight, bias, None, initial_state, sequence_ids, offsets)
    silu = _is_silu(activation)
    out, state = _run("direct", arrays, stream, silu, state_length, bool(return_final_state))
    return (out, state) if return_final_state else out


def causal_conv1d_update(
    x: Array,
    state: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: Activation = None,
    slots: Array | None = None,
    stream: int | None = None,
) -> Any:
    """Compute `causal_conv1d` for one new token of each sequence. It has no backward pass.

    Args:
        x: (N, D).
        state: (slots, D, L) with L >= W - 1. In place, each row's slot drops its oldest column and
            gains the token.
        weight: As for `causal_conv1d`.
        bias: Likewise.
        activation: Likewise.
        slots: Integers (N,), all different; by default the rows' numbers. A row whose slot is
            outside the state, such as -1, gives 0 and changes nothing.
        stream: As for `attention`.

    Returns:
        (N, D), in the type of x.
    """
    arrays = Arrays(x, weight, bias, None, state, None, None, slots)
    return _run("update", arrays, stream, _is_silu(activation))[0]


def b2b_causal_conv1d(
    x: Array, projection: Array, mixer: Array, skip: Array, *, stream: int | None = None
) -> Any:
    """Compute Hyena's back-to-back block in one pass. It is differentiable like `causal_conv1d`.

    With `p = causal_conv1d(x, projection)` and `z = p[:, 1::3] * p[:, 2::3]`, the result is
    `p[:, 0::3] * (causal_conv1d(z, mixer) + skip[:, None] * z)`.

    Args:
        x: (B, 3D, T).
        projection: (3D, W1). On a GPU, W1 is at most 8.
        mixer: (D, W2). On a GPU, W2 is at most 8.
        skip: (D,).
        stream: As for `attention`.
    """
    return _run("b2b", Arrays(x, projection, skip, mixer), stream)[0]


def fft_causal_conv1d(x: Array, weight: Array, *, stream: int | None = None) -> Any:
    """Compute `sum(weight[d, j] * x[b, d, t - j] for j)` by FFT, for long filters.

    It is differentiable like `causal_conv1d`.

    Args:
        x: (B, D, T).
        weight: (D, W), where W may exceed T. Here the FIRST tap meets the current token.
        stream: As for `attention`.
    """
    return _run("fft", Arrays(x, weight), stream)[0]
