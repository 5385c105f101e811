"""Block scales and quantised results within the Hopper kernel, where they need no workspace."""

import itertools
from dataclasses import replace

import pytest
import torch

from harness.device import sample
from harness.fusion import Value
from harness.groups import Grouped
from harness.quantization import (
    E5M2,
    FP8_ROWS,
    FP8_TILES,
    MXFP4,
    MXFP8,
    NVFP4,
    Format,
    QuantizedFusion,
)
from test_matmul import BF16, small, tiles

pytestmark = [pytest.mark.devices("emulator", "cuda"), pytest.mark.hopper]
TILES = [
    tiles(2, 1, 256, share=2),
    tiles(2, 2, 48, swapped=1),
    tiles(2, 1, 192, share=1),
    tiles(2, 2, 64),
    tiles(3, 1, 64),
    tiles(2, 1, 128, parts=3, joins=1),
]


class Scaled(Grouped, QuantizedFusion):
    def lines(self, shape: tuple[int, ...], form: Format) -> Value:
        """Small integers times powers of two keep the sums exact."""
        values = small(self, shape, getattr(torch, form.values))
        scales = torch.randint(-2, 3, form.scale_shape(shape)).float().exp2()
        return self.dequantize(values, self.scales(scales, form), form)


@pytest.fixture
def f() -> Scaled:
    torch.manual_seed(0)
    return Scaled()


@pytest.mark.parametrize(
    ("knobs", "of_b"),
    sample(
        list(itertools.product(TILES, [FP8_TILES, Format(E5M2, "float32", (1, 256))])),
        emulator=[(TILES[2], FP8_ROWS)],
    ),
    ids=str,
)
def test_scales_of_each_stage(f: Scaled, knobs: dict[str, int], of_b: Format) -> None:
    b = f.transpose(f.lines((2, 392, 656), of_b), [0, 2, 1])
    f.output(f.matmul(f.lines((2, 203, 656), FP8_ROWS), b))
    assert f.check("sm90", exact=True, **knobs).workspace_bytes() == 0


@pytest.mark.parametrize(
    ("knobs", "width", "interleaved"),
    sample(
        [(k, *view) for k in TILES[:2] for view in [(256, False), (200, False), (256, True)]],
        emulator=[(TILES[0], 256, False), (TILES[1], 200, True)],
    ),
    ids=str,
)
def test_scales_follow_gathered_rows_and_gated_columns(
    f: Scaled, knobs: dict[str, int], width: int, interleaved: bool
) -> None:
    sizes = [150, 0, 33]
    b = f.transpose(f.lines((3, 2 * width, 272), FP8_TILES), [0, 2, 1])
    gather = f.indices(torch.randint(-1, 51, [sum(sizes)]))
    c = f.grouped_matmul(f.lines((50, 272), FP8_ROWS), b, f.offsets(sizes), gather=gather)
    views = (
        [slice(0, None, 2), slice(1, None, 2)]
        if interleaved
        else [slice(width), slice(width, None)]
    )
    f.output(f.call("sub", *(f.slice(c, slice(None), view) for view in views)))
    # The table of the groups is all that it holds.
    assert f.check("sm90", exact=True, **knobs).workspace_bytes() < 1024


def test_groups_start_anywhere_within_a_block_of_scales(f: Scaled) -> None:
    values = small(f, (300, 256), torch.float8_e4m3fn)
    scales = f.input(torch.tensor([[1.0, 2], [4, 8], [0.5, 0.25]]))
    a, b = f.dequantize(values, scales, FP8_TILES), f.lines((2, 40, 256), FP8_ROWS)
    f.output(f.grouped_matmul(a, f.transpose(b, [0, 2, 1]), f.offsets([110, 190])))
    assert f.check("sm90", exact=True, **tiles(1, 1, 64, swapped=1)).workspace_bytes() < 1024


RESULTS = [FP8_ROWS, replace(MXFP8, values=E5M2, is_swizzled=True), MXFP4, NVFP4]


@pytest.mark.parametrize(
    ("form", "knobs"),
    sample(
        list(itertools.product(RESULTS, [TILES[0], tiles(2, 2, 128, turns=1)])),
        emulator=[(NVFP4, TILES[0]), (RESULTS[1], tiles(3, 1, 128))],
    ),
    ids=str,
)
def test_quantized_results(f: Scaled, form: Format, knobs: dict[str, int]) -> None:
    rows, columns = (256, 384) if form.is_swizzled else (171, 296)
    c = f.matmul(small(f, (2, rows, 40)), small(f, (2, 40, columns)))
    # What lies past the edge would show as the constant.
    x = f.call("sub", f.constant(200), f.call("abs", c), dtype=BF16)
    given = f.input(torch.tensor([0.7, 0.3]).view(2, 1, 1)) if form.has_global_scale else None
    stored, kept = f.quantize(x, form, given), f.output(x)
    assert f.run("sm90", **knobs).workspace_bytes() == 0
    stored.check(x.wanted, given.wanted if given else 1.0)
    assert torch.equal(kept.cpu().double(), x.wanted)
