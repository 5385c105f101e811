"""Convolution on the portable matmul kernel, and the pointwise work before it."""

import itertools

import pytest
import torch

import treadle
from harness import device
from harness.conv import PASSES, Layer, convolution, integers, laid_out, random_layer
from harness.device import sample
from harness.fusion import GPU, Fusion, Value

pytestmark = pytest.mark.devices("cuda", "emulator")

BF16 = torch.bfloat16
STRIDED = Layer(2, 24, 40, (9, 10), (3, 3), (2, 2), before=(1, 1), after=(1, 1))
VOLUME = Layer(2, 48, 32, (4, 5, 6), (2, 3, 2), (1, 2, 1), (2, 1, 2), (1, 0, 2), (0, 1, 1), 2, True)
LINE = Layer(2, 80, 48, (50,), (4,), (3,), (2,), (5,), (0,), groups=2)
POINTWISE = Layer(2, 72, 16, (5, 6), (1, 1))
STEM = Layer(2, 3, 16, (13, 12), (7, 7), (2, 2), before=(3, 3), after=(3, 3))


def normalized(f: Fusion, image: Value) -> Value:
    """Scale, bias, a float32 residual and ReLU. It would turn padding into more than zero."""
    shape = tuple(image.wanted.shape)
    channels = torch.arange(shape[1]).view(1, -1, *[1] * (len(shape) - 2))
    scaled = f.call("mul", image, f.input((channels % 3 + 1).float()))
    shifted = f.call("add", scaled, f.input((channels % 5 + 1).to(BF16)))
    residual = f.input(torch.randint(-2, 3, shape).float(), **laid_out(len(shape), "last"))
    return f.call("relu", f.call("add", shifted, residual), dtype=BF16)


def with_both_ends(layer: Layer, which: str) -> Fusion:
    torch.manual_seed(0)
    f, y = convolution(layer, which, prologue=normalized)
    total = f.call("add", y, integers(f, tuple(y.wanted.shape), BF16))
    f.output(f.call("abs", total), **laid_out(y.wanted.ndim, "last"))
    return f


@pytest.mark.parametrize("seed", sample(range(48), emulator=[3]))
def test_random_layers(seed: int) -> None:
    dtype, layout = [BF16, torch.float16][seed // 2 % 2], ["last", "first", "gaps"][seed % 3]
    f, y = convolution(random_layer(seed), PASSES[seed % 2], dtype, layout)
    f.output(y, **laid_out(y.wanted.ndim, layout))
    assert f.check("sm80", exact=True).engines() == ["sm80"]


@pytest.mark.parametrize(
    ("layer", "which", "fuses", "parts"),
    sample(
        [
            *itertools.product([STRIDED, VOLUME, LINE], PASSES[:2], [0, 1], [1, 2]),
            (POINTWISE, "forward", 1, 1),
            (STEM, "forward", 0, 1),
        ],
        emulator=[(STRIDED, "forward", 1, 1), (VOLUME, "data", 1, 2), (STEM, "forward", 0, 1)],
    ),
    ids=str,
)
def test_prologue_leaves_padding_zero(layer: Layer, which: str, fuses: int, parts: int) -> None:
    plan = with_both_ends(layer, which).check("sm80", exact=True, fuses_a=fuses, parts=parts)
    assert plan.engines() == ["sm80"]
    # A fused prologue's result is never in memory.
    if layer == STRIDED and parts == 1 and which == "forward":
        assert (plan.workspace_bytes() == 0) == bool(fuses)


def test_hopper_takes_it_only_by_name() -> None:
    """`sm90` declines such a stride."""
    f = with_both_ends(Layer(1, 8, 8, (32, 32), (16, 16), (16, 16)), "forward")
    offered = list(dict.fromkeys(engine for engine, _ in f.graph.candidates(GPU)))
    assert offered == (["cuda"] if device.ENGINE == "sm90" else ["sm80", "cuda"])


@pytest.mark.parametrize(
    ("which", "dtype", "message"),
    [("weight", BF16, "no weight gradient"), ("forward", torch.float32, "float16 or bfloat16")],
)
def test_refusals(which: str, dtype: torch.dtype, message: str) -> None:
    f, y = convolution(STRIDED, which, dtype)
    f.output(y)
    with pytest.raises(treadle.UnsupportedError, match=message):
        f.graph.build(GPU, "sm80", {})
