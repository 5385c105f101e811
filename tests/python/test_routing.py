"""Top-k routing, the sort by expert, the combining sum, and reductions of groups."""

import itertools
import math
import random

import pytest
import torch

import treadle
from harness import device, fusion
from harness.device import sample
from harness.groups import Grouped

on_gpus = pytest.mark.devices("emulator", "cuda")
BF16, F16, F32, I32, I64 = torch.bfloat16, torch.float16, torch.float32, torch.int32, torch.int64
E4M3 = fusion.FLOAT8[0]
WIDEST = torch.float64 if device.NAME == "cpu" else F32


@pytest.fixture
def f() -> Grouped:
    torch.manual_seed(0)
    return Grouped()


def small(*shape: int, dtype: torch.dtype = BF16) -> torch.Tensor:
    return torch.randint(-4, 5, shape).to(dtype)


def check(f: Grouped, *results, exact: bool = True, **knobs: int) -> None:
    for result in results:
        f.output(result, gaps=result.wanted.ndim == 2)
    assert set(f.check(exact=exact, **knobs).engines()) == {fusion.ENGINE}


@pytest.mark.parametrize(
    ("tokens", "experts", "k", "dtype"),
    sample(
        [
            (3001, 128, 8, BF16),
            (5, 1, 1, F16),
            (70, 60, 4, WIDEST),
            (33, 100, 100, BF16),
            (9, 2500, 40, F32),
            (0, 128, 2, BF16),
        ],
        emulator=[(9, 100, 8, BF16), (2, 1100, 35, F32)],
    ),
    ids=str,
)
def test_top_k(f: Grouped, tokens: int, experts: int, k: int, dtype: torch.dtype) -> None:
    """Quarters make many ties."""
    logits = (torch.randn(tokens, experts) * 4).round() / 4
    order = [1, 0] if experts == 100 else None
    check(f, *f.route_top_k(f.input(logits.to(dtype), order=order, gaps=True), k), exact=False)


def test_top_k_of_special_values(f: Grouped) -> None:
    nan, inf = math.nan, math.inf
    rows = [
        [-0.0, 0.0, -0.0, 0.0, -1],
        [-inf, 2, -inf, -inf, -inf],
        [-inf] * 5,
        [1, inf, -nan, 3, nan],
        [-3e38, 3e38, -1e-40, 0, 1e-40],
    ]
    experts, scores = f.route_top_k(f.input(torch.tensor(rows)), 3)
    assert experts.wanted.tolist() == [[0, 1, 2], [1, 0, 2], [0, 1, 2], [2, 4, 1], [1, 4, 3]]
    check(f, experts, scores, exact=False)


def choices(tokens: int, k: int, experts: int, dtype: torch.dtype) -> torch.Tensor:
    """Skewed, with some out of range, and one that is valid in its low half."""
    chosen = (torch.rand(tokens * k) ** 3 * (experts + 2)).long().roll(1) - 1
    chosen[5::101] = min(2**32, torch.iinfo(dtype).max)
    return chosen.view(tokens, k).to(dtype)


@pytest.mark.parametrize(
    ("tokens", "k", "experts"),
    sample(
        [
            (64, 8, 128),
            (1, 1, 1),
            (0, 4, 7),
            (9, 0, 7),
            (50, 2, 0),
            (16384, 8, 128),
            (683, 3, 511),
            (341, 6, 512),
            (5000, 5, 4096),
            (3000, 1, 8000),
            (200_001, 7, 3),
        ],
        emulator=[(64, 8, 128), (0, 4, 128), (1501, 3, 128), (90, 5, 8000)],
    ),
    ids=str,
)
def test_the_sort_is_stable(f: Grouped, tokens: int, k: int, experts: int) -> None:
    chosen = f.input(choices(tokens, k, experts, I64), gaps=True)
    check(f, *f.sort_by_expert(chosen, experts, f.input(torch.rand(tokens, k), order=[1, 0])))


@on_gpus
@pytest.mark.parametrize("blocks", sample([1, 2, 37, 300], emulator=[1, 5]))
def test_the_sort_is_the_same_in_any_number_of_blocks(f: Grouped, blocks: int) -> None:
    chosen = f.input(choices(900, 3, 700, I32))
    check(f, *f.sort_by_expert(chosen, 700), blocks=blocks)


@on_gpus
def test_a_gpu_refuses_too_many_experts(f: Grouped) -> None:
    f.output(f.sort_by_expert(f.indices([[1]]), 8001)[0])
    with pytest.raises(treadle.UnsupportedError, match="8001 experts; the most is 8000"):
        f.run()


@pytest.mark.parametrize(
    ("tokens", "k", "columns", "types"),
    sample(
        [
            (64, 8, 2048, (BF16, I32, F32, None)),
            (131, 1, 1, (WIDEST, I32, None, BF16)),
            (77, 3, 1160, (F16, I64, F16, F32)),
            (50, 11, 35, (BF16, I32, BF16, None)),
            (1000, 2, 24, (F32, I64, None, F16)),
            (7, 0, 8, (BF16, I32, None, None)),
            (0, 2, 8, (BF16, I32, None, None)),
            (7, 2, 0, (BF16, I32, None, None)),
        ],
        emulator=[
            (9, 11, 1160, (BF16, I32, F32, None)),
            (7, 3, 24, (F16, I32, F16, F32)),
            (131, 1, 3, (F32, I64, None, BF16)),
        ],
    ),
    ids=str,
)
def test_combining(f: Grouped, tokens: int, k: int, columns: int, types: tuple) -> None:
    """A row that is not chosen, and the score of a row that is not there, hold NaN."""
    x_type, index_type, score_type, result_type = types
    x, rows = small(90, columns, dtype=x_type), choices(tokens, k, 90, index_type)
    x[0], rows[rows == 0] = math.nan, 1
    order = [1, 0] if tokens in (9, 77) else None
    scores = torch.where((rows < 0) | (rows >= 90), math.nan, small(tokens, k) / 4)
    scores = None if score_type is None else f.input(scores.to(score_type), order=order)
    y = f.combine_rows(f.input(x, gaps=True), f.input(rows, gaps=True), scores, result_type)
    assert y.wanted.isfinite().all()
    check(f, y)


