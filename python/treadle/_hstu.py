"""HSTU attention: SiLU in place of the softmax."""

import contextlib
import sys
from typing import Any, Literal

from treadle import _core
from treadle._attention import Gradients
from treadle._errors import InvalidArgumentError
from treadle._frameworks import Array, use_stream
from treadle._mask import MaskPlan, with_mask
from treadle._options import Options, check_window


def hstu_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    divisor: float,
    layout: Literal["bshd", "bhsd"] = "bshd",
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] = (None, None),
    mask: MaskPlan | None = None,
    q_lengths: Array | None = None,
    kv_lengths: Array | None = None,
    q_offsets: Array | None = None,
    kv_offsets: Array | None = None,
    max_q_length: int | None = None,
    page_table: Array | None = None,
    deterministic: bool = False,
    out: Array | None = None,
    engine: str | None = None,
    stream: int | None = None,
) -> Any:
    """Compute SiLU(scale * q @ k.T) @ v / divisor over the keys that each query sees.

    The arguments not named below are those of `attention`. The queries are the last tokens of their
    sequence, and one that sees no key gives 0. With PyTorch tensors the result is differentiable,
    unless there is a page table, and the call follows autocast and can be compiled.

    Args:
        divisor: Positive, and usually the model's longest sequence. A call on a sequence's last
            queries must use that of the whole.
        mask: `MaskPlan.from_targets` gives the mask of contexts and targets.
        max_q_length: With `q_offsets`, set it to let one query, or a few, take the decode kernel.

    Returns:
        The output, shaped like q with Dv columns.

    Raises:
        InvalidArgumentError: An argument is wrong. Nothing was written.
        UnsupportedError: No engine serves the request.
    """
    options = _completed(
        Options(
            q_lengths=q_lengths, kv_lengths=kv_lengths, q_offsets=q_offsets, kv_offsets=kv_offsets,
            page_table=page_table, layout=layout, scale=scale, causal=causal,
            deterministic=deterministic, engine=engine, max_q_length=max_q_length,
        ),
        divisor, window, mask, q, k, stream,
    )  # fmt: skip
    torch = sys.modules.get("torch")
    with contextlib.nullcontext() if stream is None else use_stream(q, stream):
        if (
            torch is not None
            and isinstance(q, torch.Tensor)
            and (
                torch.compiler.is_dynamo_compiling()
                or not _core.is_plain_torch_call(q, k, v, options)
            )
        ):
            import treadle.torch._hstu as operators

            return operators.attend(q, k, v, options, out)
        return _core.attention(q, k, v, options, False, out, None, stream)


def hstu_attention_backward(
    q: Array,
    k: Array,
    v: Array,
    grad_out: Array,
    *,
    divisor: float,
    layout: Literal["bshd", "bhsd"] = "bshd",
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] = (None, None),
    mask: MaskPlan | None = None,
    q_lengths: Array | None = None,
    kv_lengths: Array | None = None,
    q_offsets: Array | None = None,
    kv_offsets: Array | None = None,
    max_q_length: int | None = None,
    deterministic: bool = False,
    grad_q: Array | None = None,
    grad_k: Array | None = None,
    grad_v: Array | None = None,
    engine: str | None = None,
    stream: int | None = None,
) -> Gradients:
    """Compute the gradients of an `hstu_attention` call, for callers that do not use autograd.

    Give it that call's q, k, v and options; it needs no output. The rest is as in
    `attention_backward`.
    """
    options = _completed(
        Options(
            q_lengths=q_lengths, kv_lengths=kv_lengths, q_offsets=q_offsets, kv_offsets=kv_offsets,
            layout=layout, scale=scale, causal=causal, deterministic=deterministic, engine=engine,
            max_q_length=max_q_length,
        ),
        divisor, window, mask, q, k, stream,
    )  # fmt: skip
    buffers = (grad_q, grad_k, grad_v)
    torch = sys.modules.get("torch")
    with contextlib.nullcontext() if stream is None else use_stream(q, stream):
        if torch is not None and isinstance(q, torch.Tensor):
            import treadle.torch._hstu as operators

            grad_q, grad_k, grad_v = operators.backward(q, k, v, grad_out, options, buffers)
        else:
            grad_q, grad_k, grad_v = run_backward(q, k, v, grad_out, options, buffers, stream)
    return Gradients(grad_q, grad_k, grad_v, None, None)


def run_backward(
    q: Any, k: Any, v: Any, grad_out: Any, options: Any, buffers: Any, stream: int | None = None
) -> Any:
    """Return the three gradients, straight from the extension."""
    arguments = (q, k, v, options, None, None, grad_out, None, False, False)
    return _core.attention_backward(*arguments, *buffers, None, None, stream)[:3]


def _completed(
    options: Options, divisor: Any, window: Any, mask: Any, q: Any, k: Any, stream: int | None
) -> Options:
    check_window(window)
    if divisor is None:
        raise InvalidArgumentError("divisor is None, but must be a positive number")
    options = options._replace(window_left=window[0], window_right=window[1], silu_divisor=divisor)
    return options if mask is None else with_mask(options, mask, q, k, stream)
