"""The engine for few rows by 4- and 8-bit weights. Small values keep the sums exact."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import replace

import pytest
import torch
from torch import Tensor

import treadle
from harness import memory, quantization
from harness.device import sample
from harness.fusion import Value
from harness.groups import Grouped, rows_are_untouched
from harness.quantization import (
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    MXFP4,
    MXFP8,
    Format,
    QuantizedFusion,
    is_packed,
)

pytestmark = [pytest.mark.devices("emulator", "cuda"), pytest.mark.hopper]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
NVFP4, FP8_BLOCKS = quantization.NVFP4, quantization.FP8_TILES
INT4 = Format("int4", "float16", (1, 64))
UNSCALED = [Format(name, "", (1, 32)) for name in ["int8", "uint8", E4M3, E5M2]]
SCALED = [
    *(NVFP4, MXFP4, MXFP8, FP8_BLOCKS, INT4),
    *(replace(one, is_swizzled=True) for one in (NVFP4, MXFP4, MXFP8)),
    replace(NVFP4, block=(16, 16)),
    Format(E2M1, "float32", (3, 96)),
    Format("int8", "bfloat16", (1, 32)),
]


class Narrow(Grouped, QuantizedFusion):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)

    def rows(self, shape: Sequence[int], dtype: torch.dtype = BF16, **layout: object) -> Value:
        return self.input(torch.randint(-3, 4, tuple(shape)).to(dtype), **layout)

    def exact(self, form: Format, shape: Sequence[int]) -> Value:
        """A dequantised tensor of short values."""
        if is_packed(form.values):
            codes = torch.randint(16, tuple(shape), dtype=torch.uint8)
        else:
            codes = torch.randint(0 if form.values == "uint8" else -4, 5, tuple(shape))
            codes = codes.to(getattr(torch, form.values))
        scales = torch.randint(-1, 3, form.scale_shape(shape)).exp2()
        if form.scales != E8M0:
            scales *= torch.tensor([1, -1.5])[torch.randint(2, scales.shape)]
        return self.scaled(form, codes, scales.to(getattr(torch, form.scales or "float32")))

    def scaled(self, form: Format, codes: Tensor, scales: Tensor) -> Value:
        # Padding starts each line on 16 bytes. Its codes are NaN, or else not 0.
        per_byte = 2 if is_packed(form.values) else 1
        lines = codes.view(torch.uint8)
        lines = lines[..., 0::2] | lines[..., 1::2] << 4 if per_byte == 2 else lines
        stored = memory.poisoned((*lines.shape[:-1], -(-lines.shape[-1] // 16) * 16), torch.uint8)
        stored[..., : lines.shape[-1]] = lines
        strides = [stride * per_byte for stride in stored.stride()[:-1]]
        handle = self.graph.input(form.values, codes.shape, [*strides, 1], "")
        self._inputs.append((handle, stored))
        values = Value(handle, quantization.decoded(codes, form.values))
        if not form.scales:
            return values
        global_scale = self.input(torch.tensor(0.5)) if form.has_global_scale else None
        return self.dequantize(values, self.scales(scales, form), form, global_scale)

    def weights(self, form: Format, shape: Sequence[int]) -> Value:
        """B, given the `shape` of a linear layer's weight: (..., N, K)."""
        rank = len(shape)
        return self.transpose(self.exact(form, shape), [*range(rank - 2), rank - 1, rank - 2])

    def check_narrow(self, **knobs: int) -> None:
        assert self.check(exact=True, **knobs).engines() == ["narrow"]


