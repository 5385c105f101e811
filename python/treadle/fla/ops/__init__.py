"""FLA's operations, a module for each."""

from treadle.fla.ops.delta_rule import chunk_delta_rule, fused_recurrent_delta_rule
from treadle.fla.ops.gated_delta_rule import (
    chunk_gated_delta_rule,
    chunk_gdn,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_gdn,
)
from treadle.fla.ops.kda import chunk_kda, fused_recurrent_kda

__all__ = [
    "chunk_delta_rule",
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "chunk_kda",
    "fused_recurrent_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
    "fused_recurrent_kda",
]
