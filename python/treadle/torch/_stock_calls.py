"""PyTorch's attention operators in Treadle's terms.

Each function takes an operator's arguments and returns its result, or None to leave the call to
PyTorch. That includes every wrong call, so that errors stay PyTorch's own.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from treadle._attention import attend
from treadle._options import Options
from treadle.torch import _operators

# Other subclasses have rules for PyTorch's operators, but need not have any for Treadle's.
_TENSOR_TYPES = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)


@functools.cache
def _has_engine(device: torch.device) -> bool:
    if device.type == "cpu":
        return True
    # Under ROCm, AMD's GPUs are of the type "cuda" too.
    return bool(torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0))


def _is_servable(q: Tensor, k: Tensor, v: Tensor, scale: float | None, *others: Tensor) -> bool:
    """Tell whether an engine has both passes. A tracer asks before there is memory to plan for."""
    device = q.device
    for tensor in (q, k, v, *others):
        if type(tensor) not in _TENSOR_TYPES or tensor.layout != torch.strided:
            return False
        if tensor.device != device or tensor.numel() == 0:
            return False
    qk_size, v_size = q.shape[-1], v.shape[-1]
    return bool(
        q.dtype in (torch.bfloat16, torch.float16)
        and q.dtype == k.dtype == v.dtype
        and qk_size == k.shape[-1]
        and qk_size % 8 == 0
        and qk_size <= 512
        and v_size % 8 == 0
        and v_size <= 512
        and (scale is None or math.isfinite(scale))
        and _has_engine(device)
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
    )


def _is_fused_attention_allowed() -> bool:
    """False under sdpa_kernel(MATH), which asks for a reference or for double backward."""
    cuda = torch.backends.cuda
    return bool(
        cuda.flash_sdp_enabled() or cuda.cudnn_sdp_enabled() or cuda.mem_efficient_sdp_enabled()
    )


def _is_mask_for(mask: Tensor, q: Tensor, k: Tensor) -> bool:
    scores = (*q.shape[:-1], k.shape[-2])
    return (
        mask.dtype in (torch.bool, torch.float32, q.dtype)
        and 2 <= mask.dim() <= len(scores)
        and all(
            size == 1 or size == full
            for size, full in zip(reversed(mask.shape), reversed(scores), strict=False)
        )
    )


def scaled_dot_product_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Serve aten::scaled_dot_product_attention."""
    if not (
        q.dim() in (3, 4)
        and q.dim() == k.dim() == v.dim()
        and _is_servable(q, k, v, scale, *(() if mask is None else (mask,)))
        and _is_fused_attention_allowed()
        and q.shape[:-3] == k.shape[:-3] == v.shape[:-3]
        and k.shape[-2] == v.shape[-2]
        and 0 <= dropout_p < 1
        and (mask is None or (not is_causal and _is_mask_for(mask, q, k)))
    ):
        return None
    q_heads = q.shape[-3]
    for heads in (k.shape[-3], v.shape[-3]):
        if not (heads == q_heads or heads == 1 or (enable_gqa and q_heads % heads == 0)):
            return None
    options = Options(
        bias=mask,
        layout="bhsd",
        scale=scale,
        causal=is_causal,
        diagonal="top_left",
        dropout=dropout_p,
    )
    if q.dim() == 3:
        return attend(q[None], k[None], v[None], options, False).squeeze(0)
    return attend(q, k, v, options, False)


def _varlen_options(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    is_causal: bool = False,
    scale: float | None = None,
    window_size: list[int] | None = None,
    **later: Any,
) -> Options | None:
    """`later` has the arguments that PyTorch added after 2.11, where they are not at default."""
    window = window_size or (-1, -1)
    if not (
        later.keys() <= {"max_q", "max_k", "enable_gqa", "num_splits"}
        and cu_seq_k is not None
        and query.dim() == key.dim() == value.dim() == 3
        and _is_servable(query, key, value, scale, cu_seq_q, cu_seq_k)
        and key.shape == value.shape
        and query.shape[1] % key.shape[1] == 0
        and cu_seq_q.dtype == cu_seq_k.dtype == torch.int32
        and cu_seq_q.dim() == 1
        and cu_seq_q.shape == cu_seq_k.shape
        and len(window) == 2
    ):
        return None
    left, right = (None if side < 0 else side for side in window)
    return Options(
        q_offsets=cu_seq_q,
        kv_offsets=cu_seq_k,
        scale=scale,
        causal=is_causal,
        window_left=left,
        window_right=right,
    )


def varlen_attn(query: Tensor, key: Tensor, value: Tensor, **arguments: Any) -> Any:
    """Serve torch_attn::_varlen_attn. Its masks are aligned to the bottom right."""
    options = _varlen_options(query, key, value, **arguments)
    if options is None:
        return None
    unused_rng_state = torch.zeros(2, dtype=torch.uint64, device=query.device)
    return (*attend(query, key, value, options, True), unused_rng_state)


def varlen_attn_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    rng_state: Tensor,
    **arguments: Any,
) -> Any:
    """Serve torch_attn::_varlen_attn_backward, which graphs traced before activation call."""
    options = _varlen_options(query, key, value, **arguments)
    if options is None:
        return None
    gradients = _operators.backward(
        query, key, value, options, out, lse, grad_out, None, False, False
    )
    return tuple(gradients[:3])
