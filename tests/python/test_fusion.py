"""Layouts, views, and how graphs are split. Small integers keep most results exact."""

import itertools
import math
import random
from collections.abc import Sequence

import pytest
import torch
from torch import Tensor

import treadle
from harness import device, fusion
from harness.fusion import Fusion, Value

on_gpus = pytest.mark.devices("emulator", "cuda")
# Each compiles several kernels on a GPU.
SEEDS = range({"cpu": 120, "emulator": 3, "cuda": 60}[device.NAME])


def small(shape: Sequence[int], dtype: torch.dtype = torch.bfloat16) -> Tensor:
    generator = torch.Generator().manual_seed(math.prod(shape))
    return torch.randint(-4, 5, tuple(shape), generator=generator).to(dtype)


def bias_gelu_residual(shape: Sequence[int], *, shift: int = 0, name: str = "") -> Fusion:
    f = Fusion()
    torch.manual_seed(0)
    x, residual = (f.input(torch.randn(shape).bfloat16(), shift=shift, name=name) for _ in "xr")
    y = f.call("gelu", f.call("add", x, f.input(torch.randn(shape[-1]).bfloat16())))
    f.output(f.call("add", y, residual, dtype=torch.bfloat16), shift=shift)
    return f


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("shape", [(3, 24), (70, 264), (5, 7), (67, 131), (2000, 3)])
def test_bias_gelu_and_residual_are_one_step(shape: tuple[int, int], shift: int) -> None:
    plan = bias_gelu_residual(shape, shift=shift).check()
    assert plan.engines() == [fusion.ENGINE]
    assert "fuses add (0), gelu (1), add (2)" in plan.explain()


def test_broadcast_follows_the_axis_of_size_one() -> None:
    f = Fusion()
    a, b = f.input(torch.arange(6.0).view(1, 2, 3)), f.input(torch.tensor([[[100.0], [200.0]]]))
    result = f.output(f.call("add", a, b))
    f.run()
    assert result.flatten().tolist() == [100, 101, 102, 203, 204, 205]


@pytest.mark.parametrize("shape", [(2, 70, 131), (3, 64, 16), (2, 5, 40)])
def test_inputs_and_outputs_in_different_orders(shape: tuple[int, int, int]) -> None:
    f = Fusion()
    across = [f.input(small(shape, x), order=[0, 2, 1]) for x in (torch.int8, torch.float64)]
    y = f.call("add", f.call("mul", *across), f.input(small(shape[1:]), gaps=True))
    f.output(f.call("neg", y, dtype=torch.float16), order=[0, 2, 1])
    f.output(y, gaps=True)
    f.check(exact=True)


