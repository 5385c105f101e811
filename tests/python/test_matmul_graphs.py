"""Random graphs around matmuls. Every value is a small integer, so results are exact."""

import math
import random
from collections.abc import Sequence

import pytest
import torch

from harness import device
from harness.device import sample
from harness.fusion import Fusion, Value

BF16 = torch.bfloat16


class Drawer:
    def __init__(self, seed: int) -> None:
        torch.manual_seed(seed)
        self.random, self.f = random.Random(seed), Fusion()

    def size(self) -> int:
        return 0 if self.random.random() < 0.02 else self.random.choice([1, 2, 3, 4, 6, 8, 8, 16])

    def order(self, rank: int) -> list[int]:
        return self.random.sample(range(rank), rank)

    def layout(self, rank: int) -> dict:
        order = self.order(rank) if self.random.random() < 0.3 else None
        return {"order": order, "gaps": self.random.random() < 0.2}

    def tensor(self, shape: Sequence[int]) -> Value:
        """An input, or a view or a function of one."""
        f, draw, rank = self.f, self.random, len(shape)
        kind = draw.choice(["plain"] * 5 + ["expanded", "transposed", "sliced", "reshaped", "made"])
        if math.prod(shape) == 1 and draw.random() < 0.5:
            return f.reshape(f.constant(2, BF16), shape)
        if kind == "expanded":
            least = [draw.choice([1, size]) for size in shape]
            return f.placed(torch.randint(-2, 3, least).to(device.MEMORY, BF16).expand(shape))
        if kind == "transposed":
            order = self.order(rank)
            return f.transpose(self.tensor([shape[order.index(i)] for i in range(rank)]), order)
        if kind == "sliced" and rank:
            axis, step, first = (
                draw.randrange(rank),
                draw.choice([1, 2, -1]),
                draw.choice([0, 1, 8]),
            )
            larger = [first + x * abs(step) if i == axis else x for i, x in enumerate(shape)]
            taken = slice(first, None, step) if step > 0 else slice(-1 - first, None, -1)
            return f.slice(self.tensor(larger), *[slice(None)] * axis, taken)
        if kind == "reshaped":
            return f.reshape(self.tensor(shape[::-1]), shape)
        if kind == "made":
            return f.call("neg", self.tensor(shape), dtype=BF16)
        return f.input(torch.randint(-2, 3, tuple(shape)).to(BF16), **self.layout(rank))

    def operand(self, x: Value) -> Value:
        f = self.f
        if f.dtype(x) == BF16 and not (x.wanted.abs() > 64).any():
            return x
        return f.call("mod", x, f.constant(4), dtype=BF16)

    def product(self, a: Value) -> Value:
        *batch, _, depth = a.wanted.shape
        own = [self.random.choice([1, size if size != 1 else 2]) for size in batch]
        b = self.tensor([*own[self.random.randint(0, len(own)) :], depth, self.size()])
        return self.f.matmul(a, b, self.random.choice([None, None, BF16]))

    def columns(self, x: Value, count: int) -> Value:
        total = x.wanted.shape[-1]
        step = self.random.choice([s for s in (1, 1, 2, 3) if s == 1 or (count - 1) * s < total])
        span = max((count - 1) * step + 1, 0)
        first = self.random.choice([0, total - span, self.random.randint(0, total - span)])
        return self.f.slice(
            x, *[slice(None)] * (x.wanted.ndim - 1), slice(first, first + span, step)
        )

    def follow(self, x: Value) -> Value:
        f, draw, shape = self.f, self.random, list(x.wanted.shape)
        rank = len(shape)
        match draw.randrange(12):
            case 0 | 1:
                other = [draw.choice([1, size if size != 1 else 3]) for size in shape]
                return f.call("add", x, self.tensor(other[draw.randint(0, rank) :]))
            case 2 | 3:
                count = shape[-1] // draw.choice([1, 2, 2, 2, 3])
                result = self.columns(x, count)
                for _ in range(draw.choice([0, 1, 1, 2])):
                    result = f.call("sub", f.call("relu", result), self.columns(x, count))
                return result
            case 4:
                return f.transpose(x, self.order(rank))
            case 5:
                return f.reshape(x, draw.choice([shape[::-1], [math.prod(shape[:-1]), shape[-1]]]))
            case 6:
                choices = [slice(None)] * 3 + [slice(None, None, -1), slice(1, None), slice(1)]
                return f.slice(x, *(draw.choice(choices) for _ in shape))
            case 7:
                return f.call("sub", x, f.reduce("sum", x, [draw.randrange(rank)]))
            case 8:
                return f.concatenate([x, f.call("neg", x, dtype=f.dtype(x))], draw.randrange(rank))
            case 9:
                a = self.operand(x)
                return f.matmul(a, f.transpose(a, [*range(rank - 2), rank - 1, rank - 2]))
            case 10:
                return f.call("add", self.product(self.operand(x)), f.reduce("sum", x, [rank - 1]))
            case _:
                return f.call("add", x, f.index(x, draw.randrange(rank)))

    def graph(self) -> Fusion:
        draw = self.random
        batch = [draw.randint(1, 2) for _ in range(draw.choice([0, 0, 1, 1, 2, 5]))]
        x = self.product(self.tensor([*batch, self.size(), self.size()]))
        for _ in range(draw.randint(0, 4)):
            if draw.random() < 0.3:
                self.f.output(x, **self.layout(x.wanted.ndim))
            if draw.random() < 0.2:
                self.f.output(self.follow(x))
            x = self.follow(x)
        self.f.output(x, **self.layout(x.wanted.ndim))
        return self.f


@pytest.mark.parametrize("seed", sample(range(40), emulator=[3, 7], cpu=range(400)))
def test_random_graphs(seed: int) -> None:
    assert device.ENGINE in Drawer(seed).graph().check(exact=True).engines()
