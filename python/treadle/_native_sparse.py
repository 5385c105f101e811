"""Native sparse attention, composed of its three branches. It takes PyTorch tensors."""

from typing import Any

from treadle._attention import attention
from treadle._dtensors import beside, whole
from treadle._errors import InvalidArgumentError
from treadle._mask import MaskPlan
from treadle._selection import Request, run, selected_attention

# The first block, the query's own and the two before it are always attended to.
_FIRST_BLOCKS, _NEAR_BLOCKS = 1, 3


def places_of(q: Any, offsets: Any) -> tuple[Any, Any]:
    """Return each query's position in its sequence, and with offsets that sequence's number."""
    import torch

    rows = torch.arange(q.shape[-3], dtype=torch.int32, device=q.device)
    if offsets is None:
        return rows, None
    offsets = whole(offsets)
    numbers = torch.searchsorted(offsets[1:-1].int(), rows, right=True)
    return rows - offsets[numbers].int(), numbers


def compressed_attention(
    q: Any, k: Any, v: Any, ends: Any, packing: tuple[Any, ...], **options: Any
) -> tuple[Any, Any]:
    """Attend query i to the keys before `ends[i]`. Returns the output and the LSE, (B, H, Sq).

    `packing` has the offsets of q and k, and perhaps their greatest lengths.
    """
    names = ("q_offsets", "kv_offsets", "max_q_length", "max_kv_length")
    intervals = ends.view(*[1] * (q.ndim - 2), len(ends), 1)
    mask = MaskPlan.from_intervals(
        intervals, k.shape[-3], **dict(zip(names, packing, strict=False))
    )
    out, lse = attention(q, k, v, mask=mask, return_lse=True, **options)
    return out, lse


def block_choice(q: Any, k: Any, lse: Any, stride: int, block_size: int, count: int) -> Request:
    """Ask for the blocks that have the most of the compressed weights, but for the reserved."""
    if stride < 1 or block_size < stride or block_size % stride != 0:
        raise InvalidArgumentError(
            f"block_size is {block_size} and stride is {stride}; the first must be a multiple of "
            "the second, which must be positive"
        )
    # The query's own block is partly hidden, and so is out already.
    return Request(
        q, k, lse=lse, form="top_keys", ratio=stride, block=block_size // stride, top_k=count,
        reserved_first=_FIRST_BLOCKS, reserved_last=_NEAR_BLOCKS - 1,
    )  # fmt: skip


def _check_shapes(tensors: dict[str, Any], stride: int, is_packed: bool) -> None:
    """Refuse what each branch would accept on its own, and misread."""
    import torch

    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor) or tensor.ndim != 4 - is_packed:
            raise InvalidArgumentError(
                f"{name} must be a PyTorch tensor of 4 dims, or of 3 with offsets"
            )
    *batch, tokens, heads, _ = tensors["q"].shape
    wanted = {"gates": (tokens, heads, 3), "k": (tokens,), "k_window": (tokens,)}
    for name, dims in wanted.items():
        if tuple(tensors[name].shape[: len(batch) + len(dims)]) != (*batch, *dims):
            raise InvalidArgumentError(
                f"{name} has shape {tuple(tensors[name].shape)}, but to go with q it must start "
                f"with {(*batch, *dims)}"
            )
    summaries = tensors["k_compressed"].shape[-3]
    if not is_packed and not tokens // stride <= summaries <= -(-tokens // stride):
        raise InvalidArgumentError(
            f"k_compressed has {summaries} rows, but {tokens} tokens at a stride of {stride} have "
            f"{tokens // stride}"
        )


def native_sparse_attention(
    q: Any,
    k: Any,
    v: Any,
    k_compressed: Any,
    v_compressed: Any,
    gates: Any,
    *,
    stride: int = 32,
    block_size: int = 64,
    block_count: int = 16,
    window: int = 512,
    k_window: Any = None,
    v_window: Any = None,
    scale: float | None = None,
    offsets: Any = None,
    compressed_offsets: Any = None,
    max_length: int | None = None,
    deterministic: bool = False,
    return_blocks: bool = False,
) -> Any:
    """Compute causal attention as the gated sum of a compressed, a selected and a sliding branch.

    It is differentiable in every float tensor, though not through the choice of blocks, follows
    autocast and can be compiled.

    Args:
        q: (B, S, H, D), or (T, H, D) with offsets.
        k: (B, S, G, D), where G divides H. Each group of H / G heads chooses its own blocks.
        v: (B, S, G, Dv).
        k_compressed: (B, S // stride, G, D): a summary of each `stride` tokens, such as their mean.
            A query sees those that end by its own token.
        v_compressed: The same for v.
        gates: (B, S, H, 3): what the three branches are multiplied by, in that order.
        block_size: The tokens in a selected block, a multiple of `stride`.
        block_count: The blocks that a query attends to, at least 5: the first, its own, the two
            before that, and those with the most weight in the compressed branch.
        window: The tokens of the sliding branch, the query's own included.
        k_window: The keys of the sliding branch, if they are not k.
        v_window: The same for v.
        scale: 1 / sqrt(D) by default.
        offsets: (N + 1,): the bounds of packed sequences. Every tensor then lacks the dim B.
        compressed_offsets: The same for the summaries.
        max_length: With offsets, a length that no sequence exceeds. It saves time.
        deterministic: Make the gradients the same on every run.
        return_blocks: Also return the blocks, (B, S, G, block_count). A spare slot is negative.

    Returns:
        (B, S, H, Dv).
    """
    import torch

    import treadle.torch._selection as operators

    chosen = block_count - _FIRST_BLOCKS - _NEAR_BLOCKS
    if chosen < 1 or window < 1:
        raise InvalidArgumentError(
            f"block_count is {block_count} and window is {window}; they must be at least 5 and 1"
        )
    if (offsets is None) != (compressed_offsets is None):
        raise InvalidArgumentError("offsets and compressed_offsets must be given together")
    choice = block_choice(None, None, None, stride, block_size, chosen)
    k_window, v_window = k if k_window is None else k_window, v if v_window is None else v_window
    _check_shapes(
        {"q": q, "k": k, "k_compressed": k_compressed, "gates": gates, "k_window": k_window},
        stride,
        offsets is not None,
    )
    options: dict[str, Any] = {"scale": scale, "deterministic": deterministic}
    positions, _ = places_of(q, offsets)
    most_keys = None if max_length is None else max_length // stride
    packing = (offsets, compressed_offsets, max_length, most_keys)
    compressed, lse = compressed_attention(
        q, k_compressed, v_compressed, (positions + 1) // stride, packing, **options
    )

    # From one token back, or a block's last token could choose one of its near blocks again.
    behind = positions.new_full((len(q) if offsets is None else len(offsets) - 1,), -1)
    choice = choice._replace(
        q=q.detach(), k=k_compressed.detach(), lse=lse.detach().mT, scale=scale,
        q_positions=beside(q, behind), q_offsets=offsets, kv_offsets=compressed_offsets,
        max_kv_length=most_keys,
    )  # fmt: skip
    best = run(choice)[1]
    own = beside(q, positions // block_size)[:, None, None].expand(*best.shape[:-1], 1)
    blocks = torch.cat([own * 0, best, *(own - back for back in range(_NEAR_BLOCKS))], -1)

    options |= {"q_offsets": offsets, "kv_offsets": offsets}
    selected = selected_attention(q, k, v, blocks, block_size=block_size, **options)
    sliding = attention(q, k_window, v_window, causal=True, window=(window - 1, None), **options)
    (out,) = operators.gated_sum(gates, [compressed, selected, sliding], None)
    return (out, blocks) if return_blocks else out
