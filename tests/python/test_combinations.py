"""Seeded random combinations of every feature. A failure prints its case, ready to paste."""

from dataclasses import replace
from random import Random

import pytest

from harness import device
from harness.case import Case
from harness.check import check
from harness.draw import draw_cache_call, draw_cache_kernel, draw_call, draw_kernel

KERNELS, CALLS_PER_KERNEL = {"cpu": (32, 3), "cuda": (32, 6), "emulator": (4, 4)}[device.NAME]
CACHE_KERNELS = {"cpu": 20, "cuda": 32, "emulator": 2}[device.NAME]


@pytest.mark.parametrize("seed", range(KERNELS))
def test_random_combinations(seed: int) -> None:
    random = Random(seed)
    kernel = draw_kernel(random)
    for _ in range(CALLS_PER_KERNEL):
        check(draw_call(random, kernel, ragged=seed % 3 != 0))


@pytest.mark.parametrize("seed", range(CACHE_KERNELS))
def test_random_caches(seed: int) -> None:
    random = Random(seed)
    kernel = draw_cache_kernel(random)
    for _ in range(CALLS_PER_KERNEL):
        check(draw_cache_call(random, kernel))


@pytest.mark.parametrize("size", [64, 128, 256])
def test_everything_at_once(size: int) -> None:
    case = Case(heads=8, k_heads=2, v_heads=4, d=size, sq=90, skv=300, gaps=True, scale=0.2)
    case = replace(case, q_offsets=(1, 50, 90), kv_offsets=(4, 200, 290), kv_lengths=(180, 31))
    check(replace(case, window=(130, 7), softcap=4.0, bias="bhqk", alibi="bh", sinks=True))
