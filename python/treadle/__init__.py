"""Attention kernels for NVIDIA GPUs and the CPU, compiled on demand."""

from treadle import _core, _system, flash_attn
from treadle._attention import alibi_slopes, attention
from treadle._errors import Error, InvalidArgumentError, UnsupportedError
from treadle._system import kernel_counts, last_engine

__all__ = [
    "Error",
    "InvalidArgumentError",
    "UnsupportedError",
    "alibi_slopes",
    "attention",
    "flash_attn",
    "kernel_counts",
    "last_engine",
]
__version__ = _core.version()

_system.register_nvrtc_wheels()
