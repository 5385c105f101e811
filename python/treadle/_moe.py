"""Grouped matmul, and the mixture of experts that is made of two."""

import contextlib
from collections.abc import Mapping
from typing import Any

from treadle import _core
from treadle._frameworks import Array, use_stream
from treadle._matmul import mlp_constants, needs_operator
from treadle._quantized import Quantized, arrays_of, type_name


def grouped_matmul(
    a: Array | Quantized,
    b: Array | Quantized,
    offsets: Array,
    bias: Array | None = None,
    *,
    gather: Array | None = None,
    scatter: Array | None = None,
    dtype: Any = None,
    stream: int | None = None,
) -> Any:
    """Compute `a[rows] @ b[e] + bias[e]` for the rows from `offsets[e]` up to `offsets[e + 1]`.

    It never waits for the device. With PyTorch tensors it is differentiable in a, b and the bias,
    follows autocast and can be compiled.

    Args:
        a: (R, K), or with `gather` any number of rows.
        b: (E, K, N). Types are as for `matmul`.
        offsets: E + 1 bounds, in int32 or int64. Each is clamped between the one before and R.
        bias: (E, N).
        gather: R indices. Row r is `a[gather[r]]`, or zeros if a has no such row.
        scatter: R distinct indices. Row r goes to row `scatter[r]` of the result, if it has one.
        dtype: As for `matmul`.
        stream: As for `attention`.

    Returns:
        (R, N). A row that no group gives holds whatever its memory held.

    Raises:
        InvalidArgumentError: An argument is wrong.
        UnsupportedError: No engine serves the request.
    """
    arguments = a, b, offsets, bias, gather, scatter, type_name(dtype)
    arrays = (*arrays_of(a), *arrays_of(b), offsets, bias, gather, scatter)
    with contextlib.nullcontext() if stream is None else use_stream(arrays[0], stream):
        if needs_operator(arrays):
            import treadle.torch._grouped_matmul as operators

            return operators.grouped_matmul(*arguments)
        return _core.grouped_matmul(*arguments, stream)


def moe(
    x: Array,
    w1: Array | Quantized,
    w2: Array | Quantized,
    *,
    logits: Array | None = None,
    top_k: int | None = None,
    experts: Array | None = None,
    scores: Array | None = None,
    bias1: Array | None = None,
    bias2: Array | None = None,
    activation: str = "swiglu",
    constants: Mapping[str, float] | None = None,
    interleaved: bool = False,
    stream: int | None = None,
) -> Any:
    """Sum, for each token, its experts' `gated_mlp` times their scores.

    Give the routing as `logits` and `top_k`, or as `experts` and `scores`. The layer never waits
    for the device, and both its passes are deterministic. With PyTorch tensors it is differentiable
    in every array of floats, follows autocast and can be compiled.

    Args:
        x: (..., D).
        w1: (E, D, 2 * I), or (E, D, I) if there is no gate. Of the type of x, of 8 bits, or a
            `Quantized`. FP8 in blocks 128 deep has its input quantised to such blocks too.
        w2: (E, I, D_out), likewise. With a `Quantized` the layer has no derivative.
        logits: (..., E). The scores are the softmax of the highest. Ties go to the lower expert.
        top_k: How many of them each token takes.
        experts: (..., k), in int32 or int64. One outside 0 to E - 1, such as -1, adds nothing.
        scores: (..., k).
        bias1: Has a row for each expert, and a value for each column of w1.
        bias2: Likewise for w2.
        activation: As for `gated_mlp`.
        constants: As for `gated_mlp`.
        interleaved: As for `gated_mlp`.
        stream: As for `attention`.

    Returns:
        (..., D_out), contiguous and of the type of x.

    Raises:
        InvalidArgumentError: An argument is wrong.
        UnsupportedError: No engine serves the request.
    """
    options = top_k, activation, mlp_constants(activation, constants, interleaved), interleaved
    others = bias1, bias2, logits, experts, scores
    with contextlib.nullcontext() if stream is None else use_stream(x, stream):
        if needs_operator((x, *arrays_of(w1), *arrays_of(w2), *others)):
            import treadle.torch._moe as operators

            return operators.moe(x, w1, w2, others, options)
        return _core.moe(x, w1, w2, *others, *options, False, stream)[0]
