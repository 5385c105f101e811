"""Softmax attention."""

from typing import Any, Literal

from treadle import _core
from treadle._errors import InvalidArgumentError
from treadle._frameworks import Array, use_stream


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    layout: Literal["bshd", "bhsd"] = "bshd",
    scale: float | None = None,
    causal: bool = False,
    diagonal: Literal["bottom_right", "top_left"] = "bottom_right",
    window: tuple[int | None, int | None] = (None, None),
    softcap: float | None = None,
    q_lengths: Array | None = None,
    kv_lengths: Array | None = None,
    q_offsets: Array | None = None,
    kv_offsets: Array | None = None,
    bias: Array | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    lse: Array | None = None,
    engine: str | None = None,
    stream: int | None = None,
) -> Any:
    """Compute softmax(scale * q @ k.T) @ v on the device that holds the arrays.

    Scores pass through the scale, soft cap, bias, ALiBi and masks, in that order. A row that sees
    no key gives 0. There is no backward pass.

    Args:
        q: (B, Sq, Hq, Dqk), or (T, Hq, Dqk) with `q_offsets`.
        k: (B, Skv, Hk, Dqk), or (T, Hk, Dqk) with `kv_offsets`. Hk divides Hq.
        v: (B, Skv, Hv, Dv), or (T, Hv, Dv) with `kv_offsets`. Hv divides Hq.
        layout: "bhsd" if those of q, k, v and out that have 4 dims have heads before rows.
        scale: 1 / sqrt(Dqk) by default.
        causal: Hide every key right of the diagonal.
        diagonal: Query i's diagonal is key i + kv_length - q_length, or with "top_left" key i.
        window: The visible keys left and right of the diagonal, not counting it. None means all.
        softcap: Scores become softcap * tanh(score / softcap).
        q_lengths: (B,), int32 or int64: the queries in use in each sequence.
        kv_lengths: (B,), int32 or int64: the keys in use in each sequence.
        q_offsets: (B + 1,), int32 or int64: the token at which each sequence starts in q and out.
        kv_offsets: (B + 1,), int32 or int64: the same for k and v.
        bias: Broadcasts to (B, Hq, Sq, Skv). Floats are added; booleans keep a score where true.
        alibi_slopes: (Hq,) or (B, Hq). Adds -slope * |distance from the diagonal|.
        sinks: (Hq,). One more logit for each row, unscaled and with no value.
        return_lse: Also return each row's log-sum-exp.
        out: Where to write the output, which is shaped like q with Dv columns.
        lse: Where to write the log-sum-exp: (B, Hq, Sq), or (Hq, T) with `q_offsets`. It is
            float32, or float64 for float64 inputs.
        engine: Use this engine or fail.
        stream: A CUDA stream's handle. By default PyTorch's current stream for a PyTorch q, and
            otherwise CUDA's default stream.

    Returns:
        out, or (out, lse) if `return_lse` is set or `lse` is given.

    Raises:
        InvalidArgumentError: An argument is wrong. Nothing was written.
        UnsupportedError: No engine serves the request, or a tensor requires grad.
    """
    arguments = (
        q, k, v, layout, scale, causal, diagonal, window, softcap, q_lengths, kv_lengths,
        q_offsets, kv_offsets, bias, alibi_slopes, sinks, return_lse, out, lse, engine, stream,
    )  # fmt: skip
    if stream is None:
        return _core.attention(*arguments)
    with use_stream(q, stream):
        return _core.attention(*arguments)


def alibi_slopes(heads: int) -> list[float]:
    """Return the usual ALiBi slope of each head: 2^(-8 (h + 1) / heads) for a power of two.

    Other counts take the slopes of the power of two below, then every other slope of the next.
    """
    if not isinstance(heads, int) or heads < 1:
        raise InvalidArgumentError(f"heads is {heads!r}, but must be a positive integer")
    base = 1 << (heads.bit_length() - 1)
    steps = [h + 1.0 for h in range(base)] + [h + 0.5 for h in range(heads - base)]
    return [2.0 ** (-8 * step / base) for step in steps]
