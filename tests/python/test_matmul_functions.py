"""treadle.matmul and treadle.gated_mlp."""

import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import bfloat16, float16, float32, float64

import treadle
from harness import device, emulator, memory
from harness.fusion import FLOAT8
from treadle import _core

with_pytorch = pytest.mark.devices("cpu", "cuda")
on_cpu = pytest.mark.devices("cpu")
WIDEST = float64 if device.NAME == "cpu" else float16


def soft_clamp(x, limit):
    return x if limit == math.inf else limit * torch.tanh(x / limit)


def clamped_swiglu(gate, up, alpha=1.702, limit=7, offset=1):
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + offset)


def situ_glu(gate, up, gate_limit=4, up_limit=25):
    return soft_clamp(gate, gate_limit) * gate.sigmoid() * soft_clamp(up, up_limit)


UNGATED = {
    None: torch.clone,
    "relu": torch.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "squared_relu": lambda x, limit=math.inf: soft_clamp(x.relu(), limit).square(),
}
GATED = {
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "clamped_swiglu": clamped_swiglu,
    "geglu": lambda gate, up: F.gelu(gate) * up,
    "geglu_tanh": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "situ_glu": situ_glu,
}


def plain_matmul(a, b, bias=0, activation=None):
    return UNGATED[activation](a @ b + bias)


def plain_mlp(x, w1, w2, bias1=0, bias2=0, activation="swiglu", constants=None, interleaved=False):
    h = x @ w1 + bias1
    if activation in UNGATED:
        return UNGATED[activation](h, **constants or {}) @ w2 + bias2
    halves = (h[..., ::2], h[..., 1::2]) if interleaved else h.chunk(2, -1)
    return GATED[activation](*halves, **constants or {}) @ w2 + bias2


def draw(dtype, **shapes):
    """Quarters, so that the first sums are exact and fall on the same side of every clamp."""
    generator = torch.Generator().manual_seed(0)
    return {
        name: memory.placed((torch.randint(-3, 4, shape, generator=generator) / 4).to(dtype))
        for name, shape in shapes.items()
    }


def assert_close(found, wanted, dtype, name=""):
    """Allows the roundings of the tensors between the products, each to `dtype`."""
    scale = float(wanted.abs().max()) if wanted.numel() else 0
    bound = torch.finfo(dtype).eps * (2 if dtype.itemsize == 2 else 32) * scale
    message = lambda text: f"{name}: {text}"  # noqa: E731
    torch.testing.assert_close(found.cpu().double(), wanted, rtol=0, atol=bound, msg=message)


def check(function, plain, arrays, dtype=None, **options):
    """Compares the result and every gradient."""
    dtype = dtype or next(iter(arrays.values())).dtype
    wide = {name: x.cpu().double().requires_grad_() for name, x in arrays.items()}
    leaves = {name: x.detach().requires_grad_() for name, x in arrays.items()}
    found, wanted = function(**leaves, **options), plain(**wide, **options)
    assert (treadle.last_engine(), found.dtype) == (device.ENGINE, dtype)
    assert found.is_contiguous()
    assert_close(found.detach(), wanted.detach(), dtype)
    assert torch.equal(function(**arrays, **options), found)
    seed = draw(dtype, seed=found.shape)["seed"]
    found.backward(seed)
    wanted.backward(seed.cpu().double())
    for name, leaf in leaves.items():
        assert_close(leaf.grad, wide[name].grad, dtype, name)


@with_pytorch
@pytest.mark.parametrize("dtype", device.DTYPES, ids=str)
@pytest.mark.parametrize("activation", UNGATED)
def test_results_and_gradients(activation, dtype):
    arrays = draw(dtype, a=(3, 11, 40), b=(40, 24), bias=(24,))
    check(treadle.matmul, plain_matmul, arrays, activation=activation)


@with_pytorch
@pytest.mark.parametrize(
    ("a", "b", "bias"),
    [
        ((7,), (7,), ()),
        ((7,), (7, 5), (5,)),
        ((5, 7), (7,), (5,)),
        ((7,), (3, 7, 5), (3, 1)),
        ((3, 5, 7), (7,), (3, 1)),
        ((5, 7), (3, 7, 4), (5, 1)),
        ((2, 1, 5, 7), (3, 7, 4), (2, 3, 5, 4)),
        ((2, 1, 1, 2, 3, 7), (1, 2, 1, 7, 4), (1,)),
        ((0, 7), (7, 4), (4,)),
        ((2, 3, 0), (0, 4), (4,)),
    ],
    ids=str,
)
def test_shapes_broadcast_as_in_pytorch(a, b, bias):
    check(treadle.matmul, plain_matmul, draw(WIDEST, a=a, b=b, bias=bias), activation="silu")


