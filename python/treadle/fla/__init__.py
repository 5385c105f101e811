"""The functions of flash-linear-attention (FLA), served by Treadle. It imports PyTorch.

They are here, and also in the modules where FLA has them, such as `treadle.fla.ops.kda`.
"""

import sys

from treadle._errors import Error
from treadle.fla import ops
from treadle.fla.modules.convolution import causal_conv1d, causal_conv1d_update
from treadle.fla.ops.delta_rule import chunk_delta_rule, fused_recurrent_delta_rule
from treadle.fla.ops.gated_delta_product import chunk_gated_delta_product
from treadle.fla.ops.gated_delta_rule import (
    chunk_gated_delta_rule,
    chunk_gdn,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_gdn,
)
from treadle.fla.ops.gdn2 import chunk_gdn2, fused_recurrent_gdn2
from treadle.fla.ops.kda import chunk_kda, fused_recurrent_kda, fused_recurrent_kda_fwd

# The release of FLA whose functions these are. After `install`, transformers reads it.
__version__ = "0.5.2"

__all__ = [
    "causal_conv1d",
    "causal_conv1d_update",
    "chunk_delta_rule",
    "chunk_gated_delta_product",
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "chunk_gdn2",
    "chunk_kda",
    "fused_recurrent_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
    "fused_recurrent_gdn2",
    "fused_recurrent_kda",
    "fused_recurrent_kda_fwd",
    "install",
    "ops",
]


def install() -> None:
    """Make `import fla` give this package for the rest of the process.

    Call it before importing a model that looks for FLA, as the hybrid models of transformers do.
    """
    if sys.modules.setdefault("fla", sys.modules[__name__]) is not sys.modules[__name__]:
        raise Error(
            "another module named fla is imported already; call treadle.fla.install() sooner, or "
            "treadle.cudnn.fla.accelerate_fla() to speed that one up"
        )
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{__name__}."):
            sys.modules[name.removeprefix("treadle.")] = module
