"""Norms in a graph, alone and with the pointwise work around them."""

import math
import random

import pytest
import torch
from torch import bfloat16, float16, float32, float64

import treadle
from harness import device
from harness.norm import Kind, Norms, assert_one_kernel, backward, forward

CHANNELS_LAST = (0, 2, 3, 1)


KINDS = {
    "layer": Kind((3, 11, 200), (2,), (200,)),
    "rms": Kind((37, 1096), (-1,), (1, 1096), subtract_mean=False),
    "layer over three axes": Kind((5, 4, 3, 8), (1, 2, 3), (1, 4, 3, 8)),
    "adaptive": Kind((3, 21, 72), (2,), (3, 1, 72)),
    "instance": Kind((3, 5, 6, 12), (2, 3), (5, 1, 1)),
    "instance, channels last": Kind((2, 16, 5, 7), (2, 3), (16, 1, 1), True, CHANNELS_LAST, False),
    "batch": Kind((4, 5, 6, 4), (0, 2, 3), (1, 5, 1, 1), is_held=False),
    "batch, channels last": Kind((4, 16, 5, 7), (0, 2, 3), (16, 1, 1), True, CHANNELS_LAST, False),
}
TYPES = device.sample(
    [(bfloat16, bfloat16), (float16, float32), (float32, float32), (float64, float64)],
    emulator=[(bfloat16, bfloat16)],
)
SOME_KINDS = device.sample(list(KINDS), emulator=["layer", "rms", "adaptive", "instance"])


@pytest.mark.parametrize("types", TYPES, ids=str)
@pytest.mark.parametrize("name", SOME_KINDS)
@pytest.mark.parametrize("direction", [forward, backward])
def test_each_kind(direction, name, types):
    kind = KINDS[name]
    plan = direction(kind, *types).check_norms()
    # A GPU takes the others in strips. Those have one stage, and no sum over an instance's batch.
    has_more = types[0] == float64 if direction is forward else "instance" in name
    assert_one_kernel(plan, kind.is_held or (device.NAME != "cpu" and not has_more))


@pytest.mark.parametrize("seed", device.sample(range(40), emulator=range(2)))
def test_random_axes_layouts_and_broadcasts(seed):
    draw = random.Random(seed)
    dims = [draw.choice([1, 3, 5, 8, 24]) for _ in range(draw.randint(1, 4))]
    axes = draw.sample(range(len(dims)), draw.randint(1, len(dims)))
    # The gradient of a very short row is all cancellation.
    dims[axes[0]] = draw.choice([7, 16, 40, 129])
    parameters = [draw.choice([1, size]) for size in dims][draw.randrange(len(dims)) :]
    order = draw.sample(range(len(dims)), len(dims)) if draw.random() < 0.5 else None
    kind = Kind(dims, axes, parameters, draw.random() < 0.5, order)
    types = draw.choice([bfloat16, float16, float32]), draw.choice([bfloat16, float32])
    for direction in (forward, backward):
        direction(kind, *types, seed, gaps=draw.random() < 0.5).check_norms(bits=64)


@pytest.mark.parametrize("subtract_mean", device.sample([False, True], emulator=[False]))
def test_residual_zero_centred_scale_activation_float8_and_amax(subtract_mean):
    norms = Norms()
    x, residual = (norms.random((45, 264), bfloat16) for _ in range(2))
    total = norms.call("add", x, residual, dtype=bfloat16)
    scale = norms.call("add", norms.random((264,), bfloat16), norms.constant(1))
    epsilon = norms.host_scalar(torch.tensor(1e-3))
    result = norms.norm(
        total, subtract_mean=subtract_mean, scale=scale, epsilon=epsilon, dtype=float32
    )
    active = norms.call("relu", result.output)
    scaled = norms.call("mul", active, norms.input(torch.tensor([100.0])))
    amax = norms.reduce("abs_max", active, (0, 1))
    norms.outputs(total, result.inv_std, norms.stored(scaled, torch.float8_e4m3fn), amax)
    assert_one_kernel(norms.check_norms())


