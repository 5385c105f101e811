"""Grouped matmul and its weight gradient in a graph. Small integers keep the sums exact."""

import itertools
import math
import random
from collections.abc import Sequence

import pytest
import torch

import treadle
from harness import device, fusion
from harness.device import sample
from harness.fusion import Value
from harness.groups import Grouped, rows_are_untouched
from harness.tilings import marking_hoppers

on_gpus = pytest.mark.devices("emulator", "cuda")
BF16 = torch.bfloat16
ORDERS = ["rr", "rc", "cr", "cc"]
SIZES = sample([130, 0, 1, 700, 64, 0, 257, 15], emulator=[70, 0, 1, 130], cpu=[200, 0, 1, 64])


@pytest.fixture
def f() -> Grouped:
    torch.manual_seed(0)
    return Grouped()


def small(
    f: Grouped, shape: Sequence[int], dtype=BF16, order="r", nan: slice | list = (), **layout
) -> Value:
    """`order` says whether it lies by rows or by columns, and the rows `nan` hold NaN."""
    values = torch.randint(-3, 4, tuple(shape)).float()
    if nan:
        values[nan] = math.nan
    if order == "c":
        layout["order"] = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
    return f.input(values.to(dtype), **layout)


def wild_indices(f: Grouped, count: int, rows: int, dtype=torch.int32) -> Value:
    """Some are repeated, and some out of range."""
    indices = torch.randint(-1, rows + 1, [count])
    limits = torch.iinfo(dtype)
    # The last is a valid row if only its low half is read.
    extremes = [limits.min, limits.max, min(2**32, limits.max)]
    indices[1::17] = torch.tensor(extremes).repeat(count)[: len(indices[1::17])]
    return f.indices(indices, dtype)


def product(f: Grouped, n: int, k: int, orders="rc", *, sizes=SIZES, gathers=False, **options):
    rows = sum(sizes)
    gather = wild_indices(f, rows, 90) if gathers else None
    a = small(f, (90 if gathers else rows, k), order=orders[0])
    b = small(f, (len(sizes), k, n), order=orders[1])
    return f.grouped_matmul(a, b, f.offsets(sizes), BF16, gather=gather, **options)


def gradient(f: Grouped, m: int, n: int, orders="rr", *, sizes=SIZES, gathers=""):
    rows = sum(sizes)
    options = {f"gather_{side}": wild_indices(f, rows, 90) for side in gathers}
    a = small(f, (90 if "a" in gathers else rows, m), order=orders[0])
    b = small(f, (90 if "b" in gathers else rows, n), order=orders[1])
    return f.weight_gradient(a, b, f.offsets(sizes), BF16, **options)


def check_one_step(f: Grouped, x: Value, *, exact: bool = True, **knobs: int) -> None:
    output = f.output(x)
    assert f.check(exact=exact, **knobs).engines() == [device.ENGINE]
    assert rows_are_untouched(output, x)


def tiles(consumers: int, row_blocks: int, columns: int, **others: int) -> dict[str, int]:
    shape = {"consumers": consumers, "row_blocks": row_blocks, "columns": columns}
    return shape | {"swapped": 0, "share": 0, "parts": 1, "turns": 0} | others


TILES = [
    tiles(2, 1, 256, share=2),
    tiles(1, 1, 16, swapped=1),
    tiles(2, 2, 144, swapped=1, share=1),
    tiles(2, 1, 96, share=1, stages=2),
    tiles(2, 2, 128),
    tiles(2, 2, 64, swapped=1, share=2),
    tiles(3, 1, 176, band_rows=1),
    tiles(1, 2, 64),
    tiles(2, 2, 192, turns=1, share=2),
    tiles(2, 1, 32, turns=1, swapped=1),
]
WIDE = sample([520, 200], emulator=[264, 136])


def unshared(knobs: dict[str, int], gathers: str) -> dict[str, int]:
    """A cluster cannot share what is gathered, so it shares the other operand."""
    shared = ["", *("ba" if knobs["swapped"] else "ab")][knobs["share"]]
    return knobs | {"share": 3 - knobs["share"]} if shared and shared in gathers else knobs


@on_gpus
@pytest.mark.parametrize(
    ("knobs", "order", "gathers"),
    sample(
        list(itertools.product(TILES, "rc", [False, True])),
        emulator=[(TILES[0], "r", True), (TILES[1], "c", True), (TILES[2], "c", False)],
    ),
    ids=str,
)
@pytest.mark.hopper
def test_tiles_along_the_rows(f: Grouped, knobs: dict, order: str, gathers: bool) -> None:
    check_one_step(
        f, product(f, *WIDE, "r" + order, gathers=gathers), **unshared(knobs, "a" * gathers)
    )


