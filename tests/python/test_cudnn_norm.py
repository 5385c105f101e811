"""cuDNN's norms: which axes each takes, and where its results go. In float64, to test only that."""

from typing import Any

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor
from torch.testing import assert_close

from harness import device
from harness.cudnn import FLOAT, Session, engines, random
from harness.memory import guards_are_intact, poisoned
from harness.norm import assert_close as assert_rounded
from harness.norm import moments
from treadle import cudnn

not_emulated = pytest.mark.devices("cpu", "cuda")

DOUBLE = cudnn.data_type.DOUBLE
TRAINING = cudnn.norm_forward_phase.TRAINING
EPSILON = 0.25


def doubles(*shape: int, seed: int = 0) -> Tensor:
    return random(*shape, dtype=torch.float64, seed=seed)


def channels_last(*shape: int) -> Tensor:
    return doubles(*shape).contiguous(memory_format=torch.channels_last)


@not_emulated
@pytest.mark.parametrize(
    ("name", "scale_dims", "axes"),
    [
        ("layernorm", (1, 1, 5, 8), (2, 3)),
        ("rmsnorm", (1, 6, 1, 1), (1,)),
        ("adalayernorm", (3, 1, 1, 8), (3,)),
        ("instancenorm", (1, 6, 1, 1), (2, 3)),
        ("batchnorm", (1, 6, 1, 1), (0, 2, 3)),
    ],
)
def test_both_passes_take_their_axes_from_the_kind_and_the_scale(
    name: str, scale_dims: Any, axes: Any
) -> None:
    leaves = [channels_last(3, 6, 5, 8), doubles(*scale_dims), doubles(*scale_dims, seed=1)]
    x, scale, bias = (leaf.clone().requires_grad_() for leaf in leaves)
    grad = doubles(*x.shape, seed=2)
    means = [] if name == "rmsnorm" else [x.mean(axes, keepdim=True)]
    centred = x - sum(means)
    inv_std = (centred.square().mean(axes, keepdim=True) + EPSILON).rsqrt()
    y = centred * inv_std * scale + bias

    session = Session(DOUBLE)
    inputs = dict(zip(("input", "scale", "bias"), map(session.input, leaves), strict=True))
    unset = dict.fromkeys(("in_running_mean", "in_running_var", "momentum"))
    options = unset if name == "batchnorm" else {"norm_forward_phase": TRAINING}
    results = getattr(session.graph, name)(**inputs, **options, epsilon=session.by_value(EPSILON))
    actual = session.run(*filter(None, results))
    assert_close(actual, [y, *means, inv_std])

    session = Session(DOUBLE)
    inputs = [session.input(values) for values in (grad, *leaves[:2], *actual[1:])]
    results = getattr(session.graph, f"{name}_backward")(*inputs, *[True] * (name == "rmsnorm"))
    assert_close(session.run(*results), torch.autograd.grad(y, (x, scale, bias), grad))


@not_emulated
def test_running_statistics_are_updated_in_place_and_serve_inference() -> None:
    x, scale, bias = channels_last(4, 6, 3, 3), doubles(1, 6, 1, 1), doubles(1, 6, 1, 1, seed=1)
    running = [doubles(1, 6, 1, 1, seed=seed).abs() for seed in (2, 3)]
    wanted = [values.flatten().clone() for values in running]
    y = F.batch_norm(x, *wanted, scale.flatten(), bias.flatten(), True, 0.5, EPSILON)

    session = Session(DOUBLE)
    inputs = [session.input(values) for values in (x, scale, bias, *running)]
    results = session.graph.batchnorm(*inputs, session.by_value(EPSILON), session.by_value(0.5))
    session.pack |= dict(zip(results[3:], running, strict=True))
    _, mean, inv_std, *_ = session.run(*results)
    assert_close([values.flatten() for values in running], wanted)

    session = Session(DOUBLE)
    inputs = [session.input(values) for values in (x, mean, inv_std, scale, bias)]
    results = [session.graph.batchnorm_inference(*inputs), *session.graph.genstats(inputs[0])]
    sums = [values.sum((0, 2, 3), keepdim=True) for values in (x, x * x)]
    assert_close(session.run(*results), [y, *sums])


