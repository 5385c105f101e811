"""The functions with FlashAttention 3's signatures."""

import inspect
from collections.abc import Callable
from typing import Any

import pytest
import torch

import treadle
from harness import device
from harness.autograd import check_autograd
from harness.case import Case
from harness.check import assert_matches
from treadle.flash_attn import flash_attn_func, flash_attn_qkvpacked_func, flash_attn_varlen_func

pytestmark = pytest.mark.devices("cpu", "cuda")

OPTIONS = {
    "softmax_scale": None,
    "causal": False,
    "qv": None,
    "q_descale": None,
    "k_descale": None,
    "v_descale": None,
    "window_size": (-1, -1),
    "attention_chunk": 0,
    "softcap": 0.0,
    "num_splits": 1,
    "pack_gqa": None,
    "deterministic": False,
    "sm_margin": 0,
    "return_attn_probs": False,
}
TRANSLATIONS = [
    ({}, {}),
    ({"causal": True, "softmax_scale": 0.3}, {"causal": True, "scale": 0.3}),
    ({"window_size": (0, -1)}, {"window": (0, None)}),
    ({"window_size": (20, 3), "softcap": 2.0}, {"window": (20, 3), "softcap": 2.0}),
    ({"window_size": (-1, 9), "causal": True}, {"causal": True}),
    ({"num_splits": 4, "pack_gqa": True, "deterministic": True, "sm_margin": 8}, {}),
]
PACKED = {"q_offsets": (0, 30, 30, 70), "kv_offsets": (0, 20, 60, 150)}


def dense(arguments: dict[str, Any], **options: Any) -> Any:
    return flash_attn_func(*(arguments[name] for name in "qkv"), **options)


def packed(arguments: dict[str, Any], **options: Any) -> Any:
    arrays = (arguments[name] for name in ("q", "k", "v", "q_offsets", "kv_offsets"))
    return flash_attn_varlen_func(*arrays, 40, 90, **options)


def test_signatures_have_the_order_and_defaults_of_version_3() -> None:
    def signature(function: Callable[..., Any]) -> list[tuple[str, object]]:
        return [(x.name, x.default) for x in inspect.signature(function).parameters.values()]

    def required(*names: str) -> dict[str, object]:
        return dict.fromkeys(names, inspect.Parameter.empty)

    varlen = required("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
    varlen |= {"seqused_q": None, "seqused_k": None}
    assert signature(flash_attn_func) == list((required("q", "k", "v") | OPTIONS).items())
    assert signature(flash_attn_varlen_func) == list((varlen | OPTIONS).items())


@pytest.mark.parametrize(("call", "shape"), [(dense, {}), (packed, PACKED)])
@pytest.mark.parametrize(("options", "meaning"), TRANSLATIONS, ids=str)
def test_options_are_translated(
    call: Callable[..., Any],
    shape: dict[str, Any],
    options: dict[str, Any],
    meaning: dict[str, Any],
) -> None:
    arguments = Case(heads=4, k_heads=2, **shape, **meaning).arguments()
    out, lse = call(arguments, **options, return_attn_probs=True)
    assert treadle.last_engine() == device.ENGINE
    assert_matches(arguments, out, lse)
    assert torch.equal(call(arguments, **options), out)


@pytest.mark.parametrize(("call", "shape"), [(dense, {}), (packed, PACKED)])
def test_gradients_flow_through_out_and_lse(
    call: Callable[..., Any], shape: dict[str, Any]
) -> None:
    options = {"causal": True, "deterministic": True, "return_attn_probs": True}
    arguments = Case(heads=4, k_heads=2, causal=True, **shape).arguments()
    check_autograd(arguments, lambda given: call(given, **options))


@pytest.mark.parametrize(("k_heads", "num_heads_q"), [(4, None), (2, 4)])
def test_packed_qkv_is_stacked_or_split_by_heads(k_heads: int, num_heads_q: int | None) -> None:
    def call(given: dict[str, Any]) -> Any:
        join = torch.cat if num_heads_q else torch.stack
        qkv = join([given[name] for name in "qkv"], 2)
        return flash_attn_qkvpacked_func(qkv, 0.3, True, num_heads_q=num_heads_q)

    check_autograd(Case(heads=4, k_heads=k_heads, skv=70, scale=0.3, causal=True).arguments(), call)


@pytest.mark.parametrize("num_heads_q", [None, 0, 3, 8])
def test_heads_that_cannot_be_split_are_refused(num_heads_q: int | None) -> None:
    with pytest.raises(treadle.InvalidArgumentError, match=r"^num_heads_q is"):
        flash_attn_qkvpacked_func(Case(heads=8).arguments()["q"], num_heads_q=num_heads_q)


def test_seqused_leaves_gaps() -> None:
    arguments = Case(
        **PACKED, q_lengths=(9, 0, 33), kv_lengths=(20, 1, 50), causal=True
    ).arguments()
    used = {"seqused_q": arguments["q_lengths"], "seqused_k": arguments["kv_lengths"]}
    assert_matches(arguments, *packed(arguments, **used, causal=True, return_attn_probs=True))


@pytest.mark.parametrize(("call", "shape"), [(dense, {}), (packed, PACKED)])
def test_qv(call: Callable[..., Any], shape: dict[str, Any]) -> None:
    arguments = Case(**shape, dv=256, qv=True).arguments()
    assert_matches(arguments, *call(arguments, qv=arguments["qv"], return_attn_probs=True))


@pytest.mark.parametrize(("call", "shape"), [(dense, {}), (packed, PACKED)])
def test_a_negative_margin_is_refused(call: Callable[..., Any], shape: dict[str, Any]) -> None:
    with pytest.raises(treadle.InvalidArgumentError, match=r"^sm_margin is -1"):
        call(Case(**shape).arguments(), sm_margin=-1)


@pytest.mark.parametrize("window_size", [5, (1, 2, 3), (None, 0)], ids=str)
def test_a_malformed_window_is_refused(window_size: object) -> None:
    with pytest.raises(treadle.InvalidArgumentError, match=r"^window_size is"):
        dense(Case().arguments(), window_size=window_size)