@on_gpus
@pytest.mark.parametrize(
    ("knobs", "gathers"),
    sample(
        list(itertools.product(TILES, ["", "a", "b"])), emulator=[(TILES[0], "a"), (TILES[8], "b")]
    ),
    ids=str,
)
@pytest.mark.hopper
def test_tiles_along_the_depth(f: Grouped, knobs: dict, gathers: str) -> None:
    check_one_step(f, gradient(f, *WIDE, gathers=gathers), **unshared(knobs, gathers))


@pytest.mark.parametrize("orders", sample(ORDERS, emulator=["cr"]))
@pytest.mark.parametrize("gathers", [False, True])
def test_every_order_with_odd_sizes(f: Grouped, orders: str, gathers: bool) -> None:
    check_one_step(f, product(f, 261, 67, orders, gathers=gathers))


@pytest.mark.parametrize(
    ("orders", "gathers"),
    sample(
        [*zip(ORDERS * 2, ["ab", "", "a", "b", "", "ab", "b", "a"], strict=True)],
        emulator=[("rc", "ab")],
    ),
)
def test_weight_gradients_in_every_order(f: Grouped, orders: str, gathers: str) -> None:
    check_one_step(f, gradient(f, 197, 35, orders, gathers=gathers))


@pytest.mark.parametrize("dtype", sample([torch.int32, torch.int64], emulator=[torch.int64]))
def test_scatter_moves_the_whole_epilogue(f: Grouped, dtype: torch.dtype) -> None:
    rows = sum(SIZES)
    scatter = f.indices(torch.randperm(rows + 40)[:rows] - 10, dtype)
    a, b = small(f, (50, 72)), small(f, (len(SIZES), 72, 80))
    options = {"gather": wild_indices(f, rows, 50, dtype), "scatter": scatter}
    c = f.grouped_matmul(a, b, f.offsets(SIZES, 0, dtype), result_rows=rows + 20, **options)
    scaled = f.call("mul", c, small(f, (rows + 20, 1)))
    check_one_step(f, f.call("add", scaled, f.index(c, 0), dtype=BF16))


@pytest.mark.parametrize(
    "knobs",
    marking_hoppers(sample([TILES[0], TILES[2], TILES[9]], emulator=[TILES[2]], cpu=[{}])),
    ids=str,
)
def test_scattered_rows_and_their_totals(f: Grouped, knobs: dict) -> None:
    scatter = f.indices(torch.randperm(sum(SIZES)))
    c = product(f, *WIDE, scatter=scatter, result_rows=sum(SIZES))
    f.output(f.reduce("sum", c, [1]))
    f.output(f.call("neg", c, dtype=torch.float16))
    check_one_step(f, c, **knobs)


@pytest.mark.parametrize(
    ("offsets", "are_starts"),
    sample(
        [
            ([-5, 90, 40, 2**31 - 1, 7], False),
            ([30, 30, 100, 120, 140], False),
            ([150, 0, 0, 0, 0], False),
            ([0, 17, 17, 140], True),
            ([9, -(2**31), 70, 20], True),
        ],
        emulator=[([-5, 90, 40, 2**31 - 1, 7], False), ([9, -(2**31), 70, 20], True)],
    ),
    ids=str,
)
def test_offsets_are_clamped(f: Grouped, offsets: list[int], are_starts: bool) -> None:
    """Four groups share two experts."""
    a, given = small(f, (150, 40)), f.indices(offsets)
    c = f.grouped_matmul(a, small(f, (2, 40, 48)), given, are_starts=are_starts)
    output = f.output(c)
    f.output(f.weight_gradient(a, small(f, (150, 24)), given, are_starts=are_starts))
    assert f.check(exact=True).engines() == [device.ENGINE] * 2
    assert rows_are_untouched(output, c)


@pytest.mark.parametrize("gathers", [False, True])
def test_rows_of_no_group_may_hold_nan(f: Grouped, gathers: bool) -> None:
    outside = [*range(5), *range(105, 256)]
    a, dy = small(f, (256, 72), nan=outside), small(f, (256, 40), nan=outside)
    offsets, gather = f.offsets([33, 0, 67], 5), f.indices(range(256)) if gathers else None
    c = f.grouped_matmul(a, small(f, (3, 72, 40)), offsets, BF16, gather=gather)
    dw = f.weight_gradient(a, dy, offsets, gather_a=gather)
    output = f.output(c)
    f.output(dw)
    f.check(exact=True)
    assert rows_are_untouched(output, c) and dw.wanted.isfinite().all()


