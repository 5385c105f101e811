"""FLA's short convolutions, which take (B, T, D) and keep states as wide as the filter."""

from typing import Any

import torch
from torch import Tensor

import treadle
from treadle._causal_conv import Activation


def _require_weight(weight: Tensor | None) -> Tensor:
    if weight is None:
        raise treadle.InvalidArgumentError("weight is None, but must have shape (channels, width)")
    return weight


def _plus(y: Tensor, residual: Tensor | None) -> Tensor:
    return y if residual is None else (y + residual).to(y.dtype)


def causal_conv1d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool | None = False,
    activation: Activation = None,
    backend: str | None = "triton",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Return (y, final state or None). Arguments that only steer FLA's kernels are ignored."""
    if cp_context is not None:
        raise treadle.UnsupportedError(
            "cp_context is given, but is not served; pass the previous rank's last tokens as "
            "initial_state"
        )
    if x.dim() < 3:
        raise treadle.InvalidArgumentError(
            f"x has shape {tuple(x.shape)}, but must have the dims (batch, tokens, channels)"
        )
    weight = _require_weight(weight)
    result = treadle.causal_conv1d(
        x.flatten(2).mT,
        weight,
        bias,
        activation=activation,
        sequence_ids=kwargs.get("seq_idx") if cu_seqlens is None else None,
        offsets=cu_seqlens,
        initial_state=initial_state,
        return_final_state=bool(output_final_state),
        state_length=weight.shape[-1] if output_final_state else None,
    )
    y, state = result if output_final_state else (result, None)
    return _plus(y.mT.reshape(x.shape), residual), state


def causal_conv1d_update(
    x: Tensor,
    cache: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: Activation = None,
) -> tuple[Tensor, Tensor]:
    """Return (y, cache) for x of (N, D), (N, 1, D) or (1, N, D). The cache is written in place."""
    weight = _require_weight(weight)
    rows = x.flatten(2) if x.dim() > 3 else x
    # As in FLA, autograd does not follow this step.
    with torch.no_grad():
        y = treadle.causal_conv1d_update(
            rows.flatten(0, -2), cache, weight, bias, activation=activation
        )
    return _plus(y.view(x.shape), residual), cache
