"""The routes that `sm90` takes where launches and idle SMs cost more than arithmetic."""

from dataclasses import replace
from random import Random

import pytest
import torch

from harness import device
from harness.backward import assert_repeats_bit_for_bit, backward_arguments, check_backward
from harness.case import Case
from harness.check import check
from treadle import _tuning

pytestmark = pytest.mark.hopper

DENSE = Case(batch=2, heads=4, k_heads=2, sq=210, skv=400, causal=True)
PADDED = replace(DENSE, q_lengths=(210, 0, 77), kv_lengths=(130, 9, 400))
CUTS = {"parts": 3, "cut_tiles": 4096, "least_steps": 1}


@pytest.mark.parametrize(
    "case",
    device.sample(
        [
            DENSE,
            PADDED,
            replace(DENSE, d=40, dv=24, dtype=torch.float16, sinks=True, causal=False),
            replace(DENSE, q_offsets=(3, 3, 200), kv_offsets=(0, 9, 390)),
            replace(PADDED, page_size=16),
            replace(PADDED, page_size=1),
        ],
        emulator=[DENSE, PADDED],
    ),
    ids=repr,
)
def test_tiles_of_either_size_give_the_same_bits(case):
    results = []
    for is_small in (0, 1):
        with _tuning.knobs(small_tiles=is_small):
            results.append(check(case)[0])
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "case",
    device.sample(
        [
            PADDED,
            replace(PADDED, q_lengths=None, kv_lengths=(0, 400), index_dtype=torch.int64),
            replace(PADDED, kv_lengths=None, window=(50, 3), causal=False),
            replace(PADDED, d=128, bias="hqk", sinks=True),
            replace(PADDED, dropout=0.2),
        ],
        emulator=[PADDED, replace(PADDED, q_lengths=None)],
    ),
    ids=repr,
)
@pytest.mark.parametrize("table", [0, 1])
def test_a_padded_batch_with_and_without_its_table(case, table):
    for knobs in ({}, CUTS):
        with _tuning.knobs(table=table, **knobs):
            check(case)
    both = {prefix + name: value for prefix in ("dq_", "dk_") for name, value in CUTS.items()}
    for knobs in (
        {"unit_heads": 1},
        {"unit_heads": 2, "single_pass": 0, **both},
        {"single_pass": 1},
    ):
        with _tuning.knobs(table=table, **knobs):
            check_backward(case)


def test_pages_without_a_table():
    with _tuning.knobs(table=0, beside_decode=0):
        check(replace(PADDED, q_lengths=(210, 0, 1), page_size=16))


@pytest.mark.parametrize("seed", device.sample(range(12), emulator=range(2)))
def test_whatever_the_search_chooses(seed):
    random = Random(seed)
    longest = 11 if device.NAME == "cuda" else 8
    for _ in range(4):
        skv, k_heads = round(2 ** random.uniform(6, longest)), random.randint(1, 3)
        case = Case(
            batch=2,
            heads=k_heads * random.choice([1, 2, 6]),
            k_heads=k_heads,
            sq=random.choice([skv, random.randint(1, skv)]),
            skv=skv,
            d=(64, 128)[seed % 2],
            causal=random.random() < 0.5,
            kv_lengths=random.choice([None, (skv, random.randint(0, skv))]),
        )
        check_backward(case)


def test_passes_that_run_side_by_side_repeat_their_bits():
    case = replace(PADDED, deterministic=True, sinks=True)
    assert_repeats_bit_for_bit(backward_arguments(case), case)
