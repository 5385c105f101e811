"""The causal convolutions of `cudnn.ops`, on PyTorch tensors."""

from typing import Any

import treadle
from treadle._causal_conv import Activation

__all__ = ["b2b_causal_conv1d", "causal_conv1d", "causal_conv1d_update", "fft_causal_conv1d"]

_WIDEST_FUSED = 8


def causal_conv1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    activation: Activation = None,
    *,
    seq_idx: Any = None,
    cu_seqlens: Any = None,
    initial_states: Any = None,
    return_final_states: bool = False,
    final_states_out: Any = None,
) -> Any:
    """`treadle.causal_conv1d`. The final states are copied to `final_states_out`, if given."""
    if final_states_out is not None and not return_final_states:
        raise treadle.InvalidArgumentError("final_states_out needs return_final_states=True")
    result = treadle.causal_conv1d(
        x,
        weight,
        bias,
        activation=activation,
        sequence_ids=seq_idx,
        offsets=cu_seqlens,
        initial_state=initial_states,
        return_final_state=return_final_states,
    )
    if final_states_out is None:
        return result
    if final_states_out.shape != result[1].shape:
        raise treadle.InvalidArgumentError(
            f"final_states_out has shape {tuple(final_states_out.shape)}, but must have shape "
            f"{tuple(result[1].shape)}"
        )
    return result[0], final_states_out.copy_(result[1])


def causal_conv1d_update(
    x: Any,
    conv_state: Any,
    weight: Any,
    bias: Any = None,
    activation: Activation = None,
    *,
    cache_seqlens: Any = None,
    conv_state_indices: Any = None,
) -> Any:
    """`treadle.causal_conv1d_update`."""
    if cache_seqlens is not None:
        raise treadle.UnsupportedError(
            "cache_seqlens is given, but circular states are not served; pass a state that shifts"
        )
    return treadle.causal_conv1d_update(
        x, conv_state, weight, bias, activation=activation, slots=conv_state_indices
    )


def b2b_causal_conv1d(x: Any, weights_proj: Any, weights_mixer: Any, skip_bias: Any) -> Any:
    """`treadle.b2b_causal_conv1d`, or for filters too wide to fuse, two convolutions."""
    if max(weights_proj.shape[-1], weights_mixer.shape[-1]) <= _WIDEST_FUSED:
        return treadle.b2b_causal_conv1d(x, weights_proj, weights_mixer, skip_bias)
    gate, first, second = treadle.causal_conv1d(x, weights_proj).unflatten(1, (-1, 3)).unbind(2)
    z = first * second
    mixed = treadle.causal_conv1d(z, weights_mixer).addcmul(skip_bias[:, None], z)
    return (gate * mixed).to(x.dtype)


def fft_causal_conv1d(x: Any, weight: Any) -> Any:
    """`treadle.fft_causal_conv1d`."""
    return treadle.fft_causal_conv1d(x, weight)
