"""Matmul in a graph, with its epilogue. Small integers keep the sums exact."""

import itertools
import random
from collections.abc import Sequence

import pytest
import torch

import treadle
from harness import device, fusion
from harness.device import sample
from harness.fusion import Fusion, Value
from harness.tilings import marking_hoppers

on_gpus = pytest.mark.devices("emulator", "cuda")
BF16 = torch.bfloat16


def small(f: Fusion, shape: Sequence[int], dtype=BF16, *, by_columns=False, **layout) -> Value:
    values = torch.randint(-3, 4, tuple(shape))
    if by_columns:
        layout["order"] = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
    return f.input((values.abs() if dtype == torch.uint8 else values).to(dtype), **layout)


def product(m: int, n: int, k: int, orders="rc", dtype=BF16) -> tuple[Fusion, Value]:
    """`orders` says whether A and B lie by rows or by columns."""
    torch.manual_seed(0)
    f = Fusion()
    a = small(f, (m, k), by_columns=orders[0] == "c")
    return f, f.matmul(a, small(f, (k, n), by_columns=orders[1] == "c"), dtype)


def check_one_step(f: Fusion, *, exact: bool = True, **knobs: int) -> None:
    assert f.check(exact=exact, **knobs).engines() == [device.ENGINE]


def tiles(consumers: int, row_blocks: int, columns: int, **others: int) -> dict[str, int]:
    shape = {"consumers": consumers, "row_blocks": row_blocks, "columns": columns}
    return shape | {"swapped": 0, "share": 0, "parts": 1, "turns": 0} | others


TURNS = [tiles(2, 2, 192, share=2, turns=1), tiles(2, 1, 48, swapped=1, turns=1, parts=2)]
JOINED = [
    tiles(2, 1, 32, swapped=1, parts=6, joins=1),
    tiles(2, 2, 80, swapped=1, parts=3, joins=1),
    tiles(2, 1, 256, parts=2, joins=1),
    tiles(3, 1, 112, parts=3, joins=1),
]
TILES = [
    tiles(2, 1, 256, share=2),
    tiles(2, 2, 144, share=1, swapped=1),
    tiles(1, 1, 16, swapped=1, parts=2),
    tiles(2, 1, 224, share=2, band_rows=1),
    tiles(2, 1, 96, share=1, stages=2),
    tiles(2, 2, 192, share=2),
    tiles(2, 2, 128, swapped=1, share=1),
    tiles(1, 1, 256, parts=3),
    tiles(2, 1, 32, share=2),
    tiles(1, 2, 64),
    tiles(2, 2, 64, swapped=1, parts=2),
    tiles(3, 1, 176, share=1),
    tiles(3, 1, 80, swapped=1, share=2),
    tiles(1, 1, 32, swapped=1, share=5),
    tiles(2, 2, 96, share=3),
    tiles(1, 1, 80, swapped=1, share=4, parts=2),
    *TURNS,
    *JOINED,
]


@on_gpus
@pytest.mark.parametrize(
    ("knobs", "orders"),
    sample(
        list(itertools.product(TILES, ["rr", "rc", "cr", "cc"])),
        emulator=list(zip([*TILES[:3], TURNS[0]], ["rr", "cc", "rc", "cr"], strict=True)),
    ),
    ids=str,
)
@pytest.mark.hopper
def test_tiles_in_every_order(knobs: dict[str, int], orders: str) -> None:
    f, c = product(*sample([2312, 2200, 328], emulator=[264, 328, 200]), orders)
    f.output(c)
    check_one_step(f, **knobs)


@on_gpus
@pytest.mark.parametrize("knobs", sample(JOINED, emulator=JOINED[:1]), ids=str)
@pytest.mark.hopper
def test_a_cluster_adds_its_parts_as_a_second_kernel_would(knobs: dict[str, int]) -> None:
    torch.manual_seed(0)
    f = Fusion()
    a = f.input(torch.randn(40, 360).to(BF16), order=[1, 0])
    c = f.matmul(a, f.input(torch.randn(360, 136).to(BF16)))
    result = f.output(c)
    assert f.run(**knobs).workspace_bytes() == 0
    joined = result.clone()
    bound = (a.wanted.abs().sum(1, keepdim=True) * 5) * 2**-20
    assert ((joined.cpu() - c.wanted).abs() <= bound).all()
    result.fill_(torch.nan)
    assert f.run(**{x: knobs[x] for x in knobs if x != "joins"}).workspace_bytes() > 0
    assert torch.equal(joined, result)


EDGES = [
    (tiles(2, 1, 96, share=3), "rc"),
    (tiles(1, 1, 32, swapped=1, share=5), "cr"),
    (tiles(2, 2, 80, share=4), "cc"),
]


