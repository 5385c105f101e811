"""The relative L2 error against float64, beside the peers'."""

import argparse
import functools
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import torch
from torch.nn.attention import SDPBackend

from treadle.bench.attention import activations, peers
from treadle.bench.attention.work import Inputs, Work
from treadle.bench.contest import OUTPUT, admit, named, relative_error
from treadle.bench.results import TREADLE, Result, Row

_RANDOM = [
    Work(1, 2048, 4, 4, 128, causal=True),
    Work(1, 4096, 2, 2, 64),
    Work(1, 2048, 4, 2, 256, causal=True),
]
_DTYPES = (torch.bfloat16, torch.float16)


def _converted(inputs: Inputs, device: str, dtype: torch.dtype) -> Inputs:
    names = inputs.keys() & {"q", "k", "v", "grad_out"}
    return inputs | {name: inputs[name].to(device, dtype) for name in names}


def _measure(
    args: argparse.Namespace, inputs: Inputs, dtype: torch.dtype, which: str, result: Result
) -> None:
    device, usual = ("cuda", ["cudnn"]) if torch.cuda.is_available() else ("cpu", ["torch"])
    result.unit = ""
    if which != OUTPUT:
        generator = torch.Generator().manual_seed(args.seed + 1)
        shape = (*inputs["q"].shape[:-1], inputs["v"].shape[-1])
        inputs = inputs | {"grad_out": torch.randn(shape, generator=generator)}
    inputs = _converted(inputs, device, dtype)
    plain = functools.partial(peers.sdpa, SDPBackend.MATH)
    exact = named(peers.set_up(plain, _converted(inputs, device, torch.float64))())[which]
    outputs = admit(result, peers.entries(inputs, args.peers, usual), lambda call: named(call()))
    result.measured = {name: relative_error(x[which], exact) for name, x in outputs.items()}
    limit = torch.finfo(dtype).eps
    if which != OUTPUT:
        # Under sharp peaks a gradient is a small difference of rounded numbers, for everyone.
        limit = max(limit, 2 * next(iter(result.peers.values()), torch.inf))
    if not result.measured[TREADLE] <= limit:
        result.error = "the error is larger than rounding explains"


def _rows(args: argparse.Namespace, results: Sequence[str]) -> list[Row]:
    @functools.cache
    def layers() -> list[tuple[str, Inputs]]:
        if args.activations is not None:
            return list(activations.load(args.activations).items())
        return list(activations.record(args.model).items())

    def random_row(work: Work, which: str) -> Row:
        def fill(result: Result) -> None:
            _measure(args, work.inputs("cpu", args.seed), work.dtype, which, result)

        compiles = torch.cuda.is_available() and which == results[0]
        warm_up = replace(work, backward=which != OUTPUT).warm_up if compiles else None
        return Row(_labelled(f"random {work.name}", which), fill, warm_up)

    def layer_row(index: int, dtype: torch.dtype, which: str) -> Row:
        # The model is loaded by the first of its rows that runs, so a failure costs only those.
        def fill(result: Result) -> None:
            name, inputs = layers()[min(index, len(layers()) - 1)]
            result.name = _labelled(f"model {name} {_type_name(dtype)}", which)
            _measure(args, inputs, dtype, which, result)

        return Row(_labelled(f"model {_type_name(dtype)}", which), fill)

    return [
        *(random_row(replace(x, dtype=t), r) for t, x, r in product(_DTYPES, _RANDOM, results)),
        *(layer_row(i, t, r) for t, i, r in product(_DTYPES, range(activations.SAMPLES), results)),
    ]


def rows(args: argparse.Namespace) -> list[Row]:
    return _rows(args, [OUTPUT])


def gradient_rows(args: argparse.Namespace) -> list[Row]:
    return _rows(args, peers.GRADIENTS)


def _labelled(name: str, which: str) -> str:
    return name if which == OUTPUT else f"{name} {which}"


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
