"""treadle.conv, max_pool and avg_pool."""

import math
import random
from collections.abc import Callable

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

import treadle
from harness import device, emulator
from harness.device import sample

on_tensors = pytest.mark.devices("cuda", "cpu")


def drawn(*shape: int, dtype: torch.dtype = torch.float64, last: bool = True) -> Tensor:
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    if last and len(shape) > 2:
        values = values.movedim(1, -1).contiguous().movedim(-1, 1)
    return values.to(device.MEMORY, dtype).requires_grad_()


def compare(own: Callable[..., Tensor], stock: Callable[..., Tensor], *arrays: Tensor) -> Tensor:
    """Results and gradients, against those in float64."""
    wide = [x.detach().double().cpu().requires_grad_() for x in arrays]
    found, wanted = own(*arrays), stock(*wide)
    grad = drawn(*found.shape, dtype=found.dtype).detach()
    pairs = zip(
        (found, *torch.autograd.grad(found, arrays, grad)),
        (wanted, *torch.autograd.grad(wanted, wide, grad.double().cpu())),
        strict=True,
    )
    for x, y in pairs:
        largest = y.detach().nan_to_num(0, 0, 0).abs().max().item()
        step = torch.finfo(x.dtype).eps * (2 if x.itemsize == 2 else 64)
        torch.testing.assert_close(x.double().cpu(), y, rtol=0, atol=step * largest, equal_nan=True)
    return found


def block(activation: str | None) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    def own(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        options = {"stride": (2, 1), "padding": (1, (2, 0)), "activation": activation}
        return treadle.conv(x, weight, bias, residual=residual, **options)

    def stock(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        y = F.conv2d(F.pad(x, (2, 0, 1, 1)), weight, bias, (2, 1), groups=2) + residual
        return getattr(F, activation)(y) if activation else y

    return own, stock


def block_arrays(dtype: torch.dtype, last: bool = True) -> list[Tensor]:
    shapes = [(2, 16, 9, 6), (24, 8, 3, 3), (24,), (2, 24, 5, 6)]
    return [drawn(*shape, dtype=dtype, last=last) for shape in shapes]


@on_tensors
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize(("dtype", "last"), [(torch.float16, True), (torch.float64, False)])
def test_conv_and_its_gradients(activation: str | None, dtype: torch.dtype, last: bool) -> None:
    y = compare(*block(activation), *block_arrays(dtype, last))
    assert y.is_contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)
    assert y.dtype == dtype


@on_tensors
def test_compiled_with_pooling() -> None:
    own, stock = block("gelu")
    compiled = torch.compile(
        lambda *x: treadle.max_pool(own(*x), 2), fullgraph=True, backend="aot_eager", dynamic=True
    )
    compare(compiled, lambda *x: F.max_pool2d(stock(*x), 2), *block_arrays(torch.float64))


@on_tensors
def test_autocast_and_second_derivative() -> None:
    x, weight = drawn(1, 8, 9, dtype=torch.float32), drawn(8, 8, 3, dtype=torch.float32)
    with torch.autocast(device.MEMORY.type, torch.bfloat16):
        y = treadle.conv(x, weight)
    assert y.dtype == torch.bfloat16
    (grad,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    with pytest.raises(treadle.UnsupportedError, match="second derivative"):
        grad.sum().backward()


@pytest.mark.devices("cpu")
def test_numpy_integers() -> None:
    x, weight = np.arange(5, dtype=np.int8).reshape(1, 1, 5), np.array([[[100, 1]]], np.int8)
    y = treadle.conv(x, weight)
    assert (y.dtype, y.tolist()) == (np.int32, [[[1, 102, 203, 304]]])


@on_tensors
@pytest.mark.parametrize("seed", sample(range(24), emulator=[], cpu=range(18)))
def test_random_pooling(seed: int) -> None:
    draw, rank = random.Random(seed), seed % 3 + 1
    size = [draw.randint(1, 4) for _ in range(rank)]
    steps = {"stride": [draw.randint(1, 3) for _ in size]}
    steps["padding"] = [draw.randint(0, n // 2) for n in size]
    shape = [2, draw.choice([1, 3, 8, 40]), *(n + draw.randrange(3, 8) for n in size)]
    dtype = draw.choice([torch.bfloat16, torch.float32, torch.float64])
    x = drawn(*shape, dtype=dtype, last=draw.random() < 0.6)
    counts = seed // 3 % 3 == 1
    name = "max_pool" if seed // 3 % 3 == 0 else "avg_pool"
    own, stock = ({"count_padding": counts}, {"count_include_pad": counts})
    if name == "max_pool":
        own = stock = {"dilation": [draw.randint(1, 2) for _ in size]}
    compare(
        lambda x: getattr(treadle, name)(x, size, **steps, **own),
        lambda x: getattr(F, f"{name}{rank}d")(x, size, **steps, **stock),
        x,
    )


def test_maxima_of_nan_ties_and_padding() -> None:
    row = torch.tensor([1, math.nan, 3, 3, -math.inf, -math.inf], device=device.MEMORY)
    x = row.view(1, 6, 1).repeat(1, 1, 4).movedim(-1, 1)
    window = [[2], [1], [0], [2], [2]]
    with emulator.Registry() as registry:

        def pool(grad: Tensor | None) -> Tensor:
            if device.NAME != "emulator":
                return treadle._core.pool(x, grad, window, 0, None, None)
            arrays = [None if t is None else emulator.DeviceArray(t, registry) for t in (x, grad)]
            return emulator.to_host(treadle._core.pool(*arrays, window, 0, None, None))

        wanted = torch.tensor([math.nan, 3, -math.inf, -math.inf]).expand(1, 4, 4)
        torch.testing.assert_close(pool(None).cpu(), wanted, equal_nan=True)
        assert pool(x.new_ones(1, 4, 4))[0].tolist() == [[0, 1, 1, 0, 1, 0]] * 4


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("records", [False, True])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride": 0}, "at least 1"),
        ({"stride": 1.5}, "must be an integer"),
        ({"dilation": (1, 1, 1)}, "for each"),
        ({"padding": "same"}, "pair"),
        ({"activation": "swiglu"}, "must be one of"),
        ({"bias": torch.zeros(3)}, "bias has shape"),
        ({"residual": torch.zeros(1, 4, 5, 5)}, "residual has shape"),
        ({"weight": torch.zeros(4, 2, 3)}, "as many dims"),
        ({"weight": torch.zeros(4, 2, 3, 3).half()}, "must be alike"),
        ({"weight": None}, "weight is"),
    ],
)
def test_bad_arguments(options: dict, message: str, records: bool) -> None:
    x = torch.zeros(1, 2, 5, 5, requires_grad=records)
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        treadle.conv(x, **{"weight": torch.zeros(4, 2, 3, 3)} | options)
