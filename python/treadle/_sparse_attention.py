"""DeepSeek's sparse attention."""

import contextlib
from typing import Any, NamedTuple

from treadle import _core
from treadle._frameworks import Array, use_stream
from treadle._matmul import needs_operator


class Arrays(NamedTuple):
    """What the extension takes. A result is an array to write to, True for a new one, or None."""

    q: Any
    kv: Any
    indices: Any
    lengths: Any = None
    sinks: Any = None
    kv_scales: Any = None
    kv_tail: Any = None
    grad_out: Any = None
    out: Any = None
    lse: Any = None
    row_max: Any = None
    indexer_lse: Any = None
    grad_q: Any = None
    grad_kv: Any = None
    grad_sinks: Any = None


class SparseStatistics(NamedTuple):
    """Of each query's scaled scores, without the sink. Each is (T, H), and has no gradient.

    A query with no valid index has a maximum of -inf, and LSEs of +inf.
    """

    lse: Any
    row_max: Any
    # Over the first `indexer_topk` slots; None if that is 0.
    indexer_lse: Any = None


def sparse_attention(
    q: Array,
    kv: Array,
    indices: Array,
    *,
    lengths: Array | None = None,
    sinks: Array | None = None,
    scale: float | None = None,
    v_size: int | None = None,
    kv_scales: Array | None = None,
    kv_tail: Array | None = None,
    indexer_topk: int = 0,
    return_statistics: bool = False,
    stream: int | None = None,
) -> Any:
    """Attend from each query, with all its heads, to the rows of kv that its indices name.

    With PyTorch tensors it is differentiable in q, kv and sinks, follows autocast and can be
    compiled.

    Args:
        q: (T, H, D).
        kv: (Tkv, D), in the type of q or, without gradients, float8_e4m3fn. A row is a key, and its
            first `v_size` columns are the value.
        indices: int32 (T, K). An index outside kv is skipped; one that repeats counts each time.
        lengths: Integers (T,): how many of its indices each query uses.
        sinks: (H,): one more logit for each head, whose value is 0.
        scale: The default is 1 / sqrt(D).
        v_size: The default is D, or 512 if D is larger.
        kv_scales: With FP8 rows, float32 (Tkv, N): factors for N equal runs of kv's columns.
        kv_tail: With FP8 rows, (Tkv, R) in the type of q: the last R columns, which kv then lacks.
        indexer_topk: The leading slots that the statistics' `indexer_lse` covers.
        return_statistics: Also return `SparseStatistics`.
        stream: A CUDA stream's handle. By default PyTorch's current stream for a PyTorch q.

    Returns:
        out (T, H, v_size), or (out, statistics). A query with no valid index gives 0.
    """
    inputs = (q, kv, indices, lengths, sinks, kv_scales, kv_tail)
    statistics = (3 if indexer_topk else 2) if return_statistics else 0
    with contextlib.nullcontext() if stream is None else use_stream(q, stream):
        if needs_operator(inputs):
            import treadle.torch._sparse_attention as operators

            results = operators.forward(inputs, scale, v_size, indexer_topk, statistics)
        else:
            results = run_forward(inputs, scale, v_size, indexer_topk, statistics, stream)
    return (results[0], SparseStatistics(*results[1:])) if return_statistics else results[0]


def run_forward(
    inputs: tuple[Any, ...],
    scale: float | None,
    v_size: int | None,
    indexer_topk: int,
    statistics: int,
    stream: int | None = None,
) -> list[Any]:
    """Return out, and so many of the statistics."""
    arrays = (*inputs, None, *(True,) * (1 + statistics), *(None,) * (6 - statistics))
    return _core.sparse_attention(arrays, False, scale, v_size, indexer_topk, stream)


def sparse_attention_backward(
    q: Array,
    kv: Array,
    indices: Array,
    out: Array,
    lse: Array,
    grad_out: Array,
    *,
    lengths: Array | None = None,
    sinks: Array | None = None,
    scale: float | None = None,
    grad_q: Array | None = None,
    grad_kv: Array | None = None,
    grad_sinks: Array | None = None,
    stream: int | None = None,
) -> tuple[Any, Any, Any]:
    """Compute the gradients of a `sparse_attention` call, for callers that do not use autograd.

    Give it that call's inputs and options. The results are the same in every run.

    Args:
        out: The call's output.
        lse: That of the call's statistics.
        grad_out: The gradient that arrives at `out`.
        grad_q: Where to write q's gradient. `grad_kv` and `grad_sinks` are alike.

    Returns:
        The gradients of q, kv and the sinks; the last is None without sinks.
    """
    inputs = (q, kv, indices, lengths, sinks, out, lse, grad_out)
    buffers = (grad_q, grad_kv, grad_sinks)
    with contextlib.nullcontext() if stream is None else use_stream(q, stream):
        if needs_operator(inputs):
            import treadle.torch._sparse_attention as operators

            results = operators.backward(inputs, scale, buffers)
        else:
            results = run_backward(inputs, scale, buffers, stream)
    return results[0], results[1], None if sinks is None else results[2]


def run_backward(
    inputs: tuple[Any, ...],
    scale: float | None,
    buffers: tuple[Any, ...] = (None, None, None),
    stream: int | None = None,
) -> list[Any]:
    """Return the gradients of q, kv and any sinks."""
    q, kv, indices, lengths, sinks, out, lse, grad_out = inputs
    grad_q, grad_kv, grad_sinks = buffers
    arrays = Arrays(
        q, kv, indices, lengths, sinks, grad_out=grad_out, out=out, lse=lse,
        grad_q=True if grad_q is None else grad_q,
        grad_kv=True if grad_kv is None else grad_kv,
        grad_sinks=True if grad_sinks is None and sinks is not None else grad_sinks,
    )  # fmt: skip
    return _core.sparse_attention(arrays, True, scale, None, 0, stream)