def test_combining_rounds_once(f: Grouped) -> None:
    x = f.input(torch.tensor([[256.0] * 8, [0.5] * 8], dtype=BF16))
    y = f.combine_rows(x, f.indices([[0] + [1] * 7 + [-1] * 3 + [1]]))
    assert (y.wanted == 260).all()
    check(f, y)


MODES = ["sum", "min", "max", "abs_max"]


@pytest.mark.parametrize(
    ("mode", "over_columns"),
    sample(list(itertools.product(MODES, [False, True])), emulator=[("sum", False), ("min", True)]),
)
def test_reductions_of_skewed_groups(f: Grouped, mode: str, over_columns: bool) -> None:
    sizes = sample([0, 9000, 1, 0, 63, 700, 0], emulator=[0, 150, 1, 0, 63])
    x = small(sum(sizes) + 9, 264)
    x[:4], x[-5:] = math.nan, math.nan
    x = f.input(x, gaps=True)
    check(f, f.grouped_reduce(mode, x, f.offsets(sizes, 4), over_columns=over_columns))


def test_h46_amax_ignores_the_rows_of_no_group(f: Grouped) -> None:
    x = torch.randn(256, 128)
    x[100:] = math.nan
    offsets = f.sort_by_expert(f.indices([[0]] * 100 + [[-1]] * 156), 2)[0]
    amax = f.grouped_reduce("abs_max", f.input(x.to(E4M3)), offsets, over_columns=True)
    assert amax.wanted[0] > 1 and amax.wanted[1] == 0
    check(f, amax)


@pytest.mark.parametrize("seed", sample(range(12), emulator=[2], cpu=range(40)))
def test_random_reductions(seed: int) -> None:
    draw, f = random.Random(seed), Grouped()
    torch.manual_seed(seed)
    groups = draw.choice([0, 1, 5, 40, 1100] if device.NAME != "emulator" else [40])
    sizes = [int(2 ** draw.uniform(-6, 6)) for _ in range(groups)]
    rows, columns = sum(sizes) + 3, draw.choice([1, 3, 8, 37, 72, 600])
    bounds = list(itertools.accumulate(sizes, initial=draw.choice([0, 2])))
    bounds[draw.randrange(len(bounds))] += draw.choice([0, -50, 50])
    options = {"are_starts": draw.random() < 0.3, "over_columns": draw.random() < 0.3}
    if draw.random() < 0.5:
        options["gather"] = f.input(choices(rows, 1, rows, I32)[:, 0])
    if draw.random() < 0.5:
        options["weights"] = f.input(small(rows, dtype=F32) / 2, gaps=True)
    x = small(rows, columns, dtype=F32)
    x[draw.randrange(rows), 0] = math.nan
    x = f.input(x.to(draw.choice([BF16, WIDEST, E4M3])), order=draw.choice([None, None, [1, 0]]))
    offsets = f.indices(bounds, draw.choice([I32, I64]))
    totals = f.grouped_reduce(draw.choice(MODES), x, offsets, draw.choice([None, F16]), **options)
    check(f, totals, **({} if device.NAME == "cpu" else {"chunk_rows": draw.choice([1, 7, 64])}))


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (
            lambda g, t: g.route_top_k(t("float32", 4, 8), 9)[0],
            "k is 9; it must be from 1 to the 8",
        ),
        (lambda g, t: g.route_top_k(t("int32", 4, 8), 2)[0], "logits has type int32"),
        (lambda g, t: g.route_top_k(t("float32", 8), 2)[0], r"must be \(tokens, experts\)"),
        (lambda g, t: g.sort_by_expert(t("int8", 4, 2), 8, None)[0], "int32 or int64"),
        (lambda g, t: g.sort_by_expert(t("int32", 4, 2), -1, None)[0], "expert_count is -1"),
        (lambda g, t: g.sort_by_expert(t("int32", 2**29, 2), 8, None)[0], r"under 2\^30"),
        (
            lambda g, t: g.combine_rows(
                t("float32", 8, 8), t("int32", 4, 2), t("float32", 4), None
            ),
            "one for each choice",
        ),
        (
            lambda g, t: g.combine_rows(t("float32", 8, 8), t("int32", 4, 2), None, "int32"),
            "type is int32",
        ),
        (
            lambda g, t: g.grouped_reduce(
                "mean", t("float32", 8, 8), t("int32", 3), False, None, None, False, None
            ),
            "mode is mean",
        ),
        (
            lambda g, t: g.grouped_reduce(
                "sum", t("float32", 8, 8), t("int32", 3), False, None, t("float32", 7), False, None
            ),
            "one for each row",
        ),
    ],
)
def test_what_does_not_fit_is_refused(f: Grouped, add, message: str) -> None:
    result = add(f.graph, lambda kind, *dims: f.graph.input(kind, dims, [], ""))
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        f.graph.describe(result)
