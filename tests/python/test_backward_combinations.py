"""Gradients of seeded random combinations of every feature. A failure prints its case."""

from dataclasses import replace
from random import Random

import pytest

from harness import device
from harness.backward import check_backward
from harness.case import Case
from harness.draw import draw_call, draw_kernel

KERNELS, CALLS_PER_KERNEL = {"cpu": (20, 2), "cuda": (20, 6), "emulator": (2, 3)}[device.NAME]


@pytest.mark.parametrize("seed", range(KERNELS))
def test_random_combinations(seed: int) -> None:
    random = Random(1000 + seed)
    kernel = replace(
        draw_kernel(random),
        dropout=random.choice([0, 0, 0.25]),
        deterministic=seed % 2 == 0,
        bias_gradient=random.random() < 0.7,
        sinks=random.random() < 0.4,
    )
    for _ in range(CALLS_PER_KERNEL):
        case = draw_call(random, kernel, ragged=seed % 3 != 0)
        check_backward(replace(case, sinks=kernel.sinks, lse_gradient=random.random() < 0.4))


@pytest.mark.parametrize(
    ("size", "deterministic"),
    device.sample([(64, True), (128, False), (256, False), (256, True)], emulator=[(128, True)]),
)
def test_everything_at_once(size: int, deterministic: bool) -> None:
    case = Case(heads=8, k_heads=2, v_heads=4, d=size, sq=90, skv=300, gaps=True, scale=0.2)
    case = replace(case, q_offsets=(1, 50, 90), kv_offsets=(4, 200, 290), kv_lengths=(180, 31))
    case = replace(case, window=(130, 7), softcap=4.0, bias="bhqk", alibi="bh", sinks=True)
    case = replace(case, dropout=0.1, lse_gradient=True, deterministic=deterministic)
    check_backward(case, own_forward=True)