def test_nan_in_one_group_stays_there(f: Grouped) -> None:
    a, dy = (small(f, (100, 40), nan=slice(30, 41)) for _ in "ab")
    offsets = f.offsets([30, 11, 59])
    f.output(f.grouped_matmul(a, small(f, (3, 40, 40), nan=[1]), offsets))
    f.output(f.weight_gradient(a, dy, offsets))
    f.check(exact=True)


@pytest.mark.parametrize("sizes", [(0, 1, 0, 130, 0), (0,) * 5], ids=str)
def test_h45_experts_without_tokens(f: Grouped, sizes: tuple[int, ...]) -> None:
    a, offsets = small(f, (131, 128)), f.offsets(sizes)
    f.output(f.grouped_matmul(a, small(f, (5, 128, 128)), offsets, BF16))
    dw = f.output(f.weight_gradient(a, small(f, (131, 128)), offsets, BF16))
    f.launches = 1000 if device.NAME == "cuda" else 2
    f.check(exact=True)
    assert (dw[::2] == 0).all()


@pytest.mark.parametrize(
    "shape",
    [(0, 3, 8, 8), (9, 3, 8, 0), (9, 0, 8, 8), (9, 3, 0, 8)],
    ids=str,
)
def test_empty_dims(f: Grouped, shape: tuple[int, int, int, int]) -> None:
    rows, experts, k, n = shape
    if k == 0 and device.NAME != "cpu":
        f.allow_engine("sm80")
    a, offsets = small(f, (rows, k)), f.offsets([2] * experts, 1)
    bias, gather = small(f, (experts, n)), f.indices(range(rows))
    f.output(f.grouped_matmul(a, small(f, (experts, k, n)), offsets, bias=bias, gather=gather))
    f.output(f.weight_gradient(a, small(f, (rows, n)), offsets, gather_a=gather))
    f.check(exact=True)


def test_gathering_from_nothing_gives_zeros(f: Grouped) -> None:
    a, offsets, gather = small(f, (0, 16)), f.offsets([4, 5]), f.indices(range(-1, 8))
    f.output(f.grouped_matmul(a, small(f, (2, 16, 8)), offsets, gather=gather))
    f.output(f.weight_gradient(a, a, offsets, gather_a=gather, gather_b=gather))
    f.output(f.grouped_reduce("max", a, offsets, gather=gather))
    f.output(f.combine_rows(a, f.indices([[0, -1]])))
    f.check(exact=True)


def test_experts_without_any_group(f: Grouped) -> None:
    check_one_step(f, f.grouped_matmul(small(f, (9, 8)), small(f, (2, 8, 8)), f.offsets([])))


@pytest.mark.parametrize("experts", sample([300, 3000], emulator=[70]))
def test_many_groups(f: Grouped, experts: int) -> None:
    sizes = (torch.randint(0, 4, [experts]) * torch.randint(0, 2, [experts])).tolist()
    f.output(product(f, 16, 24, sizes=sizes))
    f.output(gradient(f, 16, 8, sizes=sizes))
    f.check(exact=True)


E4M3, E5M2 = fusion.FLOAT8


@pytest.mark.parametrize(
    ("types", "order", "gathers"),
    sample(
        [
            ((E4M3, E4M3), "c", True),
            ((E5M2, E4M3), "c", False),
            ((E4M3, E5M2), "r", True),
            ((BF16, E4M3), "c", False),
            ((torch.int8, BF16), "r", True),
            ((torch.float16, torch.float16), "r", False),
        ],
        emulator=[((E4M3, E4M3), "c", True)],
    ),
    ids=str,
)
def test_operand_types(f: Grouped, types: tuple, order: str, gathers: bool) -> None:
    rows, experts, offsets = sum(SIZES), len(SIZES), f.offsets(SIZES)
    a, b = small(f, (rows, 144), types[0]), small(f, (experts, 144, 80), types[1], order)
    gather = wild_indices(f, rows, rows) if gathers else None
    scale = small(f, (experts, 1), torch.float32)
    f.output(f.grouped_matmul(a, b, offsets, BF16, gather=gather, scale=scale))
    f.output(f.weight_gradient(a, small(f, (rows, 48), types[1]), offsets, gather_a=gather))
    assert f.check(device.ENGINE, exact=True).engines() == [device.ENGINE] * 2


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.int8], ids=str)
def test_types_that_the_cpu_takes_with_any_threads(f: Grouped, dtype: torch.dtype) -> None:
    a, offsets = small(f, (500, 300), dtype, gaps=True), f.offsets([401, 0, 99])
    gather = wild_indices(f, 500, 500)
    f.output(f.grouped_matmul(a, small(f, (3, 300, 270), dtype), offsets, gather=gather))
    f.output(f.weight_gradient(a, a, offsets, gather_b=gather))
    f.check(exact=True, threads=1, vector_bytes=16)
    f.check(exact=True, threads=5)


