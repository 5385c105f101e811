"""Every pointwise operation, reduction and type, against float64."""

import math

import pytest
import torch
from torch import Tensor

from harness import device, fusion
from harness.fusion import Fusion

pytestmark = pytest.mark.usefixtures("_seeded")

TYPES = [
    torch.float64, torch.float32, torch.float16, torch.bfloat16, *fusion.FLOAT8,
    torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool,
]  # fmt: skip
COMPUTED = device.sample([torch.float32, torch.float64], emulator=[torch.float32])
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, 30.0, -30.0]
NOT_FINITE = [math.inf, -math.inf, math.nan]


@pytest.fixture
def _seeded() -> None:
    torch.manual_seed(0)


def numbers(dtype: torch.dtype, edges: list[float]) -> Tensor:
    return torch.cat([torch.tensor(edges), 3 * torch.randn(200)]).to(dtype)


@pytest.mark.parametrize("dtype", COMPUTED)
def test_functions_of_one_argument(dtype: torch.dtype) -> None:
    f = Fusion()
    x = f.input(numbers(dtype, EDGES + NOT_FINITE))
    for name in fusion.UNARY:
        f.output(f.call(name, x))
    f.check()


@pytest.mark.parametrize("dtype", COMPUTED)
def test_activations(dtype: torch.dtype) -> None:
    f = Fusion()
    x = f.input(numbers(dtype, [*EDGES, 100.0, -100.0, 1e4, -1e4, math.nan]))
    for name in fusion.ACTIVATIONS:
        f.output(f.call(name, x))
    assert len(f.check().engines()) == 1


@pytest.mark.parametrize("dtype", COMPUTED)
def test_gradients_of_activations(dtype: torch.dtype) -> None:
    f = Fusion()
    x = f.input(numbers(dtype, [*EDGES, 100.0, -100.0, 1e4, -1e4]))
    gradient = f.input(torch.rand(x.wanted.shape, dtype=dtype))
    for name in fusion.BACKWARD:
        f.output(f.call(name, gradient, x))
    f.check()


def test_options_of_activations() -> None:
    f = Fusion()
    x, gradient = f.input(3 * torch.randn(200)), f.input(torch.rand(200))
    for name, options in [
        ("relu", {"negative_slope": 0.25, "lower_clip": -1.0, "upper_clip": 2.0}),
        ("elu", {"alpha": 0.5}),
        ("softplus", {"beta": 2.0}),
        ("swish", {"beta": 1.5}),
    ]:
        f.output(f.call(name, x, **options))
        f.output(f.call(f"{name}_backward", gradient, x, **options))
    f.check()


@pytest.mark.parametrize("dtype", COMPUTED)
def test_functions_of_two_arguments(dtype: torch.dtype) -> None:
    f = Fusion()
    values = numbers(dtype, EDGES + NOT_FINITE)[:24]
    a, b = f.input(values[:, None]), f.input(values)
    for name in fusion.BINARY:
        f.output(f.call(name, a, b))
    f.output(f.call("select", a, b, f.input(torch.randint(-1, 2, (24, 24)))))
    f.check()


@pytest.mark.parametrize("dtype", device.sample([torch.int32, torch.int64], emulator=[torch.int64]))
def test_integers_are_exact(dtype: torch.dtype) -> None:
    f = Fusion()
    limit = torch.iinfo(dtype).max // 200
    a = f.input(torch.randint(-limit, limit, (40, 1), dtype=dtype))
    b = f.input(torch.tensor([-100, -7, -1, 1, 3, 64], dtype=dtype))
    for name in ("add_square", "sub", "mul", "div", "mod", "max", "less"):
        assert not f.output(f.call(name, a, b)).is_floating_point()
    f.output(f.call("abs", f.call("min", a, b)))
    f.check()


