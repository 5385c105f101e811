"""`treadle cache warm`: runs a program against a GPU that is not there, to compile its kernels."""

import argparse
import os
import re
import subprocess

from treadle import _core
from treadle._errors import Error, InvalidArgumentError

# The compute capability and the count of SMs, which is all that the choice of kernels follows.
GPUS = {
    "a100": (80, 108),
    "a10": (86, 72),
    "a40": (86, 84),
    "rtx3090": (86, 82),
    "l4": (89, 58),
    "l40s": (89, 142),
    "rtx4090": (89, 128),
    "h100": (90, 132),
    "h100-pcie": (90, 114),
    "h200": (90, 132),
    "b200": (100, 148),
    "rtx5090": (120, 170),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = ", ".join(GPUS)
    parser.add_argument("--gpu", required=True, help=f"{names}; or as in sm_89, with --sms")
    parser.add_argument("--sms", type=int, help="the SMs to plan for (default: all of the GPU's)")
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="COMMAND ...",
        help="a program that makes your calls on CPU arrays, such as: python calls.py",
    )


def describe_gpu(name: str, sms: int | None) -> tuple[int, int]:
    """Return the compute capability and the count of SMs."""
    if architecture := re.fullmatch(r"sm_(\d{2,3})a?", name):
        capability, all_sms = int(architecture[1]), None
    elif name.lower() in GPUS:
        capability, all_sms = GPUS[name.lower()]
    else:
        raise InvalidArgumentError(
            f"--gpu is {name!r}, but must be one of {', '.join(GPUS)}, or as in sm_89"
        )
    if capability < 80:
        raise InvalidArgumentError(f"--gpu is {name}, but Treadle needs sm_80 or later")
    sms = all_sms if sms is None else sms
    if sms is None:
        raise InvalidArgumentError(f"--gpu {name} needs --sms, which `treadle doctor` shows there")
    if not 2 <= sms <= (most := all_sms or 1024):
        raise InvalidArgumentError(f"--sms is {sms}, but must be from 2 to {most}")
    return capability, sms


def warm(gpu: str, sms: int | None, command: list[str]) -> int:
    """Run the command, and return how many kernels it added to the cache."""
    capability, sms = describe_gpu(gpu, sms)
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        raise InvalidArgumentError("name the program to run, such as: python calls.py")
    for finding in _core.diagnose():
        if finding.subject == "cache" and not finding.ok:
            raise Error(f"{finding.detail}\n{finding.remedy}")

    before = {kernel.path for kernel in _core.list_cache()}
    # With the real GPUs hidden, a program that uses one if it can keeps its arrays on the CPU.
    variables = {"TREADLE_INTERNAL_STAND_IN": f"{capability},{sms}", "CUDA_VISIBLE_DEVICES": ""}
    try:
        status = subprocess.run(command, env=os.environ | variables, check=False).returncode
    except OSError as error:
        raise Error(f"cannot run {command[0]}: {error.strerror}") from None
    if status != 0:
        raise Error(f"{command[0]} ended with status {status}, so kernels may be missing")
    return len({kernel.path for kernel in _core.list_cache()} - before)
