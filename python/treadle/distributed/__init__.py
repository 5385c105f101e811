"""Attention, linear attention, conv1d and expert layers over the ranks of `torch.distributed`.

Importing it also tells DTensor how Treadle's operators may be sharded.
"""

from treadle.distributed import _dtensor
from treadle.distributed._attention import attention
from treadle.distributed._causal_conv import causal_conv1d
from treadle.distributed._delta_rule import delta_rule
from treadle.distributed._moe import moe
from treadle.distributed._shards import Shards

__all__ = ["Shards", "attention", "causal_conv1d", "delta_rule", "moe"]

_dtensor.register()
