"""Runs a C++ graph on PyTorch's tensors."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from treadle import _core

Handle = _core.GraphTensor


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def planned(
    describe: Callable[[_core.Graph, Sequence[Handle]], Sequence[Handle]],
    inputs: Sequence[Tensor],
    knobs: Mapping[str, int],
    engine: str = "",
    result_strides: Sequence[int] = (),
) -> tuple[Callable[[], None], list[Tensor]]:
    """Return a call that runs the graph, and the tensors that it writes the results to."""
    graph, device = _core.Graph(), inputs[0].device
    handles = [graph.input(name_of(x.dtype), x.shape, x.stride(), "") for x in inputs]
    results = []
    for handle in describe(graph, tuple(handles)):
        graph.output(handle, result_strides)
        dtype, dims, strides = graph.describe(handle)
        handles.append(handle)
        results.append(
            torch.empty_strided(dims, strides, dtype=getattr(torch, dtype), device=device)
        )
    plan = graph.build(device.index if device.type == "cuda" else -1, engine, dict(knobs))
    workspace = torch.empty(plan.workspace_bytes(), dtype=torch.uint8, device=device)

    def call() -> None:
        stream = torch.cuda.current_stream().cuda_stream if device.type == "cuda" else 0
        addresses = [x.data_ptr() for x in (*inputs, *results)]
        plan.execute(list(zip(handles, addresses, strict=True)), workspace.data_ptr(), stream)

    return call, results
