"""The forward pass of `sm80`, pinned by name.

The other attention tests serve it too where the `sm90` engines decline the device, as they do under
TREADLE_TEST_SHARED_KIB. These few cases go through each of its paths in every run.
"""

from dataclasses import replace

import pytest
import torch

import treadle
from harness import device
from harness.case import Case, packed, serving
from harness.check import assert_matches, check, run
from harness.masks import block_mask, interval_mask, speckled_mask
from treadle import _tuning

pytestmark = pytest.mark.devices("emulator", "cuda")

PINNED = {"engine": "sm80"}
DENSE = Case(batch=2, heads=4, k_heads=2, sq=150, skv=270, d=40, causal=True, sinks=True)
FEATURES = {"softcap": 3.0, "dropout": 0.3, "bias": "hqk", "alibi": "h", "window": (90, 20)}
FLOAT8 = {"cache_dtype": torch.float8_e4m3fn, "descales": "bh"}
MLA = serving([1, 2], [300, 45], heads=8, k_heads=1, d=64, dv=328, qv=True)
CASES = {
    "dense": DENSE,
    "prefill and decode in FP8 pages": serving(
        [70, 1, 0, 2], [100, 1100, 9, 2], heads=4, k_heads=1, d=48, page_size=5, **FLOAT8
    ),
    "latent decode": MLA,
    "packed float32 with features": replace(
        packed([70, 0, 33], [90, 7, 140]), d=20, dv=36, dtype=torch.float32, **FEATURES
    ),
    "D128": replace(DENSE, d=128, sq=700, skv=650),
    "D256": replace(DENSE, d=256, dtype=torch.float16),
    "D512": replace(DENSE, d=512),
    "latent prefill": replace(MLA, sq=90, q_offsets=(0, 50, 90), max_q_length=50, dv=512),
    "latent decode in two strips": replace(MLA, heads=64, d=32, dv=64),
    "features": replace(DENSE, d=128, causal=False, **FEATURES),
    "float32": replace(DENSE, d=128, dtype=torch.float32),
    "decode": Case(batch=3, heads=8, k_heads=2, sq=1, skv=3000, d=128, kv_lengths=(3000, 0, 77)),
}


@pytest.mark.parametrize("name", device.sample(list(CASES), emulator=list(CASES)[:4]))
def test_each_path(name: str) -> None:
    check(CASES[name].arguments() | PINNED)


@pytest.mark.parametrize(
    "make_mask",
    device.sample(
        [speckled_mask, interval_mask, lambda case: block_mask(case, (64, 64))],
        emulator=[speckled_mask],
    ),
)
def test_a_plan_of_several_words(make_mask) -> None:
    case = Case(heads=1, sq=140, skv=2200, d=16, window=(2100, 0))
    arguments, mask = case.arguments(), make_mask(case)
    results = run(arguments | PINNED | {"mask": mask.plan})
    assert_matches(mask.as_bias(arguments), *results)


@pytest.mark.parametrize("rise", [1.0, 2.5, 30.0])
def test_scores_that_keep_rising_pass_the_lagging_peaks(rise: float) -> None:
    """Blocks go from the last to the first. Each lifts a row's scores by up to `rise`."""
    arguments = DENSE.arguments()
    q, k = arguments["q"], arguments["k"]
    q[..., 0] = torch.linspace(-1, 1, DENSE.sq).roll(50)[:, None]
    k[..., 0] = torch.arange(DENSE.skv, 0, -1)[:, None] * (rise / 64 * DENSE.d**0.5)
    check(arguments | PINNED)


ONE_STAGE = {"stages": 1, "key_block": 32, "q_in_registers": 1}


@pytest.mark.parametrize(
    "knobs",
    device.sample(
        [
            ONE_STAGE,
            {"strips": 1, "row_warps": 8, "key_block": 16, "slack": 0, "interleaves": 0},
            {"row_warps": 2, "key_block": 64, "pack_shift": 0, "resident_blocks": 4},
        ],
        emulator=[ONE_STAGE],
    ),
    ids=str,
)
def test_knobs_do_not_change_the_result(knobs: dict[str, int]) -> None:
    with _tuning.knobs(**knobs):
        check(DENSE.arguments() | PINNED)


@pytest.mark.parametrize(
    ("case", "knobs", "message"),
    [
        (DENSE, {"consumers": 2}, "no knob named consumers"),
        (DENSE, {"key_block": 48}, "powers of two"),
        (replace(DENSE, d=256), {"strips": 2}, "of 224 registers"),
        (replace(DENSE, d=576), {}, "v has head size 576"),
        (replace(DENSE, dtype=torch.float32, **FLOAT8), {}, "the cache is FP8"),
    ],
)
def test_refusals(case: Case, knobs: dict[str, int], message: str) -> None:
    with _tuning.knobs(**knobs), pytest.raises(treadle.Error, match=message):
        run(case.arguments() | PINNED)