@pytest.mark.parametrize("seed", device.sample(range(40), emulator=[0]))
def test_transposes_at_any_alignment(seed: int) -> None:
    draw, f = random.Random(seed), Fusion()
    dtype = draw.choice([torch.int8, torch.bfloat16, torch.float32, torch.float64])
    sides = [step * draw.randint(16 // step, 200 // step) for step in draw.sample([1, 2, 8, 16], 2)]
    x = f.input(small([2, *sides], dtype), shift=int(seed % 5 == 4))
    y = f.call("add", f.transpose(x, [0, 2, 1]), f.input(small(sides[:1])), dtype=dtype)
    f.output(y, order=[0, 1, 2])
    f.check(exact=True, **({} if device.NAME == "cpu" else {"threads": draw.choice([64, 512])}))


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize(
    "shape", device.sample([(1, 8), (701, 24), (9, 1608), (1203, 7), (700, 9)], emulator=[(700, 9)])
)
@pytest.mark.parametrize("of_rows", [False, True])
def test_wide_parameters(of_rows: bool, shape: tuple[int, int], shift: int) -> None:
    f = Fusion()
    dims = (shape[0], 1) if of_rows else shape[1:]
    scale, bias = (f.input(small(dims, torch.float32) + i) for i in range(2))
    y = f.call("mul", f.input(small(shape), shift=shift), scale)
    f.output(f.call("add", y, bias, dtype=torch.bfloat16))
    f.check(exact=True)


def test_eight_axes_that_do_not_merge() -> None:
    f = Fusion()
    x = f.input(small([2, 3, 2, 2, 3, 2, 2, 8]), gaps=True)
    f.output(f.call("add", x, f.input(small([3, 1, 2, 1, 2, 1, 8]))))
    f.output(f.reduce("sum", x, [0, 2, 4, 6]))
    f.check(exact=True)


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("shape", [(300, 40), (5, 9000), (9001, 16), (37, 101), (3, 20001), (3, 8)])
def test_reductions_beside_a_stored_result(shape: tuple[int, int], axis: int, shift: int) -> None:
    f = Fusion()
    y = f.call("add", f.input(small(shape), shift=shift), f.input(small(shape[1:])))
    f.output(f.call("identity", y, dtype=torch.bfloat16))
    f.output(f.reduce("sum", y, [axis]))
    f.output(f.reduce("max", y, [axis], torch.float64))
    assert len(f.check(exact=True).engines()) == 1


def test_long_reductions_give_the_same_bits_every_time() -> None:
    f = Fusion()
    torch.manual_seed(0)
    total = f.output(f.reduce("norm2", f.input(torch.randn(300_000)), [0]))
    f.check()
    first = total.clone()
    f.check(**({"threads": 1} if device.NAME == "cpu" else {}))
    assert torch.equal(total, first)


def test_a_softmax_is_split_at_its_reductions() -> None:
    f = Fusion()
    torch.manual_seed(0)
    x = f.input(torch.randn(9, 40))
    weights = f.call("exp", f.call("sub", x, f.reduce("max", x, [1])))
    f.output(f.call("div", weights, f.reduce("sum", weights, [1])))
    assert len(f.check().engines()) == 3


def test_views_cost_no_step() -> None:
    f = Fusion()
    x = f.call("neg", f.input(small([6, 40])))
    halves = f.transpose(f.reshape(x, [6, 2, 20]), [1, 0, 2])
    flipped = f.slice(halves, slice(1, None), slice(None, None, -1), slice(-3, 2, -2))
    f.output(f.call("mul", flipped, f.slice(x, slice(None), slice(8))))
    assert len(f.check(exact=True).engines()) == 1


def test_a_graph_too_large_for_one_region_is_split() -> None:
    f = Fusion()
    total = f.input(small([8]))
    for i in range(40):
        total = f.call("add", total, f.input(small([8]) + i))
    f.output(total)
    assert len(f.check(exact=True).engines()) == 3


@pytest.mark.devices("cpu")
def test_the_longest_chain_runs_and_a_longer_one_is_refused() -> None:
    f = Fusion()
    x = one = f.input(torch.ones(3))
    for _ in range(2**15 - 1):
        x = f.call("add", x, one)
    with pytest.raises(treadle.InvalidArgumentError, match="32768 tensors, which is the most"):
        f.call("neg", x)
    f.output(x)
    f.check(exact=True)


@pytest.mark.devices("cpu")
def test_thousands_of_views_of_a_long_formula() -> None:
    f = Fusion()
    x = total = f.input(small([2000]))
    for _ in range(200):
        total = f.call("add", total, x)
    largest = f.constant(0)
    for start in range(1500):
        largest = f.call("max", f.slice(total, slice(start, start + 4)), largest)
    f.output(largest)
    f.check(exact=True)


class RandomGraph:
    """Exact operations on tensors of random types and layouts."""

    def __init__(self, seed: int) -> None:
        self.random, self.f = random.Random(seed), Fusion()
        sizes = [1, 2, 3, 4, 8, 17, 24] + [0] * (seed % 10 == 9)
        shape = self.random.choices(sizes, k=self.random.randint(0, 3))
        values = [self.input([*shape, self.random.choice([5, 16, 72])])]
        used = set()
        steps = [self.binary, self.binary, self.reshape, self.slice, self.transpose]
        for _ in range(self.random.randint(1, 7)):
            chosen = max(self.random.randrange(len(values)) for _ in range(3))
            used.add(chosen)
            step = self.random.choice([*steps, self.reduce, self.concatenate, self.index])
            values.append(step(values[chosen]))
        for i, x in enumerate(values):
            if i > 0 and (i not in used or self.random.random() < 0.2):
                self.f.output(x, **self.layout(x.wanted.dim()))

    def order(self, rank: int) -> list[int]:
        return self.random.sample(range(rank), rank)

    def layout(self, rank: int) -> dict[str, object]:
        chance = self.random.random
        order = self.order(rank) if chance() < 0.3 else None
        return {"order": order, "gaps": chance() < 0.3, "shift": int(chance() < 0.15)}

    def input(self, shape: Sequence[int]) -> Value:
        dtype = self.random.choice([torch.bfloat16, torch.float16, torch.float32, torch.int8])
        return self.f.input(small(shape, dtype), **self.layout(len(shape)))

    def binary(self, x: Value) -> Value:
        shape = [self.random.choice([size, size, 1]) for size in x.wanted.shape]
        other = self.input(shape[self.random.randint(0, len(shape)) // 2 :])
        return self.f.call(self.random.choice(["add", "sub", "max"]), other, x)

    def index(self, x: Value) -> Value:
        return self.f.call("sub", x, self.f.index(x, self.random.randrange(x.wanted.dim())))

    def reshape(self, x: Value) -> Value:
        dims, left = [], x.wanted.numel()
        for _ in range(self.random.randint(0, 3)):
            dims.append(self.random.choice([n for n in range(1, 25) if left % n == 0]))
            left //= dims[-1]
        return self.f.reshape(x, [*dims, left])

    def slice(self, x: Value) -> Value:
        choices = [(None,), (None,), (1, None), (-9, None), (None, None, 2), (None, None, -1), (8,)]
        return self.f.slice(x, *(slice(*self.random.choice(choices)) for _ in x.wanted.shape))

    def transpose(self, x: Value) -> Value:
        return self.f.transpose(x, self.order(x.wanted.dim()))

    def reduce(self, x: Value) -> Value:
        axes = [axis for axis in range(x.wanted.dim()) if self.random.random() < 0.5]
        # A total of many totals could pass what float32 holds exactly.
        dtype = torch.float64 if x.wanted.abs().sum() > 2**20 else None
        return self.f.reduce(self.random.choice(["sum", "abs_max"]), x, axes, dtype)

    def concatenate(self, x: Value) -> Value:
        axis = self.random.randrange(x.wanted.dim())
        part = self.f.slice(x, *[slice(None)] * axis, slice(self.random.randint(0, 2), None))
        return self.f.concatenate([self.f.call("neg", part, dtype=torch.float32)] * 2, axis)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs(seed: int) -> None:
    RandomGraph(seed).f.check(exact=True)


def test_every_candidate_can_be_pinned() -> None:
    f = bias_gelu_residual((70, 264))
    candidates = f.graph.candidates(fusion.GPU)
    assert candidates[0] == (fusion.ENGINE, {})
    for engine, knobs in device.sample(candidates, emulator=candidates[-1:]):
        explanation = f.check(engine, **knobs).explain()
        assert all(f"{name} = {value}" in explanation for name, value in knobs.items())


@on_gpus
def test_large_indices_in_each_kernel() -> None:
    f = Fusion()
    x = f.input(small([3, 70, 40]))
    f.output(f.call("add", x, f.input(small([70, 1]))))
    f.output(f.transpose(x, [0, 2, 1]))
    f.output(f.reduce("sum", f.reshape(x, [3, 35, 80]), [0, 2]))
    assert len(f.check(exact=True, index_bits=64, parts=2).engines()) == 3


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("threads", "unroll"), [(64, 16), (512, 1)])
def test_knobs_of_reductions(axis: int, threads: int, unroll: int) -> None:
    f = Fusion()
    f.output(f.reduce("sum", f.input(small([1030, 2056])), [axis]))
    for parts, width in itertools.product([1, 7, 4096], [1, 8]):
        f.check(exact=True, threads=threads, unroll=unroll, parts=parts, width=width)


@pytest.mark.devices("cuda")
def test_more_than_two_to_the_32_elements() -> None:
    rows, columns = 2**16 + 3, 2**16
    x = torch.randint(0, 100, (rows, columns), dtype=torch.int8, device="cuda")
    y, sums = torch.empty_like(x), torch.empty(rows, 1, dtype=torch.int64, device="cuda")
    for result in (y, sums):
        graph = Fusion().graph
        source = graph.input("int8", x.shape, x.stride(), "")
        made = graph.pointwise("neg", [source], "int8", {})
        made = made if result is y else graph.reduce("sum", made, [1], None)
        graph.output(made, [])
        plan = graph.build(0, "cuda", {})
        assert plan.workspace_bytes() == 0
        plan.execute([(source, x.data_ptr()), (made, result.data_ptr())], 0, 0)
    for part in (slice(2), slice(2**15 - 2, 2**15 + 2), slice(-5, None)):
        assert torch.equal(y[part], -x[part])
        assert torch.equal(sums[part], -x[part].sum(1, keepdim=True))


@on_gpus
def test_sizes_and_names_are_not_compiled_in() -> None:
    bias_gelu_residual((3, 24)).check()
    before = treadle.kernel_counts()
    bias_gelu_residual((50, 1000), name='*/ "\n#error a name reached the source').check()
    assert treadle.kernel_counts() == before


@on_gpus
@pytest.mark.parametrize(
    ("knobs", "words"), [({"unroll": 3}, "power of two"), ({"stages": 2}, "no knob named stages")]
)
def test_bad_knobs_are_refused(knobs: dict[str, int], words: str) -> None:
    with pytest.raises(treadle.InvalidArgumentError, match=words):
        bias_gelu_residual((3, 24)).run(**knobs)
