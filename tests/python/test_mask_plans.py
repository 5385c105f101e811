"""Attention under mask plans: intervals, bits and lists of blocks, in both passes."""

from dataclasses import replace
from random import Random

import pytest
import torch

from harness import device
from harness.backward import backward_arguments, run_backward
from harness.case import Case, packed, serving
from harness.check import run
from harness.device import sample
from harness.float8 import CONVERTED, as_float8, assert_output_matches, run_float8, widened
from harness.gradients import Bounded
from harness.masks import (
    Mask,
    block_mask,
    check_masked,
    check_masked_backward,
    dense_mask,
    interval_mask,
    listed,
    speckled_mask,
)
from harness.memory import placed
from harness.reference import expected
from treadle import MaskPlan
from treadle._tuning import knobs

# The emulator compiles each kernel, so it keeps to this head size.
BASE = Case(sq=330, skv=450, d=128)
PACKED = replace(packed((1, 129, 0, 200, 64), (70, 300, 5, 1, 128)), d=128)


def check_both(case: Case, mask: Mask) -> None:
    check_masked(case, mask)
    check_masked_backward(case, mask)


@pytest.mark.parametrize(
    ("case", "ends", "batch", "heads"),
    [
        (BASE, 1, 1, 1),
        (replace(BASE, batch=2, heads=4, k_heads=1, gaps=True), 4, 2, 2),
        (replace(BASE, heads=3, layout="bhsd", causal=True), 5, 1, 3),
        (replace(BASE, window=(100, 30), diagonal="top_left"), 2, 1, 1),
        (replace(BASE, q_lengths=(330, 0, 65), kv_lengths=(129, 450, 0)), 3, 1, 1),
        (replace(BASE, sq=3, skv=4200, heads=1), 3, 1, 1),
        (replace(BASE, sq=4200, skv=40, heads=1), 3, 1, 1),
        (PACKED, 3, 1, 2),
        (replace(PACKED, sq=400, skv=520, heads=4, k_heads=2, index_dtype=torch.int64), 2, 1, 1),
    ],
    ids=repr,
)
def test_intervals(case: Case, ends: int, batch: int, heads: int) -> None:
    check_both(case, interval_mask(case, ends, batch=batch, heads=heads))


# Each is three or four more kernels on a GPU.
OTHERS = [
    replace(BASE, d=256, heads=4, k_heads=2, v_heads=1, dtype=torch.float16),
    replace(BASE, d=96, bias="hk", alibi="h", sinks=True, lse_gradient=True),
    replace(BASE, softcap=3.0, dropout=0.2, deterministic=True),
    replace(BASE, d=8),
    replace(BASE, d=192, dv=128),
]


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize(
    "case",
    sample(OTHERS[:3], cpu=OTHERS, emulator=OTHERS),
    ids=repr,
)
def test_bits_with_other_sizes_and_options(case: Case) -> None:
    check_both(case, speckled_mask(case, heads=2))


def test_bits() -> None:
    case = replace(BASE, batch=2, heads=4, k_heads=2)
    check_both(case, speckled_mask(case, batch=2))


@pytest.mark.devices("emulator", "cuda")
@pytest.mark.parametrize("d", sample([64, 128], emulator=[128]))
def test_the_single_backward_pass(d: int) -> None:
    with knobs(single_pass=1):
        for case in (replace(BASE, d=d, heads=4, k_heads=2), replace(PACKED, d=d)):
            with knobs():
                mask = interval_mask(case)
                check_masked(case, mask)
            check_masked_backward(case, mask)


@pytest.mark.parametrize(
    ("case", "sizes", "filled"),
    sample(
        [
            (replace(BASE, batch=2), (64, 64), False),
            (replace(BASE, index_dtype=torch.int64, gaps=True), (64, 64), True),
            (replace(BASE, heads=4, k_heads=2), (128, 128), False),
            (replace(BASE, causal=True), (64, 64), False),
            (BASE, (128, 128), True),
            (BASE, (192, 64), False),
        ],
        emulator=[(replace(BASE, batch=2), (64, 64), False)],
    ),
    ids=repr,
)
def test_blocks(case: Case, sizes: tuple[int, int], filled: bool) -> None:
    check_both(case, block_mask(case, sizes, filled=filled))


@pytest.mark.devices("cpu", "cuda")
def test_heads_that_share_their_keys_and_their_lists() -> None:
    case = replace(BASE, heads=8, k_heads=2)
    check_both(case, block_mask(case, (64, 64), heads=2))


