"""Keeps a test's tilings to the devices that have them."""

import os
from collections.abc import Sequence

import pytest
import torch

from harness import device


def _shared_kib() -> int:
    if device.NAME == "cuda":
        own = torch.cuda.get_device_properties().shared_memory_per_block_optin >> 10
    else:
        capability = int(os.environ.get("TREADLE_EMULATOR_CAPABILITY") or 90)
        own = 163 if capability in (80, 87) else 227 if 90 <= capability < 120 else 99
    return min(own, int(os.environ.get("TREADLE_TEST_SHARED_KIB") or own))


# Of a block.
SHARED_KIB = _shared_kib()
# The most columns of a tile of `sm80` that has 128 rows.
WIDEST = 256 if SHARED_KIB >= 163 else 128


def marking_hoppers(cases: Sequence[object]) -> list[object]:
    """Gives the marker `hopper` to each case that has knobs which only Hopper's kernels take."""

    def marked(case: object) -> object:
        values = case if isinstance(case, tuple) else (case,)
        if any(isinstance(x, dict) and "consumers" in x for x in values):
            return pytest.param(*values, marks=pytest.mark.hopper)
        return case

    return [marked(case) for case in cases]
