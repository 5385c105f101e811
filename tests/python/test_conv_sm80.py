"""Convolution on the portable matmul kernel, and the pointwise work before it."""

import itertools
import random

import pytest
import torch

import treadle
from harness import device
from harness.conv import PASSES, Layer, convolution, integers, laid_out, random_layer
from harness.device import sample
from harness.fusion import GPU, Fusion, Value
from harness.tilings import WIDEST
from treadle import _core, _tuning

pytestmark = pytest.mark.devices("cuda", "emulator")

BF16 = torch.bfloat16
STRIDED = Layer(2, 24, 40, (9, 10), (3, 3), (2, 2), before=(1, 1), after=(1, 1))
VOLUME = Layer(2, 48, 32, (4, 5, 6), (2, 3, 2), (1, 2, 1), (2, 1, 2), (1, 0, 2), (0, 1, 1), 2, True)
LINE = Layer(2, 80, 48, (50,), (4,), (3,), (2,), (5,), (0,), groups=2)
POINTWISE = Layer(2, 72, 16, (5, 6), (1, 1))
STEM = Layer(2, 3, 16, (13, 12), (7, 7), (2, 2), before=(3, 3), after=(3, 3))
PHASED = [
    # Phases with two taps, one and none.
    Layer(2, 16, 24, (11, 14), (4, 3), (3, 4), (1, 2), (2, 1), (0, 3)),
    Layer(2, 16, 24, (7, 8), (1, 1), (2, 2)),
    # A stride beyond the image, and one pixel.
    Layer(3, 8, 8, (3, 1), (2, 3), (5, 2), before=(2, 1), after=(4, 1)),
    Layer(1, 8, 16, (40,), (9,), (6,), (4,), (7,), (9,), flip=True),
]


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
    if which == "weight":
        f.output(y)
        return f
    total = f.call("add", y, integers(f, tuple(y.wanted.shape), BF16))
    f.output(f.call("abs", total), **laid_out(y.wanted.ndim, "last"))
    return f


def check(f: Fusion, **knobs: int) -> _core.Plan:
    plan = f.check("sm80", exact=True, **knobs)
    assert plan.engines() == ["sm80"]
    return plan


# The operands' types, and whether they may be rounded to TF32.
TYPES = [
    (BF16, BF16, False),
    (torch.float16, torch.float16, False),
    (torch.float32, torch.float32, True),
    (torch.float8_e4m3fn, torch.float8_e5m2, False),
    (torch.float32, torch.float16, False),
    (torch.uint8, torch.int8, False),
    (torch.float64, torch.float64, False),
]