GATED_TILES = [TILES[0], tiles(1, 2, 32, swapped=1), tiles(3, 1, 128)]


@pytest.mark.parametrize(
    ("knobs", "order", "interleaved", "kept"),
    marking_hoppers(
        sample(
            [
                (x, *y)
                for x in [{}, *GATED_TILES]
                for y in [
                    ("r", False, True),
                    ("c", True, True),
                    ("c", False, False),
                    ("r", True, False),
                ]
            ],
            emulator=[(GATED_TILES[0], "r", False, True), (GATED_TILES[1], "c", True, False)],
            cpu=list(itertools.product([{}], "rc", [False, True], [False, True])),
        )
    ),
    ids=str,
)
def test_a_gated_unit_with_a_scale_and_a_bias_is_one_step(
    f: Grouped, knobs: dict, order: str, interleaved: bool, kept: bool
) -> None:
    scale, bias = small(f, (len(SIZES), 1), torch.float32), small(f, (len(SIZES), 400))
    c = product(f, 400, 72, "r" + order, gathers=True, scale=scale, bias=bias)
    halves = (
        [slice(0, None, 2), slice(1, None, 2)] if interleaved else [slice(200), slice(200, None)]
    )
    up, gate = (f.slice(c, slice(None), half) for half in halves)
    if kept:
        f.output(c)
    check_one_step(f, f.call("mul", f.call("relu", gate), up, dtype=BF16), **knobs)


def test_two_views_of_a_weight_gradient_whose_b_is_gathered(f: Grouped) -> None:
    dw, whole = gradient(f, 24, 32, gathers="b"), [slice(None)] * 2
    f.output(f.call("sub", *(f.slice(dw, *whole, x) for x in (slice(16), slice(16, None)))))
    assert f.check(exact=True).engines() == [device.ENGINE, fusion.ENGINE]


def test_a_weight_gradient_is_added_to_another_in_its_layout(f: Grouped) -> None:
    total = f.call("add", gradient(f, 72, 40, gathers="b"), small(f, (len(SIZES), 72, 40)))
    f.output(total, order=[0, 2, 1])
    assert f.check(exact=True).engines() == [device.ENGINE]


@pytest.mark.parametrize("interleaved", sample([False, True], emulator=[True]))
def test_an_activations_gradient_is_written_by_the_epilogue(f: Grouped, interleaved: bool) -> None:
    """Beside it goes a result that owes nothing to the product, and that only groups read."""
    offsets, shape = f.offsets([70, 0, 51], 3), (130, 72)
    c = f.grouped_matmul(small(f, (130, 40)), small(f, (3, 40, 72), order="c"), offsets)
    gate, up = small(f, shape), small(f, shape)
    parts = [f.call("mul", c, x, dtype=BF16) for x in (up, gate)]
    parts = [f.reshape(x, (*shape, 1)) for x in parts] if interleaved else parts
    f.output(f.concatenate(parts, -1))
    hidden = f.call("mul", gate, up, dtype=BF16)
    f.output(f.weight_gradient(hidden, small(f, (130, 40)), offsets))
    assert f.check(exact=True).engines() == [device.ENGINE] * 2


def test_other_groups_may_read_other_rows(f: Grouped) -> None:
    c = f.grouped_matmul(small(f, (40, 16)), small(f, (1, 16, 24)), f.offsets([20], 5))
    f.output(f.call("neg", c))
    other = f.call("neg", small(f, (40, 24)), dtype=BF16)
    f.output(f.weight_gradient(other, other, f.offsets([40])))
    f.check(exact=True)


