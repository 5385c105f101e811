"""The operators cudnn::sdpa_fwd and cudnn::sdpa_bwd. Importing this registers them.

Both are composites of Treadle's own operators, from which they have autograd and tracing.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import treadle
from treadle._dtensors import is_dtensor, on_shards, whole
from treadle._errors import InvalidArgumentError

_BAND = (
    "bool is_causal=False, bool causal_bottom_right=False, int window_left=-1, "
    "int window_right=-1, Tensor? sinks=None"
)
_PACKING = (
    "Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_kv=None, SymInt max_seqlen_q=0, "
    "SymInt max_seqlen_kv=0"
)

_library = torch.library.Library("cudnn", "FRAGMENT")
_library.define(
    f"sdpa_fwd(Tensor q, Tensor k, Tensor v, float attn_scale, {_BAND}, Tensor? seq_len_q=None, "
    f"Tensor? seq_len_kv=None, {_PACKING}, bool return_lse=True) -> (Tensor, Tensor)"
)
_library.define(
    "sdpa_bwd(Tensor grad_out, Tensor q, Tensor k, Tensor v, Tensor o, Tensor lse, "
    f"float attn_scale, {_BAND}, {_PACKING}, bool is_deterministic=False) "
    "-> (Tensor, Tensor, Tensor)"
)


def _flat(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.reshape(-1)


def _options(
    scale: float,
    is_causal: bool,
    bottom_right: bool,
    left: int,
    right: int,
    sinks: Tensor | None,
    q_offsets: Tensor | None,
    kv_offsets: Tensor | None,
) -> dict[str, Any]:
    """`left` counts the diagonal, and -1 is no bound."""
    if is_causal and right > 0:
        raise InvalidArgumentError(f"window_right is {right}, but is_causal allows only -1 or 0")
    if bottom_right and not is_causal and left < 0 and right < 0:
        raise InvalidArgumentError("causal_bottom_right needs is_causal or a window to align")
    if left == 0:
        raise InvalidArgumentError("window_left is 0; it counts the diagonal, so give 1 or more")
    return {
        "layout": "bhsd",
        "scale": scale,
        "causal": is_causal,
        "diagonal": "bottom_right" if bottom_right else "top_left",
        "window": (None if left < 0 else left - 1, None if right < 0 else right),
        "sinks": _flat(sinks),
        "q_offsets": _flat(q_offsets),
        "kv_offsets": _flat(kv_offsets),
    }


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_scale: float,
    is_causal: bool = False,
    causal_bottom_right: bool = False,
    window_left: int = -1,
    window_right: int = -1,
    sinks: Tensor | None = None,
    seq_len_q: Tensor | None = None,
    seq_len_kv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    max_seqlen_q: int = 0,
    max_seqlen_kv: int = 0,
    return_lse: bool = True,
) -> tuple[Tensor, Tensor]:
    band = (is_causal, causal_bottom_right, window_left, window_right)
    options = _options(attn_scale, *band, sinks, cu_seqlens_q, cu_seqlens_kv)
    options.update(q_lengths=_flat(seq_len_q), kv_lengths=_flat(seq_len_kv))
    if not return_lse:
        return treadle.attention(q, k, v, **options), q.new_empty(0, dtype=torch.float32)
    out, lse = treadle.attention(q, k, v, return_lse=True, **options)
    return out, (lse if cu_seqlens_q is None else lse.T.contiguous()).unsqueeze(-1)


def _backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    lse: Tensor,
    attn_scale: float,
    is_causal: bool = False,
    causal_bottom_right: bool = False,
    window_left: int = -1,
    window_right: int = -1,
    sinks: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    max_seqlen_q: int = 0,
    max_seqlen_kv: int = 0,
    is_deterministic: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    if lse.dim() != 4:
        raise InvalidArgumentError(
            f"lse has shape {tuple(lse.shape)}, but must be (B, H, Sq, 1); for packed input "
            "convert it with thd_lse_to_padded"
        )
    band = (is_causal, causal_bottom_right, window_left, window_right)
    options = _options(attn_scale, *band, sinks, cu_seqlens_q, cu_seqlens_kv)
    lse = lse.squeeze(-1)
    if cu_seqlens_q is not None:
        starts = whole(cu_seqlens_q).reshape(-1)[:-1].long()
        tokens = torch.arange(q.shape[0], device=q.device)
        batch = (torch.searchsorted(starts, tokens, right=True) - 1).clamp(min=0)
        rows = (tokens - starts[batch]).clamp(0, lse.shape[2] - 1)
        lse = on_shards(lambda padded: padded[batch, :, rows].T, ".h.->h.", lse)
    gradients = treadle.attention_backward(
        q, k, v, out=o, lse=lse, grad_out=grad_out, deterministic=is_deterministic, **options
    )
    return gradients.q, gradients.k, gradients.v


_library.impl("sdpa_fwd", _forward, "CompositeImplicitAutograd")
_library.impl("sdpa_bwd", _backward, "CompositeImplicitAutograd")


def thd_lse_to_padded(lse_th: Tensor, cu_seqlens_q: Tensor, max_seqlen_q: int) -> Tensor:
    """Turn a packed (T, H) into (B, H, max_seqlen_q, 1) with zeros for padding, on the device."""
    if is_dtensor(lse_th):
        pad = partial(
            thd_lse_to_padded, cu_seqlens_q=whole(cu_seqlens_q), max_seqlen_q=max_seqlen_q
        )
        return on_shards(pad, ".h->.h..", lse_th.flatten(1))
    offsets = cu_seqlens_q.reshape(-1, 1).long()
    tokens = offsets[:-1] + torch.arange(max_seqlen_q, device=lse_th.device)
    # Padding reads a row of zeros after the last token.
    rows = torch.nn.functional.pad(lse_th.flatten(1), (0, 0, 0, 1))
    padded = rows[tokens.where(tokens < offsets[1:], lse_th.shape[0])]
    return padded.transpose(1, 2).unsqueeze(-1).contiguous()


def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """Return O, or (O, LSE). `options` are cudnn::sdpa_fwd's; the scale defaults to 1 / sqrt(D)."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    results = torch.ops.cudnn.sdpa_fwd(query, key, value, scale, return_lse=return_lse, **options)
    return results if return_lse else results[0]
