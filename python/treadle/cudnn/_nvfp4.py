"""The backward pass of quantisation-aware attention, under cuDNN Frontend's name."""

from typing import Any

from treadle._attention import attention_backward
from treadle._frameworks import Array
from treadle.cudnn.api_base import TupleDict


def nvfp4_attention_qat_backward(
    do_tensor: Array,
    q_tensor: Array,
    k_tensor: Array,
    v_tensor: Array,
    high_precision_o_tensor: Array,
    lse_tensor: Array,
    *,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    dq_tensor: Array | None = None,
    dk_tensor: Array | None = None,
    dv_tensor: Array | None = None,
    current_stream: Any = None,
) -> TupleDict:
    """Return the gradients of `treadle.attention(simulate_nvfp4=True)` for (B, H, S, D) arrays.

    The output without rounded weights is computed again, so only its type and shape are used.
    """
    gradients = attention_backward(
        q_tensor, k_tensor, v_tensor, high_precision_o_tensor, lse_tensor, do_tensor,
        layout="bhsd", scale=softmax_scale, causal=is_causal, simulate_nvfp4=True,
        grad_q=dq_tensor, grad_k=dk_tensor, grad_v=dv_tensor,
        stream=None if current_stream is None else int(current_stream),
    )  # fmt: skip
    return TupleDict(dq_tensor=gradients.q, dk_tensor=gradients.k, dv_tensor=gradients.v)
