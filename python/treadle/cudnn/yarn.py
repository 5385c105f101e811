"""The angles of YaRN (arXiv:2309.00071), as `pygraph.rope` takes them."""

import math

import torch
from torch import Tensor

from treadle._errors import InvalidArgumentError

__all__ = ["compute_yarn_freqs", "compute_yarn_inv_freq", "yarn_get_mscale"]


def yarn_get_mscale(scaling_factor: float, mscale_factor: float = 1.0) -> float:
    """Return the factor on Q and on K that offsets a context `scaling_factor` times as long."""
    return 1 + mscale_factor * math.log(max(scaling_factor, 1)) / 10


def compute_yarn_inv_freq(
    head_dim: int,
    *,
    base: float = 10000.0,
    scaling_factor: float = 1.0,
    original_max_position: int = 4096,
    beta_fast: float = 32.0,
    beta_slow: float = 1.0,
    device: torch.device | str = "cuda",
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Return each pair of columns' angle for one position.

    Pairs that turn `beta_fast` times or more within the original context keep their speed. Those
    that turn `beta_slow` times or less are slowed by `scaling_factor`, and the rest in part.
    """
    if head_dim % 2:
        raise InvalidArgumentError(f"head_dim is {head_dim}, but must be even")
    pairs = torch.arange(head_dim // 2, dtype=torch.float64, device="cpu")
    speeds = base ** (-2 * pairs / head_dim)
    if scaling_factor > 1:
        fast, slow = (
            head_dim / 2 * math.log(original_max_position / (math.tau * turns), base)
            for turns in (beta_fast, beta_slow)
        )
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), head_dim - 1)
        slowed = ((pairs - first) / (last - first or 1)).clamp(0, 1)
        speeds = speeds.lerp(speeds / scaling_factor, slowed)
    return speeds.to(device, dtype)


def compute_yarn_freqs(
    max_seq_len: int,
    head_dim: int,
    *,
    base: float = 10000.0,
    scaling_factor: float = 1.0,
    original_max_position: int = 4096,
    beta_fast: float = 32.0,
    beta_slow: float = 1.0,
    mscale_factor: float = 1.0,
    mscale_all_dim_factor: float = 0.0,
    device: torch.device | str = "cuda",
    dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, float]:
    """Return `freqs` and `output_scale` for `pygraph.rope`."""
    speeds = compute_yarn_inv_freq(
        head_dim, base=base, scaling_factor=scaling_factor,
        original_max_position=original_max_position, beta_fast=beta_fast, beta_slow=beta_slow,
        device=device, dtype=dtype,
    )  # fmt: skip
    positions = torch.arange(max_seq_len, device=device, dtype=dtype).view(-1, 1, 1, 1)
    above, below = (
        yarn_get_mscale(scaling_factor, factor) for factor in (mscale_factor, mscale_all_dim_factor)
    )
    return positions * torch.cat([speeds, torch.zeros_like(speeds)]), above / below
