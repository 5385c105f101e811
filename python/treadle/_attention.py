"""Softmax attention."""

import contextlib
import sys
from dataclasses import dataclass
from typing import Any, Literal

from treadle import _core
from treadle._errors import InvalidArgumentError
from treadle._frameworks import Array, use_stream
from treadle._mask import MaskPlan, with_mask
from treadle._options import DROPOUT, Options, Parts, check_window, cut, type_name
from treadle._score_function import NO_SCORE_FUNCTION, ScoreMod, trace


@dataclass(frozen=True, eq=False)
class Gradients:
    """What `attention_backward` returns. Each has the shape and type of its input.

    It is not a tuple, so that a later release can add a field.
    """

    q: Any
    k: Any
    v: Any
    bias: Any
    sinks: Any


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
    mask: MaskPlan | None = None,
    score_mod: ScoreMod | None = None,
    score_mod_gradient: ScoreMod | None = None,
    q_lengths: Array | None = None,
    kv_lengths: Array | None = None,
    q_offsets: Array | None = None,
    kv_offsets: Array | None = None,
    max_q_length: int | None = None,
    page_table: Array | None = None,
    v_page_table: Array | None = None,
    kv_starts: Array | None = None,
    qv: Array | None = None,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    out_dtype: Any = None,
    out_scale: Array | None = None,
    out_amax: Array | None = None,
    simulate_nvfp4: bool = False,
    bias: Array | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    dropout: float = 0.0,
    rng_state: Array | None = None,
    deterministic: bool = False,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out: Array | None = None,
    lse: Array | None = None,
    sm_margin: int = 0,
    engine: str | None = None,
    stream: int | None = None,
) -> Any:
    """Compute softmax(scale * q @ k.T) @ v on the device that holds the arrays.

    Scores pass through the scale, soft cap or `score_mod`, bias, ALiBi and masks, in that order. A
    row that sees no key gives 0. With PyTorch tensors, both results are differentiable in q, k, v,
    bias and sinks, and the call follows autocast and can be compiled. A call with a page table,
    `kv_starts`, `qv` or FP8 keys and values has no gradients.

    The offsets of anything written must not decrease, and each sequence must end by the next
    offset. That is `q_offsets` always, and `kv_offsets` when gradients are taken, so shared or
    interleaved keys are for the forward pass only. Padding rows and masked positions give exact
    zeros only if the rows of v inside the sequences are finite. Hide a whole row with -inf or a
    boolean: with `finfo.min` its gradients are too large by a factor of up to the number of keys.

    Args:
        q: (B, Sq, Hq, Dqk), or (T, Hq, Dqk) with `q_offsets`.
        k: (B, Skv, Hk, Dqk), or (T, Hk, Dqk) with `kv_offsets`, or (pages, page size, Hk, Dqk)
            with `page_table`. Hk divides Hq. It has q's type, or an FP8 type beside a wider q.
        v: Like k, with Hv heads and Dv columns. Hv divides Hq.
        layout: "bhsd" if those of q, k, v and out that have 4 dims have heads before rows.
        scale: 1 / sqrt(Dqk) by default.
        causal: Hide every key right of the diagonal.
        diagonal: Query i's diagonal is key i + kv_length - q_length, or with "top_left" key i.
        window: The visible keys left and right of the diagonal, not counting it. None means all.
        softcap: Scores become softcap * tanh(score / softcap).
        mask: Hides keys, as `causal` and `window` do and together with them. The blocks that it
            hides cost nothing. A packed plan brings its own offsets.
        score_mod: A function of (score, b, h, q_idx, kv_idx) that gives the new score. It is traced
            and compiled into the kernels. The tensors that it reads get no gradient.
        score_mod_gradient: A function of (grad, score, b, h, q_idx, kv_idx) that gives the gradient
            at the old score from that at the new one. It is derived by default.
        q_lengths: (B,), int32 or int64: the queries in use in each sequence.
        kv_lengths: (B,), int32 or int64: the keys in use in each sequence.
        q_offsets: (B + 1,), int32 or int64: the token at which each sequence starts in q and out.
        kv_offsets: (B + 1,), int32 or int64: the same for k and v.
        max_q_length: With `q_offsets`, the most queries that a sequence has; any more get 0. It
            stands for Sq, which is otherwise T, and so lets a decode kernel be chosen.
        page_table: (B, pages), int32 or int64. Row j of sequence b is slot j % page size of the
            page `page_table[b, j // page size]`, in k and in v.
        v_page_table: The same for v alone.
        kv_starts: (B,), int32 or int64: rows of left padding in k and v, which count in
            `kv_lengths`. Key 0 is the row after them.
        qv: Like q, with Dv columns. Its product with v is added to the scores, as in latent
            attention (MLA), and the scale is then 1 / sqrt(Dqk + Dv) by default.
        q_descale: Like `k_descale`, for an FP8 q and any number of heads that divides Hq.
        k_descale: One float32, (Hk,) or (B, Hk): what an FP8 k is multiplied by. 1 by default. With
            an FP8 q it may be MXFP8 scales instead: float8_e8m0fnu, shaped like k with one for each
            32 columns, or for each 32 rows.
        v_descale: The same for v.
        out_dtype: With an FP8 q: bfloat16, which is the default, float16, or an FP8 type.
        out_scale: With an FP8 q, one float32 that multiplies the output. FP8 saturates.
        out_amax: With an FP8 q, float32 (1,): where to write the output's largest magnitude, taken
            before `out_scale`.
        simulate_nvfp4: Round q, k, v and the softmax's weights to NVFP4, to train a model that will
            run in it. Gradients pass straight through the rounding.
        bias: Broadcasts to (B, Hq, Sq, Skv). Floats are added; booleans keep a score where true.
            With pages it may be narrower than the table, and then bounds the lengths.
        alibi_slopes: (Hq,) or (B, Hq). Adds -slope * |distance from the diagonal|.
        sinks: (Hq,). One more logit for each row, unscaled and with no value.
        dropout: The probability of dropping each weight after the softmax.
        rng_state: (2,), int64: the seed and offset that decide what is dropped. For PyTorch tensors
            it is drawn from PyTorch's generator by default.
        deterministic: Make the gradients the same on every run, as the output always is.
            `torch.use_deterministic_algorithms` does so too.
        batch_invariant: Give each sequence the same bits whatever else is in the batch, and
            whatever the capacity and the page size.
        return_lse: Also return each row's log-sum-exp.
        out: Where to write the output, which is shaped like q with Dv columns.
        lse: Where to write the log-sum-exp: (B, Hq, Sq), or (Hq, T) with `q_offsets`. It is
            float32, or float64 for float64 inputs.
        sm_margin: The SMs that persistent kernels leave to other streams, in both passes.
        engine: Use this engine or fail.
        stream: A CUDA stream's handle. By default PyTorch's current stream for a PyTorch q, and
            otherwise CUDA's default stream.

    Returns:
        out, or (out, lse) if `return_lse` is set or `lse` is given.

    Raises:
        InvalidArgumentError: An argument is wrong. Nothing was written.
        UnsupportedError: No engine serves the request.
    """
    if type(window) is not tuple or len(window) != 2:  # Spares most calls a call.
        check_window(window)
    program, arrays = NO_SCORE_FUNCTION
    if score_mod is not None or score_mod_gradient is not None:
        program, arrays = trace(q, score_mod, score_mod_gradient)
    options: tuple[Any, ...] = (
        bias, sinks, alibi_slopes, q_lengths, kv_lengths, q_offsets, kv_offsets,
        page_table, v_page_table, kv_starts, k_descale, v_descale, q_descale, qv, out_scale,
        out_amax, None, None, None, None, rng_state, layout, scale, causal, diagonal,
        window[0], window[1], softcap, dropout, deterministic, engine, batch_invariant,
        max_q_length, None if out_dtype is None else type_name(out_dtype), simulate_nvfp4,
        0, None, program, arrays, sm_margin,
    )  # fmt: skip
    if mask is not None:
        options = with_mask(Options(*options), mask, q, k, stream)
    if stream is None:
        return attend(q, k, v, options, return_lse, out, lse)
    with use_stream(q, stream):
        return attend(q, k, v, options, return_lse, out, lse, stream)