@on_gpus
@pytest.mark.parametrize(("knobs", "orders"), sample(EDGES, emulator=EDGES[:2]), ids=str)
@pytest.mark.hopper
def test_whole_blocks_of_a_cluster_may_lie_past_the_edge(knobs: dict, orders: str) -> None:
    """The depth ends just after a stage, where a row may not run on into the next."""
    f, c = product(8, 72, 132 if orders == "cr" else 136, orders)
    f.output(c)
    check_one_step(f, **knobs)


@pytest.mark.parametrize(
    "shape",
    sample(
        [(1, 1, 1), (1, 300, 7), (67, 1, 130), (16, 1000, 4096), (130, 70, 1), (513, 257, 129)],
        emulator=[(1, 1, 1), (35, 21, 67)],
    ),
    ids=str,
)
@pytest.mark.parametrize("orders", sample(["rr", "rc", "cr", "cc"], emulator=["cr"]))
def test_any_size(shape: tuple[int, int, int], orders: str) -> None:
    f, c = product(*shape, orders)
    f.output(c)
    check_one_step(f)


@pytest.mark.parametrize("shape", [(0, 8, 8), (8, 0, 8), (3, 8, 0)], ids=str)
def test_empty_dims(shape: tuple[int, int, int]) -> None:
    f, c = product(*shape)
    f.output(f.call("add", c, f.constant(2)))
    f.check(exact=True)


def test_batches_broadcast() -> None:
    f = Fusion()
    c = f.matmul(small(f, (2, 1, 40, 72), gaps=True), small(f, (3, 72, 80), by_columns=True))
    f.output(f.call("add", c, small(f, (3, 1, 80)), dtype=BF16), order=[1, 2, 0, 3])
    check_one_step(f)


@pytest.mark.parametrize(
    "types",
    sample(
        [
            (torch.float16, torch.float16),
            (torch.float16, torch.int8),
            (torch.uint8, BF16),
            (BF16, torch.float8_e4m3fn),
            (torch.float8_e5m2, torch.float8_e4m3fn),
        ],
        emulator=[(torch.float16, torch.int8)],
    ),
    ids=str,
)
def test_operand_types(types: tuple[torch.dtype, torch.dtype]) -> None:
    f = Fusion()
    f.output(f.matmul(small(f, (70, 96), types[0]), small(f, (96, 72), types[1]), torch.float16))
    check_one_step(f)


@pytest.mark.parametrize("dtype", sample([BF16, torch.float16], emulator=[BF16]), ids=str)
def test_sums_are_as_close_as_float32_allows(dtype: torch.dtype) -> None:
    torch.manual_seed(0)
    f, depth = Fusion(), 1000
    a, b = (f.input(torch.randn(shape).to(dtype)) for shape in [(40, depth), (depth, 72)])
    c = f.matmul(a, b)
    result = f.output(c)
    f.run()
    bound = (a.wanted.abs() @ b.wanted.abs()) * depth**0.5 * 2**-23
    assert ((result.cpu() - c.wanted).abs() <= bound).all()


FLOAT8_TILES = [
    tiles(2, 1, 256, share=2),
    tiles(2, 2, 48, swapped=1, parts=2),
    tiles(3, 1, 144, parts=3, joins=1),
]


@on_gpus
@pytest.mark.parametrize(
    ("knobs", "types"),
    sample(
        [*zip([{}, *FLOAT8_TILES], itertools.product(fusion.FLOAT8, repeat=2), strict=True)],
        emulator=[(FLOAT8_TILES[0], fusion.FLOAT8)],
    ),
    ids=str,
)
@pytest.mark.hopper
def test_float8_along_the_depth_is_read_where_it_lies(knobs: dict, types: tuple) -> None:
    f = Fusion()
    a, b = small(f, (2, 150, 304), types[0]), small(f, (304, 280), types[1], by_columns=True)
    f.output(f.call("mul", f.matmul(a, b), small(f, (150, 1), torch.float32), dtype=BF16))
    plan = f.check(exact=True, **knobs)
    assert plan.workspace_bytes() == 0 or knobs.get("parts", 2) > 1


@pytest.mark.devices("cpu", "cuda")
def test_a_long_float8_sum_keeps_its_small_terms() -> None:
    f, depth = Fusion(), 16384
    a = torch.full((64, depth), 0.25)
    a[:, :128] = 256
    b = f.input(torch.ones(depth, 64).to(fusion.FLOAT8[0]), order=[1, 0])
    f.output(f.matmul(f.input(a.to(fusion.FLOAT8[0])), b))
    check_one_step(f, **({} if device.NAME == "cpu" else {"parts": 1}))


def test_fusion_keeps_to_the_strides() -> None:
    f = Fusion()
    a = f.slice(small(f, (33, 48)), slice(None), slice(40))
    c = f.matmul(a, small(f, (40, 24), by_columns=True))
    f.output(f.call("relu", f.call("add", c, small(f, [24])), dtype=BF16), gaps=True)
    check_one_step(f)


