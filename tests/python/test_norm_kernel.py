"""The GPU's norm kernels at every way of sharing the work, whichever the defaults choose."""

import random

import pytest
import torch
from torch import bfloat16, float16, float32

import treadle
from harness import device
from harness.norm import Kind, Norms, assert_one_kernel, backward, forward

pytestmark = pytest.mark.devices("emulator", "cuda")

# Enough for every team to go round its ring more than once.
ELEMENTS = 2**21 if device.NAME == "cuda" else 2**16
WIDTHS = (8, 24, 128, 520, 1001, 1026, 2880, 4096, 8200, 12288, 16384, 32768, 40000)


def rows_of(width, subtract_mean=True, elements=ELEMENTS):
    return Kind((elements // width + 3, width), (1,), (width,), subtract_mean)


@pytest.mark.parametrize("width", device.sample(WIDTHS, emulator=[1001]))
@pytest.mark.parametrize("subtract_mean", device.sample([False, True], emulator=[True]))
@pytest.mark.parametrize("direction", [forward, backward])
def test_widths(direction, subtract_mean, width):
    plan = direction(rows_of(width, subtract_mean), bfloat16, bfloat16).check_norms(bits=16)
    if width <= (32768 if direction is forward else 16384):
        assert_one_kernel(plan)


@pytest.mark.parametrize("seed", device.sample(range(24), emulator=[0, 1, 2]))
def test_random_knobs(seed):
    draw = random.Random(seed)
    width, persistent = 8 * draw.randint(1, draw.choice([30, 300])), seed % 3 > 0
    knobs = {
        "persistent": persistent,
        "slots": draw.randint(0, 3 if persistent else 1),
        "units": draw.randint(1, 3),
        "threads": draw.choice([64, 128, 320]),
        "late": draw.randint(0, 1),
    }
    kind = rows_of(width, draw.random() < 0.5)
    norms = [forward, backward][seed % 2](kind, draw.choice([float16, float32]), float32, gaps=True)
    assert_one_kernel(norms.check_norms(bits=16, **knobs))


def forward_and_add(kind, dtype, parameter_dtype, seed, **layout):
    """The totals need only one of its two large inputs."""
    norms = Norms(seed)
    x, residual = (norms.random(kind.dims, dtype, 1.5, order=kind.order, **layout) for _ in "xr")
    scale = norms.random(kind.parameters, parameter_dtype)
    result = norms.norm(x, kind.axes, subtract_mean=kind.subtract_mean, scale=scale, dtype=float32)
    total = norms.stored(norms.call("add", result.output, residual), dtype)
    norms.output(total, order=kind.order, **layout)
    norms.outputs(result.mean, result.inv_std)
    return norms


@pytest.mark.parametrize("seed", device.sample(range(18), emulator=[0, 5]))
def test_random_strips(seed):
    draw = random.Random(seed)
    direction = [forward_and_add, forward, backward][seed % 3]
    order, channels = (None, 3) if seed % 2 else ((0, 2, 3, 1), 8 * draw.randint(1, 12))
    dims = (ELEMENTS // channels // 120 + 1, channels, 10, 12)
    knobs = {"units": draw.randint(1, 4), "slots": draw.randint(1, 3)}
    knobs |= {"across": draw.choice([1, 4, 16])} if order else {}
    kind = Kind(dims, (0, 2, 3), (channels, 1, 1), draw.random() < 0.8, order)
    dtype = draw.choice([float16, bfloat16, float32])
    # One launch, two, and two on tensors that are not aligned.
    for parts, shift in [(1, 0), (draw.randint(2, 5), 0), (40, 1)]:
        norms = direction(kind, dtype, float32, seed, shift=shift)
        assert_one_kernel(norms.check_norms(bits=16, parts=parts, **knobs))
        first = [x.clone() for x in norms.results()]
        norms.run(parts=parts, **knobs)
        assert all(map(torch.equal, first, norms.results()))


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("direction", [forward, backward])
@pytest.mark.parametrize("axis", [0, 1])
def test_every_candidate_is_right_and_repeats_its_bits(axis, direction):
    norms = direction(rows_of(1024)._replace(axes=(axis,)), bfloat16, float32)
    candidates = norms.graph.candidates(0)
    assert len(candidates) > 1
    for _, knobs in candidates:
        norms.check_norms(bits=16, **knobs)
        first = [x.clone() for x in norms.results()]
        norms.run(**knobs)
        assert all(map(torch.equal, first, norms.results()))


@pytest.mark.devices("cuda")
def test_offsets_past_32_bits():
    width = 1024
    x = torch.randn(2**21 + 5, width, dtype=bfloat16, device="cuda").requires_grad_()
    weight = torch.ones(width, dtype=float32, device="cuda", requires_grad=True)
    tail = x.detach()[-64:].clone().requires_grad_()
    grad = torch.zeros_like(x)
    grad[-64:].normal_()
    out, wanted = treadle.rms_norm(x, weight), treadle.rms_norm(tail, weight)
    torch.testing.assert_close(out[-64:], wanted)
    grad_x, grad_weight = torch.autograd.grad(out, (x, weight), grad)
    expected = torch.autograd.grad(wanted, (tail, weight), grad[-64:])
    torch.testing.assert_close((grad_x[-64:], grad_weight), expected)


def test_a_misaligned_tensor_and_a_wrong_knob_are_refused():
    norms = Norms()
    norms.output(norms.norm(norms.random((4, 64), bfloat16, shift=1)).output)
    with pytest.raises(treadle.InvalidArgumentError, match="aligned to 16 bytes"):
        norms.run()
    with pytest.raises(treadle.InvalidArgumentError, match="no knob named unroll"):
        norms.run(unroll=2)