def attend(
    q: Array,
    k: Array,
    v: Array,
    options: tuple[Any, ...],
    return_lse: bool,
    out: Array | None = None,
    lse: Array | None = None,
    stream: int | None = None,
) -> Any:
    """Run the forward pass with `Options`, straight in the extension unless PyTorch has a part."""
    torch = sys.modules.get("torch")
    if (
        torch is not None
        and isinstance(q, torch.Tensor)
        and (
            torch.compiler.is_dynamo_compiling()
            or options[DROPOUT]
            or not _core.is_plain_torch_call(q, k, v, options)
        )
    ):
        import treadle.torch._calls as calls

        return calls.attention(q, k, v, Options(*options), return_lse, out, lse)
    return _core.attention(q, k, v, options, return_lse, out, lse, stream)


def attend_fused(q: Any, fused: Any, parts: Parts, options: Options, return_lse: bool) -> Any:
    """Attend with k and v, and q if it is None, cut from one array that gets one gradient."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(fused, torch.Tensor):
        import treadle.torch._calls as calls

        return calls.fused_attention(q, fused, parts, options, return_lse)
    q, k, v = cut(q, fused, parts)
    return attend(q, k, v, options, return_lse)


def attention_backward(
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    grad_out: Array,
    *,
    grad_lse: Array | None = None,
    layout: Literal["bshd", "bhsd"] = "bshd",
    scale: float | None = None,
    causal: bool = False,
    diagonal: Literal["bottom_right", "top_left"] = "bottom_right",
    window: tuple[int | None, int | None] = (None, None),
    softcap: float | None = None,
    mask: MaskPlan | None = None,
    score_mod: ScoreMod | None = None,
    score_mod_gradient: ScoreMod | None = None,
    q_lengths: Array | None = None,
    kv_lengths: Array | None = None,
    q_offsets: Array | None = None,
    kv_offsets: Array | None = None,
    max_q_length: int | None = None,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    simulate_nvfp4: bool = False,
    bias: Array | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    dropout: float = 0.0,
    rng_state: Array | None = None,
    deterministic: bool = False,
    bias_gradient: bool = False,
    sinks_gradient: bool = False,
    grad_q: Array | None = None,
    grad_k: Array | None = None,
    grad_v: Array | None = None,
    grad_bias: Array | None = None,
    grad_sinks: Array | None = None,
    sm_margin: int = 0,
    engine: str | None = None,
    stream: int | None = None,
) -> Gradients:
    """Compute the gradients of an `attention` call, for callers that do not use autograd.

    Give it that call's q, k, v and options, with dropout its `rng_state` too. The
    preconditions of `attention` hold here for `kv_offsets` as well as `q_offsets`. With an FP8
    q, `out` and `grad_out` are both bfloat16 or both float16. So are the gradients of q, k and v,
    which are those of the descaled values.

    Args:
        out: The call's output.
        lse: The call's log-sum-exp.
        grad_out: The gradient that arrives at `out`.
        grad_lse: The gradient that arrives at `lse`, if any.
        bias_gradient: Also compute the gradient of a float bias, summed over its broadcast dims.
        sinks_gradient: Also compute the gradient of the sinks.
        grad_q: Where to write q's gradient. `grad_k` and `grad_v` are alike.
        grad_bias: Where to write the bias's gradient. It implies `bias_gradient`.
        grad_sinks: Where to write the sinks' gradient. It implies `sinks_gradient`.

    Returns:
        The gradients, with None for those not asked for. Rows outside every sequence get 0.
    """
    check_window(window)
    program, arrays = NO_SCORE_FUNCTION
    if score_mod is not None or score_mod_gradient is not None:
        program, arrays = trace(q, score_mod, score_mod_gradient)
    options: tuple[Any, ...] = (
        bias, sinks, alibi_slopes, q_lengths, kv_lengths, q_offsets, kv_offsets,
        None, None, None, k_descale, v_descale, q_descale, None, None, None,
        None, None, None, None, rng_state,
        layout, scale, causal, diagonal, window[0], window[1], softcap, dropout, deterministic,
        engine, False, max_q_length, None, simulate_nvfp4, 0, None, program, arrays, sm_margin,
    )  # fmt: skip
    if mask is not None:
        options = with_mask(Options(*options), mask, q, k, stream)
    arguments = (q, k, v, options, out, lse, grad_out, grad_lse, bias_gradient, sinks_gradient)
    buffers = (grad_q, grad_k, grad_v, grad_bias, grad_sinks)
    with contextlib.nullcontext() if stream is None else use_stream(q, stream):
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(q, torch.Tensor):
            import treadle.torch._operators as operators

            return Gradients(*operators.backward(*arguments, buffers))
        return Gradients(*_core.attention_backward(*arguments, *buffers, stream))


def alibi_slopes(heads: int) -> list[float]:
    """Return the usual ALiBi slope of each head: 2^(-8 (h + 1) / heads) for a power of two.

    Other counts take the slopes of the power of two below, then every other slope of the next.
    """
    if not isinstance(heads, int) or heads < 1:
        raise InvalidArgumentError(f"heads is {heads!r}, but must be a positive integer")
    base = 1 << (heads.bit_length() - 1)
    steps = [h + 1.0 for h in range(base)] + [h + 0.5 for h in range(heads - base)]
    return [2.0 ** (-8 * step / base) for step in steps]