@pytest.mark.parametrize("seed", sample(range(63), emulator=[2, 5]))
def test_random_layers(seed: int) -> None:
    """Each in any of the tilings that are offered."""
    dtype, other_dtype, allow_tf32 = TYPES[seed % 7]
    which = PASSES[0 if dtype == torch.uint8 else seed % 3]
    layout = ["last", "first", "gaps"][seed // 3 % 3]
    f, y = convolution(random_layer(seed), which, dtype, layout, None, allow_tf32, other_dtype)
    f.output(y, **laid_out(y.wanted.ndim, layout))
    offers = [knobs for engine, knobs in f.graph.candidates(GPU) if engine == "sm80"]
    check(f, **random.Random(seed).choice(offers))


@pytest.mark.parametrize(
    ("which", "rows", "columns"),
    sample(
        [(x, *tile) for x in PASSES for tile in [(128, WIDEST), (256, 64), (64, 64)]],
        emulator=[("weight", 256, 64)],
    ),
)
def test_large_tiles(which: str, rows: int, columns: int) -> None:
    f, y = convolution(Layer(3, 136, 264, (19, 18), (3, 3), (2, 2), (), (1, 1), (1, 1)), which)
    f.output(y, **laid_out(4, "last"))
    check(f, rows=rows, columns=columns)


def test_one_channels_first_image_gets_no_tile_with_more_windows_than_threads() -> None:
    f, y = convolution(Layer(1, 8, 64, (15, 15), (3, 3)), "forward", layout="first")
    f.output(y)
    with pytest.raises(treadle.InvalidArgumentError, match="no tiling"):
        f.run("sm80", rows=256, columns=64, warps=4)
    if device.NAME == "cuda":
        check(f, rows=256, columns=64, warps=8, parts=1)


@pytest.mark.parametrize("layer", sample(PHASED, emulator=PHASED[:1]), ids=str)
def test_phases_of_a_data_gradient(layer: Layer) -> None:
    f, y = convolution(layer, "data")
    f.output(y, **laid_out(y.wanted.ndim, "last"))
    check(f)


@pytest.mark.parametrize(
    ("layer", "which", "fuses", "parts"),
    sample(
        [
            *itertools.product([STRIDED, VOLUME, LINE], PASSES, [0, 1], [1]),
            (STRIDED, "forward", 1, 2),
            (VOLUME, "weight", 1, 2),
            (POINTWISE, "forward", 1, 1),
            (POINTWISE, "data", 1, 1),
            (STEM, "forward", 0, 2),
        ],
        emulator=[(STRIDED, "forward", 1, 1), (VOLUME, "weight", 1, 2)],
    ),
    ids=str,
)
def test_prologue_leaves_padding_zero(layer: Layer, which: str, fuses: int, parts: int) -> None:
    knobs = {"fuses_b" if which == "weight" else "fuses_a": fuses, "parts": parts}
    plan = check(with_both_ends(layer, which), **knobs)
    # A fused prologue's result is never in memory.
    if layer == STRIDED and parts == 1 and which == "forward":
        assert (plan.workspace_bytes() == 0) == bool(fuses)


@pytest.mark.devices("cuda")
def test_weight_gradient_in_many_parts_is_the_same_each_time() -> None:
    x, dy = (torch.randn(16, 40, 40, 24, device="cuda").to(BF16).movedim(-1, 1) for _ in range(2))
    weight = torch.ones(24, 24, 3, 3, dtype=BF16, device="cuda", requires_grad=True)
    with _tuning.engine("sm80"), torch.autograd.set_multithreading_enabled(False):
        y = treadle.conv(x, weight, padding=1)
        found = [torch.autograd.grad(y, weight, dy, retain_graph=True)[0] for _ in range(5)]
    assert treadle.last_engine() == "sm80" and all(torch.equal(one, found[0]) for one in found)
    wanted = torch.nn.grad.conv2d_weight(x.double(), weight.shape, dy.double(), padding=1)
    torch.testing.assert_close(found[0].double(), wanted, rtol=2**-8, atol=1e-3)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("x", "weight", "has_prologue", "engine"),
    [
        ((64, 256, 56, 56), (64, 256, 1, 1), True, "sm80"),
        ((64, 256, 56, 56), (64, 256, 1, 1), False, "sm90"),
        ((64, 256, 56, 56), (256, 256, 1, 1), True, "sm90"),
        ((64, 256, 56, 56), (64, 256, 3, 3), True, "sm90"),
        ((4, 256, 56, 56), (64, 256, 1, 1), True, "sm90"),
        ((64, 32, 56, 56), (32, 32, 3, 3), False, "sm80"),
        ((64, 64, 56, 56), (32, 64, 3, 3), False, "sm90"),
    ],
)
def test_hopper_takes_it_for_few_channels_or_a_large_prologue_that_runs_once(
    x: tuple, weight: tuple, has_prologue: bool, engine: str
) -> None:
    graph = _core.Graph()
    image, filters = (
        graph.input("bfloat16", (n, c, h, w), (h * w * c, 1, w * c, c), "")
        for n, c, h, w in (x, weight)
    )
    if has_prologue:
        image = graph.pointwise("relu", [image], "bfloat16", {})
    graph.output(graph.conv("forward", image, filters, [], ([],) * 4, False, None, False), [])
    assert graph.candidates(GPU)[0][0] == engine
