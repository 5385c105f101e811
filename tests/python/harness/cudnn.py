"""Builds and runs cuDNN graphs on the device under test."""

from typing import Any

import torch
from torch import Tensor

from harness import device, emulator
from harness.memory import poisoned
from treadle import cudnn
from treadle.cudnn.datatypes import _cudnn_to_torch_data_type

FLOAT = cudnn.data_type.FLOAT
POINTWISE_ENGINE = "cpu" if device.NAME == "cpu" else "cuda"


def random(*shape: int, dtype: torch.dtype = torch.float16, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).to(device.MEMORY, dtype)


def integers(*values: int, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device.MEMORY).view(-1, 1, 1, 1)


def new_graph(io_type: Any = torch.float16, **options: Any) -> Any:
    properties = cudnn.create_device_properties(-1 if device.NAME == "cpu" else 0)
    return cudnn.pygraph("", io_type, FLOAT, FLOAT, device_property=properties, **options)


def execute(graph: Any, pack: dict[Any, Any], on_host: Any = None, **overrides: Any) -> None:
    """Runs a built graph with a workspace of poison."""
    workspace = poisoned([graph.get_workspace_size(**overrides)], torch.uint8)
    with emulator.Registry() as registry:
        if device.NAME == "emulator":
            pack = {key: emulator.DeviceArray(value, registry) for key, value in pack.items()}
            workspace = emulator.DeviceArray(workspace, registry)
        graph.execute(pack | (on_host or {}), workspace, **overrides)


def engines(graph: Any) -> list[str]:
    steps = [line for line in graph.explain().splitlines() if line.startswith("step")]
    return [step.split("engine ")[1].split(",")[0] for step in steps]


class Session:
    """A graph, and the buffers of its tensors."""

    def __init__(self, io_type: Any = torch.float16, **options: Any) -> None:
        self.graph = new_graph(io_type, **options)
        self.pack: dict[Any, Tensor] = {}
        self.on_host: dict[Any, Tensor] = {}

    def input(self, values: Tensor, dim: Any = None, stride: Any = None, dtype: Any = None) -> Any:
        tensor = self.graph.tensor(
            dim or values.shape, stride or values.stride(), dtype or values.dtype
        )
        self.pack[tensor] = values
        return tensor

    def by_value(self, value: float, dtype: torch.dtype = torch.float32) -> Any:
        values = torch.full((1, 1, 1, 1), value, dtype=dtype)
        tensor = self.graph.tensor_like(values)
        self.on_host[tensor] = values
        return tensor

    def run(self, *results: Any) -> list[Tensor]:
        """Builds the graph, and returns the results, for which poison is bound if nothing is."""
        for result in results:
            result.set_output(True)
        self.graph.build([cudnn.heur_mode.A])
        for result in results:
            if result not in self.pack:
                dims, strides = result.get_dim(), result.get_stride()
                span = 1 + sum((d - 1) * s for d, s in zip(dims, strides, strict=True))
                memory = poisoned([span], _cudnn_to_torch_data_type(result.get_data_type()))
                self.pack[result] = memory.as_strided(dims, strides)
        execute(self.graph, self.pack, self.on_host)
        return [self.pack[result] for result in results]

    def assert_survives_serialisation(self, *results: Any) -> None:
        """Checks that a restored graph gives the bits that `run` gave."""
        copy = new_graph()
        copy.deserialize(self.graph.serialize())
        assert copy.explain() == self.graph.explain()
        pack = {tensor.get_uid(): values for tensor, values in self.pack.items()}
        before = [self.pack[result].clone() for result in results]
        for result in results:
            self.pack[result].zero_()
        execute(copy, pack)
        for result, wanted in zip(results, before, strict=True):
            assert torch.equal(self.pack[result], wanted)
