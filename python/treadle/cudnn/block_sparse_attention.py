"""cuDNN Frontend's block-sparse attention. Each call plans its lists, on the device."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor

from treadle import _attention
from treadle._errors import InvalidArgumentError
from treadle._mask import MaskPlan
from treadle.cudnn._operation import on_stream
from treadle.cudnn.api_base import TupleDict

__all__ = ["BSA", "block_sparse_attention_backward", "block_sparse_attention_forward"]


def block_sparse_attention_forward(
    q_tensor: Tensor,
    k_tensor: Tensor,
    v_tensor: Tensor,
    q2k_block_index: Tensor,
    block_sparse_num: int | None = None,
    block_sizes: Tensor | None = None,
    q2k_block_nums: Tensor | None = None,
    *,
    sparse_block_size: int | None = None,
    allow_empty_block_nums: bool = False,
    softmax_scale: float | None = None,
    pack_gqa: bool | None = None,
    layout: str = "bhsd",
    kv_splits: int | str = 1,
    use_clc: bool | None = None,
) -> TupleDict:
    """Return `o_tensor` and `lse_tensor`. Blocks have 64 tokens by default, as on Hopper.

    The lists are for each head's own queries, so `pack_gqa` cannot be true. Empty ones are always
    allowed. `kv_splits` and `use_clc` are hints that Treadle does not need.
    """
    if pack_gqa:
        raise InvalidArgumentError("pack_gqa is True, but must be False or None, as on Hopper")
    lists = (q2k_block_index, block_sparse_num, block_sizes, q2k_block_nums)
    options = _options(q_tensor, k_tensor, lists, sparse_block_size, softmax_scale, layout)
    with on_stream(q_tensor, None):
        out, lse = _attention.attention(q_tensor, k_tensor, v_tensor, return_lse=True, **options)
    return TupleDict(o_tensor=out, lse_tensor=lse)


def block_sparse_attention_backward(
    do_tensor: Tensor,
    q_tensor: Tensor,
    k_tensor: Tensor,
    v_tensor: Tensor,
    o_tensor: Tensor,
    lse_tensor: Tensor,
    q2k_block_index: Tensor,
    block_sparse_num: int | None = None,
    block_sizes: Tensor | None = None,
    q2k_block_nums: Tensor | None = None,
    *,
    softmax_scale: float | None = None,
    dq_tensor: Tensor | None = None,
    dk_tensor: Tensor | None = None,
    dv_tensor: Tensor | None = None,
    bucket_size_blocks: int | None = None,
    sparse_block_size: int | None = None,
    layout: str = "bhsd",
) -> TupleDict:
    """Return `dq_tensor`, `dk_tensor` and `dv_tensor`. `bucket_size_blocks` changes nothing."""
    lists = (q2k_block_index, block_sparse_num, block_sizes, q2k_block_nums)
    options = _options(q_tensor, k_tensor, lists, sparse_block_size, softmax_scale, layout)
    with on_stream(q_tensor, None):
        gradients = _attention.attention_backward(
            q_tensor, k_tensor, v_tensor, o_tensor, lse_tensor, do_tensor,
            grad_q=dq_tensor, grad_k=dk_tensor, grad_v=dv_tensor, **options,
        )  # fmt: skip
    return TupleDict(dq_tensor=gradients.q, dk_tensor=gradients.k, dv_tensor=gradients.v)


def _options(
    q: Tensor, k: Tensor, lists: tuple[Any, ...], size: int | None, scale: float | None, layout: str
) -> dict[str, Any]:
    blocks, slots, filled, counts = lists
    if layout not in ("bhsd", "bshd") or q.dim() != 4 or k.dim() != 4:
        raise InvalidArgumentError(
            f"layout is {layout!r} and q and k have {q.dim()} and {k.dim()} dims, but they must "
            "have the 4 of 'bhsd' or 'bshd'"
        )
    if slots is not None and counts is None:
        if not 0 <= slots <= blocks.shape[-1]:
            raise InvalidArgumentError(
                f"block_sparse_num is {slots}, but the lists have {blocks.shape[-1]} slots"
            )
        blocks = blocks[..., :slots]
    rows = layout.index("s")
    plan = MaskPlan.from_blocks(
        blocks,
        q.shape[rows],
        k.shape[rows],
        block_size=64 if size is None else size,
        counts=counts,
        filled=filled,
    )
    return {"mask": plan, "scale": scale, "layout": layout}


BSA = SimpleNamespace(
    block_sparse_attention_forward=block_sparse_attention_forward,
    block_sparse_attention_backward=block_sparse_attention_backward,
)