@pytest.mark.parametrize(
    "knobs",
    marking_hoppers(
        sample([{}, *TILES[2:5], TILES[6], *JOINED[1::2]], emulator=[TILES[4]], cpu=[{}])
    ),
    ids=str,
)
def test_an_epilogue_with_many_inputs_and_outputs(knobs: dict[str, int]) -> None:
    f, c = product(150, 136, 130)
    scaled = f.call("mul", c, small(f, (150, 1), torch.float32))
    shifted = f.call("sub", f.call("add", scaled, small(f, (150, 136))), f.index(c, 1))
    f.output(f.call("mul", shifted, f.host_scalar(torch.tensor(0.5))), order=[1, 0])
    f.output(f.call("greater", shifted, small(f, [136], torch.int8)))
    f.output(c, gaps=True)
    check_one_step(f, **knobs)


@on_gpus
def test_the_epilogue_runs_once_however_the_depth_is_split() -> None:
    f = Fusion()
    signs = torch.where(torch.arange(4100) < 2050, 1, -1)[:, None].expand(-1, 16)
    c = f.matmul(f.input(torch.ones(16, 4100, dtype=BF16)), f.input(signs.to(BF16)))
    result = f.output(f.call("relu", f.call("add", c, f.constant(3))))
    f.run(parts=4)
    assert (result == 3).all()


GATED_TILES = [
    tiles(2, 1, 256, share=2),
    tiles(1, 2, 32, swapped=1, parts=2),
    tiles(2, 2, 80, swapped=1),
    tiles(3, 1, 128),
    tiles(2, 2, 64, swapped=1, parts=2, joins=1),
]


@pytest.mark.parametrize(
    ("knobs", "orders", "interleaved", "kept"),
    marking_hoppers(
        sample(
            list(itertools.product([{}, *GATED_TILES], ["rr", "rc"], [False, True], [False, True])),
            emulator=[(GATED_TILES[0], "rr", False, True), (GATED_TILES[1], "rc", True, False)],
            cpu=list(itertools.product([{}], ["rr", "rc"], [False, True], [False, True])),
        )
    ),
    ids=str,
)
def test_a_gated_unit_is_one_step(knobs: dict, orders: str, interleaved: bool, kept: bool) -> None:
    f, c = product(70, 400, 72, orders)
    halves = (
        [slice(0, None, 2), slice(1, None, 2)] if interleaved else [slice(200), slice(200, None)]
    )
    up, gate = (f.slice(c, slice(None), half) for half in halves)
    f.output(f.call("mul", f.call("swish", gate), up, dtype=BF16))
    if kept:
        f.output(c)
    check_one_step(f, exact=False, **knobs)


def test_what_cannot_be_fused_is_another_step() -> None:
    f, c = product(40, 40, 16, dtype=None)
    f.output(f.call("add", c, f.transpose(c, [1, 0])))
    f.output(f.reduce("abs_max", c, [0, 1]))
    assert set(f.check(exact=True).engines()) == {device.ENGINE, fusion.ENGINE}


def test_a_kept_product_is_whole_where_the_epilogue_reads_a_part() -> None:
    f, c = product(40, 64, 16)
    f.output(f.call("neg", f.slice(c, slice(None), slice(8, 24))))
    f.output(c)
    f.check(exact=True)


def test_one_product_feeds_another() -> None:
    f, c = product(40, 72, 16)
    hidden = f.call("relu", c, dtype=BF16)
    f.output(f.matmul(hidden, f.call("neg", small(f, (72, 24)), dtype=BF16)))
    assert f.check(exact=True).engines() == [device.ENGINE] * 2


@pytest.mark.parametrize("seed", sample(range(60), emulator=[0], cpu=range(100)))
def test_random_problems(seed: int) -> None:
    draw, f = random.Random(seed), Fusion()
    torch.manual_seed(seed)
    step = draw.choice([1, 8, 8])
    m, n, k = (step * round(2 ** draw.uniform(0, 9.5) / step + 0.6) for _ in "mnk")
    batch = [draw.randint(1, 3) for _ in range(draw.randint(0, 2))]

    def operand(*shape: int) -> Value:
        own = [draw.choice([size, size, 1]) for size in batch]
        return small(f, own + list(shape), by_columns=draw.random() < 0.5, gaps=draw.random() < 0.3)

    c = f.matmul(operand(m, k), operand(k, n), draw.choice([None, BF16]))
    if draw.random() < 0.5:
        c = f.call("add", c, small(f, (draw.choice([1, m]), n)), dtype=BF16)
    f.output(c, gaps=draw.random() < 0.3)
    knobs = draw.choice([x for name, x in f.graph.candidates(fusion.GPU) if name == device.ENGINE])
    check_one_step(f, **knobs)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ((4, 8), (9, 4), "columns of the first"),
        ((2, 4, 8), (3, 8, 4), "equal or 1"),
        ((8,), (8, 4), "from 2 to 7"),
    ],
)
def test_dims_that_do_not_fit_are_refused(a: tuple, b: tuple, message: str) -> None:
    f = Fusion()
    c = f.graph.matmul(small(f, a).handle, small(f, b).handle, None)
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        f.graph.describe(c)


