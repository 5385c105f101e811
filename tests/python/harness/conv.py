"""Convolutions of small integers, whose sums are exact, beside PyTorch's in float64."""

import dataclasses
import random
from collections.abc import Callable

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from harness import device
from harness.fusion import Fusion, Value, name_of, rounded

PASSES = ("forward", "data", "weight")
Ints = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Layer:
    """An empty tuple means steps of 1, or no padding."""

    images: int
    channels: int
    filters: int
    size: Ints
    taps: Ints
    stride: Ints = ()
    dilation: Ints = ()
    before: Ints = ()
    after: Ints = ()
    groups: int = 1
    flip: bool = False

    def __str__(self) -> str:
        return "-".join(str(x).replace(" ", "") for x in dataclasses.astuple(self))

    @property
    def shapes(self) -> tuple[Ints, Ints]:
        filters = (self.filters, self.channels // self.groups, *self.taps)
        return (self.images, self.channels, *self.size), filters

    def apply(self, x: Tensor, weight: Tensor) -> Tensor:
        rank = len(self.size)
        sides = zip(self.before or [0] * rank, self.after or [0] * rank, strict=True)
        x = F.pad(x, [n for pair in reversed(list(sides)) for n in pair])
        weight = weight.flip(list(range(2, 2 + rank))) if self.flip else weight
        convolve = getattr(F, f"conv{rank}d")
        return convolve(x, weight, None, self.stride or 1, 0, self.dilation or 1, self.groups)


def random_layer(seed: int, *, depthwise: bool = False) -> Layer:
    draw = random.Random(seed)
    rank = draw.choice([1, 2] if depthwise else [1, 2, 2, 3])

    def each(*choices: int) -> Ints:
        return tuple(draw.choice(choices) for _ in range(rank))

    groups = draw.choice([2, 3, 8, 20]) if depthwise else draw.choice([1, 1, 1, 2, 3])
    inner, outer = (1, 1) if depthwise else draw.choices([1, 3, 8, 20, 64, 72], k=2)
    taps, dilation = each(1, 2, 3, 3, 4), each(1, 1, 2, 3)
    before, after = each(0, 1, 2, 4), each(0, 1, 3)
    size = tuple(
        max((t - 1) * d + 1 - b - a, 1) + draw.randrange([40, 9, 4][rank - 1])
        for t, d, b, a in zip(taps, dilation, before, after, strict=True)
    )
    steps = (each(1, 1, 2, 3), dilation, before, after)
    counts = (draw.randint(1, 3), inner * groups, outer * groups)
    return Layer(*counts, size, taps, *steps, groups, draw.random() < 0.3)


def integers(f: Fusion, shape: Ints, dtype: torch.dtype, layout: str = "last") -> Value:
    """`layout` is where the channels are: "first", "last", or last with "gaps"."""
    generator = torch.Generator().manual_seed(sum(shape))
    values = torch.randint(0 if dtype == torch.uint8 else -2, 3, shape, generator=generator)
    return f.input(values.to(dtype), **laid_out(len(shape), layout))


def laid_out(rank: int, layout: str) -> dict[str, object]:
    order = None if layout == "first" else [0, *range(2, rank), 1]
    return {"order": order, "gaps": layout == "gaps"}


def convolution(
    layer: Layer,
    which: str,
    dtype: torch.dtype = torch.bfloat16,
    layout: str = "last",
    result: torch.dtype | None = None,
    allow_tf32: bool = False,
    other_dtype: torch.dtype | None = None,
    prologue: Callable[[Fusion, Value], Value] = lambda _, image: image,
) -> tuple[Fusion, Value]:
    f = Fusion()
    for engine in ("sm90", "sm80", "depthwise") if device.NAME != "cpu" else ():
        f.allow_engine(engine)
    zeros = [torch.zeros(x, dtype=torch.float64, requires_grad=True) for x in layer.shapes]
    if which == "forward":
        a = prologue(f, integers(f, layer.shapes[0], dtype, layout))
        b = integers(f, layer.shapes[1], other_dtype or dtype, layout)
        wanted = layer.apply(a.wanted.double(), b.wanted.double())
    else:
        own = PASSES.index(which) - 1
        a = integers(f, tuple(layer.apply(*zeros).shape), dtype, layout)
        b = integers(f, layer.shapes[1 - own], other_dtype or dtype, layout)
        a, b = (prologue(f, a), b) if which == "data" else (a, prologue(f, b))
        zeros[1 - own] = b.wanted
        wanted = torch.autograd.grad(layer.apply(*zeros), zeros[own], a.wanted)[0]
    window = (layer.stride, layer.dilation, layer.before, layer.after)
    options = (window, layer.flip, name_of(result), allow_tf32)
    handle = f.graph.conv(which, a.handle, b.handle, wanted.shape, *options)
    return f, Value(handle, rounded(wanted, result))


def check(
    layer: Layer,
    which: str,
    engine: str,
    dtype: torch.dtype = torch.bfloat16,
    layout: str = "last",
    **knobs: int,
) -> None:
    """The planner must choose `engine` itself, unless there are knobs."""
    f, y = convolution(layer, which, dtype, layout, dtype if dtype.itemsize == 2 else None)
    f.output(y, **laid_out(y.wanted.ndim, layout))
    engine = "cpu" if device.NAME == "cpu" else engine
    assert f.check(engine if knobs else "", exact=True, **knobs).engines() == [engine]
