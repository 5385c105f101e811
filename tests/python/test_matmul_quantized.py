"""Matmuls that take over the dequantisation of their operands, and the quantisation of a result."""

import random
from dataclasses import replace

import pytest
import torch

from harness import device
from harness.device import sample
from harness.fusion import Value
from harness.groups import Grouped, rows_are_untouched
from harness.quantization import (
    E2M1,
    E4M3,
    E5M2,
    FP8_ROWS,
    FP8_TILES,
    MXFP4,
    MXFP8,
    NVFP4,
    WHOLE,
    Format,
    QuantizedFusion,
    drawn_codes,
    is_packed,
)

BF16, F16 = torch.bfloat16, torch.float16
PER_TENSOR = Format(E4M3, "float32", (WHOLE, WHOLE))
PER_LINE = Format(E4M3, "float32", (1, WHOLE))
INT4 = Format("int4", "float16", (1, 128))
PAIRS = [
    (FP8_ROWS, FP8_TILES),
    (BF16, NVFP4),
    (FP8_ROWS, FP8_ROWS),
    (MXFP8, replace(MXFP8, values=E5M2)),
    (replace(MXFP4, is_swizzled=True), replace(MXFP4, is_swizzled=True)),
    (NVFP4, NVFP4),
    (MXFP4, PER_TENSOR),
    (PER_LINE, MXFP8),
    (PER_TENSOR, NVFP4),
    (PER_LINE, PER_LINE),
    (BF16, FP8_TILES),
    (F16, PER_LINE),
    (F16, MXFP4),
    (F16, INT4),
]
Kind = Format | torch.dtype


@pytest.fixture(autouse=True)
def _seed() -> None:
    torch.manual_seed(0)


def lines(f: QuantizedFusion, shape: tuple[int, ...], kind: Kind, **layout: object) -> Value:
    """(..., lines, depth)."""
    if isinstance(kind, Format):
        return f.drawn(shape, kind, BF16, **layout)
    return f.input(torch.randn(shape).to(kind))


def transposed(f: QuantizedFusion, x: Value) -> Value:
    rank = x.wanted.dim()
    return f.transpose(x, [*range(rank - 2), rank - 1, rank - 2])


def error_bound(a: Value, b: Value, *kinds: Kind) -> torch.Tensor:
    """Of a sum, from the sizes of its terms.

    On a GPU a value times a scale of many bits is rounded to 16 bits, and FP8 tensor cores keep 13.
    """
    share = 2**-21
    if device.NAME != "cpu":
        formats = [kind for kind in kinds if isinstance(kind, Format)]
        rounded = sum(x.scales in ("float32", "float16", "bfloat16") for x in formats)
        share = rounded * 2**-8 + (2**-12 if len(formats) == 2 else 2**-19)
    return share * (a.wanted.abs() @ b.wanted.abs()) + 1e-30


def assert_within(result: torch.Tensor, wanted: torch.Tensor, bound: torch.Tensor) -> None:
    assert ((result.cpu().double() - wanted).abs() / bound).max() <= 1


def run_fused(f: QuantizedFusion, engine: str = device.ENGINE) -> None:
    plan = f.run(engine)
    assert plan.engines() == [engine], plan.explain()


@pytest.mark.parametrize("rows", sample([150, 7], emulator=[70]))
@pytest.mark.parametrize(("of_a", "of_b"), sample(PAIRS, emulator=PAIRS[:2]), ids=str)
def test_formats(of_a, of_b, rows):
    f = QuantizedFusion()
    a, b = lines(f, (rows, 416), of_a), transposed(f, lines(f, (136, 416), of_b))
    product = f.matmul(a, b)
    result = f.output(product)
    run_fused(f)
    assert_within(result, product.wanted, error_bound(a, b, of_a, of_b))


@pytest.mark.devices("emulator", "cuda")
def test_the_engine_for_older_gpus():
    f = QuantizedFusion()
    a, b = lines(f, (40, 96), MXFP8), transposed(f, lines(f, (64, 96), MXFP4))
    product = f.matmul(a, b)
    result, stored = f.output(product), f.quantize(product, MXFP8)
    run_fused(f, "sm80")
    assert_within(result, product.wanted, error_bound(a, b))
    stored.check(result.cpu())