on_cpu = pytest.mark.devices("cpu")
EVERY_TYPE = [torch.float64, torch.float32, torch.float16, BF16, *fusion.FLOAT8, torch.int8]


@on_cpu
@pytest.mark.parametrize("left", [*EVERY_TYPE, torch.uint8], ids=str)
def test_the_cpu_takes_every_pair_of_types(left: torch.dtype) -> None:
    for right, by_columns in itertools.product(EVERY_TYPE, [False, True]):
        f = Fusion()
        a = small(f, (19, 37), left, by_columns=by_columns, gaps=True)
        f.output(f.matmul(a, small(f, (37, 21), right, by_columns=by_columns)), gaps=True)
        check_one_step(f)


@on_cpu
@pytest.mark.parametrize(("dtype", "least"), [(torch.int8, -128), (torch.uint8, 250)], ids=str)
def test_integer_sums_are_exact_beyond_the_reach_of_floats(dtype: torch.dtype, least: int) -> None:
    f = Fusion()
    a, b = (f.input(torch.randint(least, least + 6, x).to(dtype)) for x in [(7, 9001), (9001, 70)])
    c = f.matmul(a, b)
    assert f.output(c, order=[1, 0]).dtype == torch.int32 and c.wanted.min() > 2**26
    check_one_step(f)


@on_cpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("orders", ["rr", "rc", "cr", "cc"])
def test_cpu_knobs_keep_the_sums(dtype: torch.dtype, orders: str) -> None:
    torch.manual_seed(0)
    f, depth = Fusion(), 531
    a, b = (
        f.input(torch.randn(shape, dtype=dtype), order=[0, 1] if order == "r" else [1, 0])
        for shape, order in zip([(203, depth), (depth, 301)], orders, strict=True)
    )
    c = f.matmul(a, b)
    result = f.output(c)
    bound = (a.wanted.abs() @ b.wanted.abs()) * depth**0.5 * torch.finfo(dtype).eps
    widths = {"AVX512": [16, 32, 64], "AVX2": [16, 32]}
    for width in widths.get(torch.backends.cpu.get_cpu_capability(), [16]):
        f.run(threads=1, vector_bytes=width)
        alone = result.clone()
        assert ((alone - c.wanted).abs() <= bound).all()
        f.run(threads=5, vector_bytes=width)
        assert torch.equal(result, alone)
    with pytest.raises(treadle.InvalidArgumentError, match="no knob named parts"):
        f.run(parts=2)


def test_views_of_operands_are_read_in_place() -> None:
    f = Fusion()
    a = f.slice(small(f, (2, 48, 40)), slice(None), slice(8, None))
    b = f.transpose(small(f, (24, 40)), [1, 0])
    f.output(f.matmul(f.transpose(a, [0, 2, 1]), b, BF16))
    check_one_step(f)


@pytest.mark.parametrize("rows", sample([1, 5], emulator=[1]))
@pytest.mark.parametrize("bias", sample([[24], [3, 1, 24], [2, 1, 1, 1]], emulator=[[3, 1, 24]]))
def test_batches_that_share_b(rows: int, bias: list[int]) -> None:
    f = Fusion()
    c = f.matmul(small(f, (2, 3, rows, 40)), small(f, (40, 24)))
    f.output(f.call("add", f.call("add", c, small(f, bias)), f.index(c, 1), dtype=BF16))
    check_one_step(f)


def test_an_empty_batch_needs_no_room_for_its_sums() -> None:
    f = Fusion()
    a, b = (f.graph.input("bfloat16", dims, [], "") for dims in [(0, 2**20, 8), (8, 2**20)])
    f.graph.output(f.graph.matmul(a, b, None), [])
    assert f.graph.build(fusion.GPU, "", {}).workspace_bytes() < 2**20


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ((2**30, 1), (1, 1), r"fewer than 2\^30"),
        ((2**29, 1), (1, 2**29), "the product with dims"),
        ((2**40, 1, 1, 1), (2**40, 1, 1), "the product with dims"),
        ((1,) * 8, (1, 1), "from 2 to 7"),
    ],
)
def test_sizes_beyond_the_limits_are_refused(a: tuple, b: tuple, message: str) -> None:
    graph = Fusion().graph
    c = graph.matmul(*(graph.input("bfloat16", x, [0] * len(x), "") for x in (a, b)), None)
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        graph.describe(c)
