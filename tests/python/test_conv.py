"""Convolution in the graph: each engine, each pass, and fusion."""

import itertools
import math

import pytest
import torch

import treadle
from harness import device
from harness.conv import PASSES, Layer, check, convolution, integers, laid_out, random_layer
from harness.device import sample
from harness.fusion import GPU, Fusion, Value
from treadle import _core, _tuning

BF16 = torch.bfloat16
SAME = {"before": (1, 1), "after": (1, 1)}
PLAIN = Layer(3, 72, 80, (9, 7), (3, 3), **SAME)
STRIDED = Layer(2, 64, 72, (9, 10), (3, 3), (2, 2), **SAME)
# Three of its four phases have no tap.
SHORTCUT = Layer(2, 64, 64, (7, 8), (1, 1), (2, 2))
STEM = Layer(2, 3, 64, (13, 12), (7, 7), (2, 2), before=(3, 3), after=(3, 3))
POINTWISE = Layer(2, 72, 80, (5, 6), (1, 1))
VOLUME = Layer(2, 40, 48, (4, 5, 6), (2, 3, 2), (1, 2, 1), (2, 1, 2), (1, 0, 2), (0, 1, 1), 2, True)
LINE = Layer(2, 128, 128, (50,), (4,), (3,), (2,), (5,), (0,), groups=2)
LAYERS = [PLAIN, STRIDED, SHORTCUT, STEM, POINTWISE, VOLUME, LINE]
DEPTHWISE = Layer(2, 24, 24, (9, 6), (3, 3), groups=24, **SAME)


def tiles(consumers: int, row_blocks: int, columns: int, **others: int) -> dict[str, int]:
    shape = {"consumers": consumers, "row_blocks": row_blocks, "columns": columns}
    return {"swapped": 0, "share": 0, "turns": 0} | shape | others


@pytest.mark.parametrize(
    ("layer", "which"),
    sample(
        list(itertools.product(LAYERS, PASSES)),
        emulator=[(STEM, "forward"), (VOLUME, "data"), (SHORTCUT, "data"), (LINE, "weight")],
    ),
    ids=str,
)
def test_layers(layer: Layer, which: str) -> None:
    check(layer, which, device.ENGINE)


TILES = [
    tiles(2, 2, 64, share=1),
    tiles(2, 1, 128, share=2),
    tiles(3, 1, 80, swapped=1, share=1),
    tiles(2, 1, 96, swapped=1, share=2),
    tiles(2, 2, 64, turns=1),
]


@pytest.mark.devices("cuda", "emulator")
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("which", "knobs"),
    sample(
        [*itertools.product(PASSES, TILES), ("forward", tiles(1, 1, 48, parts=3))],
        emulator=[("data", TILES[0]), ("weight", TILES[2])],
    ),
    ids=str,
)
def test_tiles(which: str, knobs: dict[str, int]) -> None:
    check(STRIDED, which, "sm90", **knobs)


