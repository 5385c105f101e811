"""Attention in FP8, MXFP8 and simulated NVFP4. The peer "bf16" is Treadle on the same values."""

import argparse
import functools
import importlib
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

import treadle
from treadle import cudnn
from treadle.bench.attention import peers, speed
from treadle.bench.attention.work import Inputs, Work
from treadle.bench.contest import Outputs, admit, named, not_a_peer, relative_error
from treadle.bench.results import TREADLE, Result, Row
from treadle.bench.timing import Call, Schedule, make_timer, race

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
BF16 = "bf16"
Way = Callable[[Inputs], Call]

# Recorded like the times in `speed.LISTED`.
LISTED = {
    Work(2, 8192, 16, 16, 128): {"fa3": 1132.0},
    Work(2, 8192, 16, 16, 128, causal=True): {"fa3": 590.0},
    Work(2, 8192, 8, 8, 256, causal=True): {"fa3": 465.0},
}
_CAUSAL = Work(2, 8192, 16, 16, 128, causal=True)
# Of the L2 norm. Rounding each weight to e4m3, or each score gradient to e5m2, costs half of it.
_FORWARD_TOLERANCE, _BACKWARD_TOLERANCE = 0.06, 0.12


def _inputs(work: Work, seed: int) -> Inputs:
    """Return bfloat16 inputs that FP8 holds exactly."""
    inputs = work.inputs("cuda", seed)
    inputs |= {name: inputs[name].to(E4M3).bfloat16() for name in "qkv"}
    if work.backward:
        inputs["grad_out"] = inputs["grad_out"].to(E5M2).bfloat16()
        forward = {name: x for name, x in inputs.items() if name != "grad_out"}
        inputs["out"], inputs["lse"] = treadle.attention(**forward, return_lse=True)
    return inputs


def _bf16(inputs: Inputs) -> Call:
    if "grad_out" not in inputs:
        return functools.partial(treadle.attention, **inputs)

    def call() -> Outputs:
        gradients = treadle.attention_backward(**inputs)
        return dict(zip(peers.GRADIENTS, (gradients.q, gradients.k, gradients.v), strict=True))

    return call


def _with_descales(inputs: Inputs) -> Inputs:
    ones = torch.ones(len(inputs["k"]), inputs["k"].shape[2], device="cuda")
    return inputs | {x: inputs[x].to(E4M3) for x in "qkv"} | {f"{x}_descale": ones for x in "qkv"}


def _fp8(inputs: Inputs) -> Call:
    return _bf16(_with_descales(inputs))


def _fa3(inputs: Inputs) -> Call:
    function = importlib.import_module(peers.MODULES["fa3"]).flash_attn_func
    return functools.partial(function, **_with_descales(inputs))


