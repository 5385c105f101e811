"""The relative L2 error against float64, beside the peers'."""

import argparse
import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch.nn.attention import SDPBackend

from treadle.bench.attention import activations, peers
from treadle.bench.attention.work import Inputs, Work
from treadle.bench.contest import admit, relative_error
from treadle.bench.results import TREADLE, Result, Row

_RANDOM = [
    Work(1, 2048, 4, 4, 128, causal=True),
    Work(1, 4096, 2, 2, 64),
    Work(1, 2048, 4, 2, 256, causal=True),
]
_DTYPES = (torch.bfloat16, torch.float16)


def _converted(inputs: Inputs, device: str, dtype: torch.dtype) -> Inputs:
    return inputs | {name: inputs[name].to(device, dtype) for name in "qkv"}


def _measure(
    args: argparse.Namespace, make: Callable[[], Inputs], dtype: torch.dtype, result: Result
) -> None:
    device, usual = ("cuda", ["cudnn"]) if torch.cuda.is_available() else ("cpu", ["torch"])
    result.unit = ""
    inputs = _converted(make(), device, dtype)
    exact = peers.sdpa(SDPBackend.MATH, _converted(inputs, device, torch.float64))()
    outputs = admit(result, peers.entries(inputs, args.peers, usual), lambda call: call())
    result.measured = {name: relative_error(out, exact) for name, out in outputs.items()}
    if not result.measured[TREADLE] <= torch.finfo(dtype).eps:
        result.error = "the error is larger than rounding explains"


def rows(args: argparse.Namespace) -> list[Row]:
    @functools.cache
    def layers() -> list[tuple[str, Inputs]]:
        if args.activations is not None:
            return list(activations.load(args.activations).items())
        return list(activations.record(args.model).items())

    def measure_layer(index: int, dtype: torch.dtype, result: Result) -> None:
        name, inputs = layers()[min(index, len(layers()) - 1)]
        result.name = f"model {name} {_type_name(dtype)}"
        _measure(args, lambda: inputs, dtype, result)

    found = []
    for dtype in _DTYPES:
        for work in (replace(work, dtype=dtype) for work in _RANDOM):
            make = functools.partial(work.inputs, "cpu", args.seed)
            found.append(Row(f"random {work.name}", functools.partial(_measure, args, make, dtype)))
    # The model is loaded by the first of its rows that runs, so a failure costs only those.
    found += [
        Row(f"model {_type_name(dtype)}", functools.partial(measure_layer, index, dtype))
        for dtype in _DTYPES
        for index in range(activations.SAMPLES)
    ]
    return found


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
