"""Scores of keys, their top-k, and attention to the chosen blocks."""

from typing import Any, NamedTuple

from treadle import _core
from treadle._errors import InvalidArgumentError
from treadle._frameworks import Array
from treadle._matmul import needs_operator

ARRAY_COUNT = 14


class Request(NamedTuple):
    """The extension and the PyTorch operator take these by position. The arrays come first."""

    q: Any
    k: Any
    v: Any = None
    weights: Any = None
    lse: Any = None
    q_descale: Any = None
    k_descale: Any = None
    indices: Any = None
    out: Any = None
    gradient: Any = None
    q_positions: Any = None
    kv_lengths: Any = None
    q_offsets: Any = None
    kv_offsets: Any = None
    form: str = "key_scores"
    causal: bool = True
    ratio: int = 1
    scale: float | None = None
    max_kv_length: int | None = None
    # The keys in a pool or a block.
    block: int = 1
    top_k: int = 0
    reserved_first: int = 0
    reserved_last: int = 0
    deterministic: bool = False


def run(request: Request, out: Any = None) -> list[Any]:
    """Return the results, of which the first is written to `out` if there is one."""
    if needs_operator(request[:ARRAY_COUNT]):
        import treadle.torch._selection as operators

        return operators.run(request, out)
    return _core.selection(request, (out,))


def top_k(scores: Array, k: int, *, lengths: Array | None = None) -> tuple[Any, Any]:
    """Choose the k highest scores of each row, in order of index.

    Ties go to the lower index, NaN is the highest, and -inf is never chosen. With PyTorch tensors
    the values are differentiable, and the call can be compiled.

    Args:
        scores: (..., n), of any float type.
        k: It may exceed n.
        lengths: (...), int32 or int64: the scores in use in each row. The others are not read.

    Returns:
        The values and their int32 indices, each (..., k). Spare slots come last, with -inf and -1.
    """
    if needs_operator((scores, lengths)):
        import treadle.torch._selection as operators

        return operators.top_k(scores, k, lengths)
    values, indices = _core.top_k(scores, k, lengths)
    return values, indices


def indexer_scores(
    q: Array,
    k: Array,
    weights: Array,
    *,
    indices: Array | None = None,
    scale: float = 1.0,
    causal: bool = True,
    ratio: int = 1,
    q_positions: Array | None = None,
    kv_lengths: Array | None = None,
    q_offsets: Array | None = None,
    kv_offsets: Array | None = None,
    max_kv_length: int | None = None,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    deterministic: bool = False,
) -> Any:
    """Score key j for query i as scale * the sum over h of weights[i, h] * ReLU(q[i, h] . k[j]).

    With PyTorch tensors it is differentiable in q, k and weights, follows autocast and can be
    compiled. FP8 inputs and descales have no gradients.

    Args:
        q: (B, Sq, H, D), or (T, H, D) with offsets. It may be float8_e4m3fn.
        k: (B, Sk, D), or (Tk, D) with offsets, in q's type. With a dim G before D, each H / G
            adjacent heads of q are summed apart, and the result has that dim before its last too.
        weights: (B, Sq, H), of any float type and either sign.
        indices: int32 (B, Sq, n): the keys to score, in place of all. One out of range is hidden.
        scale: Multiplies the weights.
        causal: Query i sees key j only if j < (position + i + 1) // ratio.
        ratio: The tokens that a key stands for.
        q_positions: (N,) for N sequences: the position of each one's first query. 0 by default.
        kv_lengths: (N,): the keys in use.
        q_offsets: (N + 1,): the bounds of packed sequences. Every array then lacks the dim B, and
            keys are counted from the start of their sequence.
        kv_offsets: The same for k.
        max_kv_length: The keys that get a score; any more are hidden. Sk or Tk by default.
        q_descale: float32 (B, Sq, H), not negative: what the rows of q are multiplied by.
        k_descale: float32 (B, Sk): the same for k.
        deterministic: Make k's gradient the same on every run, as everything else always is.

    Returns:
        (B, Sq, keys), float32 or float64. A hidden key scores -inf.
    """
    return run(
        Request(
            q, k, None, weights, None, q_descale, k_descale, indices, None, None,
            q_positions, kv_lengths, q_offsets, kv_offsets, "key_scores", causal, ratio, scale,
            max_kv_length, deterministic=deterministic,
        )
    )[0]  # fmt: skip


