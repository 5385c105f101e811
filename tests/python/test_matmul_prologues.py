"""Pointwise work on a matmul's operands joins its step. Small integers keep the sums exact."""

import pytest
import torch

from harness import device, fusion
from harness.device import sample
from harness.fusion import Fusion, Value
from test_matmul import BF16, check_one_step, small


def shifted(f: Fusion, shape: tuple[int, ...], **layout) -> Value:
    """It is not zero where its inputs are, as past an edge."""
    scaled = f.call("mul", small(f, shape, **layout), small(f, shape[-1:], torch.float32))
    return f.call("add", scaled, f.constant(1), dtype=BF16)


def test_work_on_both_operands_is_the_same_step() -> None:
    f = Fusion()
    a, b = shifted(f, (2, 19, 40)), f.transpose(shifted(f, (24, 40)), [1, 0])
    f.output(f.call("relu", f.matmul(a, b)))
    check_one_step(f)


@pytest.mark.parametrize("use", sample(["kept", "twice", "added", "sliced"], emulator=["twice"]))
def test_an_operand_that_is_needed_in_memory_is_stored(use: str) -> None:
    f = Fusion()
    x = shifted(f, (24, 24))
    a = f.slice(x, slice(8, None)) if use == "sliced" else x
    c = f.matmul(a, f.transpose(x, [1, 0]) if use == "twice" else small(f, (24, 24)))
    f.output(f.call("add", c, x) if use == "added" else c)
    if use == "kept":
        f.output(x)
    engines = f.check(exact=True).engines()
    assert use == "sliced" or engines == [fusion.ENGINE, device.ENGINE]


@pytest.mark.devices("emulator", "cuda")
@pytest.mark.hopper
@pytest.mark.parametrize(("columns", "engine"), [(64, "sm80"), (512, "sm90")])
def test_hopper_fuses_a_large_prologue_that_one_tile_needs(columns: int, engine: str) -> None:
    graph = Fusion().graph
    x, w = (graph.input("bfloat16", dims, [], "") for dims in [(8192, 1024), (1024, columns)])
    graph.output(graph.matmul(graph.pointwise("relu", [x], "bfloat16", {}), w, None), [])
    assert graph.candidates(fusion.GPU)[0][0] == engine
