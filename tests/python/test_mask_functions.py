"""The ways to make a mask plan, its picture, and plans and HSTU under PyTorch."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

import treadle
from harness import device, emulator, hstu
from harness.autograd import check_autograd, leaves
from harness.case import Case, packed
from harness.check import assert_matches
from harness.float8 import as_float8
from harness.masks import (
    Mask,
    block_mask,
    check_masked,
    interval_mask,
    random_intervals,
    speckled_mask,
    within,
)
from harness.memory import placed
from harness.reference import sequences
from treadle import InvalidArgumentError, MaskPlan, UnsupportedError, _core, _mask, flash_attn

with_pytorch = pytest.mark.devices("cpu", "cuda")

BASE = Case(batch=2, sq=200, skv=333, d=128)
PACKED = replace(packed((1, 129, 0, 200), (70, 300, 5, 1)), d=128)


def kinds_of_cells(visible: Tensor) -> list[list[int]]:
    """A cell that overhangs the keys is never called full here."""
    padded = torch.nn.functional.pad(visible, (0, -visible.shape[1] % 64))
    return [
        [int(cell.any()) + int(cell.all()) for cell in rows.split(64, 1)]
        for rows in padded.split(64)
    ]


@with_pytorch
def test_cells_are_sorted_exactly() -> None:
    case = replace(BASE, sq=300, skv=2176)
    for mask in (
        speckled_mask(case, batch=2, heads=2),
        interval_mask(case, 2, batch=2, heads=2),
        block_mask(case, (128, 64), filled=True),
    ):
        assert mask.plan.cells(1, 1) == kinds_of_cells(mask.visible[1, 1])


@with_pytorch
def test_the_picture_of_a_packed_sequence() -> None:
    offsets = placed(torch.tensor([0, 5, 197], dtype=torch.int32))
    ends = torch.cat([torch.arange(5), torch.arange(192)]).int() + 1
    plan = MaskPlan.from_intervals(
        placed(ends[None, :, None]), 197, q_offsets=offsets, kv_offsets=offsets
    )
    assert plan.cells(1) == [[1, 0, 0], [2, 1, 0], [2, 2, 1]]
    title, _, partial, full = ElementTree.fromstring(plan.to_svg(1))
    assert title.text == "3 full and 3 partial cells of 3 by 3"
    assert partial.get("d") == "M0 0h1v1h-1zM1 1h1v1h-1zM2 2h1v1h-1z"
    assert full.get("d") == "M0 1h1v1h-1zM0 2h2v1h-2z"


@pytest.mark.devices("emulator")
def test_the_gpu_plans_as_the_cpu_does(monkeypatch: pytest.MonkeyPatch) -> None:
    on_host, compared = _core.plan_mask, []

    def on_both(arrays: tuple[Any, ...], *others: Any) -> Any:
        with emulator.on_device(dict(enumerate(arrays))) as wrapped:  # type: ignore[arg-type]
            maps = [emulator.to_host(x) for x in on_host(tuple(wrapped.values()), *others)]
        compared.append(treadle.last_engine())
        assert all(map(torch.equal, maps, on_host(arrays, *others)))
        return maps

    monkeypatch.setattr(_mask._core, "plan_mask", on_both)
    interval_mask(PACKED, heads=2)
    speckled_mask(replace(BASE, skv=2100), batch=2)
    block_mask(BASE, (64, 128), filled=True)
    # Enough words for each to get a thread.
    MaskPlan.from_blocks(
        torch.randint(40, (1, 400, 41, 3), generator=torch.Generator().manual_seed(0)),
        2600,
        2600,
        block_size=64,
    )
    assert compared == ["cuda"] * 4


def prefix_or_window(prefixes: Tensor) -> Callable[..., Tensor]:
    return lambda b, h, i, j: (j < prefixes[b]) | ((j <= i) & (i - j < 40 + 100 * h))


def dense(function: Callable[..., Tensor], *shape: int) -> Tensor:
    return function(*torch.meshgrid([torch.arange(n) for n in shape], indexing="ij"))


@with_pytorch
def test_a_mask_function(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(_mask._sources(), "_CHUNK", 100_000)
    prefixes = torch.tensor([0, 130])
    function = prefix_or_window(placed(prefixes))
    plan = MaskPlan.from_function(function, 200, 333, batch=2, heads=2, device=device.MEMORY)
    check_masked(BASE, Mask(plan, dense(prefix_or_window(prefixes), 2, 2, 200, 333)))


@with_pytorch
def test_a_block_mask_of_flex_attention() -> None:
    """Its lists hold, whatever its function says."""
    counts = torch.tensor([[[1, 1]]], dtype=torch.int32)
    partial, full = torch.tensor([[[[[1, 0, 0], [2, 0, 0]]]], [[[[0, 0, 0], [1, 0, 0]]]]]).int()
    lists = [x.to(device.MEMORY) for x in (counts, partial, counts, full)]
    mask = flex.BlockMask.from_kv_blocks(
        *lists, mask_mod=lambda b, h, i, j: (i + j) % 3 == 0, seq_lengths=(200, 333)
    )
    visible = dense(
        lambda i, j: (j // 128 == i // 128) | (j // 128 == i // 128 + 1) & ((i + j) % 3 == 0),
        200,
        333,
    )
    check_masked(BASE, Mask(MaskPlan.from_block_mask(mask), visible[None, None]))


@with_pytorch
def test_a_mask_function_is_given_scalars() -> None:
    """It may chain its indices and sum over its own tensors, as in FlexAttention."""
    points = torch.randint(9, (2, 333, 2), generator=torch.Generator().manual_seed(0))
    on_device = points.to(device.MEMORY)

    def is_near(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (on_device[b][i] - on_device[b][j]).abs().sum() < 4

    mask = flex.create_block_mask(is_near, 2, None, 200, 333, device=device.MEMORY)
    visible = (points[:, None, :200, None] - points[:, None, None]).abs().sum(-1) < 4
    check_masked(BASE, Mask(MaskPlan.from_block_mask(mask), visible))


@with_pytorch
def test_a_broadcast_boolean_tensor_stays_small() -> None:
    keys = torch.rand(2, 1, 1, 333, generator=torch.Generator().manual_seed(0)) < 0.5
    plan = MaskPlan.from_dense(keys.to(device.MEMORY).expand(2, 2, 200, 333))
    assert plan._bits.shape == (2, 1, 1, 11)
    check_masked(BASE, Mask(plan, keys))


@with_pytorch
def test_a_plan_keeps_its_own_copies_and_brings_its_offsets() -> None:
    arguments, intervals = PACKED.arguments(), placed(random_intervals((1, PACKED.sq, 3), 300, 0))
    offsets = {name: arguments[name].clone() for name in ("q_offsets", "kv_offsets")}
    plan = MaskPlan.from_intervals(
        intervals, PACKED.skv, **offsets, max_q_length=200, max_kv_length=300
    )
    for array in (intervals, *offsets.values()):
        array.zero_()
    out = treadle.attention(*(arguments[x] for x in "qkv"), mask=plan)
    assert_matches(interval_mask(PACKED).as_bias(arguments), out)


@pytest.mark.devices("cuda")
def test_inputs_of_another_stream_are_not_recycled_while_in_use() -> None:
    mask, arguments = interval_mask(BASE), BASE.arguments()
    source, (filling, planning, running) = (
        mask.plan._intervals,
        [torch.cuda.Stream() for _ in "abc"],
    )
    torch.cuda.synchronize()
    with torch.cuda.stream(filling):
        torch.cuda._sleep(10**7)
        intervals = source.clone()
    planning.wait_stream(filling)
    with torch.cuda.stream(planning):
        torch.cuda._sleep(10**7)
        plan = MaskPlan.from_intervals(intervals, BASE.skv)
    running.wait_stream(planning)
    with torch.cuda.stream(running):
        torch.cuda._sleep(10**7)
        out = treadle.attention(**arguments, mask=plan)
    del intervals, plan
    for stream in (filling, planning):
        with torch.cuda.stream(stream):
            _ = [torch.zeros_like(source) for _ in range(8)]
    torch.cuda.synchronize()
    assert_matches(mask.as_bias(arguments), out)


@pytest.mark.devices("cpu")
def test_numpy_arrays() -> None:
    arguments = replace(BASE, dtype=torch.float32).arguments()
    intervals = random_intervals((1, 1, 200, 2), 333, 1)
    plan = MaskPlan.from_intervals(intervals.numpy(), 333)
    out = treadle.attention(*(arguments[x].numpy() for x in "qkv"), mask=plan)
    assert isinstance(out, np.ndarray)
    assert_matches(arguments | {"bias": within(intervals, 333)}, torch.from_numpy(out))


@with_pytorch
@pytest.mark.parametrize("compiles", [False, True])
def test_autograd_with_a_plan_made_in_the_call(compiles: bool) -> None:
    intervals = random_intervals((2, 1, 200, 3), 333, 0)
    given = placed(intervals)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return treadle.attention(
            q, k, v, mask=MaskPlan.from_intervals(given, k.shape[1]), return_lse=True
        )

    function = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiles else attend
    arguments = BASE.arguments() | {"bias": within(intervals, 333).to(device.MEMORY)}
    check_autograd(arguments, lambda x: function(x["q"], x["k"], x["v"]))


@with_pytorch
@pytest.mark.parametrize("compiles", [False, True])
def test_autograd_through_hstu(compiles: bool) -> None:
    arguments, mask = hstu.hstu_arguments(PACKED), interval_mask(PACKED)
    inputs, grad_out = leaves(arguments), hstu.arriving_gradient(arguments)
    function = treadle.hstu_attention
    if compiles:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    out = function(**arguments | inputs, mask=mask.plan)
    gradients = torch.autograd.grad(out, list(inputs.values()), grad_out)
    results = dict(zip(inputs, gradients, strict=True)) | {"out": out}
    hstu.assert_results_match(mask.as_bias(arguments), results, grad_out)


@with_pytorch
@pytest.mark.parametrize(("sq", "skv", "batch"), [(0, 5, 1), (5, 0, 1), (5, 5, 0)])
def test_nothing_to_attend_to(sq: int, skv: int, batch: int) -> None:
    case = Case(sq=sq, skv=skv, batch=batch, d=128)
    visible = torch.ones(batch, 1, sq, skv, dtype=torch.bool, device=device.MEMORY)
    inputs = leaves(case.arguments())
    out = treadle.attention(**inputs, mask=MaskPlan.from_dense(visible))
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), list(inputs.values()))))


@with_pytorch
@pytest.mark.parametrize("causal", [False, True])
def test_attention_chunk(causal: bool) -> None:
    def chunks(arguments: Any) -> Any:
        queries, keys = (sequences(arguments, side).lengths for side in ("q", "kv"))
        keys = keys - arguments.get("kv_starts", 0)
        positions = torch.arange(400, device=device.MEMORY)
        own = positions[:, None] + (keys - queries)[:, None, None, None]
        return arguments | {"bias": own // 48 == positions // 48, "causal": causal}

    options: dict[str, Any] = {"attention_chunk": 48, "causal": causal}
    x = replace(BASE, sq=350).arguments()
    check_autograd(
        chunks(x),
        lambda x: flash_attn.flash_attn_func(
            x["q"], x["k"], x["v"], **options, return_attn_probs=True
        ),
    )
    x = replace(BASE, skv=200).arguments()
    qkv = torch.stack([x["q"], x["k"], x["v"]], 2)
    assert_matches(chunks(x), flash_attn.flash_attn_qkvpacked_func(qkv, **options))
    x = PACKED.arguments()
    arrays = [x[name] for name in ("q", "k", "v", "q_offsets", "kv_offsets")]
    assert_matches(chunks(x), flash_attn.flash_attn_varlen_func(*arrays, 200, 300, **options))
    x = replace(BASE, sq=2, kv_lengths=(333, 102), kv_starts=(0, 5), page_size=16).arguments()
    cache = {
        "cache_seqlens": x["kv_lengths"],
        "cache_leftpad": x["kv_starts"],
        "page_table": x["page_table"],
    }
    assert_matches(
        chunks(x), flash_attn.flash_attn_with_kvcache(x["q"], x["k"], x["v"], **cache, **options)
    )


def integers(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.int32)


def attend(mask: Any, **others: Any) -> None:
    treadle.attention(**BASE.arguments() | others, mask=mask)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MaskPlan.from_intervals(integers(1, 4, 2), 9), "must be an array of 4 dims"),
        (lambda: MaskPlan.from_intervals(integers(1, 1, 4, 2).long(), 9), "it must be int32"),
        (lambda: MaskPlan.from_intervals(integers(1, 1, 4, 2), -1), "kv_length is -1"),
        (lambda: MaskPlan.from_intervals(integers(1, 1, 4, 2), 2**29), "below 2\\^29"),
        (lambda: MaskPlan.from_intervals(integers(1, 0, 4, 2), 9), "at least one head"),
        (
            lambda: MaskPlan.from_intervals(integers(1, 1, 4, 2), 9, max_q_length=4),
            "without q_offsets",
        ),
        (
            lambda: MaskPlan.from_intervals(integers(1, 1, 4, 2), 9, kv_offsets=integers(2)),
            "needs packed queries",
        ),
        (
            lambda: MaskPlan.from_blocks(integers(1, 1, 2, 2), 256, 9, block_size=32),
            "multiple of 64",
        ),
        (lambda: MaskPlan.from_blocks(integers(1, 1, 2, 2), 257, 9), "needs 3 rows"),
        (
            lambda: MaskPlan.from_blocks(integers(1, 1, 2, 2), 256, 9, counts=integers(1, 1, 3)),
            "first three",
        ),
        (
            lambda: MaskPlan.from_blocks(integers(1, 1, 2, 2), 256, 9, filled=integers(2)),
            "each block",
        ),
        (lambda: MaskPlan.from_dense(integers(4, 4)), "tensor of booleans"),
        (lambda: MaskPlan.from_function(lambda b, h, i, j: i - j, 4, 4), "result of mask_mod"),
        (lambda: MaskPlan.from_block_mask(integers(4, 4)), "must be a BlockMask"),
        (
            lambda: MaskPlan.from_targets(integers(3), integers(3), 0, 0, targets=integers(3)),
            "2 sequences",
        ),
        (lambda: interval_mask(BASE).plan.cells(head=1), "the plan has 1"),
        (lambda: attend(integers(200, 333).bool()), "must be a treadle.MaskPlan"),
        (lambda: attend(interval_mask(replace(BASE, sq=199)).plan), "q has 200 rows"),
        (lambda: attend(interval_mask(replace(BASE, skv=334)).plan), "k has 333 rows"),
        (lambda: attend(interval_mask(BASE, batch=3).plan), "needs 1 or 2 entries"),
        (lambda: attend(interval_mask(BASE, heads=3).plan), "heads that divide 2"),
        (lambda: attend(interval_mask(PACKED).plan), "3 dims"),
        (lambda: attend(interval_mask(PACKED).plan, q_offsets=integers(3)), "plan for 5 offsets"),
        (lambda: treadle.hstu_attention(**hstu.hstu_arguments(BASE, 0)), "must be positive"),
    ],
)
def test_bad_input(call: Callable[[], object], message: str) -> None:
    with pytest.raises(InvalidArgumentError, match=message):
        call()


@pytest.mark.hopper
def test_kernels_without_plans_decline_them() -> None:
    for case, engine in (
        (replace(BASE, sq=2), "sm90_decode"),
        (replace(BASE, d=512), "sm90_wide"),
        (as_float8(BASE), "sm90_fp8"),
    ):
        arguments = case.arguments() | {"engine": engine}
        with pytest.raises(UnsupportedError, match="there is a mask plan"):
            hstu.call(treadle.attention, arguments | {"mask": interval_mask(case).plan})
    with pytest.raises(UnsupportedError, match="only a softmax"):
        hstu.call(
            treadle.hstu_attention,
            hstu.hstu_arguments(replace(BASE, d=512)) | {"engine": "sm90_wide"},
        )
