"""The name that cuDNN Frontend's release notes give `cudnn.hstu.hstu_attention`."""

from treadle.cudnn.hstu.hstu_attention import (
    hstu_attention_backward,
    hstu_attention_forward,
    hstu_attn_varlen_func,
)

__all__ = ["hstu_attention_backward", "hstu_attention_forward", "hstu_attn_varlen_func"]
