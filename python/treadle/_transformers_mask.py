"""Translates the masks of transformers into windows, lengths and offsets."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import masking_utils
from transformers.utils.import_utils import is_cuda_stream_capturing, is_tracing

from treadle._transformers_pattern import Pattern, recognize

Options = dict[str, Any]


class TreadleMask:
    """Stands for a (B, 1, Sq, Skv) mask on its way from the model to its attention layers."""

    ndim = 4

    def __init__(
        self, shape: tuple[int, ...], options: Options, dense: Callable[[], torch.Tensor]
    ) -> None:
        self.shape = shape
        # Keyword arguments of `treadle.attention`. Offsets count tokens of the flattened batch.
        self.options = options
        # Builds the same mask as a boolean tensor.
        self.dense = dense


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | TreadleMask | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_unused: object,
) -> TreadleMask | torch.Tensor:
    """Describe the mask if Treadle has options for it, and otherwise build it as booleans."""
    # With a static cache, `generate` makes the mask, and then the model asks for it again.
    if isinstance(attention_mask, TreadleMask):
        return attention_mask

    dense = partial(
        masking_utils.sdpa_mask,
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset + 0,  # A static cache goes on to change its tensor in place.
        kv_offset=kv_offset,
        mask_function=mask_function,
        attention_mask=attention_mask,
        allow_is_causal_skip=False,
        use_vmap=use_vmap,
        device=device,
    )
    # `use_vmap` marks a function that the model or its user wrote.
    pattern = None if use_vmap else recognize(mask_function)
    if pattern is None:
        return dense()

    # Packing and static caches forbid skipping too. Any other caller that does will read the mask.
    may_skip = allow_is_causal_skip or allow_is_bidirectional_skip
    # A static cache's sliding layer counts on the host, but is known by holding just one window.
    is_sliding_step = q_length == 1 and pattern.left is not None and kv_length <= pattern.left + 1
    is_static = isinstance(q_offset, torch.Tensor) or (is_sliding_step and not may_skip)
    if not may_skip and pattern.sequence_ids is None and not is_static:
        return dense()

    shape = (batch_size, 1, q_length, kv_length)
    options = _band_options(pattern, q_offset - kv_offset, shape, is_static, device)
    if options is None:
        return dense()

    if pattern.sequence_ids is not None:
        ids = pattern.sequence_ids
        is_uncached = isinstance(q_offset, int) and q_offset == kv_offset == 0
        is_whole = is_uncached and q_length == kv_length and ids.shape == (batch_size, q_length)
        if not is_whole or attention_mask is not None or not _is_sorted(ids):
            return dense()
        options["q_offsets"] = options["kv_offsets"] = _sequence_offsets(ids)
    elif attention_mask is not None:
        padded = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        keep = padded[:, kv_offset : kv_offset + kv_length].bool().expand(batch_size, -1)
        options.update(_padding_options(keep, q_length, options))
    return TreadleMask(shape, options, dense)


def _band_options(
    pattern: Pattern,
    first_key: int | torch.Tensor,
    shape: tuple[int, ...],
    is_static: bool,
    device: Any,
) -> Options | None:
    """Place the window so that the first query's diagonal is `first_key`, if that can be done."""
    batch_size, _, q_length, kv_length = shape
    if pattern.left is None and pattern.right is None:
        return {}
    causal = pattern.right == 0
    band = {"causal": causal, "window": (pattern.left, None if causal else pattern.right)}
    end = first_key + q_length
    if isinstance(end, torch.Tensor):
        return {**band, "kv_lengths": end.repeat(batch_size)} if causal else None
    # The steps over a static cache all get the same options, so that they share a compiled graph.
    if first_key == 0 and not is_static:
        return {**band, "diagonal": "top_left"}
    if end == kv_length and not is_static:
        return band
    if causal and 0 < end <= kv_length:
        return {**band, "kv_lengths": torch.full((batch_size,), end, device=device)}
    return None


def _padding_options(keep: torch.Tensor, q_length: int, band: Options) -> Options:
    """Hide the keys where `keep`, (B, Skv), is false. Padded queries are computed like the rest."""
    kv_length = keep.shape[1]
    key_bias = {"bias": keep[:, None, None, :]}
    # A step of decoding is too short to wait for the device, and a trace cannot.
    can_read = q_length > 1 and not is_tracing(keep)
    if band and band.get("diagonal") != "top_left":
        # Lengths would move the diagonal, which starts do not. But they have no backward pass.
        if q_length == 1 and not torch.is_grad_enabled():
            return _step_options(keep)
        return {} if can_read and keep.all() else key_bias

    ends = (keep * torch.arange(1, kv_length + 1, device=keep.device)).amax(-1)
    if not can_read:
        return {**key_bias, "kv_lengths": ends}
    counts = keep.sum(-1)
    starts = keep.byte().argmax(-1)
    facts = torch.stack([counts < kv_length, starts > 0, ends - starts > counts])
    is_padded, is_left_padded, has_holes = facts.any(-1).tolist()
    if not is_padded:
        return {}
    if not is_left_padded and not has_holes:
        return {"kv_lengths": ends}
    # Queries in the left padding may be left out only if they see no key.
    if has_holes or (band and not band["causal"]):
        return {**key_bias, "kv_lengths": ends}

    options = {"kv_offsets": _row_offsets(starts, kv_length), "kv_lengths": counts}
    if band:
        starts = starts.clamp(max=q_length)
        options.update(q_offsets=_row_offsets(starts, q_length), q_lengths=q_length - starts)
    return options


def _step_options(keep: torch.Tensor) -> Options:
    """Skip the left padding. Whether there are holes too is not known without reading `keep`."""
    kv_length = keep.shape[1]
    starts = keep.byte().argmax(-1)
    # The bias counts keys from the start. What wraps around lies past the length.
    rows = (starts[:, None] + torch.arange(kv_length, device=keep.device)) % kv_length
    return {"kv_starts": starts, "bias": keep.gather(1, rows)[:, None, None, :]}


def _row_offsets(starts: torch.Tensor, row_length: int) -> torch.Tensor:
    """Return the offsets of one sequence in each row of a batch, given its start in that row."""
    rows = torch.arange(len(starts) + 1, device=starts.device)
    return rows * row_length + torch.nn.functional.pad(starts, (0, 1))


def _is_sorted(ids: torch.Tensor) -> bool:
    """Whether equal ids are adjacent. A trace has to trust it; transformers counts upwards."""
    return bool(is_tracing(ids) or (ids.diff() >= 0).all())


def _sequence_offsets(ids: torch.Tensor) -> torch.Tensor:
    """Return where each run of equal ids starts in the flattened batch, and where the last ends."""
    pad = torch.nn.functional.pad
    is_start = pad(pad(ids.diff() != 0, (1, 0), value=True).flatten(), (0, 1), value=True)
    if not torch.compiler.is_compiling() and is_cuda_stream_capturing():
        # A CUDA graph needs a fixed count: one sequence for each token, the spare ones empty.
        tokens = torch.arange(len(is_start), device=ids.device)
        return torch.where(is_start, tokens, ids.numel()).sort().values
    return is_start.nonzero()[:, 0]