@not_emulated
def test_booleans_are_bits_beside_a_norm() -> None:
    x, scale = channels_last(2, 16, 3, 1), doubles(1, 16, 1, 1)
    positive = x * scale > 0
    in_memory = positive.permute(0, 2, 3, 1).reshape(-1, 8)
    bits = (in_memory * 2 ** torch.arange(8, device=device.MEMORY)).sum(1).to(torch.uint8)

    session = Session(DOUBLE)
    graph, phase = session.graph, cudnn.norm_forward_phase.INFERENCE
    y, _ = graph.rmsnorm(phase, session.input(x), session.input(scale), epsilon=session.by_value(1))
    given = session.input(~bits, x.shape, x.stride()).set_data_type(cudnn.data_type.BOOLEAN)
    mask = graph.cmp_gt(y, session.by_value(0)).set_data_type(cudnn.data_type.BOOLEAN)
    session.pack[mask] = poisoned(bits.shape, torch.uint8)
    written, unpacked = session.run(mask, graph.identity(given))
    assert torch.equal(written, bits)
    assert guards_are_intact(written)
    assert torch.equal(unpacked, (~positive).double())


@pytest.mark.devices("emulator", "cuda")
@pytest.mark.parametrize(
    ("name", "dtype"),
    device.sample(
        [(x, y) for x in ("layernorm", "batchnorm") for y in (torch.float16, torch.float32)],
        emulator=[("batchnorm", torch.float16)],
    ),
)
@pytest.mark.parametrize("skipped", [0, 1])
def test_a_gpu_packs_and_unpacks_the_mask_of_a_relu_within_the_norm(
    name: str, dtype: Any, skipped: int
) -> None:
    shape, axes = ((20, 40, 9, 5), (0, 2, 3)) if name == "batchnorm" else ((900, 40, 1, 1), (1,))
    x, grad = (random(*shape, dtype=dtype, seed=i) for i in range(2))
    x, grad = (values.contiguous(memory_format=torch.channels_last) for values in (x, grad))
    scale, bias = (random(1, 40, 1, 1, dtype=torch.float32, seed=i) for i in range(2))
    leaves = [values.cpu().double().requires_grad_() for values in (x, scale, bias)]
    mean, variance = moments(leaves[0], axes, True)
    normalised = (leaves[0] - mean) * (variance + EPSILON).rsqrt() * leaves[1] + leaves[2]

    session = Session(dtype)
    graph, inputs = session.graph, [session.input(values) for values in (x, scale, bias)]
    if name == "batchnorm":
        y, *statistics = graph.batchnorm(*inputs, None, None, session.by_value(EPSILON), None)[:3]
    else:
        y, *statistics = graph.layernorm(TRAINING, *inputs, session.by_value(EPSILON))
    y = graph.relu(y)
    mask = graph.cmp_gt(y, session.by_value(0)).set_data_type(cudnn.data_type.BOOLEAN)
    # A mask may start at any byte.
    memory = poisoned([x.numel() // 8 + skipped], torch.uint8)
    session.pack[mask] = memory[skipped:]
    y, bits, *statistics = session.run(y, mask, *(t.set_data_type(FLOAT) for t in statistics))
    assert engines(graph) == ["cuda"] and guards_are_intact(memory)
    assert_rounded(y, normalised.detach().relu(), 8)
    flags = bits[:, None] >> torch.arange(8, device=device.MEMORY) & 1
    assert torch.equal(flags.flatten().bool(), (y > 0).permute(0, 2, 3, 1).flatten())

    session = Session(dtype)
    graph = session.graph
    mask = session.input(bits, shape, x.stride(), cudnn.data_type.BOOLEAN)
    inputs = [session.input(values) for values in (x, scale, *statistics)]
    grad_x, *others = getattr(graph, f"{name}_backward")(
        graph.mul(session.input(grad), mask), *inputs
    )
    found = session.run(grad_x, *(t.set_data_type(FLOAT) for t in others))
    assert engines(graph) == ["cuda"]
    wanted = torch.autograd.grad(normalised, leaves, (grad * (y > 0)).cpu().double())
    for actual, expected in zip(found, wanted, strict=True):
        assert_rounded(actual, expected, 16)
