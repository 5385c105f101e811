"""The state of this process: where NVRTC may lie, and what has run."""

import os
import sys
from typing import NamedTuple

from treadle import _core

# Where NVIDIA's wheels for CUDA 13 and 12 put their libraries.
_NVRTC_WHEEL_FOLDERS = ("nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib")


class KernelCounts(NamedTuple):
    """How this process came by its GPU kernels so far."""

    compiled: int
    loaded_from_disk: int


def kernel_counts() -> KernelCounts:
    """Return how many kernels this process has compiled, and how many it has read from disk."""
    return KernelCounts(*_core.kernel_counts())


def last_engine() -> str | None:
    """Return the name of the engine that ran this thread's last call; None before the first."""
    return _core.last_engine()


def engine_calls() -> dict[tuple[str, str], int]:
    """Return how often each (operation, engine) has run in this process, on any thread."""
    return _core.engine_calls()


def register_nvrtc_wheels() -> None:
    """Tell the library where installed NVRTC wheels lie. Nothing is opened until it is needed."""
    for root in sys.path:
        for folder in _NVRTC_WHEEL_FOLDERS:
            directory = os.path.join(root, folder)
            if os.path.isdir(directory):
                _core.add_nvrtc_directory(os.path.abspath(directory))