def test_backward_takes_an_activation_and_adds_a_residual():
    norms = Norms()
    x, grad, before, extra = (norms.random((50, 136), float16) for _ in range(4))
    grad = norms.call("relu_backward", grad, before)
    x = norms.call("identity", x, dtype=float32)
    grad_x, *others = norms.norm_backward(grad, x, scale=norms.random((136,), float32))
    norms.outputs(norms.stored(norms.call("add", grad_x, extra), float16), *others)
    assert_one_kernel(norms.check_norms())


def test_a_reshaped_result_and_a_second_norm():
    norms = Norms()
    first = norms.norm(norms.random((2, 9, 48), float32), subtract_mean=False).output
    second = norms.norm(norms.call("add", first, norms.random((2, 9, 48), float32))).output
    norms.output(norms.reshape(second, (18, 3, 16)))
    assert_one_kernel(norms.check_norms())


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("order", [None, CHANNELS_LAST])
@pytest.mark.parametrize("axes", [(0, 2, 3), (2, 3)])
def test_running_statistics(axes, order):
    norms = Norms()
    x = norms.random((3, 8, 5, 8), float16, mean=3, order=order)
    dims = (8, 1, 1) if 0 in axes else (3, 8, 1, 1)
    olds = [norms.random(dims, float32) for _ in range(2)]
    momentum = norms.input(torch.full((1, 1, 1, 1), 0.25))
    norms.outputs(*norms.norm(x, axes, running=(*olds, momentum)))
    norms.check_norms()


@pytest.mark.devices("cpu", "cuda")
def test_given_statistics_make_it_one_region():
    norms = Norms()
    x = norms.random((3, 8, 5, 7), float16, order=CHANNELS_LAST)
    mean, inv_std, scale = (norms.random((8, 1, 1), float32) for _ in range(3))
    result = norms.norm(x, (0, 2, 3), scale=scale, statistics=(mean, inv_std))
    assert result.mean is None and result.inv_std is None
    norms.output(result.output, order=CHANNELS_LAST)
    assert len(norms.check_norms().engines()) == 1


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (1, 2), (0, 1, 2)])
def test_any_subset_of_gradients_and_a_bias_of_other_dims(wanted):
    norms = Norms()
    x, grad = (norms.random((3, 10, 32), float32) for _ in range(2))
    scale = norms.random((3, 1, 32), float32)
    gradients = norms.norm_backward(grad, x, scale=scale, bias_dims=(32,))
    norms.outputs(*(gradients[i] for i in wanted))
    norms.check_norms()


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("dims", [(0, 16), (4, 0), (1, 1), (5, 1)])
def test_empty_and_single_elements(dims):
    kind = Kind(dims, (1,), dims[1:], subtract_mean=dims[1] > 0)
    forward(kind, float32, float32).check_norms()
    backward(kind, float32, float32).check_norms()


@pytest.mark.parametrize("order", device.sample([(0, 1), (1, 0)], emulator=[(0, 1)]))
def test_h49_statistics_keep_their_precision(order):
    def normalised(row, dtype, subtract_mean):
        norms = Norms()
        x = norms.input(torch.stack([row, row * 0]).to(dtype), order=order)
        result = norms.output(norms.norm(x, subtract_mean=subtract_mean).output, order=order)
        norms.check_norms()
        assert not result[1].any()
        return result[0].cpu()

    assert (normalised(torch.full((4096,), 300.0), float16, False) == 1).all()
    signs = torch.tensor([-1.0, 1.0]).repeat(2048)
    torch.testing.assert_close(normalised(10000 + signs, float32, True), signs, rtol=1e-5, atol=0)


