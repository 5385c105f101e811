"""The functions with FlashAttention 2's signatures."""

import inspect
from math import inf
from typing import Any

import numpy as np
import pytest
import torch
from torch import Tensor

import treadle
from harness import device
from harness.autograd import check_autograd, noise_like
from harness.case import Case
from harness.check import assert_matches
from harness.reference import Arguments
from treadle import flash_attn2

pytestmark = pytest.mark.devices("cpu", "cuda")

OPTIONS = {
    "dropout_p": 0.0,
    "softmax_scale": None,
    "causal": False,
    "window_size": (-1, -1),
    "softcap": 0.0,
    "alibi_slopes": None,
    "deterministic": False,
    "return_attn_probs": False,
}
VARLEN = ["cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"]
REQUIRED = {
    "flash_attn_func": ["q", "k", "v"],
    "flash_attn_kvpacked_func": ["q", "kv"],
    "flash_attn_qkvpacked_func": ["qkv"],
    "flash_attn_varlen_func": ["q", "k", "v", *VARLEN],
    "flash_attn_varlen_kvpacked_func": ["q", "kv", *VARLEN],
    "flash_attn_varlen_qkvpacked_func": ["qkv", "cu_seqlens", "max_seqlen"],
}
every_function = pytest.mark.parametrize("name", REQUIRED)


def arguments_for(name: str, **fields: Any) -> Arguments:
    """The packed batches leave their last rows unused."""
    shape: dict[str, Any] = {"skv": 70} if "qkv" in name else {"heads": 4, "k_heads": 2}
    if "varlen" in name:
        shape["q_offsets"] = (0, 30, 30, 60)
        shape["kv_offsets"] = shape["q_offsets"] if "qkv" in name else (0, 40, 60, 140)
    return Case(**shape, **fields).arguments()


def call(name: str, arguments: Arguments, **options: Any) -> Any:
    def value(parameter: str) -> Any:
        if parameter.startswith("max_"):
            return 80
        if parameter.startswith("cu_"):
            return arguments["kv_offsets" if parameter.endswith("k") else "q_offsets"]
        tensors = [arguments[letter] for letter in parameter]
        return torch.stack(tensors, -3) if len(tensors) > 1 else tensors[0]

    return getattr(flash_attn2, name)(*map(value, REQUIRED[name]), **options)


@every_function
def test_signatures_have_the_order_and_defaults_of_version_2(name: str) -> None:
    wanted = dict.fromkeys(REQUIRED[name], inspect.Parameter.empty) | OPTIONS
    wanted |= {"block_table": None} if name == "flash_attn_varlen_func" else {}
    parameters = inspect.signature(getattr(flash_attn2, name)).parameters.values()
    assert [(x.name, x.default) for x in parameters] == list(wanted.items())


@every_function
def test_every_option_reaches_both_passes(name: str) -> None:
    arguments = arguments_for(name, scale=0.3, causal=True, window=(20, 3), softcap=2, alibi="h")
    options = {"softmax_scale": 0.3, "causal": True, "window_size": (20, 3), "softcap": 2.0}
    options |= {"alibi_slopes": arguments["alibi_slopes"], "deterministic": True, "dropout_p": 0.25}
    torch.manual_seed(3)
    arguments |= {"dropout": 0.25, "rng_state": torch.randint(2**62, (2,), device=device.MEMORY)}
    torch.manual_seed(3)
    check_autograd(arguments, lambda given: call(name, given, **options))


@every_function
def test_defaults_without_grad(name: str) -> None:
    arguments = arguments_for(name)
    assert_matches(arguments, call(name, arguments))


@pytest.mark.timeout(300, method="thread")
@pytest.mark.parametrize("name", ["flash_attn_qkvpacked_func", "flash_attn_varlen_kvpacked_func"])
def test_packed_forms_compile(name: str) -> None:
    function = torch.compile(call, fullgraph=True, backend="aot_eager")
    check_autograd(arguments_for(name), lambda given: function(name, given))


def test_the_packed_gradient_is_written_in_place() -> None:
    qkv = noise_like(torch.empty(1, 70, 3, 2, 64, dtype=torch.bfloat16, device=device.MEMORY))
    out = flash_attn2.flash_attn_qkvpacked_func(qkv.requires_grad_())
    arriving = noise_like(out)
    with torch.autograd.profiler.profile() as profile:
        torch.autograd.grad(out, qkv, arriving)
    operators = {event.name for event in profile.function_events}
    assert "aten::empty" in operators
    assert not operators & {"aten::copy_", "aten::zero_", "aten::cat", "aten::add"}


def test_a_packed_form_follows_autocast_and_refuses_a_second_derivative() -> None:
    qkv = noise_like(torch.empty(1, 70, 3, 2, 64, device=device.MEMORY)).requires_grad_()
    with torch.autocast(device.MEMORY.type, torch.bfloat16):
        out: Tensor = flash_attn2.flash_attn_qkvpacked_func(qkv, deterministic=True)
    assert torch.equal(out, treadle.attention(*qkv.bfloat16().unbind(2)))
    (gradient,) = torch.autograd.grad(out.sum(), qkv, create_graph=True)
    torch.testing.assert_close(gradient, torch.autograd.grad(out.sum(), qkv, retain_graph=True)[0])
    with pytest.raises(treadle.UnsupportedError, match="no second derivative"):
        gradient.sum().backward()


def test_the_lse_of_a_row_without_keys_is_positive_infinity() -> None:
    arguments = Case(sq=4, skv=2, causal=True).arguments()
    out, lse, weights = call("flash_attn_func", arguments, causal=True, return_attn_probs=True)
    assert weights is None
    assert (lse[..., :2] == inf).all()
    assert_matches(arguments, out, lse.masked_fill(lse == inf, -inf))


@pytest.mark.devices("cpu")
def test_numpy_arrays_are_served() -> None:
    q, kv = np.zeros((1, 2, 1, 8), "float32"), np.ones((1, 1, 2, 1, 8), "float32")
    out, lse, _ = flash_attn2.flash_attn_kvpacked_func(q, kv, causal=True, return_attn_probs=True)
    assert out[0, :, 0, 0].tolist() == [0, 1]
    assert lse.tolist() == [[[inf, 0]]]


def test_the_weights_that_dropout_left_are_refused() -> None:
    name = "flash_attn_varlen_func"
    with pytest.raises(treadle.UnsupportedError, match=r"^return_attn_probs is"):
        call(name, arguments_for(name), return_attn_probs=True, dropout_p=0.1)


@pytest.mark.parametrize("shape", [(1, 8, 2, 2, 64), (8, 3, 2, 64)], ids=str)
def test_a_misshapen_qkv_is_refused(shape: tuple[int, ...]) -> None:
    with pytest.raises(treadle.InvalidArgumentError, match=r"^qkv has shape"):
        flash_attn2.flash_attn_qkvpacked_func(torch.zeros(shape))
