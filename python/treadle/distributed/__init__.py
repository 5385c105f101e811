"""Attention, linear attention, conv1d and expert layers over the ranks of `torch.distributed`.

Importing it also tells DTensor how Treadle's operators may be sharded.
"""

import warnings

from treadle.distributed._attention import attention
from treadle.distributed._causal_conv import causal_conv1d
from treadle.distributed._delta_rule import delta_rule
from treadle.distributed._moe import moe
from treadle.distributed._shards import Shards

__all__ = ["Shards", "attention", "causal_conv1d", "delta_rule", "moe"]

try:
    from treadle.distributed import _dtensor

    _dtensor.register()
except (ImportError, AttributeError, TypeError) as error:
    # The rules use DTensor's internals, which nothing else here needs.
    warnings.warn(
        f"Treadle's functions will not take DTensors, whose rules need PyTorch 2.11: {error}",
        stacklevel=2,
    )