def test_rows_and_columns_of_blocks_that_are_empty() -> None:
    case = replace(BASE, sq=384, skv=384)
    visible = torch.ones(384, 384, dtype=torch.bool).tril(40)
    visible[128:256] = visible[:, 256:] = False
    mask = dense_mask(visible)
    out, lse = check_masked(case, mask)
    gradients = check_masked_backward(case, mask)
    assert not out[:, 128:256].any()
    assert lse[..., 128:256].isneginf().all()
    assert not gradients["q"][:, 128:256].any()
    assert not gradients["k"][:, 256:].any()
    assert not gradients["v"][:, 256:].any()


def test_a_short_last_block_is_followed_by_nan() -> None:
    case = replace(BASE, sq=70, skv=100)
    blocks = torch.tensor([[[[1], [1]]]], dtype=torch.int32)
    plan = MaskPlan.from_blocks(placed(blocks), 70, 100, block_size=64)
    check_both(case, Mask(plan, listed(blocks, torch.ones(1, 1, 2), (64, 64), 70, 100)))


def test_lists_that_span_many_words_of_the_map() -> None:
    skv = 70000 if device.NAME == "emulator" else 140000
    case = replace(BASE, sq=65, skv=skv if device.NAME != "cpu" else 20000, heads=1, seed=3)
    check_masked(case, block_mask(case, (64, 64), slots=14))


@pytest.mark.devices("emulator", "cuda")
def test_lists_that_leave_the_last_32_words_empty_or_crowd_them() -> None:
    case = replace(BASE, sq=128, skv=68000, batch=1, heads=1)
    blocks = torch.tensor([[[[0, 1, 33, 40, 63], [5, 200, 600, 900, 1062]]]], dtype=torch.int32)
    plan = MaskPlan.from_blocks(placed(blocks), case.sq, case.skv, block_size=64)
    visible = listed(blocks, torch.full((1, 1, 2), 5), (64, 64), case.sq, case.skv)
    check_masked(case, Mask(plan, visible))


def test_nonsense_in_a_plan_reaches_nothing_outside_it() -> None:
    arguments, plan = PACKED.arguments(), interval_mask(PACKED).plan
    random = torch.Generator().manual_seed(0)
    for array in (plan._by_queries, plan._by_keys, plan._intervals):
        array.copy_(torch.randint(-(2**31), 2**31, array.shape, generator=random))
    # The maps are also too short for the sequences.
    plan = replace(plan, _by_queries=plan._by_queries[:, :3], _by_keys=plan._by_keys[:, :4])
    out, _ = run(arguments | {"mask": plan})
    gradients = run_backward(backward_arguments(PACKED) | {"mask": plan})
    assert all(x.isfinite().all() for x in (out, *gradients.values()))


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("case", [BASE, PACKED], ids=["dense", "packed"])
def test_an_fp8_q_is_converted(case: Case) -> None:
    # Without descales the conversion is exact.
    arguments, mask = as_float8(case, descales=None).arguments(), interval_mask(case)
    out, _ = run_float8(arguments | {"mask": mask.plan}, CONVERTED)
    wanted = expected(mask.as_bias(widened(arguments)))
    assert_output_matches(arguments, out, Bounded(wanted.out, wanted.out_bound), "")


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("page_size", [16, 128, 5])
def test_pages(page_size: int) -> None:
    case = serving((1, 150, 40), (300, 150, 77), d=128, page_size=page_size)
    check_masked(case, interval_mask(case))


@pytest.mark.parametrize("seed", sample(range(40), cpu=range(12), emulator=range(3)))
def test_random_masks(seed: int) -> None:
    random = Random(seed)
    k_heads, group = random.choice([1, 2]), random.choice([1, 2, 3, 4])
    lengths = [[random.randrange(1, 400) for _ in range(3)] for _ in "qk"]
    case = packed(*lengths) if seed % 3 == 0 else Case(sq=lengths[0][0], skv=lengths[1][0], batch=2)
    case = replace(
        case,
        d=128,
        heads=k_heads * group,
        k_heads=k_heads,
        causal=random.random() < 0.3,
        window=(random.choice([None, None, 0, 70]), None),
        seed=seed,
    )
    heads = random.choice([1, k_heads, k_heads * group])
    if seed % 3 == 0:
        mask = interval_mask(case, random.randrange(1, 7), heads=heads)
    elif seed % 3 == 1:
        mask = speckled_mask(case, heads=heads)
    else:
        mask = block_mask(case, (64, 64))
    check_both(case, mask)
