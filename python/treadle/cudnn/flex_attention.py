"""cuDNN Frontend's attention under masks of intervals. Tensors are BSHD, or THD if packed."""

from typing import Any

from torch import Tensor

from treadle import _attention
from treadle._errors import InvalidArgumentError
from treadle._mask import MaskPlan
from treadle.cudnn._operation import on_stream
from treadle.cudnn._prepared import Prepared

__all__ = ["FlexAttentionBwd", "FlexAttentionFwd", "MaskPlan", "create_mask_plan", "flex_attn_func"]


def create_mask_plan(
    mask_func: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    pack_gqa: bool | None = None,
    build_backward: bool | None = None,
) -> MaskPlan:
    """Plan int32 (1 or Hq, n, all queries), n odd: a row sees [0, F0), [F1, F2) and so on.

    `pack_gqa` and `build_backward` are hints that Treadle does not need: a plan serves both passes.
    """
    packing = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    packed = all(each is not None for each in packing)
    if not packed and any(each is not None for each in packing):
        raise InvalidArgumentError(
            "give all of cu_seqlens_q, cu_seqlens_k, max_seqlen_q and max_seqlen_k, or none"
        )
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.dim() != (3 if packed else 4):
            raise InvalidArgumentError(
                f"{name} has shape {tuple(tensor.shape)}, but must be "
                + ("(tokens, heads, size)" if packed else "(batch, rows, heads, size)")
            )
    if not isinstance(mask_func, Tensor):
        raise InvalidArgumentError(
            f"mask_func is a {type(mask_func).__name__}, but must be a tensor of interval ends; "
            "treadle.MaskPlan.from_function plans a function"
        )
    queries, shape = q.shape[:-2], tuple(mask_func.shape)
    if len(shape) != 3 or shape[1] % 2 == 0 or shape[2] != queries.numel():
        raise InvalidArgumentError(
            f"mask_func has shape {shape}, but must be (heads, an odd number, {queries.numel()})"
        )
    intervals = mask_func.transpose(1, 2)
    if not packed:
        return MaskPlan.from_intervals(intervals.unflatten(1, queries).transpose(0, 1), k.shape[1])
    return MaskPlan.from_intervals(
        intervals,
        k.shape[0],
        q_offsets=cu_seqlens_q,
        kv_offsets=cu_seqlens_k,
        max_q_length=max_seqlen_q,
        max_kv_length=max_seqlen_k,
    )


def flex_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask_plan: MaskPlan,
    *,
    softmax_scale: float | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """Return out, or (out, lse) with lse as (B, Hq, Sq) or (Hq, T). It is differentiable."""
    options: dict[str, Any] = {"deterministic": deterministic, "return_lse": return_lse}
    return _attention.attention(q, k, v, mask=_plan(mask_plan), scale=softmax_scale, **options)


class FlexAttentionFwd(Prepared):
    """The forward pass, into the caller's tensors. The last argument changes nothing."""

    def __init__(
        self,
        sample_q: Tensor,
        sample_k: Tensor,
        sample_v: Tensor,
        sample_o: Tensor,
        sample_mask_plan: MaskPlan,
        sample_lse: Tensor | None = None,
        *,
        sm90_use_smem_mask_pipeline: bool = True,
    ) -> None:
        super().__init__(sample_q, sample_k, sample_v, sample_o, sample_mask_plan, sample_lse)

    def execute(
        self,
        q_tensor: Tensor,
        k_tensor: Tensor,
        v_tensor: Tensor,
        o_tensor: Tensor,
        mask_plan: MaskPlan,
        lse_tensor: Tensor | None = None,
        *,
        workspace: Tensor | None = None,
        softmax_scale: float | None = None,
        current_stream: Any = None,
    ) -> None:
        with on_stream(q_tensor, current_stream):
            _attention.attention(
                q_tensor, k_tensor, v_tensor, mask=_plan(mask_plan), scale=softmax_scale,
                out=o_tensor, lse=lse_tensor,
            )  # fmt: skip


class FlexAttentionBwd(Prepared):
    """The backward pass, into the caller's tensors."""

    def __init__(
        self,
        sample_q: Tensor,
        sample_k: Tensor,
        sample_v: Tensor,
        sample_o: Tensor,
        sample_do: Tensor,
        sample_lse: Tensor,
        sample_dq: Tensor,
        sample_dk: Tensor,
        sample_dv: Tensor,
        sample_mask_plan: MaskPlan,
        sample_dlse: Tensor | None = None,
        *,
        deterministic: bool = False,
    ) -> None:
        super().__init__(
            sample_q, sample_k, sample_v, sample_o, sample_do, sample_lse,
            sample_dq, sample_dk, sample_dv, sample_mask_plan, sample_dlse,
        )  # fmt: skip
        self._deterministic = deterministic

    def execute(
        self,
        q_tensor: Tensor,
        k_tensor: Tensor,
        v_tensor: Tensor,
        o_tensor: Tensor,
        do_tensor: Tensor,
        lse_tensor: Tensor,
        dq_tensor: Tensor,
        dk_tensor: Tensor,
        dv_tensor: Tensor,
        mask_plan: MaskPlan,
        dlse_tensor: Tensor | None = None,
        *,
        workspace: Tensor | None = None,
        softmax_scale: float | None = None,
        current_stream: Any = None,
    ) -> None:
        with on_stream(q_tensor, current_stream):
            _attention.attention_backward(
                q_tensor, k_tensor, v_tensor, o_tensor, lse_tensor, do_tensor,
                grad_lse=dlse_tensor, mask=_plan(mask_plan), scale=softmax_scale,
                deterministic=self._deterministic,
                grad_q=dq_tensor, grad_k=dk_tensor, grad_v=dv_tensor,
            )  # fmt: skip


def _plan(mask_plan: Any) -> MaskPlan:
    if not isinstance(mask_plan, MaskPlan):
        raise InvalidArgumentError(
            f"mask_plan is a {type(mask_plan).__name__}, but must come from create_mask_plan"
        )
    return mask_plan
