"""The graph's quantize and dequantize, on their own."""

import math
import random
from dataclasses import replace

import pytest
import torch

import treadle
from harness.device import sample
from harness.fusion import ENGINE
from harness.quantization import (
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    FP8_ROWS,
    FP8_TILES,
    MXFP4,
    MXFP8,
    NVFP4,
    WHOLE,
    Format,
    QuantizedFusion,
    drawn_codes,
    drawn_scales,
    is_packed,
    top_of,
)

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
FP8_TENSOR = Format(E4M3, "float32", (WHOLE, WHOLE))
ROTATED = replace(NVFP4, block=(16, 1), hadamard_signs=0xD7E8, is_swizzled=True)
FORMATS = [
    FP8_TENSOR,
    Format(E5M2, "float32", (1, WHOLE)),
    Format(E4M3, "float32", (WHOLE, 1), "power_of_two"),
    replace(FP8_ROWS, amax_floor=1e-4),
    FP8_ROWS.transposed(),
    FP8_TILES,
    replace(MXFP8, is_swizzled=True),
    replace(MXFP8, values=E5M2, block=(32, 1), rule="ocp"),
    MXFP4,
    replace(MXFP4, rule="ocp"),
    NVFP4,
    replace(NVFP4, block=(16, 16), has_global_scale=False),
    ROTATED,
]


@pytest.fixture(autouse=True)
def _seed() -> None:
    torch.manual_seed(0)


