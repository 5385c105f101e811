"""ONNX's own tests of Attention and TensorScatter, at their own tolerances, in ONNX Runtime."""

import functools
import importlib
from typing import Any

import pytest
import torch

import treadle.onnx
from harness import device, onnx_models, rowwise

IN_THE_EMULATOR = [
    "test_attention_3d_diff_heads_with_past_and_present",
    "test_attention_4d_causal_fp16",
    "test_tensorscatter_circular",
]


@functools.cache
def node_cases() -> dict[str, Any]:
    """Importing an operator's file makes its cases. The expanded ones hold other operators."""
    package = importlib.import_module("onnx.backend.test.case.node")
    for name in ("attention", "tensorscatter"):
        importlib.import_module(f"{package.__name__}.{name}")
    return {x.name: x for x in package._NodeTestCases if "_expanded" not in x.name}


@pytest.mark.devices("cpu", "cuda")
def test_every_case_is_found() -> None:
    operators = [case.model.graph.node[0].op_type for case in node_cases().values()]
    assert (operators.count("Attention"), operators.count("TensorScatter")) == (93, 3)


@pytest.mark.parametrize("name", IN_THE_EMULATOR if device.NAME == "emulator" else node_cases())
def test_treadle_runs_the_node_and_passes(name: str) -> None:
    case = node_cases()[name]
    graph, (node,) = case.model.graph, case.model.graph.node
    if not onnx_models.HAS_WINDOWS and any("window" in x.name for x in node.attribute):
        pytest.skip("ONNX Runtime loads windows from 1.32 on")
    ((given, owed),) = case.data_sets
    inputs = {x.name: onnx_models.from_numpy(y) for x, y in zip(graph.input, given, strict=True)}
    wanted = {x.name: onnx_models.from_numpy(y) for x, y in zip(graph.output, owed, strict=True)}

    session = onnx_models.session_of(case.model)
    with onnx_models.counted() as calls:
        results = onnx_models.run(session, inputs, wanted)

    assert [op for op, _ in treadle.onnx.taken_nodes(session)] == [node.op_type]
    engines = {rowwise.ENGINE}
    if node.op_type == "Attention" and device.NAME != "cpu":
        is_narrow = inputs["Q"].itemsize == 2
        engines = {device.ENGINE, device.DECODE_ENGINE} if is_narrow else {"sm80"}
    assert any(calls[node.op_type, engine] for engine in engines), calls
    for output, actual in results.items():
        # ONNX's runner makes this exception.
        rtol = max(case.rtol, 2**-6) if actual.dtype == torch.bfloat16 else case.rtol
        torch.testing.assert_close(
            actual.double(), wanted[output].double(), rtol=rtol, atol=case.atol
        )
