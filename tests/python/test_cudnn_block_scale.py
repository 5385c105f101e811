"""cuDNN's block scaling: its axes, default layouts and reordering."""

from dataclasses import replace
from typing import Any

import pytest
import torch
from torch import Tensor

from harness import device
from harness.cudnn import FLOAT, Session, engines, random
from harness.memory import guards_are_intact, poisoned
from harness.quantization import E2M1, MXFP4, MXFP8, NVFP4, Format, decoded, nearest, swizzle_order
from treadle import cudnn

pytestmark = pytest.mark.devices("cpu", "cuda")

SWIZZLED = cudnn.tensor_reordering.F8_128x4
Declined = cudnn.cudnnGraphNotSupportedError


def type_of(name: str) -> Any:
    return cudnn.data_type.FP4_E2M1 if name == E2M1 else getattr(torch, name)


def values_in(memory: Tensor, name: str, dims: Any, strides: Any) -> Tensor:
    """Decodes bytes as a tensor that has strides in elements."""
    memory = memory.cpu()
    if name == E2M1:
        codes = torch.stack([memory & 15, memory >> 4], -1).flatten()
    else:
        codes = memory.view(getattr(torch, name))
    return decoded(codes, name).as_strided(dims, strides)


def tile_order(batch: int, rows: int, blocks: int) -> tuple[Tensor, int, int]:
    """Where each scale lies, and the padded dims."""
    down, across = -(-rows // 128) * 128, -(-blocks // 4) * 4
    starts = torch.arange(batch).view(-1, 1, 1) * down * across
    return starts + swizzle_order(down, across)[:rows, :blocks], down, across


def quantized(x: Tensor, form: Format) -> tuple[Tensor, Tensor]:
    scales = form.scales_for(form.amax(x))
    return nearest(x / form.spread(scales, x.shape), form.values), scales


def draw_operand(session: Session, form: Format, lines: int, is_b: bool) -> tuple[Any, Tensor]:
    """A dequantised (2, lines, 96) or its transpose. Its scales are reordered, among NaNs."""
    generator, size = torch.Generator().manual_seed(lines), form.block[1]
    count = 2 * lines * 96
    if form.values == E2M1:
        memory = torch.randint(256, (count // 2,), generator=generator, dtype=torch.uint8)
    else:
        memory = random(count).cpu().round().to(torch.float8_e4m3fn).view(torch.uint8)
    scales = torch.randint(-1, 2, (2, lines, 96 // size), generator=generator).exp2()
    order, down, across = tile_order(*scales.shape)
    tiles = torch.full((2 * down * across,), 255, dtype=torch.uint8)
    tiles[order] = scales.to(type_of(form.scales)).view(torch.uint8)

    def declare(data: Tensor, rows: int, columns: int, name: str) -> Any:
        layout = torch.empty(2, rows, columns, device="meta")
        layout = layout.mT if is_b else layout
        return session.input(data.to(device.MEMORY), layout.shape, layout.stride(), type_of(name))

    operand = session.graph.block_scale_dequantize(
        declare(memory, lines, 96, form.values),
        declare(tiles, down, across, form.scales).set_reordering_type(SWIZZLED),
        [size, 1] if is_b else size,
    )
    wanted = values_in(memory, form.values, (2, lines, 96), (lines * 96, 96, 1))
    wanted = wanted * form.spread(scales, wanted.shape)
    return operand, wanted.mT if is_b else wanted


@pytest.mark.parametrize("form", [MXFP8, NVFP4], ids=str)
def test_a_matmul_takes_in_the_scales_of_its_operands(form: Format) -> None:
    session = Session(FLOAT)
    (a, left), (b, right) = (
        draw_operand(session, form, 137, False),
        draw_operand(session, form, 40, True),
    )
    c = session.graph.matmul(a, b)
    # Every product is a multiple of 2^-4, and no sum needs more than 24 bits.
    assert torch.equal(session.run(c)[0].double().cpu(), left @ right)
    assert engines(session.graph) == ["narrow" if device.ENGINE == "sm90" else device.ENGINE]
    session.assert_survives_serialisation(c)


def bound_bytes(session: Session, tensor: Any, name: str, count: int) -> Tensor:
    session.pack[tensor] = poisoned([count // 2 if name == E2M1 else count], torch.uint8)
    tensor.set_data_type(type_of(name))
    return session.pack[tensor]


@pytest.mark.parametrize(
    ("form", "dims", "axis", "transpose", "strides", "scale_strides"),
    [
        (MXFP8, (6, 64), None, False, [64, 1], [2, 1]),
        (MXFP8, (64, 6), 0, False, [6, 1], [6, 1]),
        (MXFP8, (6, 64, 1, 1), 1, False, [64, 1, 1, 1], [2, 1, 1, 1]),
        (MXFP4, (3, 64, 10, 1), 1, True, [64, 1, 192, 192], [2, 1, 6, 6]),
        (
            replace(NVFP4, has_global_scale=False),
            (3, 5, 32, 1),
            2,
            False,
            [160, 32, 1, 1],
            [10, 2, 1, 1],
        ),
        (MXFP8, (64, 3, 4), 0, False, [12, 4, 1], [12, 4, 1]),
    ],
    ids=str,
)
def test_quantisation_follows_its_axis_and_has_cudnns_default_strides(
    form: Format, dims: Any, axis: int | None, transpose: bool, strides: Any, scale_strides: Any
) -> None:
    session, x, size = Session(), random(*dims), form.block[1]
    y, scale = session.graph.block_scale_quantize(session.input(x), size, axis, transpose)
    y_bytes = bound_bytes(session, y, form.values, x.numel())
    scale_bytes = bound_bytes(session, scale, form.scales, x.numel() // size)
    session.run(y, scale)
    assert (y.get_stride(), scale.get_stride()) == (strides, scale_strides)

    axis = -1 if axis is None else axis
    wanted = quantized(x.double().cpu().movedim(axis, -1), form)
    results = ((y, y_bytes, form.values), (scale, scale_bytes, form.scales))
    for (tensor, memory, name), values in zip(results, wanted, strict=True):
        actual = values_in(memory, name, tensor.get_dim(), tensor.get_stride())
        assert torch.equal(actual.movedim(axis, -1), values)
        assert guards_are_intact(memory)
    session.assert_survives_serialisation(y, scale)


@pytest.mark.parametrize("declares_padding", [False, True])
def test_a_product_is_quantised_with_reordered_scales(declares_padding: bool) -> None:
    session, a, b = Session(), random(2, 137, 32).round(), random(2, 32, 96).round()
    graph = session.graph
    y, scale = graph.block_scale_quantize(graph.matmul(session.input(a), session.input(b)), 32, 2)
    order, down, across = tile_order(2, 137, 3)
    if declares_padding:
        scale.set_dim([2, down, across]).set_stride([down * across, across, 1])
    y_bytes = bound_bytes(session, y, MXFP8.values, 2 * 137 * 96)
    tiles = bound_bytes(
        session, scale.set_reordering_type(SWIZZLED), MXFP8.scales, 2 * down * across
    )
    session.run(y, scale)
    values, scales = quantized((a.double() @ b.double()).cpu(), MXFP8)
    assert torch.equal(values_in(y_bytes, MXFP8.values, values.shape, y.get_stride()), values)
    assert torch.equal(values_in(tiles, MXFP8.scales, tiles.shape, [1])[order], scales)
    assert guards_are_intact(tiles)
    assert engines(graph) == [device.ENGINE]


def test_virtual_values_and_scales_can_be_dequantised_again() -> None:
    session, x = Session(FLOAT), random(6, 64, 1, 1)
    y, scale = session.graph.block_scale_quantize(session.input(x), 32, axis=1)
    y.set_data_type(type_of(MXFP8.values))
    scale.set_data_type(type_of(MXFP8.scales)).set_reordering_type(SWIZZLED)
    (out,) = session.run(session.graph.block_scale_dequantize(y, scale, 32))
    values, scales = quantized(x.double().cpu().view(6, 64), MXFP8)
    assert torch.equal(out.double().cpu().view(6, 64), values * MXFP8.spread(scales, (6, 64)))


def test_blocks_of_any_size_may_be_partial() -> None:
    session, x, scales = Session(FLOAT), random(2, 50, 40), random(2, 2, 3)
    y = session.graph.block_scale_dequantize(session.input(x), session.input(scales), [47, 17])
    spread = scales.float().repeat_interleave(47, 1).repeat_interleave(17, 2)
    assert torch.equal(session.run(y)[0], x * spread[:, :50, :40])


def _quantize(graph: Any, x: Any, size: int, values: Any, axis: int | None = None) -> Any:
    y, scale = graph.block_scale_quantize(x, size, axis)
    scale.set_output(True).set_data_type(FLOAT)
    return y.set_data_type(values)


E4M3, FP4 = cudnn.data_type.FP8_E4M3, cudnn.data_type.FP4_E2M1


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("describe", "error", "message"),
    [
        (lambda g, x: _quantize(g, x, 24, E4M3), Declined, "block_size is 24"),
        (lambda g, x: _quantize(g, x, 0, E4M3), ValueError, "block_size is 0"),
        (lambda g, x: _quantize(g, x, 32, E4M3, axis=3), ValueError, "axis is 3"),
        (lambda g, x: _quantize(g, x, 32, torch.int8), Declined, "has type INT8"),
        (lambda g, x: g.block_scale_quantize(x, 32)[0], Declined, "only one of its results"),
        (lambda g, x: g.block_scale_dequantize(x, x, [1, 32]), ValueError, "blocks of"),
        (lambda g, x: g.block_scale_dequantize(x, x, [2, 2, 2]), Declined, "one matrix"),
        (lambda g, x: g.block_scale_dequantize(x, x, []), ValueError, "block_size is not set"),
        (lambda g, x: g.block_scale_dequantize(x, x, 1, True), Declined, "is_negative_scale"),
        (lambda g, x: g.neg(x.set_data_type(FP4)), Declined, "only block scaling"),
        (lambda g, x: g.neg(x).set_data_type(FP4), Declined, "only block scaling"),
        (lambda g, x: g.neg(x.set_reordering_type(SWIZZLED)), Declined, "reordered"),
    ],
)
def test_what_cannot_be_honoured_is_refused(describe: Any, error: type, message: str) -> None:
    session = Session()
    with pytest.raises(error, match=message):
        session.run(describe(session.graph, session.input(random(2, 8, 96))))
