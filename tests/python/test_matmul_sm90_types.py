"""Integers and TF32 on Hopper's tensor cores."""

import itertools

import pytest
import torch

from harness.device import sample
from harness.fusion import Fusion, Value
from test_matmul import check_one_step, tiles

pytestmark = [pytest.mark.devices("emulator", "cuda"), pytest.mark.hopper]
TILES = [
    {},
    tiles(2, 1, 256, share=2),
    tiles(2, 2, 48, swapped=1, parts=2, joins=1),
    tiles(2, 2, 144, turns=1),
]
BYTES = list(itertools.product([torch.int8, torch.uint8], repeat=2))


@pytest.mark.parametrize(
    ("knobs", "types"),
    sample(list(zip(TILES, BYTES, strict=True)), emulator=[(TILES[1], BYTES[1])]),
    ids=str,
)
def test_integer_sums_are_exact(knobs: dict[str, int], types: tuple) -> None:
    torch.manual_seed(0)
    f, depth = Fusion(), sample(4112, emulator=272)
    a, b = (torch.randint(0, 256, (n, depth)).to(t) for n, t in zip([150, 70], types, strict=True))
    f.output(f.matmul(f.input(a), f.input(b.T, order=[1, 0])))
    check_one_step(f, **knobs)


@pytest.mark.parametrize(
    ("knobs", "columns_first"),
    sample([*((x, True) for x in TILES), ({}, False)], emulator=[(TILES[2], True)]),
    ids=str,
)
def test_tf32_rounds_to_nearest(knobs: dict[str, int], columns_first: bool) -> None:
    torch.manual_seed(0)
    f = Fusion()
    a = torch.randint(-3, 4, (150 if columns_first else 1030, 100))
    b = torch.randint(-3, 4, (100, 72))
    # Cutting the bits off would leave each just short of its integer.
    given_a = f.input(a * (1 - 2**-14))
    given_b = f.input(b * (1 - 2**-14), order=[1, 0] if columns_first else [0, 1])
    product = f.graph.matmul(given_a.handle, given_b.handle, None, allow_tf32=True)
    f._engines.add("sm90")
    f.output(Value(product, (a @ b).double()))
    check_one_step(f, **knobs)