def drawn_x(shape: tuple[int, ...], form: Format, dtype: torch.dtype) -> torch.Tensor:
    """Rows and columns differ in size, and a corner is zero."""
    if form.hadamard_signs is not None:
        # Sums of these are exact, and none is zero, whose sign would depend on their order.
        x = 2 * torch.randint(-60, 60, shape)
        (x[..., ::16, :] if form.is_tall else x[..., ::16]).add_(1)
        return x.to(dtype)
    sizes = torch.randn(*shape[:-1], 1).exp() * torch.randn(shape[-1]).exp()
    x = torch.randn(shape) * sizes
    x[..., : shape[-2] // 2, : shape[-1] // 2] *= 0
    return x.to(dtype)


@pytest.mark.parametrize("by_columns", sample([False, True], emulator=[True]))
@pytest.mark.parametrize("form", sample(FORMATS, emulator=[FP8_TENSOR, ROTATED]), ids=str)
def test_quantize(form, by_columns):
    f = QuantizedFusion()
    x = f.input(drawn_x(sample((2, 272, 288), emulator=(144, 160)), form, BF16))
    stored = f.quantize(x, form, by_columns=by_columns)
    assert f.run().engines() == [ENGINE]
    stored.check(x.wanted)


@pytest.mark.parametrize(
    "length", sample([130, 1001, 2048, 2064, 9000, 32768, 32784], emulator=[130, 1001, 9000])
)
@pytest.mark.parametrize("dtype", sample([BF16, F16, F32], emulator=[BF16]))
def test_a_scale_for_each_row(dtype, length):
    f, form = QuantizedFusion(), Format(E4M3, "float32", (1, WHOLE))
    values = drawn_x((2, 5 + 4000 // length, length), form, dtype)
    values[0, 1, -1] = -6e4
    x = f.input(values, gaps=length % 3 == 0)
    stored = f.quantize(x, form)
    plan = f.run()
    stored.check(x.wanted)
    if ENGINE == "cuda":
        assert (plan.workspace_bytes() == 0) == (length <= 32768)


def drawn_shape(draw: random.Random, steps: tuple[int, int]) -> tuple[int, ...]:
    batch = [draw.choice([1, 2, 3]) for _ in range(draw.choice([0, 0, 1, 2]))]
    sides = [draw.choice([1, draw.randint(0, 40), draw.randint(100, 270)]) for _ in steps]
    return (*batch, *(side + -side % step for side, step in zip(sides, steps, strict=True)))


@pytest.mark.parametrize("seed", sample(range(24), emulator=range(3), cpu=range(200)))
def test_random_quantizations(seed):
    draw, f = random.Random(seed), QuantizedFusion()
    sides = [16, 32, 64, 128, WHOLE]
    block = draw.sample([draw.choice(sides), draw.choice([1, draw.choice(sides)])], 2)
    scales = draw.choice(["float32", E8M0, E4M3])
    rules = {"float32": [None, "power_of_two", "ocp"], E8M0: [None, "ocp"], E4M3: [None]}
    form = Format(
        draw.choice([E4M3, E5M2, E2M1]),
        scales,
        tuple(block),
        draw.choice(rules[scales]),
        amax_floor=draw.choice([0, 0.3]),
        is_swizzled=draw.random() < 0.3,
        has_global_scale=scales == E4M3 and draw.random() < 0.7,
        hadamard_signs=draw.choice([None, None, draw.getrandbits(16)]),
    )
    by_columns, steps = draw.random() < 0.5, [1, 1]
    steps[not by_columns] = 2 if is_packed(form.values) else 1
    if form.hadamard_signs is not None:
        steps[not form.is_tall] = 16
    shape = drawn_shape(draw, steps)
    x = f.input(
        drawn_x(shape, form, draw.choice([BF16, F16, F32])),
        order=draw.sample(range(len(shape)), len(shape)),
        gaps=draw.random() < 0.3,
        shift=draw.choice([0, 0, 1]),
    )
    given = None
    if form.has_global_scale and draw.random() < 0.5:
        given = f.input(torch.rand(draw.choice([(), (*shape[:-2], 1, 1)])) + 0.01)
    stored = f.quantize(x, form, given, by_columns=by_columns, gaps=draw.random() < 0.3)
    f.run()
    stored.check(x.wanted, given.wanted if given else 1.0)


@pytest.mark.parametrize("form", sample([MXFP4, MXFP8], emulator=[MXFP4]), ids=str)
def test_every_bfloat16_rounds_to_the_nearest_even_code(form):
    numbers = torch.arange(-(2**15), 2**15).to(torch.int16).view(BF16)
    small = numbers[(numbers.abs() <= top_of(form.values)) & (numbers.abs() > 2**-12)]
    x = torch.full((len(small) // 31, 32), top_of(form.values), dtype=BF16)
    x[:, 1:] = small[-31 * len(x) :].view(-1, 31)
    f = QuantizedFusion()
    stored = f.quantize(f.input(x), form)
    f.run()
    assert (stored.read_scales() == 1).all()
    stored.check(x)


@pytest.mark.parametrize("form", sample([MXFP4, MXFP8], emulator=[MXFP4]), ids=str)
def test_scales_at_the_ends_of_the_range(form):
    edge = top_of(form.values) / 8
    sizes = [0, 2**-133, 2**-126, 1e-37, edge * 255 / 256, edge, edge * (1 + 2**-7), 3.3e38]
    x = (torch.tensor(sizes)[:, None] * torch.linspace(-1, 1, 32)).to(BF16)
    f = QuantizedFusion()
    stored = f.quantize(f.input(x), form)
    f.run()
    stored.check(x)


@pytest.mark.parametrize(
    "form",
    sample([MXFP4, FP8_ROWS, replace(NVFP4, has_global_scale=False)], emulator=[MXFP4]),
    ids=str,
)
def test_a_block_that_is_not_finite_has_a_nan_scale(form):
    x = torch.ones(4, 256, dtype=BF16)
    x[1, 3], x[2, 255], x[3, 130] = math.nan, math.inf, -math.inf
    f = QuantizedFusion()
    stored = f.quantize(f.input(x), form)
    f.run()
    assert torch.equal(stored.read_scales().isnan(), ~form.amax(x.double()).isfinite())


@pytest.mark.parametrize("seed", sample(range(24), emulator=range(3), cpu=range(200)))
def test_random_dequantizations(seed):
    draw, f = random.Random(seed), QuantizedFusion()
    types = [E4M3, E5M2, E2M1, E2M1, "int4", "int8", "uint8", "float16", "bfloat16", "float32"]
    form = Format(
        draw.choice(types),
        draw.choice(["float32", E8M0, E4M3, "float16", "bfloat16"]),
        tuple(draw.choice([1, 1, 16, 17, 32, 47, 128, WHOLE]) for _ in range(2)),
        is_swizzled=draw.random() < 0.3,
    )
    by_columns, steps = draw.random() < 0.5, [1, 1]
    steps[not by_columns] = 2 if is_packed(form.values) else 1
    shape = drawn_shape(draw, steps)
    codes = drawn_codes(form.values, shape)
    values = f.codes(codes, form.values, by_columns=by_columns, gaps=draw.random() < 0.3)
    *batch, rows, columns = form.scale_shape(shape)
    batch = [draw.choice([1, size, size]) for size in batch[draw.choice([0, 0, 1]) :]]
    scales = f.scales(drawn_scales(form.scales, (*batch, rows, columns)), form, gaps=True)
    global_scale = f.input(torch.rand(*batch, 1, 1)) if draw.random() < 0.3 else None
    result = f.dequantize(values, scales, form, global_scale, draw.choice([BF16, F16, F32]))
    order = draw.sample(range(len(shape)), len(shape))
    f.output(result, order=order, gaps=draw.random() < 0.3, shift=draw.choice([0, 0, 1]))
    assert f.check().engines() == [ENGINE]


def test_every_exponent_scales_exactly():
    f = QuantizedFusion()
    exponents = torch.arange(256, dtype=torch.uint8).view(torch.float8_e8m0fnu).view(256, 1)
    values = f.codes(torch.arange(16, dtype=torch.uint8).repeat(256, 2), E2M1)
    f.output(f.dequantize(values, f.scales(exponents, MXFP4), MXFP4))
    f.check(exact=True)


def test_views_of_packed_values_need_no_copy():
    f = QuantizedFusion()
    values = f.slice(f.codes(drawn_codes(E2M1, (6, 70)), E2M1), slice(1, None), slice(6, None))
    scales = f.scales(drawn_scales(E8M0, (5, 2)), MXFP4)
    values, scales = (
        f.transpose(f.reshape(x, [1, 5, x.wanted.shape[1]]), [0, 2, 1]) for x in (values, scales)
    )
    f.output(f.dequantize(values, scales, MXFP4.transposed()))
    assert f.check(exact=True).engines() == [ENGINE]


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("form", "shape", "message"),
    [
        (replace(MXFP8, rule="nearest"), (4, 64), "float8_e8m0fnu holds only powers of two"),
        (replace(NVFP4, rule="ocp"), (4, 64), "float8_e4m3fn holds only those"),
        (replace(MXFP8, block=(1, 24)), (4, 64), r"block is \(1, 24\)"),
        (replace(MXFP8, block=(1, 1)), (4, 64), r"block is \(1, 1\)"),
        (replace(MXFP8, block=(256, 1)), (512, 4), r"block is \(256, 1\)"),
        (replace(MXFP8, values="int8"), (4, 64), "values has type int8"),
        (replace(MXFP8, scales="float16"), (4, 64), "scales has type float16"),
        (replace(MXFP8, amax_floor=-1), (4, 64), "amax_floor is -1"),
        (replace(MXFP8, has_global_scale=True), (4, 64), "a global scale goes with"),
        (ROTATED, (24, 64), "Hadamard rotation runs along 24 rows"),
        (MXFP4, (1, 33), "an even dim"),
    ],
)
def test_quantize_refuses(form, shape, message):
    f = QuantizedFusion()
    f.quantize(f.input(torch.ones(shape)), form)
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        f.run()


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("scales", "form", "message"),
    [
        (torch.ones(4, 3), MXFP8, r"blocks of \(1, 32\) over \(4, 64\) need \(4, 2\)"),
        (torch.ones(1, 2), MXFP8, r"need \(4, 2\)"),
        (torch.ones(4, 2), replace(MXFP8, is_swizzled=True), r"need \(128, 4\) when swizzled"),
        (torch.ones(4, 2).double(), MXFP8, "scales has type float64"),
        (torch.ones(4, 2), replace(MXFP8, block=(0, 32)), "both sides must be positive"),
    ],
)
def test_dequantize_refuses(scales, form, message):
    f = QuantizedFusion()
    values = f.codes(drawn_codes(E4M3, (4, 64)), E4M3)
    arguments = (form.block, form.is_swizzled, None, "float32")
    result = f.graph.dequantize(values.handle, f.input(scales).handle, *arguments)
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        f.graph.describe(result)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("name", [E2M1, "int4", E8M0])
@pytest.mark.parametrize(
    "use",
    [
        lambda g, x, _: g.pointwise("neg", [x], None, {}),
        lambda g, _, wide, name=E2M1: g.pointwise("identity", [wide], name, {}),
        lambda g, x, _: g.reduce("sum", x, [0], None),
        lambda g, x, _: g.concatenate([x, x], 0),
        lambda g, x, _: g.reshape(g.transpose(x, [1, 0]), [64]),
        lambda g, x, wide: g.matmul(wide, x, None),
        lambda g, _, wide: g.matmul(wide, wide, E8M0),
        lambda g, x, wide: g.norm(x, [1], True, None, None, 1e-5, None, None, None)[0],
        lambda g, x, wide: g.norm(wide, [1], True, x, None, 1e-5, None, None, None)[0],
        lambda g, _, wide: g.norm(wide, [1], True, None, None, 1e-5, E2M1, None, None)[0],
    ],
)
def test_other_operations_refuse_the_stored_types(use, name):
    graph = QuantizedFusion().graph
    result = use(graph, graph.input(name, [8, 8], [], ""), graph.input("float32", [8, 8], [], ""))
    with pytest.raises(treadle.InvalidArgumentError, match=f"type ({name}|{E2M1}|{E8M0})"):
        graph.describe(result)
