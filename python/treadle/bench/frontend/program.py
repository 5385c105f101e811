"""Builds one graph with either `cudnn` module, and times the two on the same inputs."""

import argparse
import importlib
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any, Protocol

import torch
from torch import Tensor

import treadle.cudnn
from treadle.bench import floor
from treadle.bench.contest import Outputs, RefusedError, not_a_peer, time_contenders
from treadle.bench.results import TREADLE, Result, Row
from treadle.bench.timing import Call, Schedule

Inputs = Mapping[str, Tensor]


class Program:
    """A graph of the module `cudnn`, and the arrays that its tensors stand for."""

    def __init__(self, cudnn: ModuleType, device: str) -> None:
        self.cudnn, self.device = cudnn, device
        self._handle = cudnn.create_handle()
        single = cudnn.data_type.FLOAT
        self.graph = cudnn.pygraph(
            io_data_type=cudnn.data_type.BFLOAT16,
            intermediate_data_type=single,
            compute_data_type=single,
            handle=self._handle,
        )
        self._arrays: dict[Any, Tensor] = {}
        self._outputs: Outputs = {}

    def input(self, array: Tensor) -> Any:
        """Declare a tensor like `array`. On a GPU, one in host memory is passed by value."""
        tensor = self.graph.tensor(
            dim=list(array.shape),
            stride=list(array.stride()),
            data_type=array.dtype,
            is_pass_by_value=array.device.type != self.device,
        )
        self._arrays[tensor] = array
        return tensor

    def scalar(self, value: float, rank: int) -> Any:
        """Declare a float32 number that is passed by value."""
        ones = [1] * rank
        tensor = self.graph.tensor(
            dim=ones, stride=ones, data_type=torch.float32, is_pass_by_value=True
        )
        self._arrays[tensor] = torch.full(ones, value, dtype=torch.float32)
        return tensor

    def output(self, name: str, tensor: Any, like: Tensor, *, compared: bool = True) -> None:
        """Store `tensor` in a new array with the layout of `like`, which may be a meta tensor."""
        tensor.set_output(True).set_data_type(like.dtype)
        tensor.set_dim(list(like.shape)).set_stride(list(like.stride()))
        array = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=self.device)
        # What a library leaves unwritten must not differ.
        self._arrays[tensor] = array.zero_()
        if compared:
            self._outputs[name] = array

    def build(self) -> Call:
        """Return a call of the plan that the module's heuristics choose."""
        self.graph.build([self.cudnn.heur_mode.A, self.cudnn.heur_mode.FALLBACK])
        size = max(self.graph.get_workspace_size(), 1)
        workspace = torch.empty(size, dtype=torch.uint8, device=self.device)

        def call() -> Outputs:
            if self.device == "cuda":
                self.cudnn.set_stream(self._handle, torch.cuda.current_stream().cuda_stream)
            self.graph.execute(self._arrays, workspace, handle=self._handle)
            return self._outputs

        return call


class Work(Protocol):
    @property
    def name(self) -> str: ...

    def inputs(self, device: str, seed: int) -> Inputs: ...

    def describe(self, program: Program, inputs: Inputs) -> None:
        """Add the operations and the outputs to the program."""


def built(work: Work, inputs: Inputs, device: str, cudnn: ModuleType = treadle.cudnn) -> Call:
    program = Program(cudnn, device)
    work.describe(program, inputs)
    return program.build()


def _with_nvidia(work: Work, inputs: Inputs) -> Call:
    if (cudnn := importlib.import_module("cudnn")) is treadle.cudnn:
        raise RefusedError("is Treadle's own module in this process")
    return built(work, inputs, "cuda", cudnn)


def row(
    work: Work,
    args: argparse.Namespace,
    *,
    flops: int | None = None,
    bytes_moved: int | None = None,
    random: bool = False,
    reference: Callable[[Inputs], Outputs] | None = None,
    trusts_cudnn: bool = True,
) -> Row:
    """`reference` serves where cuDNN refuses or is not trusted. `random` compares only norms."""

    def fill(result: Result) -> None:
        result.flops, result.bytes = flops, bytes_moved
        result.limits = floor.limits(args.rounds) if bytes_moved else None
        inputs = work.inputs("cuda", args.seed)
        ways = {
            TREADLE: partial(built, work, inputs, "cuda"),
            "cudnn": partial(_with_nvidia, work, inputs),
        }
        names = [TREADLE, *(["cudnn"] if args.peers is None else args.peers)]
        time_contenders(
            result,
            {name: ways.get(name, not_a_peer) for name in names},
            Schedule(args.rounds, rest_seconds=Schedule.rest_seconds / 3),
            "cuda",
            random=random,
            reference=partial(reference, inputs) if reference else None,
            trusts_peers=trusts_cudnn,
        )

    return Row(work.name, fill, lambda: built(work, work.inputs("cuda", args.seed), "cuda"))