def test_other_work_of_the_same_shape_covers_every_row(f: Grouped) -> None:
    c = f.grouped_matmul(small(f, (40, 16)), small(f, (1, 16, 24)), f.offsets([20], 5))
    f.output(f.call("neg", c))
    f.output(f.call("neg", small(f, (40, 24))))
    f.check(exact=True)


@pytest.mark.parametrize("seed", sample(range(24), emulator=[0, 1], cpu=range(100)))
def test_random_problems(seed: int) -> None:
    draw, f = random.Random(seed), Grouped()
    torch.manual_seed(seed)
    step = draw.choice([1, 8, 8])
    n, k = (step * round(2 ** draw.uniform(0, 8.5) / step + 0.6) for _ in "nk")
    experts, are_starts = draw.randint(1, 5), draw.random() < 0.3
    sizes = [int(2 ** draw.uniform(-2, 8.2)) for _ in range(experts * draw.choice([1, 1, 2]))]
    first, index_type = draw.choice([0, 0, 3]), draw.choice([torch.int32, torch.int64])
    rows = first + sum(sizes) + draw.choice([0, 0, 9])
    offsets = f.offsets(sizes[:-1] if are_starts else sizes, first, index_type)

    def operand(*shape: int) -> Value:
        return small(f, shape, order=draw.choice("rrc"), gaps=draw.random() < 0.3)

    def maybe_gathered(width: int) -> tuple[Value, Value | None]:
        if draw.random() < 0.5:
            return operand(rows, width), None
        height = draw.choice([1, 50, 300])
        return operand(height, width), wild_indices(f, rows, height, index_type)

    (a, gather), dtype = maybe_gathered(k), draw.choice([None, BF16])
    if seed % 2:
        b, gather_b = maybe_gathered(n)
        options = {"gather_a": gather, "gather_b": gather_b}
        c = f.weight_gradient(a, b, offsets, dtype, are_starts=are_starts, **options)
    else:
        options = {"gather": gather}
        if draw.random() < 0.3:
            options["scatter"] = f.indices(torch.randperm(rows) - 1, index_type)
        for name in draw.sample(["scale", "bias"], draw.randint(0, 2)):
            options[name] = operand(draw.choice([1, experts, experts]), draw.choice([1, n]))
        b = operand(experts, k, n)
        c = f.grouped_matmul(a, b, offsets, dtype, are_starts=are_starts, **options)
    if draw.random() < 0.5:
        c = f.call("add", c, small(f, (draw.choice([1, c.wanted.shape[-2]]), n)), dtype=BF16)
    output = f.output(c, gaps=draw.random() < 0.3)
    knobs = draw.choice([x for name, x in f.graph.candidates(fusion.GPU) if name == device.ENGINE])
    assert f.check(exact=True, **knobs).engines() == [device.ENGINE]
    assert rows_are_untouched(output, c)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": (2, 9, 8)}, r"must be \(rows, K\)"),
        ({"b": (8, 4)}, r"must be \(experts, K, N\)"),
        ({"a": (9, 7)}, "as many as the rows of each expert"),
        ({"offsets": (3,)}, "as bounds make 2 groups"),
        ({"offsets": (0,)}, "offsets is empty"),
        ({"offsets": (4, 1)}, "it needs one dim"),
        ({"scatter": (8,)}, "one entry for each of the 9 rows"),
        ({"bias": (3, 5)}, r"bias has dims .* must be \(3, 4\)"),
        ({"result_rows": 5}, "it needs scatter"),
    ],
)
def test_what_does_not_fit_is_refused(f: Grouped, changes: dict, message: str) -> None:
    given = {"a": (9, 8), "b": (3, 8, 4), "offsets": (4,)} | changes

    def tensor(name: str, kind: str) -> object:
        return f.graph.input(kind, given[name], [], "") if name in given else None

    operands = tensor("a", "bfloat16"), tensor("b", "bfloat16"), tensor("offsets", "int32")
    scatter = tensor("scatter", "int32"), given.get("result_rows")
    c = f.graph.grouped_matmul(*operands, False, None, *scatter, None, tensor("bias", "int8"), None)
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        f.graph.describe(c)


def test_a_weight_gradient_needs_as_many_rows_on_each_side(f: Grouped) -> None:
    operands = [small(f, (9, 8)), small(f, (7, 8)), f.offsets([4])]
    c = f.graph.grouped_weight_gradient(*(x.handle for x in operands), False, None, None, None)
    with pytest.raises(treadle.InvalidArgumentError, match="a gives 9 rows and b gives 7"):
        f.graph.describe(c)