@pytest.mark.parametrize(
    ("form", "dtype"),
    sample(
        list(itertools.product([NVFP4, MXFP4, MXFP8, INT4, *UNSCALED], [BF16, FP16])),
        emulator=[(NVFP4, BF16), (MXFP4, FP16)],
    ),
    ids=str,
)
def test_every_code_by_every_scale_is_exact(form: Format, dtype: torch.dtype) -> None:
    """Each line has one scale and one weight, at a depth that moves from line to line."""
    f, depth = Narrow(), 32
    form = replace(form, has_global_scale=False)
    values = torch.arange(16 if is_packed(form.values) else 256, dtype=torch.uint8)
    scales = torch.arange(256 if form.scales else 1, dtype=torch.uint8)
    values, scales = torch.cartesian_prod(values, scales).T
    codes = torch.zeros(len(values), depth, dtype=torch.uint8)
    codes[torch.arange(len(values)), torch.randint(depth, values.shape)] = values
    if not is_packed(form.values):
        codes = codes.view(getattr(torch, form.values))
    # A scale of two bytes repeats its one.
    scale_type = getattr(torch, form.scales or "uint8")
    scales = scales[:, None].repeat(1, form.scale_shape(codes.shape)[1] * scale_type.itemsize)
    b = f.transpose(f.scaled(form, codes, scales.view(scale_type)), [1, 0])
    f.output(f.matmul(f.input(torch.ones(1, depth, dtype=dtype)), b))
    f.check_narrow(**({"wgmma": 1} if form.scales == E4M3 and dtype == FP16 else {}))


@pytest.mark.parametrize(
    ("form", "dtype"),
    sample(
        list(zip(SCALED + UNSCALED, itertools.cycle([BF16, FP16, BF16]))),
        emulator=[(MXFP4, BF16), (INT4, FP16)],
    ),
    ids=str,
)
def test_formats_with_ragged_edges(form: Format, dtype: torch.dtype) -> None:
    f = Narrow()
    depth = 704 if form.block[0] == 16 else 664
    f.output(f.matmul(f.rows((13, depth), dtype, gaps=True), f.weights(form, (149, depth))))
    f.check_narrow()


TILINGS = [
    {"rows": 16, "columns": 112, "teams": 2, "parts": 2, "stages": 2},
    {"rows": 8, "columns": 16, "teams": 1, "parts": 1},
    {"rows": 24, "columns": 160, "teams": 3, "parts": 1},
    {"rows": 64, "columns": 96, "teams": 2, "parts": 3},
    {"rows": 40, "columns": 32, "teams": 1, "parts": 1},
    {"rows": 16, "columns": 256, "teams": 2, "parts": 1},
    {"rows": 16, "columns": 80, "teams": 2, "parts": 4, "joins": 1},
]
WGMMA_TILINGS = [
    {"wgmma": 1, "rows": 24, "columns": 128, "parts": 1, "stages": 2},
    {"wgmma": 1, "rows": 64, "columns": 128, "parts": 3},
    {"wgmma": 1, "rows": 40, "columns": 128, "parts": 3, "joins": 1},
    {"wgmma": 1, "rows": 8, "columns": 64, "parts": 1},
    {"wgmma": 1, "rows": 32, "columns": 192, "parts": 1},
    {"rows": 16, "columns": 112, "wgmma": 0},
    {"rows": 8, "columns": 48, "wgmma": 0, "teams": 3},
]


@pytest.mark.parametrize(
    ("knobs", "form"),
    sample(
        [
            *itertools.product(TILINGS, [replace(NVFP4, is_swizzled=True), FP8_BLOCKS]),
            *itertools.product(WGMMA_TILINGS, [NVFP4, MXFP4, FP8_BLOCKS]),
            *itertools.product(
                WGMMA_TILINGS[:1], [*UNSCALED, Format("int8", "bfloat16", (1, 256))]
            ),
        ],
        emulator=[
            (TILINGS[0], replace(NVFP4, is_swizzled=True)),
            (WGMMA_TILINGS[0], NVFP4),
            (WGMMA_TILINGS[2], FP8_BLOCKS),
        ],
    ),
    ids=str,
)
def test_tilings_run_on_through_batches(knobs: dict[str, int], form: Format) -> None:
    f = Narrow()
    m, n, k = sample([70, 1500, 2816], emulator=[19, 136, 1280])
    c = f.matmul(f.rows((2, m, k)), f.weights(form, (2, n, k)))
    f.output(f.call("add", c, f.rows([n]), dtype=BF16))
    f.check_narrow(**knobs)


