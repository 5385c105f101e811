"""Serves PyTorch's cuDNN attention backend and `varlen_attn`. Importing this activates nothing.

It registers the implementation "CUDNN" with `torch.nn.attention`.
"""

from typing import Any

import torch
import torch.nn.attention as _registry
from torch import Tensor

import treadle
from treadle.torch import _overrides, _stock_calls

__all__ = ["install"]

_installed: "_Provider | None" = None


def _options(bias: Tensor | None, dropout: float, is_causal: bool, scale: float | None) -> Any:
    return {
        "layout": "bhsd",
        "diagonal": "top_left",
        "bias": bias,
        "dropout": dropout,
        "causal": is_causal,
        "scale": scale,
    }


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    """Serve aten::_scaled_dot_product_cudnn_attention."""
    if return_debug_mask or not _stock_calls._is_servable(query, key, value, scale):
        return None
    if dropout_p > 0:
        state = torch.randint(2**62, (2,), device=query.device)
        seed, offset = state[0].clone(), state[1].clone()
    else:
        state = None
        seed, offset = (query.new_empty((), dtype=torch.int64) for _ in range(2))
    options = _options(attn_bias, dropout_p, is_causal, scale)
    with torch.no_grad():
        out, lse = treadle.attention(query, key, value, rng_state=state, return_lse=True, **options)
    return out, lse.unsqueeze(-1), None, None, query.shape[2], key.shape[2], seed, offset, None


def _backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    philox_seed: Tensor,
    philox_offset: Tensor,
    attn_bias: Tensor | None,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None = None,
) -> Any:
    """Serve aten::_scaled_dot_product_cudnn_attention_backward."""
    if not _stock_calls._is_servable(query, key, value, scale):
        return None
    state = torch.stack([philox_seed, philox_offset]) if dropout_p > 0 else None
    options = _options(attn_bias, dropout_p, is_causal, scale)
    lse = logsumexp.reshape(query.shape[:3])
    with torch.no_grad():
        gradients = treadle.attention_backward(
            query, key, value, out=out, lse=lse, grad_out=grad_out, rng_state=state, **options
        )
    return gradients.q, gradients.k, gradients.v


class _Provider(_overrides.Overrides):
    """Unlike `treadle.torch`, it sits below PyTorch's choice of a backend."""

    def __init__(self, backend: str = "CUDA") -> None:
        import torch.nn.attention.varlen  # Defines the torch_attn operators.

        self._libraries = {}
        aten, varlen = torch.ops.aten, torch.ops.torch_attn
        forward, backward = varlen._varlen_attn.default, varlen._varlen_attn_backward.default
        for operator, serve in (
            (aten._scaled_dot_product_cudnn_attention.default, _forward),
            (aten._scaled_dot_product_cudnn_attention_backward.default, _backward),
            (forward, _overrides._by_name(forward, _stock_calls.varlen_attn)),
            (backward, _overrides._by_name(backward, _stock_calls.varlen_attn_backward)),
        ):
            self._override(operator, serve, [backend])

    def remove(self) -> None:
        """Restore PyTorch's kernels."""
        global _installed
        while self._libraries:
            self._libraries.popitem()[1]._destroy()
        if _installed is self:
            _installed = None


def _provider() -> _Provider:
    global _installed
    _installed = _installed or _Provider()
    return _installed


def install() -> None:
    """Serve those operators from now on, without going through PyTorch's registry."""
    _provider()


if hasattr(_registry, "register_flash_attention_impl"):
    _registry.register_flash_attention_impl("CUDNN", register_fn=_provider)