def indexer_top_k(
    q: Array,
    k: Array,
    weights: Array,
    top_k: int,
    *,
    scale: float = 1.0,
    causal: bool = True,
    ratio: int = 1,
    q_positions: Array | None = None,
    kv_lengths: Array | None = None,
    q_offsets: Array | None = None,
    kv_offsets: Array | None = None,
    max_kv_length: int | None = None,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    deterministic: bool = False,
) -> tuple[Any, Any]:
    """Return the `top_k` of `indexer_scores`, with at most 512 MiB of scores in memory at a time.

    The values are differentiable as the scores are, at the cost of the chosen keys alone.
    """
    values, indices = run(
        Request(
            q, k, None, weights, None, q_descale, k_descale, None, None, None,
            q_positions, kv_lengths, q_offsets, kv_offsets, "top_keys", causal, ratio, scale,
            max_kv_length, top_k=top_k, deterministic=deterministic,
        )
    )  # fmt: skip
    return values, indices


def attention_weights(
    q: Array,
    k: Array,
    lse: Array,
    *,
    indices: Array | None = None,
    scale: float | None = None,
    pool: int = 1,
    causal: bool = True,
    ratio: int = 1,
    q_positions: Array | None = None,
    kv_lengths: Array | None = None,
    q_offsets: Array | None = None,
    kv_offsets: Array | None = None,
    max_kv_length: int | None = None,
) -> Any:
    """Recompute attention's weights, exp(scale * q . k - lse), summed over each group of heads.

    The result has no gradient, and is 0 for a hidden key. The other arguments are as in
    `indexer_scores`.

    Args:
        lse: (B, Sq, H), with any strides. A head whose LSE is infinite adds nothing.
        scale: 1 / sqrt(D) by default.
        pool: So many adjacent keys share a sum.
    """
    return run(
        Request(
            q, k, None, None, lse, None, None, indices, None, None,
            q_positions, kv_lengths, q_offsets, kv_offsets, "key_scores", causal, ratio, scale,
            max_kv_length, pool,
        )
    )[0]  # fmt: skip


def indexer_loss(scores: Any, target: Any) -> Any:
    """Return the mean over rows of KL(target || softmax(scores)), for PyTorch tensors.

    `target` is normalised here, over the scores that are not -inf, and gets no gradient. A row
    with none adds 0.
    """
    if not all(hasattr(x, "isneginf") for x in (scores, target)) or scores.shape != target.shape:
        raise InvalidArgumentError("scores and target must be PyTorch tensors of one shape")
    is_hidden = scores.isneginf()
    target = target.detach().masked_fill(is_hidden, 0)
    total = target.sum(-1, keepdim=True)
    target = target / total.masked_fill(total == 0, 1)
    # An empty row's softmax would be NaN.
    logs = scores.masked_fill(is_hidden.all(-1, keepdim=True), 0).log_softmax(-1)
    rows = (target.xlogy(target) - target * logs.masked_fill(is_hidden, 0)).sum(-1)
    return rows.mean() if rows.numel() else rows.sum()


def selected_attention(
    q: Array,
    k: Array,
    v: Array,
    blocks: Array,
    *,
    block_size: int = 64,
    scale: float | None = None,
    causal: bool = True,
    q_positions: Array | None = None,
    kv_lengths: Array | None = None,
    q_offsets: Array | None = None,
    kv_offsets: Array | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """Compute attention in which each query lists its own blocks of keys.

    With PyTorch tensors the output is differentiable in q, k and v, and the call follows autocast
    and can be compiled. The arguments not described here are as in `indexer_scores`.

    Args:
        q: (B, Sq, H, D), or (T, H, D) with offsets.
        k: (B, Sk, G, D), where G divides H.
        v: (B, Sk, G, Dv).
        blocks: int32 (B, Sq, G, n), for the H / G heads of each group. An entry out of range adds
            nothing, and nor does a repeat.
        block_size: The keys in a block.
        scale: 1 / sqrt(D) by default.
        deterministic: Make the gradients of k and v the same on every run.
        return_lse: Also return each row's log-sum-exp, (B, Sq, H), which has no gradient.

    Returns:
        (B, Sq, H, Dv). A row that sees no key is 0, and its LSE -inf.
    """
    out, lse = run(
        Request(
            q, k, v, None, None, None, None, blocks, None, None,
            q_positions, kv_lengths, q_offsets, kv_offsets, "selected_attention", causal, 1, scale,
            None, block_size, deterministic=deterministic,
        )
    )  # fmt: skip
    return (out, lse) if return_lse else out
