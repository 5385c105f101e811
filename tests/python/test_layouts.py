"""Strides of the inputs and the results."""

from dataclasses import replace

import pytest
import torch

import treadle
from harness import device
from harness.case import Case
from harness.check import assert_matches, check
from harness.memory import placed, poisoned

SMALL = Case(batch=2, heads=4, k_heads=1, sq=33, skv=70, causal=True)


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize(
    ("layout", "storage"), [("bhsd", "bhsd"), ("bhsd", "bshd"), ("bshd", "sbhd"), ("bshd", "hsbd")]
)
def test_outer_strides(layout: str, storage: str, gaps: bool) -> None:
    check(replace(SMALL, heads=8, k_heads=2, layout=layout, storage=storage, gaps=gaps))


@pytest.mark.parametrize("storage", ["shd", "hsd"])
def test_packed_strides(storage: str) -> None:
    check(Case(q_offsets=(2, 9, 66), kv_offsets=(0, 100, 150), storage=storage, gaps=True))


def test_q_k_and_v_as_slices_of_one_buffer() -> None:
    arguments = Case(batch=2, sq=50, skv=50).arguments()
    q, k, v = placed(torch.stack([arguments[x] for x in "qkv"], 2)).unbind(2)
    check(arguments | {"q": q, "k": k, "v": v})


@pytest.mark.parametrize("names", ["q", "kv"])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_zero_strides(names: str, axis: int) -> None:
    arguments = replace(SMALL, heads=8, k_heads=2).arguments()
    check(arguments | {x: arguments[x].narrow(axis, 0, 1).expand_as(arguments[x]) for x in names})


def test_strides_of_axes_of_size_one_mean_nothing() -> None:
    arguments = Case(heads=1, sq=1).arguments()
    q, k = arguments["q"], arguments["k"]
    odd = {"q": q.as_strided(q.shape, (3, 5, 7, 1)), "k": k.as_strided(k.shape, (1, 64, 9, 1))}
    check(arguments | odd)


def test_strided_lengths_slopes_and_sinks() -> None:
    arguments = replace(SMALL, kv_lengths=(70, 9), alibi="bh", sinks=True).arguments()
    for name in ("kv_lengths", "alibi_slopes", "sinks"):
        arguments[name] = poisoned((*arguments[name].shape, 3), arguments[name].dtype)[
            ..., 1
        ].copy_(arguments[name])
    check(arguments)


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (1, 0, 2, 3), (2, 1, 0, 3)], ids=str)
def test_output_in_any_order(order: tuple[int, ...]) -> None:
    check(SMALL.arguments() | {"out": poisoned((2, 33, 4, 64), SMALL.dtype, order=order)})


@pytest.mark.parametrize("order", [(0, 2, 1), (2, 1, 0), (1, 0, 2)], ids=str)
def test_lse_in_any_order(order: tuple[int, ...]) -> None:
    check(SMALL.arguments() | {"lse": poisoned((2, 4, 33), torch.float32, order=order, gaps=True)})


def test_packed_lse_with_tokens_outermost() -> None:
    arguments = Case(q_offsets=(2, 9, 66), kv_offsets=(0, 100, 150)).arguments()
    check(arguments | {"lse": poisoned((2, 70), torch.float32, order=(1, 0))})


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
@pytest.mark.parametrize("storage", ["bshd", "bhsd"])
def test_the_output_takes_the_stride_order_of_q(layout: str, storage: str) -> None:
    arguments = replace(SMALL, layout=layout, storage=storage).arguments()
    out, lse = treadle.attention(**arguments, return_lse=True)
    assert treadle.last_engine() == device.ENGINE
    assert out.stride() == arguments["q"].stride()
    assert_matches(arguments, out, lse)


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("name", ["q", "k", "v"])
@pytest.mark.parametrize("fault", ["offset", "inner stride", "row stride"])
def test_misaligned_torch_tensors(name: str, fault: str) -> None:
    arguments = Case(sq=70, skv=70).arguments()
    shape, dtype = arguments[name].shape, arguments[name].dtype
    awkward = {
        "offset": poisoned((shape.numel() + 1,), dtype)[1:].view(shape),
        "inner stride": poisoned((*shape, 2), dtype)[..., 0],
        "row stride": poisoned((*shape[:-1], 65), dtype)[..., :64],
    }[fault]
    check(arguments | {name: awkward.copy_(arguments[name])})
