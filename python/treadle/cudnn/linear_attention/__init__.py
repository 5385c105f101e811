"""Linear attention, under the names that cuDNN Frontend gives it. It imports PyTorch."""

from treadle.cudnn.linear_attention.ops import (
    gated_delta_net,
    gated_delta_net_summary,
    gated_delta_net_summary_bwd,
    gated_delta_net_v2,
    gated_delta_net_v2_summary,
    gated_delta_net_v2_summary_bwd,
    gated_delta_product,
    gated_delta_product_summary,
    gated_delta_product_summary_bwd,
    kimi_delta_attention,
    kimi_delta_attention_summary,
    kimi_delta_attention_summary_bwd,
)

__all__ = [
    "gated_delta_net",
    "gated_delta_net_summary",
    "gated_delta_net_summary_bwd",
    "gated_delta_net_v2",
    "gated_delta_net_v2_summary",
    "gated_delta_net_v2_summary_bwd",
    "gated_delta_product",
    "gated_delta_product_summary",
    "gated_delta_product_summary_bwd",
    "kimi_delta_attention",
    "kimi_delta_attention_summary",
    "kimi_delta_attention_summary_bwd",
]
