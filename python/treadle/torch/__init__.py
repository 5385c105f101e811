"""Runs PyTorch's own attention functions on Treadle. Importing this activates nothing.

It registers the implementation "TREADLE" with `torch.nn.attention`, and the operators
`treadle::attention` and `treadle::attention_backward`.
"""

import torch.nn.attention as _registry

from treadle._errors import UnsupportedError
from treadle.torch import _overrides

__all__ = ["activate", "deactivate"]

_NAME = "TREADLE"
_CAN_ACTIVATE = hasattr(_registry, "restore_flash_attention_impl")


def activate() -> None:
    """Serve `scaled_dot_product_attention` and `varlen_attn` on CUDA, forward and backward.

    It holds for the whole process, and replaces any other flash-attention implementation. Calls
    that Treadle cannot serve stay with PyTorch; `treadle.engine_calls()` counts those it served.
    """
    if not _CAN_ACTIVATE:
        raise UnsupportedError(
            "this PyTorch cannot switch flash-attention implementations; use 2.11 or later, or "
            "call treadle.attention"
        )
    if _registry.current_flash_attention_impl() != _NAME:
        _registry.activate_flash_attention_impl(_NAME)


def deactivate() -> None:
    """Give attention back to PyTorch. Does nothing unless Treadle is active."""
    if _CAN_ACTIVATE and _registry.current_flash_attention_impl() == _NAME:
        _registry.restore_flash_attention_impl()


if _CAN_ACTIVATE:
    _registry.register_flash_attention_impl(_NAME, register_fn=_overrides.Overrides)