@pytest.mark.devices("cpu", "cuda")
def test_zero_blocks_and_scales_that_are_no_powers_of_two():
    f, operands = QuantizedFusion(), []
    for shape, form in [((2, 128, 1152), FP8_ROWS), ((2, 384, 1152), FP8_TILES)]:
        codes = drawn_codes(E4M3, shape)
        scales = 0.3 * torch.randint(1, 9, form.scale_shape(shape))
        codes[1, :128, 256:384] = scales[1, : 128 // form.block[0], 2] = 0
        operands.append(f.dequantize(f.codes(codes, E4M3), f.scales(scales, form), form))
    a, b = operands[0], transposed(f, operands[1])
    product = f.matmul(a, b)
    result = f.output(product)
    run_fused(f)
    assert_within(result, product.wanted, error_bound(a, b, FP8_ROWS, FP8_TILES))


def drawn_kind(draw: random.Random) -> Kind:
    if draw.random() < 0.15:
        return BF16
    form = draw.choice([FP8_ROWS, FP8_TILES, MXFP8, MXFP4, NVFP4, PER_TENSOR, PER_LINE, INT4])
    if draw.random() < 0.2:
        return replace(form, block=draw.choice([(3, 20), (32, WHOLE), (WHOLE, 16), (1, WHOLE)]))
    return replace(form, is_swizzled=form.block[0] == 1 and draw.random() < 0.3)


@pytest.mark.parametrize("seed", sample(range(16), emulator=[1], cpu=range(300)))
def test_random_operands(seed):
    """Batches that broadcast and fold, either order in memory, and the views of a gated unit."""
    draw, f = random.Random(seed), QuantizedFusion()
    rows, width = draw.choice([1, 2, 6, 40, 128]), draw.choice([1, 2, 8, 70])
    depth = draw.choice([2, 32, 160, 256])
    batch = [draw.choice([1, 2, 3]) for _ in range(draw.randint(0, 2))]
    kinds = drawn_kind(draw), drawn_kind(draw)

    def operand(count: int, kind: Kind) -> Value:
        own = [draw.choice([1, size, size]) for size in batch[draw.choice([0, 0, 2]) :]]
        is_odd = isinstance(kind, Format) and is_packed(kind.values) and count % 2 == 1
        x = lines(f, (*own, count, depth), kind, by_columns=not is_odd and draw.random() < 0.3)
        return f.reshape(x, [1, *x.wanted.shape]) if draw.random() < 0.2 else x

    a, b = operand(rows, kinds[0]), transposed(f, operand(2 * width, kinds[1]))
    result = f.matmul(a, b)
    bound = error_bound(a, b, *kinds)
    halves = [(slice(width), slice(width, None)), (slice(1, None, 2), slice(0, None, 2))]
    if views := draw.choice([None, *halves]):
        leading = [slice(None)] * (bound.dim() - 1)
        result = f.call("sub", *(f.slice(result, *leading, view) for view in views))
        bound = bound[..., views[0]] + bound[..., views[1]]
    output = f.output(result)
    run_fused(f)
    assert_within(output, result.wanted, bound)


class GroupedAndQuantized(Grouped, QuantizedFusion):
    pass


@pytest.mark.parametrize("seed", sample(range(10), emulator=[0], cpu=range(100)))
def test_random_groups(seed):
    draw, f = random.Random(seed), GroupedAndQuantized()
    sizes, depth = [draw.choice([0, 1, 7, 150]) for _ in range(3)], draw.choice([32, 160, 256])
    rows, kinds = sum(sizes) + 2, (drawn_kind(draw), drawn_kind(draw))
    gather = f.indices(torch.randint(-1, 30, [rows])) if draw.random() < 0.5 else None
    scatter = f.indices(torch.randperm(rows)) if draw.random() < 0.5 else None
    a = lines(f, (30 if gather else rows, depth), kinds[0])
    b = transposed(f, lines(f, (3, 48, depth), kinds[1], by_columns=draw.random() < 0.3))
    product = f.grouped_matmul(a, b, f.offsets(sizes, first=1), gather=gather, scatter=scatter)
    result = f.call("sub", *(f.slice(product, slice(None), slice(i, None, 2)) for i in (0, 1)))
    output = f.output(result)
    run_fused(f)
    is_made = ~result.wanted.isnan()
    bound = 2 * error_bound(a, b, *kinds).max()
    assert ((output.cpu() - result.wanted)[is_made].abs() <= bound).all()
    assert rows_are_untouched(output, result)


@pytest.mark.devices("cpu", "cuda")
def test_a_weight_gradient_dequantizes_first():
    f = GroupedAndQuantized()
    a, b = (f.drawn((160, width), MXFP8.transposed(), BF16) for width in (24, 40))
    product = f.weight_gradient(a, b, f.offsets([50, 0, 110]))
    result = f.output(product)
    assert len(f.run().engines()) == 3
    assert_within(result, product.wanted, error_bound(Value(a.handle, a.wanted.T), b))


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("form", [PER_LINE, PER_TENSOR, replace(PER_LINE, values="int8")], ids=str)
def test_scales_that_are_constant_along_the_depth_need_no_temporary(form):
    def workspace(depth: int) -> int:
        f = QuantizedFusion()
        a, b = lines(f, (8, depth), form), transposed(f, lines(f, (16, depth), form))
        product = f.matmul(a, b)
        result = f.output(product)
        plan = f.run("cpu", threads=1)
        assert_within(result, product.wanted, error_bound(a, b))
        return plan.workspace_bytes()

    assert workspace(32) == workspace(512)


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("use", ["output", "slice", "both operands"])
def test_a_tensor_that_is_needed_otherwise_is_dequantized_first(use):
    f = QuantizedFusion()
    x = lines(f, (32, 64), MXFP4)
    a = f.slice(x, slice(8, None)) if use == "slice" else x
    b = transposed(f, x if use == "both operands" else lines(f, (24, 64), BF16))
    kept = f.output(x) if use == "output" else None
    product = f.matmul(a, b)
    result = f.output(product)
    assert len(f.run().engines()) == 2
    assert_within(result, product.wanted, error_bound(a, b))
    assert kept is None or torch.equal(kept.cpu().double(), x.wanted)


OUTPUTS = [FP8_ROWS, replace(MXFP8, is_swizzled=True), MXFP4, NVFP4]


@pytest.mark.parametrize("is_kept", sample([False, True], emulator=[False]))
@pytest.mark.parametrize("form", sample(OUTPUTS, emulator=OUTPUTS[:1]), ids=str)
def test_quantized_result(form, is_kept):
    f = QuantizedFusion()
    # Small integers, so that the tensor to be quantised is known exactly.
    a, b = (f.input(torch.randint(-2, 3, shape).to(BF16)) for shape in [(3, 20, 48), (48, 320)])
    product = f.matmul(a, b)
    whole = [slice(None)] * 2
    gate, up = f.slice(product, *whole, slice(160)), f.slice(product, *whole, slice(160, None))
    x = f.call("mul", f.call("relu", gate), up, dtype=BF16)
    given = f.input(torch.tensor(0.7)) if form.has_global_scale else None
    stored = f.quantize(x, form, given)
    kept = f.output(x) if is_kept else None
    run_fused(f)
    stored.check(x.wanted, given.wanted if given else 1.0)
    assert kept is None or torch.equal(kept.cpu().double(), x.wanted)


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("form", [FP8_TILES, NVFP4, Format(E2M1, E4M3, (16, 1))], ids=str)
def test_other_quantizations_follow_the_matmul(form):
    f = QuantizedFusion()
    a, b = (f.input(torch.randint(1, 4, shape).to(BF16)) for shape in [(40, 48), (48, 160)])
    product = f.matmul(a, b, BF16)
    stored = f.quantize(product, form)
    assert len(f.run().engines()) == 2
    stored.check(product.wanted)
