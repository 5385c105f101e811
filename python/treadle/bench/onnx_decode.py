"""A decoding step in ONNX Runtime, against Treadle's own append and attention."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import treadle
from treadle.bench.contest import compare_outputs
from treadle.bench.results import TREADLE, Result, Row
from treadle.bench.timing import GraphTimer, ReplayTimer, Schedule, race

DIRECT = "direct"
# ONNX's numbers for them.
_TYPES = {torch.bfloat16: 16, torch.int64: 7}


@dataclass(frozen=True)
class Work:
    batch: int
    length: int
    capacity: int
    heads: int = 32
    kv_heads: int = 8
    size: int = 128

    @property
    def name(self) -> str:
        return f"B{self.batch} H{self.heads}/{self.kv_heads} L{self.length} of {self.capacity}"

    def inputs(self, device: str, seed: int) -> dict[str, Tensor]:
        generator = torch.Generator(device).manual_seed(seed)
        shapes = {"q": (self.heads, 1), "k": (self.kv_heads, 1), "v": (self.kv_heads, 1)}
        shapes |= dict.fromkeys(["k_cache", "v_cache"], (self.kv_heads, self.capacity))
        made = {"dtype": torch.bfloat16, "device": device, "generator": generator}
        tensors = {
            x: torch.randn(self.batch, *dims, self.size, **made) for x, dims in shapes.items()
        }
        starts = torch.zeros(self.batch, dtype=torch.int64, device=device)
        return tensors | {"starts": starts, "lengths": starts + 1}


WORKS = (Work(1, 128, 8192), Work(1, 8192, 8192), Work(8, 1000, 4096), Work(64, 2048, 2048))


def _model(inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> bytes:
    from onnx import helper

    def values(tensors: dict[str, Tensor]) -> list[Any]:
        return [
            helper.make_tensor_value_info(name, _TYPES[x.dtype], x.shape)
            for name, x in tensors.items()
        ]

    nodes = [
        helper.make_node("TensorScatter", [f"{x}_cache", x, "starts"], [f"{x}_all"]) for x in "kv"
    ]
    ports = ["q", "k_all", "v_all", "", "", "", "lengths"]
    nodes.append(helper.make_node("Attention", ports, ["out"], is_causal=1))
    graph = helper.make_graph(nodes, "step", values(inputs), values(outputs))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 24)], ir_version=12)
    return bytes(model.SerializeToString())


class OnnxStep:
    """On a GPU, each call after the first replays the session's own CUDA graph."""

    def __init__(self, inputs: dict[str, Tensor]) -> None:
        import onnxruntime

        import treadle.onnx

        self.out = torch.empty_like(inputs["q"])
        self._inputs, device = inputs, self.out.device
        outputs = {"out": self.out, "k_all": inputs["k_cache"], "v_all": inputs["v_cache"]}
        on_gpu = device.type == "cuda"
        stream = torch.cuda.current_stream().cuda_stream if on_gpu else None
        self._session = treadle.onnx.session(
            _model(inputs, outputs), str(device), cuda_graph=on_gpu, stream=stream
        )
        # Otherwise the runtime waits after a replay, and the host's waking up would be timed.
        self._options = onnxruntime.RunOptions()
        self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        # The default, but Python's session looks for it, and its absence costs a C++ exception.
        self._options.add_run_config_entry("gpu_graph_id", "0")
        self._binding = binding = self._session.io_binding()
        for bind, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
            for name, x in tensors.items():
                bind(name, device.type, device.index or 0, _TYPES[x.dtype], x.shape, x.data_ptr())

    def __call__(self) -> Tensor:
        self._session.run_with_iobinding(self._binding, self._options)
        return self.out


def direct_step(inputs: dict[str, Tensor]) -> Tensor:
    q, k, v, k_cache, v_cache, starts, _ = inputs.values()
    lengths = treadle.append_kv(k, v, k_cache, v_cache, starts, layout="bhsd")
    return treadle.attention(q, k_cache, v_cache, causal=True, kv_lengths=lengths, layout="bhsd")


def _row(work: Work, args: argparse.Namespace) -> Row:
    def fill(result: Result) -> None:
        """Both graphs are captured at a length of 1, and replayed at the row's."""
        ours, theirs = (work.inputs("cuda", args.seed) for _ in range(2))
        step = OnnxStep(ours)
        timers = {
            TREADLE: ReplayTimer(step, step()),
            DIRECT: GraphTimer(lambda: direct_step(theirs)),
        }
        for inputs in (ours, theirs):
            inputs["starts"].fill_(work.length - 1)
            inputs["lengths"].fill_(work.length)
        result.measured = race(timers, Schedule(args.rounds))
        compare_outputs(result, {name: timer.output for name, timer in timers.items()})

    return Row(work.name, fill, lambda: direct_step(work.inputs("cuda", args.seed)))


def rows(args: argparse.Namespace) -> list[Row]:
    return [_row(work, args) for work in WORKS]


def remarks(results: Sequence[Result]) -> list[str]:
    gaps = [x.measured[TREADLE] - x.measured[DIRECT] for x in results if x.measured]
    return [f"largest difference from {DIRECT}: {max(gaps):+.2f} us"] if gaps else []
