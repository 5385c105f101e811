"""The backward pass of `sm80`, pinned by name.

The other tests of gradients serve it too where the `sm90` engines decline the device, as they do
under TREADLE_TEST_SHARED_KIB. These few cases go through each of its paths in every run.
"""

from dataclasses import replace

import pytest
import torch

import treadle
from harness import device
from harness.backward import (
    assert_gradients_match,
    assert_repeats_bit_for_bit,
    backward_arguments,
    check_backward,
    run_backward,
)
from harness.case import Case, packed
from harness.masks import block_mask, interval_mask, speckled_mask
from treadle import _tuning

pytestmark = pytest.mark.devices("emulator", "cuda")

PINNED = {"engine": "sm80"}
DENSE = Case(heads=2, k_heads=1, sq=140, skv=200, d=104, dv=40, causal=True, lse_gradient=True)
PACKED = replace(packed([70, 0, 33], [90, 7, 140]), heads=4, k_heads=2, d=24, gaps=True)
FEATURES = {"softcap": 3.0, "dropout": 0.3, "bias": "hqk", "alibi": "h", "sinks": True}
LONG = Case(batch=2, heads=4, k_heads=2, sq=700, skv=650, d=128, causal=True)
CASES = {
    "one pass": DENSE,
    "two passes in float32": replace(PACKED, d=20, dtype=torch.float32, window=(50, 9), **FEATURES),
    "D64": replace(LONG, d=64, dtype=torch.float16),
    "D128": LONG,
    "D192 and 128": replace(LONG, d=192, dv=128),
    "D256": replace(LONG, d=256),
    "D512": replace(LONG, d=512),
    "D576 and 512": replace(DENSE, d=576, dv=512),
    "features": replace(LONG, bias_gradient=False, **FEATURES),
    "float32": replace(LONG, dtype=torch.float32),
}


def pinned(case: Case) -> dict:
    return backward_arguments(case) | PINNED


@pytest.mark.parametrize("name", device.sample(list(CASES), emulator=list(CASES)[:2]))
def test_each_path(name: str) -> None:
    check_backward(CASES[name], pinned(CASES[name]))


AS_ON_ADA = {"since_hopper": 0, "dk_warps": 8, "dk_rows": 128, "dk_block": 32, "dk_stages": 1}


@pytest.mark.parametrize(
    "make_mask",
    device.sample(
        [speckled_mask, interval_mask, lambda case: block_mask(case, (64, 64))],
        emulator=[speckled_mask],
    ),
)
def test_a_plan_of_several_words_in_little_shared_memory(make_mask) -> None:
    case = Case(heads=1, sq=2150, skv=140, d=16)
    mask = make_mask(case)
    reference = backward_arguments(case, mask.as_bias(case.arguments()))
    with _tuning.knobs(**AS_ON_ADA):
        gradients = run_backward(reference | PINNED | {"bias": None, "mask": mask.plan})
    assert_gradients_match(reference, gradients)


@pytest.mark.devices("cuda")
@pytest.mark.parametrize(
    "knobs",
    [
        AS_ON_ADA,
        {"dk_rows": 32, "dk_block": 128, "dk_stages": 1, "single_pass": 1, "unit_heads": 1},
        {"single_pass": 0, "dq_rows": 32, "dq_block": 16, "dk_piece_rows": 16},
    ],
    ids=str,
)
def test_knobs_do_not_change_the_gradients(knobs: dict[str, int]) -> None:
    with _tuning.knobs(**knobs):
        check_backward(LONG, pinned(LONG))


@pytest.mark.devices("cuda")
def test_the_deterministic_mode_repeats() -> None:
    case = replace(LONG, deterministic=True)
    assert_repeats_bit_for_bit(pinned(case), case)


@pytest.mark.parametrize(
    ("case", "knobs", "message"),
    [
        (DENSE, {"dk_consumers": 2}, "no knob named dk_consumers"),
        (DENSE, {"dk_block": 48}, "power of 2"),
        (replace(DENSE, deterministic=True), {"single_pass": 1}, "single_pass is 1"),
        (replace(DENSE, d=192), {"dk_rows": 128, "dk_block": 16, "dk_piece_rows": 64}, "registers"),
        (replace(DENSE, d=512), {"dk_block": 128, "dk_stages": 2}, "shared memory"),
        (replace(DENSE, dtype=torch.float64), {}, "float64"),
    ],
)
def test_refusals(case: Case, knobs: dict[str, int], message: str) -> None:
    with _tuning.knobs(**knobs), pytest.raises(treadle.Error, match=message):
        run_backward(pinned(case))
