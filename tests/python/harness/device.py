"""The device under test."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import torch

T = TypeVar("T")

NAME = os.environ.get("TREADLE_TEST_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu")
if NAME not in ("cpu", "emulator", "cuda"):
    raise ValueError(f"TREADLE_TEST_DEVICE is {NAME!r}; use cpu, emulator or cuda")


def _capability() -> int:
    if NAME == "cuda":
        major, minor = torch.cuda.get_device_capability()
        return 10 * major + minor
    return int(os.environ.get("TREADLE_EMULATOR_CAPABILITY") or 90)


def _is_hopper() -> bool:
    """Tells whether the `sm90` engines accept the device, as it is presented to Treadle."""
    return CAPABILITY == 90 and int(os.environ.get("TREADLE_TEST_SHARED_KIB") or 227) >= 227


CAPABILITY = _capability()
GREEN_SMS = 0 if NAME == "cpu" else int(os.environ.get("TREADLE_TEST_GREEN_SMS") or 0)
ENGINE = "cpu" if NAME == "cpu" else "sm90" if _is_hopper() else "sm80"
DECODE_ENGINE = "sm90_decode" if ENGINE == "sm90" else ENGINE
# The emulator's device memory is host memory.
MEMORY = torch.device("cuda" if NAME == "cuda" else "cpu")
DTYPES = [torch.bfloat16, torch.float16] + ([torch.float32, torch.float64] if NAME == "cpu" else [])
BUILD = Path(__file__).resolve().parents[3] / "build"


def set_environment() -> None:
    """Keeps test kernels out of the user's cache, and puts the emulator in the driver's place."""
    os.environ.setdefault("TREADLE_CACHE_DIR", str(BUILD / "test-cache" / NAME))
    if NAME == "emulator":
        library = str(BUILD / "tests" / "emulator" / "libtreadle_emulator.so")
        os.environ.setdefault("TREADLE_CUDA_DRIVER", library)
        os.environ.setdefault("TREADLE_NVRTC", library)


def sample(
    everything: Sequence[T], *, emulator: Sequence[T], cpu: Sequence[T] | None = None
) -> Sequence[T]:
    """Picks test parameters. The emulator gets few, because it compiles and runs slowly.

    `cpu` is for cases whose reference is slow without a GPU.
    """
    return {"cuda": everything, "cpu": cpu or everything, "emulator": emulator}[NAME]
