"""Score functions in every engine."""

from dataclasses import replace

import pytest
import torch

from harness import device
from harness.backward import check_backward
from harness.case import Case, packed, serving
from harness.check import check, kernels_fetched
from harness.device import DTYPES, sample

FUNCTIONS = ["cap", "negative_cap", "mask", "lowest", "alibi", "wave", "mixed"]
GRADIENTS = ["straight_through", "clipped"]
BASE = Case(batch=2, heads=4, k_heads=2, sq=70, skv=150, spread=2)
# Lengths, packing, the other terms, and heads wide enough to split the backward pass's roles.
COMPANIONS = [
    replace(BASE, q_lengths=[0, 33, 70], kv_lengths=[9, 0, 131], dropout=0.2, sinks=True),
    replace(packed([40, 0, 75], [90, 3, 61]), causal=True, bias="hqk", alibi="h"),
    replace(BASE, bias="qk", bias_dtype=torch.bool, window=(50, 9), scale=-0.2),
    replace(BASE, batch=1, d=256, causal=True),
    replace(BASE, batch=1, d=256, dropout=0.3, bias="k"),
]


def pairs(names: list[str], cases: list[Case]) -> list[Case]:
    return [replace(case, score_function=name) for name in names for case in cases]


@pytest.mark.parametrize(
    "case",
    sample(
        pairs(FUNCTIONS + GRADIENTS, [BASE])
        + pairs(["negative_cap", "mixed"], [replace(BASE, dtype=dtype) for dtype in DTYPES[1:]]),
        emulator=pairs(["mixed"], [BASE]),
    ),
    ids=repr,
)
def test_both_passes(case: Case) -> None:
    check_backward(case, own_forward=True)


@pytest.mark.parametrize(
    "case",
    sample(
        pairs(["cap", "mixed", "clipped"], COMPANIONS) + pairs(["mask"], COMPANIONS[1:3]),
        cpu=pairs(["mixed", "clipped"], COMPANIONS[:3]),
        emulator=pairs(["cap"], COMPANIONS[3:4]),
    ),
    ids=repr,
)
def test_with_other_options(case: Case) -> None:
    check_backward(case, own_forward=True)


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("d", [64, 256])
def test_what_the_function_gives_at_hidden_scores_is_ignored(d: int) -> None:
    case = replace(BASE, d=d, score_function="root", causal=True, diagonal="top_left")
    check_backward(case, own_forward=True)


DECODES = [
    Case(heads=6, k_heads=2, sq=3, skv=1600, kv_lengths=[1600, 0, 65], q_lengths=[3, 1, 2]),
    Case(heads=8, k_heads=1, sq=1, skv=300, cache_dtype=torch.float8_e4m3fn, descales="h"),
    serving([1, 90, 2], [300, 120, 17], heads=4, k_heads=2, skv=304, kv_starts=[5, 0, 3]),
]


@pytest.mark.parametrize(
    "case",
    sample(pairs(["cap", "mixed"], DECODES), emulator=pairs(["mixed"], DECODES[:1])),
    ids=repr,
)
def test_decoding(case: Case) -> None:
    check(case)


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("name", ["cap", "mixed"])
def test_many_blocks(name: str) -> None:
    rows = 1100 if device.NAME == "cuda" else 300
    case = Case(heads=2, k_heads=1, sq=rows, skv=rows + 250, d=128, causal=True)
    check_backward(replace(case, score_function=name), own_forward=True)


@pytest.mark.devices("emulator", "cuda")
def test_new_numbers_need_no_new_kernel() -> None:
    def check_with(cap: float, shift: int) -> None:
        def score_mod(s, b, h, i, j):  # type: ignore[no-untyped-def]
            return torch.where(j <= i + shift, cap * torch.tanh(s / 7), -torch.inf)

        check(Case(sq=20, skv=20).arguments() | {"score_mod": score_mod})

    check_with(5.0, 3)
    before = kernels_fetched()
    for cap, shift in ((7.5, 4), (-3.0, 0), (0.0, -11)):
        check_with(cap, shift)
    assert kernels_fetched() == before
