"""treadle.layer_norm and treadle.rms_norm."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import bfloat16, float16, float32, float64

import treadle
from harness import device, emulator, memory
from harness.fusion import ENGINE
from harness.norm import assert_close
from treadle import _core

FUNCTIONS = [treadle.layer_norm, treadle.rms_norm]
with_pytorch = pytest.mark.devices("cpu", "cuda")


def draw(shape, dtype, names=("x", "weight", "bias"), seed=0, **other_types):
    generator = torch.Generator().manual_seed(seed)
    arrays = {}
    for name in names:
        values = torch.randn(
            shape if name in ("x", "residual") else shape[-1:], generator=generator
        )
        arrays[name] = memory.placed(values.to(other_types.get(name, dtype)))
    return arrays


def reference(function, x, weight=1, bias=0, residual=None, eps=1e-5, total_type=float64):
    """Takes float64. The sum with the residual is rounded, but not its gradient."""
    if residual is not None:
        x = x + residual
        x = x + (x.to(total_type).double() - x).detach()
    unit = (F.layer_norm if function is treadle.layer_norm else F.rms_norm)(
        x, x.shape[-1:], eps=eps
    )
    return unit * weight + bias, x


def check(function, arrays, eps=1e-5, call=None, frozen=()):
    """Compares the results and the gradients, for which the loss uses every result."""
    wide = {name: x.cpu().double().requires_grad_() for name, x in arrays.items()}
    leaves = {name: x.detach().requires_grad_(name not in frozen) for name, x in arrays.items()}
    found = (call or function)(**leaves, eps=eps)
    found = found if "residual" in arrays else (found,)
    assert treadle.last_engine() == ENGINE
    assert found[0].dtype == arrays["x"].dtype and found[0].is_contiguous()
    wanted = reference(function, **wide, eps=eps, total_type=found[-1].dtype)[: len(found)]
    for ours, theirs in zip(found, wanted, strict=True):
        assert_close(ours, theirs.detach(), bits=8)

    seeds = [draw(x.shape, x.dtype, ["x"], seed=i + 1)["x"] for i, x in enumerate(found)]
    torch.autograd.backward(found, seeds)
    torch.autograd.backward(wanted, [x.cpu().double() for x in seeds])
    for name, leaf in leaves.items():
        if name in frozen:
            assert leaf.grad is None
        else:
            assert_close(leaf.grad, wide[name].grad, bits=16, message=name)


@with_pytorch
@pytest.mark.parametrize("dtype", [bfloat16, float16, float32, float64], ids=str)
@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(
    "names", [("x",), ("x", "weight"), ("x", "bias"), ("x", "weight", "bias", "residual")], ids=str
)
def test_results_and_gradients(function, dtype, names):
    check(function, draw((3, 7, 328), dtype, names))


@with_pytorch
@pytest.mark.parametrize("frozen", [("x", "residual"), ("weight",), ("x", "bias")], ids=str)
def test_mixed_types_and_frozen_inputs(frozen):
    names = ("x", "weight", "bias", "residual")
    arrays = draw((33, 96), bfloat16, names, weight=float32, residual=float32)
    check(treadle.layer_norm, arrays, frozen=frozen)


@with_pytorch
@pytest.mark.parametrize("function", FUNCTIONS)
def test_views_broadcast_weights_and_no_rows(function):
    arrays = draw((4, 6, 65), float32)
    check(function, {name: x[..., 1:] for name, x in arrays.items()})
    check(function, {"x": arrays["x"].transpose(1, 2)})
    check(function, {"x": arrays["x"], "weight": arrays["x"][:, :1], "bias": arrays["bias"]})
    check(function, arrays | {"x": arrays["x"][0, 0]})
    check(function, arrays | {"x": arrays["x"][:0]})


@with_pytorch
def test_a_loss_of_one_result_alone():
    x, residual = (t.requires_grad_() for t in draw((5, 16), float64, ["x", "residual"]).values())
    for which in (0, 1):
        torch.autograd.gradcheck(
            lambda x, r, which=which: treadle.rms_norm(x, residual=r)[which].sum(), (x, residual)
        )


@with_pytorch
def test_h48_plans_are_not_mixed_up():
    for function in FUNCTIONS:
        check(function, draw((64, 768), bfloat16))
    check(treadle.rms_norm, draw((64, 768), bfloat16), eps=0.5)
    check(treadle.rms_norm, draw((64, 768), bfloat16, weight=float32), eps=0.5)
    check(treadle.rms_norm, draw((8, 768), bfloat16))
    check(treadle.rms_norm, draw((2**20, 8) if device.NAME == "cuda" else (2**12, 8), bfloat16))


@pytest.mark.devices("emulator", "cuda")
def test_h52_the_count_of_rows_is_not_compiled_in():
    def run(rows):
        arrays = draw((rows, 64), bfloat16) | {"out": memory.poisoned((rows, 64), bfloat16)}
        with emulator.on_device(arrays) if device.NAME == "emulator" else torch.no_grad() as on:
            *inputs, out = (on or arrays).values()
            _core.norm(*inputs, None, 1e-5, True, (out, None, None, None), None)
        wide = [x.cpu().double() for x in arrays.values()]
        assert_close(arrays["out"], reference(treadle.layer_norm, *wide[:3])[0], bits=8)

    run(2)
    before = treadle.kernel_counts()
    for rows in (3, 64, 65, 300):
        run(rows)
    assert treadle.kernel_counts() == before


@with_pytorch
@pytest.mark.timeout(300, method="thread")
def test_compiles_whole_with_dynamic_shapes():
    call = torch.compile(treadle.layer_norm, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (5, 9):
        arrays = draw((rows, 64), float32, ("x", "weight", "bias", "residual"))
        check(treadle.layer_norm, arrays, call=call)
    torch.compiler.reset()


@with_pytorch
@pytest.mark.timeout(300, method="thread")
def test_the_operator_passes_pytorchs_checks():
    x, weight = (t.requires_grad_() for t in draw((5, 16), float32, ["x", "weight"]).values())
    out = treadle.rms_norm(x, weight)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(
        torch.ops.treadle.norm.default, (x, weight, None, None, 1e-5, False), test_utils=checks
    )
    (gradient,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
    with pytest.raises(treadle.UnsupportedError, match="no second derivative"):
        gradient.sum().backward()


@pytest.mark.devices("cpu")
def test_numpy():
    x = np.random.default_rng(0).normal(size=(5, 40))[::-1]
    out = treadle.rms_norm(x, eps=0)
    np.testing.assert_allclose(out, x / np.sqrt((x * x).mean(1, keepdims=True)), rtol=1e-14)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": torch.ones(7)}, r"weight.* has dims \(7\), which do not broadcast"),
        ({"bias": torch.ones(8, dtype=torch.int32)}, "bias has type int32"),
        ({"residual": torch.ones(8)}, r"residual has shape \(8,?\)"),
        ({"eps": -1.0}, "eps is -1.0"),
        ({"eps": None}, "eps is None"),
        ({"weight": "ones"}, "weight"),
        ({"x": torch.tensor(1.0)}, "x has no dims"),
    ],
)
def test_bad_input(arguments, message, requires_grad):
    arguments = {"x": torch.ones(4, 8)} | arguments
    arguments["x"] = arguments["x"].detach().requires_grad_(requires_grad)
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        treadle.layer_norm(**arguments)