@pytest.mark.devices("cpu", "cuda")
def test_nan_stays_in_its_row():
    norms = Norms()
    values = torch.randn(9, 24, generator=torch.Generator().manual_seed(0))
    values[4, 7] = math.nan
    result = norms.output(norms.norm(norms.input(values)).output)
    norms.check_norms()
    assert result.isnan().any(1).tolist() == [row == 4 for row in range(9)]


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda n: {"axes": ()}, "axes is empty"),
        (lambda n: {"axes": (1, -1)}, "axes has 1 twice"),
        (lambda n: {"axes": (2,)}, "axis"),
        (lambda n: {"scale": n.random((7,), float32)}, r"scale has dims \(7\), which do not"),
        (lambda n: {"bias": n.random((1, 4, 8), float32)}, "bias has dims"),
        (lambda n: {"scale": n.input(torch.ones(8, dtype=torch.int32))}, "scale has type int32"),
        (lambda n: {"scale": Norms().random((8,), float32)}, "scale"),
        (lambda n: {"epsilon": -1.0}, "epsilon is -1; it must be finite and not negative"),
        (lambda n: {"epsilon": math.nan}, "epsilon is nan"),
        (lambda n: {"epsilon": n.random((2,), float32)}, "it needs one element"),
        (lambda n: {"dtype": torch.int32}, "output is to have type int32"),
        (lambda n: {"statistics": (None, n.random((4, 1), float32))}, "mean is absent"),
        (lambda n: {"statistics": (n.random((4,), float32),) * 2}, r"axes, \(4, 1\)"),
        (lambda n: {"running": (*[n.random((4, 1), float32)] * 2, 2.0)}, "momentum is 2"),
        (
            lambda n: {"running": (*[n.random((4, 1), float32)] * 2, 0.1), "subtract_mean": False},
            "subtract_mean must be true",
        ),
    ],
)
def test_bad_input(options, message):
    norms = Norms()
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        norms.norm(norms.random((4, 8), float32), **options(norms))


def random_graph(seed):
    """Norms among views, reductions and concatenations, which a chain must take or leave alone."""
    draw, norms = random.Random(seed), Norms(seed)
    size = draw.choice([6, 8, 12])
    values = [norms.random((draw.choice([1, 2, 3]), size, size), float64) for _ in range(2)]
    used = set()

    def pick():
        index = draw.choice([len(values) - 1, draw.randrange(len(values))])
        used.add(index)
        return values[index]

    def weight(x):
        return norms.random([draw.choice([1, n]) for n in x.wanted.shape], float64)

    def grow(x):
        dims = x.wanted.shape
        match draw.randrange(10):
            case 0 | 1 | 2:
                axes = draw.choice([(2,), (2,), (1, 2), (1,)])
                result = norms.norm(x, axes, subtract_mean=draw.random() < 0.5, epsilon=1.0)
                return [result.inv_std, norms.call("mul", result.output, weight(x))]
            case 3:
                grad = norms.random(dims, float64)
                shifted = norms.call("add", x, norms.random(dims, float64))
                return norms.norm_backward(grad, shifted, scale=weight(x))[::-1]
            case 4:
                axes = draw.choice([(2,), (0, 1), (1,), (0, 1, 2)])
                return [norms.reduce(draw.choice(["sum", "max", "mean", "norm2"]), x, axes)]
            case 5:
                return [norms.transpose(x, (0, 2, 1))]
            case 6:
                others = [(1, dims[0] * dims[1], dims[2]), (dims[1], dims[0], dims[2])]
                return [norms.reshape(x, draw.choice(others))]
            case 7:
                return [norms.concatenate([x, norms.slice(x, slice(None, None, -1))], 0)]
            case 8:
                return [norms.call("add", x, norms.index(x, draw.randrange(3)))]
        alike = [
            y for y in values if all(n in (1, m) for n, m in zip(y.wanted.shape, dims, strict=True))
        ]
        return [norms.call("add", norms.call("tanh", x), draw.choice(alike))]

    for _ in range(draw.randint(2, 7)):
        values += grow(pick())
    for index, x in enumerate(values[2:], 2):
        if index not in used or draw.random() < 0.2:
            norms.output(x)
    return norms


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("seed", range(24 if device.NAME == "cuda" else 80))
def test_random_graphs(seed):
    # In a row of one element everything cancels, and inv_std is about 300.
    random_graph(seed).check_norms(bits=2**16, size=300)
