"""Importing this module adds `attn_implementation="treadle"` to Hugging Face transformers.

It changes no model that does not ask for it by that name.
"""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from treadle._attention import attention
from treadle._errors import InvalidArgumentError, UnsupportedError
from treadle._transformers_mask import Options, TreadleMask, make_mask

__all__: list[str] = []

_NAME = "treadle"
# Sparse models hand these to every implementation but their own two, in place of a mask.
_KEY_SELECTIONS = ("indices", "block_indices")


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: TreadleMask | torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Take (B, H, S, D) tensors, and return the (B, Sq, Hq, Dv) output and no weights."""
    _refuse_unserved(others)
    if (cu_seq_lens_q is None) != (cu_seq_lens_k is None):
        raise InvalidArgumentError("cu_seq_lens_q and cu_seq_lens_k must be given together")
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)

    # As in eager attention, a mask is the whole truth: is_causal and sliding_window add nothing.
    if attention_mask is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        reach = None if sliding_window is None else sliding_window - 1
        options: Options = {"causal": bool(causal), "window": (reach, None if causal else reach)}
    elif isinstance(attention_mask, TreadleMask):
        options = attention_mask.options
        # Lengths and windows would fit any shape, where a tensor must broadcast or be refused.
        fits = attention_mask.shape == (q.shape[0], 1, q.shape[1], k.shape[1])
        if not fits or _collide(options, position_bias is not None, cu_seq_lens_q is not None):
            options = {"bias": attention_mask.dense()}
    else:
        options = {"bias": attention_mask}
    # A model may be split over several devices.
    options = {name: _moved(option, q.device) for name, option in options.items()}

    if position_bias is not None:
        options["bias"] = _combine(options.get("bias"), position_bias)
    if cu_seq_lens_q is not None:
        q_offsets, kv_offsets = _moved(cu_seq_lens_q, q.device), _moved(cu_seq_lens_k, q.device)
        if "bias" in options:
            q_ids, kv_ids = _sequence_ids(q, q_offsets), _sequence_ids(k, kv_offsets)
            same_sequence = q_ids[:, None, :, None] == kv_ids[:, None, None, :]
            options["bias"] = _combine(same_sequence, options["bias"])
        else:
            options.update(q_offsets=q_offsets, kv_offsets=kv_offsets, diagonal="bottom_right")

    shape = (*q.shape[:3], v.shape[3])
    if "q_offsets" in options:
        q = q.flatten(0, 1)
    if "kv_offsets" in options:
        k, v = k.flatten(0, 1), v.flatten(0, 1)
    out = attention(
        q, k, v, scale=scaling, softcap=softcap or None, sinks=s_aux, dropout=dropout, **options
    )
    return out.contiguous().view(shape), None


def _refuse_unserved(arguments: dict[str, Any]) -> None:
    if arguments.get("output_attentions"):
        raise UnsupportedError(
            "output_attentions is True, but Treadle never stores the attention weights; "
            'use attn_implementation="eager"'
        )
    for name in _KEY_SELECTIONS:
        if arguments.get(name) is not None:
            raise UnsupportedError(
                f"the model selects keys by `{name}`, which Treadle does not serve; "
                'use attn_implementation="sdpa"'
            )


def _collide(options: Options, has_position_bias: bool, has_offsets: bool) -> bool:
    """Whether the layer's own bias or offsets collide with the options that the mask uses."""
    if has_position_bias and ("kv_offsets" in options or "kv_starts" in options):
        return True
    return has_offsets and ("bias" in options or "kv_lengths" in options)


def _moved(option: Any, device: torch.device) -> Any:
    return option.to(device) if isinstance(option, torch.Tensor) else option


def _combine(mask: torch.Tensor | None, bias: torch.Tensor) -> torch.Tensor:
    """Return one bias that does the work of both. `bias` is boolean only if `mask` is."""
    if mask is None:
        return bias
    if mask.dtype != torch.bool:
        return mask + bias
    return mask & bias if bias.dtype == torch.bool else torch.where(mask, bias, -torch.inf)


def _sequence_ids(rows: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """Return the (B, S) number of the sequence that each row of a (B, S, H, D) tensor is in."""
    tokens = torch.arange(rows.shape[0] * rows.shape[1], device=rows.device)
    return torch.bucketize(tokens, offsets, right=True).view(rows.shape[:2])


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, make_mask)
