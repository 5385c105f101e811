"""treadle.quantize, treadle.dequantize, and matmuls on what they make."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812

import treadle
from harness import device
from harness.quantization import (
    E2M1,
    E4M3,
    E8M0,
    MXFP4,
    WHOLE,
    Format,
    Stored,
    decoded,
    drawn_codes,
)

pytestmark = pytest.mark.devices("cpu", "cuda")

BF16, F16 = torch.bfloat16, torch.float16
CASES = [
    ("fp8", {}),
    ("fp8", {"block": (1, None), "dtype": torch.float8_e5m2}),
    ("fp8", {"block": (128, 128), "rule": "power_of_two", "amax_floor": 8.0}),
    ("mxfp8", {"block": (32, 1), "swizzled": True}),
    ("mxfp4", {"rule": "ocp", "swizzled": True}),
    ("nvfp4", {}),
]


@pytest.fixture(autouse=True)
def _seed() -> None:
    torch.manual_seed(0)


def randn(*shape: int, dtype: torch.dtype = BF16) -> torch.Tensor:
    return torch.randn(shape).to(device.MEMORY, dtype)


def stored(q: treadle.Quantized, **options: object) -> Stored:
    block = tuple(side or WHOLE for side in q.block)
    rule, floor = options.get("rule"), options.get("amax_floor", 0.0)
    form = Format(
        q.dtype, q.scale_dtype, block, rule, floor, q.swizzled, q.global_scale is not None
    )
    values = q.values.view(torch.uint8) if q.dtype == E2M1 else q.values
    scales = q.scales.mT if q.swizzled and form.is_tall else q.scales
    return Stored(form, values, scales, q.global_scale, q.shape, by_columns=False)


def meaning(q: treadle.Quantized) -> torch.Tensor:
    parts = stored(q)
    scales = parts.read_scales() * (1 if q.global_scale is None else q.global_scale.item())
    return parts.read_values() * parts.format.spread(scales, q.shape)


def assert_near(result: torch.Tensor, wanted: torch.Tensor) -> None:
    """Allows a few roundings to bfloat16, of terms as large as the typical result."""
    atol = 2**-6 * wanted.square().mean().sqrt().item()
    torch.testing.assert_close(result.cpu().double(), wanted, rtol=2**-7, atol=2 * atol)


@pytest.mark.parametrize(("name", "options"), CASES)
def test_quantize_and_back(name, options):
    x = randn(2, 200, 144).mT
    q = treadle.quantize(x, name, **options)
    assert treadle.last_engine() == device.NAME
    assert (q.shape, q.mT.shape) == (x.shape, x.mT.shape)
    assert q.values.is_contiguous()
    stored(q, **options).check(x.cpu())
    for one, wanted in [(q, meaning(q)), (q.mT, meaning(q).mT)]:
        torch.testing.assert_close(
            treadle.dequantize(one).cpu().double(), wanted, rtol=3e-7, atol=0
        )


def test_the_rotation_cancels_in_a_product():
    a, b = randn(32, 256, dtype=torch.float32), randn(48, 256, dtype=torch.float32)
    qa, qb = (treadle.quantize(x, "mxfp8", hadamard_signs=0xD7E8) for x in (a, b))
    assert (treadle.dequantize(qa) - a).norm() > a.norm()
    assert (treadle.matmul(qa, qb.T) - a @ b.T).norm() < 0.05 * (a @ b.T).norm()


def test_a_given_global_scale_is_kept():
    x, scale = randn(3, 8, 64), randn(3, 1, 1, dtype=torch.float32).abs() / 100
    q = treadle.quantize(x, "nvfp4", global_scale=scale)
    assert q.global_scale is scale
    assert (treadle.dequantize(q, BF16) - x).norm() < 0.15 * x.norm()


@pytest.mark.parametrize("name", [E2M1, "int4"])
def test_the_bytes_of_a_checkpoint(name):
    codes, exponents = (
        drawn_codes(name, (24, 64)),
        torch.randint(120, 130, (24, 2), dtype=torch.uint8),
    )
    pairs = (codes[:, ::2] | codes[:, 1::2] << 4).T.contiguous().T
    arrays = pairs.to(device.MEMORY), exponents.to(device.MEMORY)
    w = treadle.Quantized(*arrays, (1, 32), dtype=name, scale_dtype=E8M0)
    wanted = decoded(codes, name) * MXFP4.spread((exponents.double() - 127).exp2(), codes.shape)
    assert torch.equal(treadle.dequantize(w, BF16).cpu().double(), wanted)
    x = randn(64)
    assert_near(treadle.matmul(x, w.T), x.cpu().double() @ wanted.T)


@pytest.mark.devices("cpu")
def test_numpy_gets_bytes():
    x = np.random.default_rng(0).standard_normal((8, 64), np.float32)
    q = treadle.quantize(x, "nvfp4")
    assert (q.values.dtype, q.scales.dtype, q.shape) == (np.uint8, np.uint8, (8, 64))
    wanted = meaning(treadle.quantize(torch.from_numpy(x), "nvfp4")).numpy()
    np.testing.assert_allclose(treadle.dequantize(q), wanted, rtol=3e-7)
    np.testing.assert_allclose(treadle.matmul(x, q.T), x @ wanted.T, atol=1e-4)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("side", ["a", "b"])
def test_matmul_is_differentiable_in_the_other_operand(side, dtype):
    w, bias = treadle.quantize(randn(40, 96), "nvfp4"), randn(40, dtype=dtype).requires_grad_()
    x = randn(2, 40, 96, dtype=dtype).requires_grad_()
    twins = [one.detach().cpu().double().requires_grad_() for one in (x, bias)]
    if side == "a":
        result = treadle.matmul(w, x.mT, bias, activation="silu")
        wanted = F.silu(meaning(w) @ twins[0].mT + twins[1])
    else:
        result = treadle.matmul(x, w.T, bias, activation="silu")
        wanted = F.silu(twins[0] @ meaning(w).T + twins[1])
    assert result.dtype == dtype
    assert_near(result.detach(), wanted.detach())
    grad = randn(*result.shape, dtype=dtype)
    found = torch.autograd.grad(result, (x, bias), grad)
    for one, other in zip(
        found, torch.autograd.grad(wanted, twins, grad.cpu().double()), strict=True
    ):
        assert_near(one, other)


@pytest.mark.parametrize("interleaved", [False, True])
def test_gated_mlp(interleaved):
    x = treadle.quantize(randn(2, 10, 256), "fp8", block=(1, 128))
    w1, w2 = treadle.quantize(randn(192, 256) / 16, "mxfp4"), treadle.quantize(randn(64, 96), "fp8")
    result = treadle.gated_mlp(x, w1.T, w2.T, interleaved=interleaved)
    sums = meaning(x) @ meaning(w1).T
    gate, up = (sums[..., ::2], sums[..., 1::2]) if interleaved else sums.chunk(2, -1)
    assert result.dtype == BF16
    assert_near(result, (F.silu(gate) * up) @ meaning(w2).T)


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.devices("cuda"))]
)
def test_compile(backend):
    def model(x, w):
        q = treadle.quantize(x.detach(), "nvfp4", swizzled=True)
        both = treadle.matmul(q, w.T, dtype=BF16)
        return treadle.matmul(x, w.T, activation="gelu"), both, treadle.dequantize(q.mT, F16)

    w, compiled = (
        treadle.quantize(randn(32, 64), "mxfp4"),
        torch.compile(model, backend=backend, fullgraph=True),
    )
    for rows in (6, 130):
        x = randn(rows, 64).requires_grad_()
        results = [one(x, w) for one in (compiled, model)]
        assert all(map(torch.equal, *results))
        assert torch.equal(*(torch.autograd.grad(one[0].sum(), x)[0] for one in results))


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(("name", "options"), CASES)
def test_traced_results_have_the_real_layout(name, options):
    x = randn(2, 40, 160)
    real, traced = (treadle.quantize(one, name, **options) for one in (x, x.to("meta")))
    for part in ("values", "scales", "global_scale"):
        pair = getattr(real, part), getattr(traced, part)
        assert (
            len({one if one is None else (one.shape, one.stride(), one.dtype) for one in pair}) == 1
        )


def _made(**changes: object) -> treadle.Quantized:
    parts = {"values": torch.zeros(4, 64, dtype=torch.uint8), "scales": torch.ones(4, 2)}
    return treadle.Quantized(**parts | {"block": (1, 32), "dtype": E4M3} | changes)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: treadle.quantize(x, "fp6"), "format is 'fp6'"),
        (lambda x: treadle.quantize(x[0], "fp8"), "must have rows and columns"),
        (lambda x: treadle.quantize(x[:, :63], "mxfp4"), "even number of columns"),
        (lambda x: treadle.quantize(x.double(), "fp8"), "has type float64"),
        (lambda x: treadle.quantize(x, "fp8", block=32), "block is 32"),
        (lambda x: treadle.quantize(x, "fp8", block=(1, 48)), r"block is \(1, 48\)"),
        (lambda x: treadle.quantize(x, "mxfp4", dtype=E4M3), "that of mxfp4"),
        (lambda x: treadle.quantize(x, "mxfp8", rule="nearest"), "only powers of two"),
        (lambda x: treadle.quantize(x, "mxfp8", rule="up"), "rule is 'up'"),
        (lambda x: treadle.quantize(x, "fp8", global_scale=x[0, 0].float()), "global scale goes"),
        (lambda x: treadle.quantize(x, "nvfp4", global_scale=0.5), "global_scale is a float"),
        (lambda x: treadle.quantize(x, "fp8", hadamard_signs=2**16), "must be 16 bits"),
        (treadle.dequantize, "must be a treadle.Quantized"),
        (lambda _: treadle.dequantize(_made(), torch.int8), "dtype is torch.int8"),
        (lambda _: treadle.dequantize(_made(block=(1, 16))), r"need \(4, 4\)"),
        (lambda _: treadle.dequantize(_made(dtype="float16")), "only bytes can stand"),
        (lambda _: treadle.dequantize(_made(scales=None)), "scales is a NoneType"),
        (lambda _: treadle.dequantize(_made(scale_dtype=E8M0)), "scales has type float32"),
        (lambda x: treadle.matmul(x, _made(block=(1, 16)).T), r'"b\.scales"'),
        (lambda x: treadle.matmul(x, x.T, dtype=E2M1), f"dtype is '{E2M1}'"),
        (lambda x: treadle.quantize(x, "fp8", rule=""), "rule is ''"),
        (lambda x: treadle.matmul(x, _made()), r"b has \(4, 64\)"),
        (
            lambda x: treadle.matmul(x, treadle.quantize(x, "mxfp8").scales.T[:1].expand(64, 4)),
            E8M0,
        ),
        (lambda x: treadle.matmul(x[:, :32], treadle.quantize(x, "mxfp4").values.T), E2M1),
    ],
)
def test_refusals(call, message):
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        call(randn(4, 64))


@pytest.mark.devices("cpu")
def test_quantisation_has_no_derivative():
    x, learned = randn(4, 64), _made(scales=torch.ones(4, 2, requires_grad=True))
    for call in (
        lambda: treadle.quantize(x.clone().requires_grad_(), "fp8"),
        lambda: treadle.dequantize(learned),
        lambda: treadle.matmul(x, learned.T),
    ):
        with pytest.raises(treadle.UnsupportedError, match="has no derivative"):
            call()