@pytest.mark.parametrize("seed", sample(range(60), emulator=[1], cpu=range(45)))
def test_random_layers(seed: int) -> None:
    layer, which = random_layer(seed), PASSES[seed % 3]
    is_depthwise = layer.groups == layer.channels == layer.filters > 1 and len(layer.size) < 3
    dtype, layout = [BF16, torch.float16][seed % 2], ["last", "first", "gaps"][seed // 3 % 3]
    check(layer, which, "depthwise" if is_depthwise else device.ENGINE, dtype, layout)


@pytest.mark.parametrize(
    ("width", "which"),
    sample(
        list(itertools.product([2, 4, 8, 16, 32], PASSES)),
        emulator=[(4, "data")],
        cpu=[(4, "forward")],
    ),
)
def test_narrow_groups_keep_a_nan_to_themselves(width: int, which: str) -> None:
    def with_nan(f: Fusion, image: Value) -> Value:
        values = image.wanted.to(BF16)
        values[1, 37, 2, 2] = math.nan
        return f.input(values, **laid_out(4, "last"))

    stride = (2, 2) if width in (4, 16) else ()
    layer = Layer(
        2, 128, 128, (9, 10), (3, 3), stride, groups=128 // width, flip=width == 8, **SAME
    )
    f, y = convolution(layer, which, prologue=with_nan)
    if which != "weight":
        y = f.call("add", y, f.index(y, 1))
    f.output(y, **laid_out(4, "last"))
    engine = device.ENGINE if which == "weight" or device.NAME == "cpu" else "sm80"
    assert f.check(exact=True).engines() == [engine]


@pytest.mark.parametrize("seed", sample(range(24), emulator=[1, 2], cpu=range(6)))
def test_random_depthwise_layers(seed: int) -> None:
    dtype, layout = [BF16, torch.float32][seed % 2], ["last", "gaps", "first"][seed // 3 % 3]
    check(random_layer(seed, depthwise=True), PASSES[seed % 3], "depthwise", dtype, layout)


@pytest.mark.parametrize(
    "dtype", sample([torch.float8_e4m3fn, torch.int8, torch.uint8], emulator=[torch.int8])
)
@pytest.mark.parametrize(
    "layer",
    sample(
        [STEM, STRIDED, POINTWISE, Layer(1, 134, 16, (5, 5), (3, 2), groups=2)],
        emulator=[Layer(1, 134, 16, (5, 5), (3, 2), groups=2)],
    ),
    ids=str,
)
def test_eight_bits(layer: Layer, dtype: torch.dtype) -> None:
    check(layer, "forward", device.ENGINE, dtype)


@pytest.mark.parametrize("which", sample(PASSES, emulator=["data"]))
def test_tf32(which: str) -> None:
    f, y = convolution(STRIDED, which, torch.float32, allow_tf32=True)
    f.output(y, **laid_out(4, "last"))
    on_gpu = "sm80" if which == "weight" else device.ENGINE
    assert f.check(exact=True).engines() == ["cpu" if device.NAME == "cpu" else on_gpu]


@pytest.mark.devices("cuda")
def test_tf32_takes_a_narrower_filter() -> None:
    f, y = convolution(STEM, "forward", torch.float32, allow_tf32=True, other_dtype=torch.float16)
    f.output(y, **laid_out(4, "last"))
    assert f.check(exact=True).engines() == [device.ENGINE]


@pytest.mark.parametrize("which", sample(PASSES, emulator=["weight"]))
@pytest.mark.parametrize("dtype", sample([torch.float32, torch.float64], emulator=[torch.float32]))
def test_wide_floats_in_several_chunks(which: str, dtype: torch.dtype) -> None:
    check(VOLUME, which, "cuda", dtype, chunk_windows=32)


@pytest.mark.devices("cuda", "cpu")
@pytest.mark.parametrize("which", PASSES)
@pytest.mark.parametrize(
    "layer",
    [
        Layer(2, 8, 16, (32, 32), (16, 16), (16, 16)),
        Layer(1, 72, 8, (3, 300), (1, 3), dilation=(1, 140)),
        Layer(0, 8, 16, (5, 5), (3, 3)),
    ],
    ids=str,
)
def test_windows_beyond_tma_and_empty_batches(layer: Layer, which: str) -> None:
    check(layer, which, "sm80" if layer.images > 0 else "cuda")


@pytest.mark.parametrize(
    ("layer", "which", "layout"),
    sample(
        list(itertools.product([STRIDED, LINE, DEPTHWISE], PASSES[:2], ["last", "first"])),
        emulator=[(STRIDED, "data", "last"), (DEPTHWISE, "forward", "last")],
    ),
    ids=str,
)
def test_scale_residual_and_activation_fuse(layer: Layer, which: str, layout: str) -> None:
    f, y = convolution(layer, which, layout=layout)
    shape = tuple(y.wanted.shape)
    scale = integers(f, (1, shape[1], *[1] * (len(shape) - 2)), torch.float32)
    total = f.call("add", f.call("mul", y, scale), integers(f, shape, BF16, layout))
    f.output(f.call("relu", total, dtype=BF16), **laid_out(len(shape), layout))
    assert len(f.check(exact=True).engines()) == 1


@pytest.mark.parametrize(
    ("layer", "axes"),
    sample(
        list(itertools.product([PLAIN, DEPTHWISE], [[0, 2, 3], [1], [2, 3], [0, 1, 2, 3]])),
        emulator=[(PLAIN, [0, 2, 3])],
    ),
    ids=str,
)
def test_statistics_fuse(layer: Layer, axes: list[int]) -> None:
    f, y = convolution(layer, "forward", result=BF16)
    f.output(y, **laid_out(4, "last"))
    f.output(f.reduce("sum", y, axes))
    f.output(f.reduce("abs_max", y, axes))
    assert len(f.check(exact=True).engines()) == 1


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("has_strides", [False, True])
def test_image_stays_channels_last_only_where_no_output_would_show_it(has_strides: bool) -> None:
    images = []

    def rectified(f: Fusion, image: Value) -> Value:
        images.append(f.call("relu", image, dtype=BF16))
        return images[-1]

    f, y = convolution(PLAIN, "forward", prologue=rectified)
    assert f.graph.describe(y.handle)[2][-1] == 1
    f.graph.output(y.handle, [9 * 7 * 80, 1, 7 * 80, 80] * has_strides)
    assert [f.graph.describe(x.handle)[2][1] == 1 for x in [*images, y]] == [has_strides] * 2


@pytest.mark.parametrize("which", sample(PASSES, emulator=["forward"], cpu=["forward"]))
def test_depthwise_pixels_of_several_cache_lines(which: str) -> None:
    check(Layer(3, 192, 192, (9, 6), (3, 3), groups=192, **SAME), which, "depthwise")


def test_depthwise_weight_gradient_keeps_a_nan_to_the_taps_that_read_it() -> None:
    x, dy = torch.ones(2, 4, 7, 8), torch.ones(2, 4, 5, 6)
    x[1, 2, -1, -1] = math.nan
    wanted = torch.full((4, 1, 3, 3), 60.0)
    wanted[2, 0, 2, 2] = math.nan
    f = Fusion()
    f.allow_engine("depthwise")
    operands = (f.input(one, **laid_out(4, "last")).handle for one in (dy, x))
    handle = f.graph.conv("weight", *operands, wanted.shape, ([],) * 4, False, None, False)
    f.output(Value(handle, wanted))
    assert f.check(exact=True).engines() == ["cpu" if device.NAME == "cpu" else "depthwise"]


@pytest.mark.devices("cuda", "cpu")
def test_depthwise_sizes_in_turn() -> None:
    """H50."""
    for size in [(16, 16), (17, 31), (16, 16)]:
        check(Layer(1, 8, 8, size, (3, 3), groups=8, **SAME), "forward", "depthwise")


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("engine", sorted({device.ENGINE, "sm80"}))
def test_volume_of_more_than_2_to_the_30_elements(engine: str) -> None:
    """H51."""
    x = torch.randn(1, 124, 1282, 722, 16, dtype=BF16, device="cuda").movedim(-1, 1)
    weight = torch.randn(16, 16, 1, 3, 3, dtype=BF16, device="cuda")
    with _tuning.engine(engine):
        y = treadle.conv(x, weight)
        for depth in range(x.shape[2]):
            alone = treadle.conv(x[:, :, depth : depth + 1], weight)
            torch.testing.assert_close(y[:, :, depth : depth + 1], alone)


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("stride", [1, 2])
def test_large_layer_whose_filter_has_unaligned_runs(stride: int) -> None:
    x, weight = (
        torch.randint(-1, 2, shape, device="cuda").to(BF16).movedim(-1, 1)
        for shape in [(8, 64 * stride, 64 * stride, 440), (336, 3, 3, 440)]
    )
    wide = x.double().requires_grad_()
    y = treadle.conv(x.requires_grad_(), weight, stride=stride, padding=1)
    wanted = torch.conv2d(wide, weight.double(), None, stride, 1)
    assert treadle.last_engine() == device.ENGINE and torch.equal(y, wanted.to(BF16))
    dy = wanted.detach().sign()
    found = torch.autograd.grad(y, x, dy.to(BF16))[0]
    assert torch.equal(found, torch.autograd.grad(wanted, wide, dy)[0].to(BF16))


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
def test_filter_of_more_than_2_to_the_31_elements(layout: torch.memory_format) -> None:
    """H51."""
    x, weight = (
        torch.empty(count, 16384, 3, 3, dtype=BF16, device="cuda", memory_format=layout)
        for count in (1, 16384)
    )
    y = treadle.conv(x.random_(-2, 3), weight.random_(-2, 3), dtype=torch.float32)
    wanted = [part.double().flatten(1) @ x.double().flatten() for part in weight.split(512)]
    assert torch.equal(y.double().flatten(), torch.cat(wanted))


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("x", "weight", "window", "message"),
    [
        ((1, 4), (4, 4), {}, "one to three spatial dims"),
        ((1, 4, 0), (4, 4, 1), {}, "all but the first positive"),
        ((1, 4, 8), (4, 4, 3, 3), {}, "equally many"),
        ((1, 4, 8), (4, 3, 3), {}, "multiple of the weight's"),
        ((1, 4, 8), (3, 2, 3), {}, "share the filters"),
        ((1, 4, 8), (4, 4, 9), {}, "it must fit"),
        ((1, 4, 8), (4, 4, 3), {0: [1, 1]}, "one for each spatial dim"),
        ((1, 4, 8), (4, 4, 3), {1: [0]}, "at least 1"),
        ((1, 4, 8), (4, 4, 3), {2: [-1]}, "at least 0"),
        ((4, 4, 2**14, 2**14), (4, 4, 3, 3), {}, r"under 2\^30 pixels"),
        ((1, 2**27, 3, 3), (1, 2**27, 3, 3), {}, r"channels must be below 2\^30"),
    ],
)
def test_refusals(x: tuple, weight: tuple, window: dict[int, list[int]], message: str) -> None:
    graph = _core.Graph()
    operands = [graph.input("float16", dims, [], "") for dims in (x, weight)]
    lists = tuple(window.get(i, []) for i in range(4))
    graph.output(graph.conv("forward", *operands, [], lists, False, None, False), [])
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        graph.build(GPU, "", {})
