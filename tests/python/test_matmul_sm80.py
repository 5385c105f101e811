"""The portable matmul engine, pinned. Small integers keep the sums exact."""

import itertools
import math
import random

import pytest
import torch
from torch import bfloat16, float16, float32, float64, int8, uint8

import test_grouped_matmul as groups
import test_matmul as shared
import test_matmul_graphs as graphs
import test_matmul_prologues as prologues
import treadle
from harness import device, fusion
from harness.device import sample
from harness.fusion import Fusion
from harness.groups import Grouped
from harness.tilings import WIDEST
from test_matmul import check_one_step, small

pytestmark = pytest.mark.devices("emulator", "cuda")
on_hardware = pytest.mark.devices("cuda")
ORDERS = ["rr", "rc", "cr", "cc"]
# float32 that may be rounded.
TF32 = "tf32"


@pytest.fixture(autouse=True)
def pinned(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(device, "ENGINE", "sm80")
    monkeypatch.setattr(Fusion, "pinned", "sm80")


def tiles(rows: int, columns: int, warps: int = 4, **others: int) -> dict[str, int]:
    return {"rows": rows, "columns": columns, "warps": warps, "swapped": 0, "parts": 1} | others


def product(f: Fusion, shape: tuple, orders: str, dtype) -> fusion.Value:
    (m, n, k), own = shape, float32 if dtype == TF32 else dtype
    a = small(f, (m, k), own, by_columns=orders[0] == "c")
    b = small(f, (k, n), own, by_columns=orders[1] == "c")
    return f.matmul(a, b, allow_tf32=dtype == TF32)


def any_candidate(f: Fusion, draw: random.Random) -> dict[str, int]:
    return draw.choice([x for name, x in f.graph.candidates(fusion.GPU) if name == "sm80"])


TILES = [
    (bfloat16, tiles(128, WIDEST, 8, depth_bytes=128)),
    (float16, tiles(64, 16, swapped=1, depth_bytes=64, parts=2)),
    (float32, tiles(128, 128, 8, depth_bytes=64, band_rows=1)),
    (TF32, tiles(64, 32, depth_bytes=128, stages=2)),
    (int8, tiles(64, 64, swapped=1, depth_bytes=64)),
    (float64, tiles(64, 64, depth_bytes=128)),
    (bfloat16, tiles(128, 128, depth_bytes=64, swapped=1)),
    (bfloat16, tiles(128, 32, depth_bytes=128)),
    (float32, tiles(128, 16, swapped=1, parts=3)),
    (TF32, tiles(128, WIDEST, 8, depth_bytes=64)),
    (uint8, tiles(128, WIDEST, 8, depth_bytes=128, parts=2)),
    (float64, tiles(128, 16, swapped=1, depth_bytes=64)),
]


@pytest.mark.parametrize(
    ("case", "orders"),
    sample(
        list(itertools.product(TILES, ORDERS)),
        emulator=list(zip(TILES, ["rr", "cr", "rr", "cr", "rc", "rr"], strict=False)),
    ),
    ids=str,
)
def test_tiles_in_every_order(case: tuple, orders: str) -> None:
    f, (dtype, knobs) = Fusion(), case
    f.output(product(f, sample((2312, 1200, 328), emulator=(136, 40, 80)), orders, dtype))
    check_one_step(f, **knobs)


@pytest.mark.parametrize("seed", sample(range(40), emulator=[1]))
def test_random_types_layouts_and_tiles(seed: int) -> None:
    draw, f = random.Random(seed), Fusion()
    torch.manual_seed(seed)
    types = [bfloat16, float16, float32, float32, float64, int8, int8, uint8, *fusion.FLOAT8]
    left = draw.choice(types)
    right = draw.choice([left, left, draw.choice(types)])
    m, n, k = (round(2 ** draw.uniform(0, (9.5 if device.NAME == "cuda" else 6))) for _ in "mnk")
    batch = [draw.randint(1, 3) for _ in range(draw.randint(0, 2))]

    def operand(dtype: torch.dtype, *shape: int) -> fusion.Value:
        """Most are read in place, with rows that end within a chunk and other values past it."""
        own, padded = [draw.choice([x, x, 1]) for x in batch], draw.random() < 0.8
        whole = [x + 16 - x % 16 if padded else x for x in shape]
        x = small(f, own + whole, dtype, by_columns=draw.random() < 0.5)
        return f.slice(x, *[slice(None)] * len(own), *map(slice, shape))

    c = f.matmul(operand(left, m, k), operand(right, k, n), allow_tf32=draw.random() < 0.5)
    c = f.call("add", c, small(f, (draw.choice([1, m]), n), int8))
    rank = c.wanted.ndim
    f.output(c, order=draw.sample(range(rank), rank), gaps=draw.random() < 0.3)
    check_one_step(f, **any_candidate(f, draw))


@pytest.mark.parametrize(
    ("test", "arguments"),
    sample(
        [
            (shared.test_empty_dims, [(3, 8, 0)]),
            (shared.test_empty_dims, [(0, 8, 8)]),
            (shared.test_any_size, [(1, 1, 1), "rr"]),
            (shared.test_any_size, [(16, 1000, 4096), "rc"]),
            (shared.test_any_size, [(513, 257, 129), "cr"]),
            (shared.test_batches_broadcast, []),
            (shared.test_batches_that_share_b, [5, [3, 1, 24]]),
            (shared.test_operand_types, [(bfloat16, fusion.FLOAT8[0])]),
            (shared.test_operand_types, [fusion.FLOAT8]),
            (shared.test_sums_are_as_close_as_float32_allows, [bfloat16]),
            (shared.test_a_long_float8_sum_keeps_its_small_terms, []),
            (shared.test_fusion_keeps_to_the_strides, []),
            (shared.test_an_epilogue_with_many_inputs_and_outputs, [tiles(128, WIDEST, 8)]),
            (shared.test_an_epilogue_with_many_inputs_and_outputs, [tiles(64, 16, swapped=1)]),
            (shared.test_the_epilogue_runs_once_however_the_depth_is_split, []),
            (shared.test_what_cannot_be_fused_is_another_step, []),
            (shared.test_one_product_feeds_another, []),
            (shared.test_views_of_operands_are_read_in_place, []),
            *((shared.test_random_problems, [seed]) for seed in range(12)),
            *((graphs.test_random_graphs, [seed]) for seed in range(12)),
        ],
        emulator=[(shared.test_an_epilogue_with_many_inputs_and_outputs, [tiles(64, 64)])],
    ),
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_what_every_engine_does(test, arguments: list) -> None:
    test(*arguments)


GATED_TILES = [tiles(64, 16), tiles(128, WIDEST, 8), tiles(128, 32, swapped=1, parts=2)]


@pytest.mark.parametrize(
    ("knobs", "orders", "interleaved"),
    sample(
        list(itertools.product(GATED_TILES, ["rr", "rc"], [False, True])),
        emulator=[(tiles(64, 32, swapped=1), "rr", False)],
    ),
    ids=str,
)
def test_a_gated_unit_is_one_step(knobs: dict, orders: str, interleaved: bool) -> None:
    shared.test_a_gated_unit_is_one_step(knobs, orders, interleaved, kept=True)


@pytest.mark.parametrize(
    "types", sample(list(itertools.product([int8, uint8], repeat=2)), emulator=[(uint8, int8)])
)
def test_integer_sums_are_exact_beyond_the_reach_of_floats(types: tuple) -> None:
    f, ends = Fusion(), {int8: (-128, -122), uint8: (250, 256)}
    a, b = (
        f.input(torch.randint(*ends[dtype], shape).to(dtype), order=order)
        for dtype, shape, order in zip(types, [(7, 1200), (1200, 9)], [[0, 1], [1, 0]], strict=True)
    )
    c = f.matmul(a, b)
    assert f.output(c).dtype == torch.int32 and c.wanted.abs().min() > 2**24
    check_one_step(f, parts=1)


@pytest.mark.parametrize("dtype", sample([float32, float64], emulator=[float32]), ids=str)
def test_wide_floats_keep_every_bit_and_their_infinities(dtype: torch.dtype) -> None:
    torch.manual_seed(0)
    f, limits = Fusion(), torch.finfo(dtype)
    a = torch.randn(24, 24, dtype=dtype)
    a[:4, 0] = torch.tensor([math.inf, math.nan, limits.max, limits.tiny / 8], dtype=dtype)
    f.output(f.matmul(f.input(a), f.input(torch.eye(24, dtype=dtype))))
    check_one_step(f)


@on_hardware
@pytest.mark.parametrize("depth", [8, 4000])
def test_float32_is_as_close_as_cublas(depth: int) -> None:
    torch.manual_seed(0)
    f, (a, b) = Fusion(), (torch.rand(shape) for shape in [(2048, depth), (depth, 2048)])
    c = f.matmul(f.input(a), f.input(b))
    ours = f.output(c)
    f.run()
    errors = [(x.cpu() - c.wanted).norm() for x in (ours, a.cuda() @ b.cuda())]
    assert errors[0] <= 1.5 * errors[1]


def test_tf32_rounds_to_the_nearest() -> None:
    f = Fusion()
    a = torch.tensor([1 + 3 * 2**-12, -1 - 2**-12, math.inf, 2 - 2**-12])[:, None] * torch.ones(4)
    result = f.output(f.matmul(f.input(a), f.input(torch.ones(4, 4)), allow_tf32=True))
    f.run()
    assert result[:, 0].tolist() == [4 + 2**-8, -4, math.inf, 8]


@on_hardware
def test_the_function_allows_tf32_only_when_asked() -> None:
    a = torch.full((64, 64), 1 + 2**-13, device="cuda", requires_grad=True)
    b = torch.eye(64, device="cuda")
    assert torch.equal(treadle.matmul(a, b), a)
    out = treadle.matmul(a, b, allow_tf32=True)
    assert (out == 1).all() and (torch.autograd.grad(out, a, a.detach())[0] == 1).all()


FUSED_TILES = [
    tiles(64, 64, depth_bytes=64, stages=2),
    tiles(64, 16, swapped=1, parts=2, depth_bytes=64),
    tiles(128, 128, 8, depth_bytes=64),
]


@pytest.mark.parametrize(
    ("knobs", "orders"),
    sample(list(itertools.product(FUSED_TILES, ORDERS)), emulator=[(FUSED_TILES[0], "cc")]),
    ids=str,
)
def test_prologues_leave_zeros_past_the_edges(knobs: dict, orders: str) -> None:
    f = Fusion()
    a = prologues.shifted(f, (2, 72, 88), by_columns=orders[0] == "c")
    f.output(f.matmul(a, prologues.shifted(f, (2, 88, 40), by_columns=orders[1] == "c")))
    plan = f.check(exact=True, fuses_a=1, fuses_b=1, **knobs)
    assert plan.engines() == ["sm80"] and (plan.workspace_bytes() == 0 or knobs["parts"] > 1)


@pytest.mark.parametrize(
    ("dtype", "interleaved"),
    sample(list(itertools.product([int8, fusion.FLOAT8[0]], [0, 1])), emulator=[(int8, 1)]),
    ids=str,
)
def test_narrow_gated_weights_are_converted_as_they_are_loaded(dtype, interleaved: int) -> None:
    f = Fusion()
    c = f.matmul(small(f, (9, 72)), small(f, (72, 80), dtype, by_columns=True))
    halves = [slice(1, None, 2), slice(0, None, 2)] if interleaved else [slice(40, None), slice(40)]
    gate, up = (f.slice(c, slice(None), half) for half in halves)
    f.output(f.call("mul", f.call("relu", gate), up))
    assert f.check(exact=True, fuses_b=1, parts=1).workspace_bytes() == 0


@pytest.mark.parametrize(
    ("types", "by_columns"),
    sample(
        list(itertools.product([(float32, bfloat16), (float64, int8)], [False, True]))[:3],
        emulator=[((float32, bfloat16), False)],
    ),
    ids=str,
)
def test_wide_inputs_of_a_prologue_are_copied_in_pieces(types: tuple, by_columns: bool) -> None:
    f, (wide, narrow) = Fusion(), types
    b = f.call("identity", small(f, (80, 24), wide, by_columns=not by_columns), dtype=narrow)
    f.output(f.matmul(small(f, (70, 80), narrow), b))
    assert f.check(exact=True, fuses_b=1, **tiles(64, 16, depth_bytes=64)).workspace_bytes() == 0


@on_hardware
def test_a_prologue_is_fused_only_where_few_tiles_repeat_it() -> None:
    def needs_workspace(columns: int) -> bool:
        graph = Fusion().graph
        x, w = (graph.input("bfloat16", dims, [], "") for dims in [(32768, 1024), (1024, columns)])
        graph.output(graph.matmul(graph.pointwise("gelu", [x], "bfloat16", {}), w, None), [])
        return graph.build(fusion.GPU, "sm80", {}).workspace_bytes() > 0

    assert needs_workspace(8192) and not needs_workspace(64)


@pytest.mark.parametrize("seed", sample(range(16), emulator=[0]))
def test_random_prologues_and_views_of_them(seed: int) -> None:
    draw, f = random.Random(seed), Fusion()
    torch.manual_seed(seed)
    dtype = draw.choice([bfloat16, bfloat16, float16, float32, float64, int8])
    m, n, k = (draw.choice([8, 16, 16]) * draw.randint(1, 9) for _ in "mnk")

    def operand(rows: int, columns: int) -> fusion.Value:
        view = draw.choice(["whole", "transposed", "reshaped", "folded", "sliced"])
        shape = {
            "transposed": (columns, rows),
            "reshaped": (rows // 2, 2, columns),
            "folded": (rows * 2, columns // 2),
            "sliced": (2 * rows, columns + 16),
        }.get(view, (rows, columns))
        x = small(f, shape, draw.choice([dtype, float32]), by_columns=draw.random() < 0.3)
        other = small(f, [draw.choice([1, size]) for size in shape], draw.choice([dtype, int8]))
        if draw.random() < 0.3:
            other = f.call("less", f.index(x, 0), f.host_scalar(torch.tensor(5)))
        x = f.call("sub", f.call("max", x, other), f.constant(1), dtype=dtype)
        if view == "sliced":
            return f.slice(x, slice(None, None, 2), slice(columns))
        return f.transpose(x, [1, 0]) if view == "transposed" else f.reshape(x, (rows, columns))

    f.output(f.matmul(operand(m, k), operand(k, n)))
    f.check(exact=True, **any_candidate(f, draw))


GROUPED_TILES = [tiles(64, 16, swapped=1), tiles(128, WIDEST, 8), tiles(64, 64, depth_bytes=64)]


@pytest.mark.parametrize(
    ("test", "arguments"),
    sample(
        [
            *(
                (groups.test_tiles_along_the_rows, [x, order, gathers])
                for x in GROUPED_TILES
                for order, gathers in [("r", True), ("c", False)]
            ),
            *((groups.test_tiles_along_the_depth, [x, y]) for x in GROUPED_TILES for y in "ab"),
            (groups.test_every_order_with_odd_sizes, ["cr", True]),
            (groups.test_weight_gradients_in_every_order, ["rc", "ab"]),
            (groups.test_scatter_moves_the_whole_epilogue, [torch.int64]),
            (groups.test_scattered_rows_and_their_totals, [GROUPED_TILES[0]]),
            (groups.test_offsets_are_clamped, [[-5, 90, 40, 2**31 - 1, 7], False]),
            (groups.test_rows_of_no_group_may_hold_nan, [False]),
            (groups.test_nan_in_one_group_stays_there, []),
            (groups.test_h45_experts_without_tokens, [(0, 1, 0, 130, 0)]),
            (groups.test_h45_experts_without_tokens, [(0,) * 5]),
            *((groups.test_empty_dims, [x]) for x in [(0, 3, 8, 8), (9, 0, 8, 8), (9, 3, 0, 8)]),
            (groups.test_operand_types, [(bfloat16, fusion.FLOAT8[0]), "c", True]),
            (groups.test_operand_types, [(int8, int8), "r", True]),
            (groups.test_operand_types, [(float32, float32), "c", True]),
            (groups.test_a_gated_unit_with_a_scale_and_a_bias_is_one_step, [{}, "c", True, True]),
            (groups.test_a_weight_gradient_is_added_to_another_in_its_layout, []),
        ],
        emulator=[
            (groups.test_scatter_moves_the_whole_epilogue, [torch.int64]),
            (groups.test_weight_gradients_in_every_order, ["rr", "ab"]),
            (groups.test_empty_dims, [(9, 3, 0, 8)]),
        ],
    ),
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_groups(test, arguments: list, monkeypatch: pytest.MonkeyPatch) -> None:
    # Only Hopper's tiles are shared.
    monkeypatch.setattr(groups, "unshared", lambda knobs, _: knobs)
    torch.manual_seed(0)
    test(Grouped(), *arguments)


@pytest.mark.parametrize("seed", sample(range(12), emulator=[2]))
def test_random_groups(seed: int) -> None:
    groups.test_random_problems(seed)


def test_knobs_that_do_not_fit_are_refused() -> None:
    f = Fusion()
    f.output(product(f, (16, 16, 16), "rc", bfloat16))
    for knobs, message in [
        ({"rows": 48}, "no tiling"),
        (tiles(128, WIDEST, 8, depth_bytes=128, stages=5), "from 2 to [34]"),
        ({"share": 1}, "no knob named share"),
    ]:
        with pytest.raises(treadle.InvalidArgumentError, match=message):
            f.run(**knobs)
