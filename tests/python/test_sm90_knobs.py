"""Every schedule of the Hopper kernel gives the right result, whichever one is the default."""

import pytest

import treadle
from harness.case import Case
from harness.check import check
from treadle import _tuning

pytestmark = pytest.mark.devices("emulator", "cuda")

DENSE = [
    Case(batch=2, heads=4, k_heads=2, sq=333, skv=401, causal=True),
    Case(heads=3, sq=700, skv=650, window=(150, 30)),
    Case(batch=3, sq=130, skv=20),
]


@pytest.mark.parametrize(
    "knobs",
    [
        {"consumers": 2, "key_block": 176, "width_step": 48, "kv_stages": 2},
        {"consumers": 2, "key_block": 128, "q_in_registers": 1, "q_stages": 1},
        {"consumers": 3, "key_block": 64, "q_stages": 1, "staged_output": 0},
        {"multicast": 1, "cluster": 2, "kv_stages": 2},
        {"multicast": 1, "cluster": 1, "kv_stages": 2, "pack_shift": 0},
    ],
    ids=str,
)
def test_knobs_do_not_change_the_result(knobs):
    with _tuning.knobs(**knobs):
        for case in DENSE:
            check(case)


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        ({"stages": 2}, "no knob named stages"),
        ({"key_block": 100}, "key_block is 100"),
        ({"key_block": 256, "kv_stages": 8}, "shared memory"),
        ({"consumers": 3, "key_block": 192, "kv_stages": 2}, "registers"),
    ],
)
def test_impossible_knobs_are_refused(knobs, message):
    with _tuning.knobs(**knobs), pytest.raises(treadle.InvalidArgumentError, match=message):
        check(Case())