@pytest.mark.parametrize(
    ("form", "is_interleaved"),
    sample([(NVFP4, False), (MXFP4, True), (FP8_BLOCKS, False)], emulator=[(FP8_BLOCKS, True)]),
    ids=str,
)
def test_gated_views_meet_in_the_epilogue(form: Format, is_interleaved: bool) -> None:
    f, width = Narrow(), 88
    c = f.matmul(f.rows((20, 384)), f.weights(form, (2 * width, 384)))
    halves = [
        slice(i, None, 2) if is_interleaved else slice(i * width, (i + 1) * width) for i in (0, 1)
    ]
    gate, up = (f.slice(c, slice(None), half) for half in halves)
    f.output(f.call("sub", f.call("relu", gate), up))
    f.check_narrow(parts=1, wgmma=int(form != NVFP4))


@pytest.mark.parametrize(
    ("form", "is_routed"),
    sample(
        list(itertools.product([MXFP4, NVFP4, FP8_BLOCKS], [True, False])), emulator=[(MXFP4, True)]
    ),
    ids=str,
)
def test_groups_of_rows(form: Format, is_routed: bool) -> None:
    f, sizes, columns, depth = Narrow(), [3, 0, 19, 1, 0, 8], sample(1000, emulator=40), 352
    rows, routing = sum(sizes) + 4, {}
    if is_routed:
        # Some indices lie outside their tensors.
        gather, scatter = torch.randint(-1, 12, [rows]), torch.randperm(rows) - 1
        routing = {"gather": f.indices(gather), "scatter": f.indices(scatter, torch.int64)}
    a, b = f.rows((11 if is_routed else rows, depth)), f.weights(form, (3, columns, depth))
    c = f.grouped_matmul(a, b, f.offsets(sizes, 2), bias=f.rows((3, columns)), **routing)
    result = f.output(c)
    f.check_narrow(rows=8, wgmma=int(form == NVFP4 or (form == FP8_BLOCKS and is_routed)))
    assert rows_are_untouched(result, c)


@pytest.mark.parametrize("parts", sample([1, 2], emulator=[1]))
def test_a_quantised_input_and_a_reduction_get_stages_of_their_own(parts: int) -> None:
    f = Narrow()
    c = f.matmul(f.exact(MXFP8, (5, 512)), f.weights(MXFP4, (48, 512)))
    f.output(c)
    f.output(f.reduce("abs_max", c, [1]))
    f.check_narrow(parts=parts)


@pytest.mark.parametrize("seed", sample(range(8), emulator=[0]))
def test_random_problems(seed: int) -> None:
    choose, f = random.Random(seed), Narrow()
    form = choose.choice([one for one in SCALED if one.block != (16, 16)] + UNSCALED)
    m, n = (
        round(2 ** choose.uniform(0, sample(7.3, emulator=5))),
        choose.randint(2, sample(3000, emulator=99)),
    )
    k = 4 * choose.randint(8, sample(700, emulator=150))
    a = f.rows((m, k), choose.choice([BF16, FP16]), order=choose.choice([[0, 1], [1, 0]]))
    if seed % 2 == 0:
        a = f.call("relu", a, dtype=f.dtype(a))
    f.output(f.call("mul", f.matmul(a, f.weights(form, (n, k))), f.rows((m, 1), FP32)))
    f.check_narrow()


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        ({"rows": 12}, "knob rows is 12"),
        ({"rows": 64, "columns": 256}, "no tiling with these knobs"),
        ({"swapped": 1}, "narrow engine has no knob named swapped"),
    ],
    ids=str,
)
def test_bad_knobs_are_refused(knobs: dict[str, int], message: str) -> None:
    f = Narrow()
    f.output(f.matmul(f.rows((4, 64)), f.weights(NVFP4, (16, 64))))
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        f.run(**knobs)


def test_many_rows_are_left_to_another_engine() -> None:
    f = Narrow()
    f.output(f.matmul(f.rows((385, 64)), f.weights(NVFP4, (16, 64))))
    with pytest.raises(treadle.UnsupportedError, match="385 rows; it must have at most 384"):
        f.run("narrow")