@with_pytorch
@pytest.mark.parametrize(
    "options",
    [
        *({"activation": name} for name in [*GATED, "gelu"]),
        {"activation": "swiglu", "interleaved": True},
        {"activation": "clamped_swiglu", "constants": {"limit": 1, "alpha": 2, "offset": 0.5}},
        {"activation": "situ_glu", "constants": {"gate_limit": 1, "up_limit": 2}},
        {"activation": "squared_relu", "constants": {"limit": 1.5}},
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", dict.fromkeys([bfloat16, WIDEST]), ids=str)
def test_gated_mlp(options, dtype):
    width = 48 if options["activation"] in GATED else 24
    arrays = draw(dtype, x=(2, 9, 32), w1=(32, width), w2=(24, 16), bias1=(width,), bias2=(16,))
    check(treadle.gated_mlp, plain_mlp, arrays, **options)


@pytest.mark.devices("emulator")
@pytest.mark.parametrize("interleaved", [False, True])
def test_the_activations_gradient_is_made_by_the_matmul_before_it(interleaved):
    arrays = draw(bfloat16, grad=(2, 9, 16), w2=(24, 16), gate=(2, 9, 24), up=(2, 9, 24))
    before = emulator.counter("launches")
    with emulator.on_device(arrays) as on:
        grad, w2, *kept = on.values()
        found = _core.activation_backward(grad, w2, kept, "swiglu", [0.0], interleaved)
    assert emulator.counter("launches") == before + 1
    grad, w2, *kept = (x.double().requires_grad_() for x in arrays.values())
    parts = torch.autograd.grad(GATED["swiglu"](*kept) @ w2, kept, grad)
    wanted = torch.stack(parts, -1 if interleaved else -2).flatten(-2)
    assert_close(emulator.to_host(found), wanted, bfloat16)


@on_cpu
def test_the_mlp_has_a_second_derivative_by_way_of_w2():
    arrays = draw(float64, x=(9, 32), w1=(32, 48), w2=(24, 16)).values()

    def penalty_gradient(mlp):
        x, w1, w2 = (one.detach().requires_grad_() for one in arrays)
        out = mlp(x, w1, w2)
        (of_w2,) = torch.autograd.grad(out.square().sum(), w2, create_graph=True)
        return torch.autograd.grad(of_w2.square().sum(), x)[0]

    assert_close(penalty_gradient(treadle.gated_mlp), penalty_gradient(plain_mlp), float64)


@pytest.mark.parametrize("shift", [0, 1])
def test_out_and_operands_may_have_any_strides(shift):
    arrays = draw(bfloat16, a=(20, 41), b=(24, 40), bias=(25,))
    arrays = {"a": arrays["a"][:, shift:][:, :40], "b": arrays["b"].T, "bias": arrays["bias"][1:]}
    out = memory.poisoned((20, 24), float32, gaps=True)
    given = arrays | {"out": out}
    with emulator.on_device(given) if device.NAME == "emulator" else torch.no_grad() as on:
        assert treadle.matmul(**(on or given), activation="relu") is (on or given)["out"]
    assert treadle.last_engine() == device.ENGINE and memory.guards_are_intact(out)
    wanted = plain_matmul(*(x.cpu().double() for x in arrays.values()), "relu")
    assert torch.equal(out.cpu().double(), wanted)


@pytest.mark.devices("emulator")
def test_a_gate_with_its_bias_and_kept_sums_is_one_kernel():
    arrays = draw(bfloat16, a=(2, 9, 32), b=(32, 48), bias=(48,), out=(2, 9, 24))
    before = emulator.counter("launches")
    with emulator.on_device(arrays) as on:
        *inputs, out = on.values()
        assert (
            len(_core.matmul(*inputs, "situ_glu", [4, 25], False, False, None, True, out, None))
            == 3
        )
    assert emulator.counter("launches") == before + 1
    a, b, bias, out = (x.double() for x in arrays.values())
    assert_close(out, situ_glu(*(a @ b + bias).chunk(2, -1)), bfloat16)


@with_pytorch
def test_an_out_that_is_not_aligned():
    a, b = draw(bfloat16, a=(20, 40), b=(40, 24)).values()
    out = a.new_zeros(20 * 24 + 1)[1:].view(20, 24)
    assert torch.equal(treadle.matmul(a, b, out=out), treadle.matmul(a, b))


@on_cpu
@pytest.mark.parametrize("mode", [torch.no_grad, partial(torch.device, "meta")])
@pytest.mark.parametrize(
    ("a", "b", "options", "dtype"),
    [
        (torch.int8, torch.uint8, {}, torch.int32),
        (torch.int8, torch.int8, {"activation": "relu"}, float32),
        (torch.int8, float16, {}, float16),
        (bfloat16, FLOAT8[0], {}, bfloat16),
        (*FLOAT8, {}, float32),
        (bfloat16, bfloat16, {"dtype": float32}, float32),
        (float32, float32, {"dtype": "float8_e4m3fn"}, FLOAT8[0]),
    ],
    ids=str,
)
def test_the_type_of_the_result(mode, a, b, options, dtype):
    with mode():
        out = treadle.matmul(torch.ones(3, 8, dtype=a), torch.ones(8, 5, dtype=b), **options)
    assert (out.dtype, out.shape) == (dtype, (3, 5))
    assert out.is_meta or (out.float() == 8).all()


@with_pytorch
def test_autocast_takes_float32_to_its_own_type():
    arrays = draw(float32, x=(9, 32), w1=(32, 48), w2=(24, 16), bias1=(48,))
    call = torch.autocast(device.NAME, bfloat16)(treadle.gated_mlp)
    check(call, plain_mlp, arrays, bfloat16)


@with_pytorch
def test_a_frozen_weight_of_8_bits_and_a_wider_result():
    a, b = draw(bfloat16, a=(9, 32), b=(32, 16)).values()
    treadle.matmul(a.requires_grad_(), b.to(FLOAT8[0]), dtype=float32).sum().backward()
    assert torch.equal(a.grad, b.sum(1).expand(9, 32))


@with_pytorch
@pytest.mark.timeout(300, method="thread")
def test_compiles_whole_with_dynamic_shapes():
    call = torch.compile(treadle.gated_mlp, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (5, 9):
        check(call, plain_mlp, draw(WIDEST, x=(2, rows, 32), w1=(32, 48), w2=(24, 16), bias1=(48,)))
    a, b, out = draw(WIDEST, a=(5, 8), b=(8, 16), out=(5, 16)).values()
    torch.compile(treadle.matmul, fullgraph=True, backend="aot_eager")(a, b, out=out)
    assert torch.equal(out, a @ b)
    torch.compiler.reset()


@on_cpu
def test_the_operator_passes_pytorchs_checks():
    a, b = (x.requires_grad_() for x in draw(float64, a=(2, 3, 4), b=(4, 6)).values())
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    arguments = (a, b, None, "swiglu", [0.0], True, False, None, True)
    torch.library.opcheck(torch.ops.treadle.matmul.default, arguments, test_utils=checks)
    assert torch.autograd.gradgradcheck(treadle.matmul, (a, b), fast_mode=True)
    out = treadle.matmul(a, b, activation="gelu")
    (gradient,) = torch.autograd.grad(out.sum(), a, create_graph=True)
    with pytest.raises(treadle.UnsupportedError, match="no second derivative"):
        gradient.sum().backward()


@on_cpu
def test_numpy():
    a, b = np.arange(12.0).reshape(3, 4)[::-1], np.arange(8.0).reshape(2, 4).T
    out = treadle.matmul(a, b, dtype=np.float32)
    assert out.dtype == np.float32 and (out == a @ b).all()
    assert treadle.matmul(a[0], a[1]) == a[0] @ a[1]


@on_cpu
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"b": torch.ones(7, 4)}, "columns of a must be as many"),
        ({"b": torch.ones(3, 8, 4)}, "equal or 1"),
        ({"b": torch.ones(())}, "at least one dim"),
        ({"b": torch.ones(8, 4, dtype=float16)}, "alike unless"),
        ({"b": torch.ones(8, 4, dtype=torch.int32)}, "has type int32"),
        ({"b": None}, "b is a NoneType"),
        ({"bias": torch.ones(5)}, "bias has shape"),
        ({"bias": torch.ones(1, 1, 1, 4)}, "bias has shape"),
        ({"activation": "swiglu"}, "activation is 'swiglu'"),
        ({"dtype": torch.complex64}, "dtype is 'complex64'"),
        ({"out": torch.ones(3, 4)}, "out has shape|out is given"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_arguments_are_named(arguments, message, requires_grad):
    usual = {"a": torch.ones(2, 3, 8, requires_grad=requires_grad), "b": torch.ones(8, 4)}
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        treadle.matmul(**usual | arguments)


@on_cpu
def test_out_may_not_be_an_operand():
    a = torch.ones(4, 4)
    with pytest.raises(treadle.InvalidArgumentError, match="overlaps"):
        treadle.matmul(a, a, out=a)


@on_cpu
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"w1": torch.ones(8, 7)}, "even number of columns.*x, w1 and bias1"),
        ({"w2": torch.ones(6, 8)}, "as many as.*w2 and bias2"),
        ({"constants": {"limit": 1}}, r"those of swiglu are \[\]"),
        ({"activation": "situ_glu", "constants": {"up_limit": 0}}, "a positive number"),
        ({"activation": "clamped_swiglu", "constants": {"alpha": math.nan}}, "a finite number"),
        ({"activation": "relu", "interleaved": True}, "interleaved is True"),
        ({"activation": None}, "activation is None"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_arguments_of_the_mlp_are_named(arguments, message):
    usual = {"x": torch.ones(2, 8), "w1": torch.ones(8, 6), "w2": torch.ones(3, 8)}
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        treadle.gated_mlp(**usual | arguments)
