"""Reductions in a matmul's epilogue. Small integers keep the totals exact."""

import itertools
import math

import pytest
import torch

from harness.device import sample
from harness.fusion import Fusion
from harness.tilings import marking_hoppers
from test_matmul import BF16, check_one_step, product, small, tiles

TILES = [
    tiles(2, 1, 224, share=2),
    tiles(2, 2, 80, swapped=1, share=1),
    tiles(1, 1, 48),
    tiles(2, 2, 128, turns=1),
    tiles(2, 1, 64, parts=2),
    tiles(2, 1, 96, parts=2, joins=1),
]
AXES = [[0], [1], [0, 1]]


@pytest.mark.parametrize(
    ("knobs", "axes"),
    marking_hoppers(
        sample(
            list(itertools.product([{}, *TILES], AXES)),
            emulator=[(TILES[0], [1]), (TILES[0], [0]), (TILES[1], [0, 1])],
            cpu=[({}, axes) for axes in AXES],
        )
    ),
    ids=str,
)
def test_totals_beside_the_result(knobs: dict[str, int], axes: list[int]) -> None:
    f, c = product(171, 264, 72)
    # What lies past the edge would show as the bias.
    y = f.call("add", c, small(f, [264]), dtype=BF16)
    f.output(y)
    for mode in ["sum", "abs_max", "min"]:
        f.output(f.reduce(mode, y, axes))
    check_one_step(f, **knobs)


@pytest.mark.parametrize("axes", sample([[0, 2], [1], [0, 1, 2]], emulator=[[0, 2]]), ids=str)
def test_means_and_norms_of_a_batch(axes: list[int]) -> None:
    f = Fusion()
    c = f.call("abs", f.matmul(small(f, (3, 37, 40)), small(f, (40, 301))))
    f.output(f.reduce("mean", c, axes))
    f.output(f.reduce("norm2", c, axes))
    check_one_step(f, exact=False)


@pytest.mark.devices("cpu", "cuda")
def test_a_nan_reaches_the_maximum() -> None:
    f, c = product(70, 72, 8)
    offsets = torch.zeros(70, 72)
    offsets[69, 5] = math.nan
    f.output(f.reduce("max", f.call("add", c, f.input(offsets)), [1]))
    check_one_step(f)