def _mxfp8(inputs: Inputs) -> Call:
    """Q and K have blocks along the head, and so has V in the backward pass only."""
    narrow = {}
    for name in "qkv":
        shape = list(inputs[name].shape)
        axis = 1 if name == "v" and "grad_out" not in inputs else 3
        shape[axis] = -(-shape[axis] // 32)
        exponents = torch.full(shape, 127, dtype=torch.uint8, device="cuda")
        narrow[name] = inputs[name].to(E4M3)
        narrow[f"{name}_descale"] = exponents.view(torch.float8_e8m0fnu)
    return _bf16(inputs | narrow)


def _nvfp4(inputs: Inputs) -> Call:
    return _bf16(inputs | {"simulate_nvfp4": True})


def _fp8_backward(inputs: Inputs) -> Call:
    """Run sdpa_fp8_backward as training does: everything in FP8, with every scale and amax."""
    graph = cudnn.pygraph("", E4M3, torch.float32, torch.float32)
    tensors = {name: inputs[name].to(E4M3) for name in "qkv"}
    tensors |= {"o": (inputs["out"] * 64).to(E4M3), "dO": inputs["grad_out"].to(E5M2)}
    tensors = {name: x.transpose(1, 2) for name, x in tensors.items()}
    tensors["stats"] = inputs["lse"][..., None]
    scales = dict.fromkeys(("descale_q", "descale_k", "descale_v", "descale_dO"), 1.0)
    scales |= dict.fromkeys(("scale_dQ", "scale_dK", "scale_dV"), 1.0)
    scales |= {"descale_o": 1 / 64, "scale_s": 448, "descale_s": 1 / 448}
    scales |= {"scale_dP": 4096, "descale_dP": 1 / 4096}
    tensors |= {
        name: torch.full((1, 1, 1, 1), float(x), device="cuda") for name, x in scales.items()
    }
    handles = {name: graph.tensor_like(x) for name, x in tensors.items()}
    results = graph.sdpa_fp8_backward(
        **handles, attn_scale=inputs["q"].shape[-1] ** -0.5, use_causal_mask=inputs["causal"]
    )
    gradients = [torch.empty_like(inputs[name], dtype=E5M2) for name in "qkv"]
    buffers = [x.transpose(1, 2) for x in gradients] + list(
        torch.empty(4, 1, 1, 1, 1, device="cuda")
    )
    for result, buffer in zip(results, buffers, strict=True):
        result.set_output(True).set_stride(buffer.stride()).set_data_type(buffer.dtype)
    graph.build([cudnn.heur_mode.A])
    pack = {handles[name]: x for name, x in tensors.items()} | dict(
        zip(results, buffers, strict=True)
    )
    workspace = torch.empty(graph.get_workspace_size(), dtype=torch.uint8, device="cuda")
    handle = cudnn.create_handle()

    def call() -> Outputs:
        cudnn.set_stream(handle, torch.cuda.current_stream().cuda_stream)
        graph.execute(pack, workspace, handle=handle)
        return dict(zip(peers.GRADIENTS, gradients, strict=True))

    return call


def _check(
    result: Result, ours: Tensor | Outputs, wide: Tensor | Outputs, tolerance: float
) -> None:
    for name, wanted in named(wide).items():
        error = relative_error(named(ours)[name], wanted)
        result.differences[BF16] = max(error, result.differences.get(BF16, 0))
        if not error <= tolerance:
            result.error = f"{name} differs from that in bfloat16 by {error:.1e} in the L2 norm"


def _row(
    kind: str,
    way: Way,
    work: Work,
    args: argparse.Namespace,
    recorded: Mapping[str, float] | None = None,
) -> Row:
    ways: dict[str, Way] = {TREADLE: way, BF16: _bf16}
    if way is _fp8 and not work.backward:
        ways["fa3"] = _fa3

    def fill(result: Result) -> None:
        # Five of a training step's seven products are the backward pass's.
        result.flops = work.flops * 5 // 7 if work.backward else work.flops
        result.recorded = dict(recorded or {})
        inputs = _inputs(work, args.seed)
        usual = [name for name in ways if name != TREADLE and peers.is_importable(name)]
        names = [TREADLE, *(usual if args.peers is None else args.peers)]
        entries = {name: functools.partial(ways.get(name, not_a_peer), inputs) for name in names}
        timers = admit(result, entries, lambda call: make_timer(call, "cuda"))
        result.measured = race(timers, Schedule(args.rounds))
        # NVFP4 is meant to give other numbers.
        if way is not _nvfp4:
            tolerance = _BACKWARD_TOLERANCE if work.backward else _FORWARD_TOLERANCE
            _check(result, timers[TREADLE].output, _bf16(inputs)(), tolerance)

    def warm_up() -> None:
        inputs = _inputs(work, seed=0)
        way(inputs)()
        _bf16(inputs)()

    return Row(f"{kind} {work.name}".replace("fwd+bwd", "bwd"), fill, warm_up)


def listed_rows(args: argparse.Namespace) -> list[Row]:
    applies = speed.records_apply()
    return [_row("fp8", _fp8, work, args, x if applies else None) for work, x in LISTED.items()]


def random_rows(args: argparse.Namespace) -> list[Row]:
    works = (replace(x, size=-(-x.size // 16) * 16) for x in speed.random_work(args.seed))
    return [_row("fp8", _fp8, work, args) for work in works]


def converted_rows(args: argparse.Namespace) -> list[Row]:
    """What runs in 16 bits, with the conversions in its time."""
    drawn = [replace(x, size=-(-x.size // 32) * 32) for x in speed.random_work(args.seed)[:2]]
    works = [_CAUSAL, replace(_CAUSAL, causal=False), Work(2, 8192, 8, 8, 256, causal=True), *drawn]
    step = replace(_CAUSAL, backward=True)
    return [
        *(_row("fp8", _fp8_backward, replace(x, backward=True), args) for x in works),
        *(_row("mxfp8", _mxfp8, x, args) for x in (*works, step)),
        _row("fp8", _fp8, Work(1, 8192, 8, 8, 512, causal=True), args),
        *(_row("nvfp4", _nvfp4, x, args) for x in (_CAUSAL, step)),
    ]