def test_integer_division_never_traps() -> None:
    f = Fusion()
    a = f.input(torch.tensor([5, -(2**31)], dtype=torch.int32))
    b = f.input(torch.tensor([0, -1], dtype=torch.int32))
    results = [
        f.output(fusion.Value(f.graph.pointwise(name, [a.handle, b.handle], None, {}), a.wanted))
        for name in ("div", "mod")
    ]
    f.run()
    assert [x.tolist() for x in results] == [[0, -(2**31)], [0, 0]]


@pytest.mark.parametrize("stored", [True, False])
def test_rounding_to_each_type(stored: bool) -> None:
    f = Fusion()
    ties = [1 + 2.0**-bits for bits in (3, 4, 8, 11)]
    edges = [*EDGES, *ties, 1e-7, 0.003, 127.9, 255.5, -128.5, 460.0, 7e4, 3e9, -3e9]
    x = f.input(numbers(torch.float32, edges + NOT_FINITE))
    for dtype in TYPES[:6] + TYPES[7:]:
        y = f.call("identity", x, dtype=dtype)
        f.output(y if stored else f.call("identity", y, dtype=torch.float64))
    f.check(exact=True)


@pytest.mark.parametrize(
    "dtype", [x for x in TYPES if x.itemsize == 1 or device.NAME != "emulator"]
)
def test_every_bit_pattern_is_read(dtype: torch.dtype) -> None:
    f = Fusion()
    every = torch.arange(2 ** min(8 * dtype.itemsize, 16))
    if dtype.is_floating_point and dtype.itemsize <= 2:
        values = every.to(torch.int16 if dtype.itemsize == 2 else torch.int8).view(dtype)
    else:
        values = every.to(dtype)
    x = f.input(values)
    f.output(f.call("identity", x, dtype=dtype if dtype.itemsize == 1 else torch.float64))
    f.output(f.call("less", x, f.constant(1.5)))
    f.check(exact=True)


def test_constants_host_scalars_and_indices() -> None:
    f = Fusion()
    x = f.input(torch.randint(-8, 8, (3, 5, 8)).half())
    for dtype in (torch.float32, torch.bfloat16, torch.float64, torch.int8, torch.int64):
        f.output(f.call("mul", x, f.host_scalar(torch.tensor(-3, dtype=dtype))))
    causal = f.call("greater_equal", f.index(x, 1), f.index(x, -1, torch.int64))
    f.output(f.call("select", x, f.constant(-math.inf), causal))
    f.output(f.call("add", f.index(x, 0), f.constant(0.1, torch.bfloat16)))
    assert len(f.check(exact=True).engines()) == 1


def test_a_region_needs_no_input() -> None:
    f = Fusion()
    f.output(f.call("add", f.constant(1), f.constant(2)))
    f.check(exact=True)


@pytest.mark.parametrize("axes", [[1], [0]])
@pytest.mark.parametrize(
    "dtype", device.sample([torch.float32, torch.float64, torch.int32], emulator=[torch.float32])
)
def test_reductions(dtype: torch.dtype, axes: list[int]) -> None:
    f = Fusion()
    values = torch.randint(-2, 3, (12, 20)).to(dtype)
    if dtype.is_floating_point:
        values[3, 4], values[5, 6] = math.nan, -math.inf
    x = f.input(values)
    for name in fusion.REDUCTIONS:
        f.output(f.reduce(name, x, axes))
    f.check()


def test_reductions_of_nothing() -> None:
    f = Fusion()
    x = f.input(torch.empty(3, 0))
    for name in ("sum", "product", "min", "max", "abs_max", "mean"):
        f.output(f.reduce(name, x, [1]))
    f.check(exact=True)


def test_totals_are_wider_than_the_elements() -> None:
    f = Fusion()
    f.output(f.reduce("mean", f.input(torch.full((4096,), 300.0).half()), [0], torch.float16))
    f.output(f.reduce("sum", f.input(torch.full((4096,), 2**30, dtype=torch.int32)), [0]))
    f.check(exact=True)
