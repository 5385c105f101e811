"""treadle.lmsd."""

import itertools

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import bfloat16, float16, float32, float64

import treadle
from harness import device, emulator, memory, selection
from harness.fusion import ENGINE
from harness.norm import assert_close
from treadle import _core

with_pytorch = pytest.mark.devices("cpu", "cuda")
EPSILON = 1e-5


def draw(rows, width, dtype=bfloat16, pitches=(8, 64)):
    """x and u are the first columns of wider tensors."""
    generator = torch.Generator().manual_seed(0)
    wider = [torch.randn(rows, width + extra, generator=generator) + 1 for extra in pitches]
    vectors = [torch.randn(width, generator=generator) for _ in range(2)]
    return [memory.placed(x.to(dtype))[..., :width] for x in (*wider, *vectors)]


def reference(x, u, weight, bias, mask, dropout, silu, concat_u, concat_x):
    gate = F.silu(u) if silu else u
    product = F.layer_norm(x, x.shape[-1:], weight, bias, EPSILON) * gate
    parts = [(2, gate)] * concat_u + [(1, x)] * concat_x + [(0, product)]
    if dropout:
        parts = [(bit, part * (mask >> bit & 1) / (1 - dropout)) for bit, part in parts]
    return torch.cat([part for _, part in parts], -1)


def forward(inputs, options, seed=(1, 2)):
    rng_state = memory.placed(torch.tensor(seed))
    results = selection.call(lambda *x: _core.lmsd(x, (EPSILON, *options)), *inputs, rng_state)
    assert treadle.last_engine() == ENGINE
    return [*results, None][:4]


def check(inputs, options):
    y, *saved = forward(inputs, options)
    wide = [x.detach().cpu().double().requires_grad_() for x in inputs]
    wanted = reference(*wide, saved[2], *options)
    assert_close(y, wanted.detach(), bits=8)

    noise = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype)
    given = [x if x is None else memory.placed(x) for x in (*saved, noise)]
    order = (0, 1, 3, 2)
    found = [memory.poisoned(inputs[i].shape, y.dtype, gaps=True) for i in order]
    with selection.arrays_on_device([*inputs, *given, *found]) as arrays:
        _core.lmsd_backward(arrays[:8], (EPSILON, *options), arrays[8:])
    gradients = torch.autograd.grad(wanted, wide, noise.double())
    for ours, place in zip(found, order, strict=True):
        assert memory.guards_are_intact(ours)
        assert_close(ours, gradients[place], bits=16, message=f"input {place}")


@with_pytorch
@pytest.mark.parametrize(
    "options", list(itertools.product([0.0, 0.3], *[[False, True]] * 3))[1::3], ids=str
)
def test_options(options):
    check(draw(37, 328), options)


@with_pytorch
@pytest.mark.parametrize(
    ("rows", "width", "dtype"), [(1, 7, float32), (300, 512, float16), (5, 4096, float64)], ids=str
)
def test_shapes_and_types(rows, width, dtype):
    check(draw(rows, width, dtype), (0.1, True, True, True))


@pytest.mark.devices("emulator", "cuda")
def test_each_pass_is_one_kernel_whatever_the_strides_and_rows():
    options = (0.1, True, True, True)
    check(draw(9, 128), options)
    counts = treadle.kernel_counts()
    launches = emulator.counter("launches") if device.NAME == "emulator" else None
    check(draw(21, 128, pitches=(256, 16)), options)
    assert treadle.kernel_counts() == counts
    # The third sums the blocks' shares of the weight's and the bias's gradients.
    assert launches is None or emulator.counter("launches") - launches == 3


@with_pytorch
def test_the_mask_is_independent_across_rows_columns_segments_and_seeds():
    inputs, options = draw(512, 512), (0.25, True, True, True)
    masks = [forward(inputs, options, seed)[3] for seed in [(0, 0), (1, 0), (0, 1), (2**32, 0)]]
    assert torch.equal(masks[0], forward(inputs, options, (0, 0))[3])
    planes = torch.stack([mask >> bit & 1 for mask in masks for bit in range(3)])
    units = (planes.double() - 0.75) / (0.75 * 0.25) ** 0.5
    shifted = [units[:1].roll(step, axis) for step in (1, 2, 8, 64) for axis in (1, 2)]
    samples = torch.cat([units, *shifted, units[:1].mT, torch.ones_like(units[:1])]).flatten(1)
    # Five standard deviations of a mean of 512 x 512 independent products.
    assert (samples @ samples.T / 512**2).triu(1).abs().max() < 5 / 512
    for axis in (1, 2):
        assert 0.9 < units.sum(axis).square().mean() / 512 < 1.1


@with_pytorch
@pytest.mark.parametrize("trains_weight", [False, True])
def test_autograd_under_torch_compile_follows_pytorchs_seed(trains_weight):
    leaves = [x.requires_grad_(i != 2 or trains_weight) for i, x in enumerate(draw(37, 328))]
    options = {"eps": EPSILON, "dropout": 0.3, "concat_x": True}
    torch.manual_seed(5)
    y = torch.compile(treadle.lmsd, fullgraph=True, backend="aot_eager")(*leaves, **options)
    torch.compiler.reset()
    assert not torch.equal(y, treadle.lmsd(*leaves, **options))
    torch.manual_seed(5)
    assert torch.equal(y, treadle.lmsd(*leaves, **options))
    y.sum().backward()
    kept = (y != 0).cpu().int().chunk(2, -1)
    wide = [x.detach().cpu().double().requires_grad_() for x in leaves]
    reference(*wide, 2 * kept[0] + kept[1], 0.3, True, False, True).sum().backward()
    for ours, theirs in zip(leaves, wide, strict=True):
        if ours.requires_grad:
            assert_close(ours.grad, theirs.grad, bits=16)


@with_pytorch
def test_no_rows():
    leaves = [x.requires_grad_() for x in draw(0, 16)]
    treadle.lmsd(*leaves, dropout=0.5).sum().backward()
    assert leaves[0].grad.shape == (0, 16) and not leaves[2].grad.any()


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(2, 3, 8)}, "x has shape"),
        ({"u": torch.zeros(3, 4)}, "u has shape"),
        ({"bias": None}, "bias is None"),
        ({"weight": torch.zeros(8).int()}, "weight has type int32"),
        ({"dropout": 1.0}, "dropout is 1.0"),
        ({"eps": -1.0}, "eps is -1.0"),
        ({"dropout": 0.5, "rng_state": torch.zeros(2)}, "rng_state has type"),
    ],
)
def test_bad_arguments(change, message):
    good = dict(zip(("x", "u", "weight", "bias"), draw(3, 8, float32), strict=True))
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        treadle.lmsd(**{**good, **change})
