"""Gradients through the scale, soft cap, bias, ALiBi, sinks and LSE."""

from dataclasses import replace
from math import inf

import pytest
import torch

from harness.backward import (
    assert_gradients_match,
    backward_arguments,
    both_modes,
    check_backward,
    run_backward,
    sampled_modes,
)
from harness.case import Case
from harness.check import check
from harness.device import DTYPES, sample
from harness.gradients import expected_gradients
from harness.memory import placed
from harness.reference import expected


@pytest.mark.parametrize("scale", [1e-6, 0.3, 1.0, 0.0, -0.125])
def test_scale(scale: float) -> None:
    check_backward(Case(scale=scale, causal=True))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("spread", [8, 1000])
def test_large_scores(dtype: torch.dtype, spread: float) -> None:
    check_backward(Case(skv=300, spread=spread, dtype=dtype))


@pytest.mark.parametrize(
    "case",
    [Case(), Case(deterministic=True), Case(bias="qk", bias_dtype=torch.bool), Case(d=128)],
    ids=repr,
)
@pytest.mark.parametrize(("sq", "skv"), [(1, 128), (100, 100), (192, 192)])
def test_lanes_past_the_end_do_not_overflow_under_a_low_lse(sq: int, skv: int, case: Case) -> None:
    case = replace(case, sq=sq, skv=skv)
    arguments = case.arguments()
    arguments["q"].fill_(4)
    arguments["k"].fill_(-4)
    if case.bias:
        arguments["bias"].fill_(True)
    check_backward(case, arguments)


def test_hidden_scores_far_above_the_lse_do_not_overflow() -> None:
    case = Case(sq=100, skv=100, causal=True)
    arguments = case.arguments()
    arguments["q"].fill_(4)
    arguments["k"][:, :50], arguments["k"][:, 50:] = -4, 4
    check_backward(case, arguments)


@sampled_modes
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_soft_cap(dtype: torch.dtype, deterministic: bool) -> None:
    case = Case(dtype=dtype, causal=True, deterministic=deterministic)
    for softcap, spread in [(2.0, 1), (50.0, 1), (30.0, 40), (0.5, 1000)]:
        check_backward(replace(case, softcap=softcap, spread=spread))
    check_backward(replace(case, softcap=3.0, scale=-0.5))


def test_the_soft_cap_comes_before_the_bias() -> None:
    case = Case(sq=1, skv=2, softcap=2.0, bias="k")
    arguments = case.arguments()
    arguments["q"].zero_()
    arguments["v"][:, 0], arguments["v"][:, 1] = 1, 1000
    arguments["bias"][..., 0], arguments["bias"][..., 1] = 0, -inf
    assert not check_backward(case, arguments)["v"][:, 1].any()
    check_backward(Case(softcap=2.0, spread=3, bias="hqk"))


@pytest.mark.parametrize(
    "dtype",
    sample([torch.bfloat16, torch.float16, torch.float32, torch.bool], emulator=[torch.float32]),
    ids=str,
)
def test_bias_types(dtype: torch.dtype) -> None:
    check_backward(Case(batch=2, sq=43, skv=43, bias="bhqk", bias_dtype=dtype))
    check_backward(Case(sq=130, skv=301, bias="qk", bias_dtype=dtype))


@both_modes
@pytest.mark.parametrize(
    "axes", ["bhqk", "qk", "bk", "hqk", "bqk", "hk", "bhk", "k", "bhq", "q", "h", ""]
)
def test_the_bias_gradient_is_summed_over_broadcast_axes(axes: str, deterministic: bool) -> None:
    # Without a gradient through LSE, a bias that is the same for all keys has none.
    case = Case(batch=2, sq=70, skv=139, bias=axes, lse_gradient=True)
    check_backward(replace(case, deterministic=deterministic))


@both_modes
@pytest.mark.parametrize("axes", ["hqk", "qk"])
def test_the_bias_gradient_is_zero_in_hidden_tiles(axes: str, deterministic: bool) -> None:
    case = Case(heads=4, k_heads=2, sq=300, skv=300, bias=axes, window=(20, 0), gaps=True)
    gradient = check_backward(replace(case, deterministic=deterministic))["bias"]
    assert not gradient.triu(1).any()


def test_a_bias_that_takes_no_gradient() -> None:
    assert "bias" not in check_backward(Case(batch=2, bias="hqk", bias_gradient=False))


@pytest.mark.parametrize("form", ["expanded", "transposed", "sliced", "two dims"])
def test_bias_strides(form: str) -> None:
    case = Case(batch=2, sq=48, skv=48, bias="hqk")
    arguments = case.arguments()
    bias = arguments["bias"]
    arguments["bias"] = {
        "expanded": bias[:, :1, :1].expand(2, 2, 48, 48),
        "transposed": bias.mT,
        "sliced": placed(torch.cat([bias[..., :1], bias], -1))[..., 1:],
        "two dims": bias[0, 0],
    }[form]
    check_backward(case, arguments)


def test_a_mask_made_of_the_lowest_float() -> None:
    case = Case(skv=300, bias="qk", bias_dtype=torch.float32)
    arguments = case.arguments()
    arguments["bias"][..., :200] = torch.finfo(torch.float32).min
    check_backward(case, arguments)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16], ids=str)
def test_a_mask_row_that_hides_everything(dtype: torch.dtype) -> None:
    case = Case(bias="qk", bias_dtype=dtype, lse_gradient=True)
    arguments = case.arguments()
    arguments["bias"][:, :, 3] = False if dtype == torch.bool else -inf
    assert not check_backward(case, arguments)["q"][:, 3].any()


@pytest.mark.parametrize("key", [0, 511])
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16], ids=str)
def test_all_tiles_but_one_are_masked(key: int, dtype: torch.dtype) -> None:
    case = Case(sq=9, skv=512)
    mask = (torch.arange(512) == key).view(1, 1, 1, 512)
    bias = placed(mask if dtype == torch.bool else mask.to(dtype).log())
    gradients = check_backward(case, case.arguments() | {"bias": bias})
    assert gradients["v"][0].flatten(1).any(1).nonzero().tolist() == [[key]]


@sampled_modes
@pytest.mark.parametrize("diagonal", ["top_left", "bottom_right"])
def test_alibi(diagonal: str, deterministic: bool) -> None:
    case = Case(batch=2, heads=4, k_heads=1, diagonal=diagonal, deterministic=deterministic)
    check_backward(replace(case, alibi="h", causal=True))
    check_backward(replace(case, alibi="bh"))


@both_modes
@pytest.mark.parametrize(("sq", "skv", "k_heads"), [(1, 200, 4), (150, 70, 1), (9, 0, 2)])
def test_sinks(sq: int, skv: int, k_heads: int, deterministic: bool) -> None:
    case = Case(batch=2, heads=4, k_heads=k_heads, sq=sq, skv=skv, sinks=True, causal=True)
    check_backward(replace(case, deterministic=deterministic, lse_gradient=sq > 1))


@pytest.mark.parametrize(("sink", "gradient"), [(0, -12), (-inf, 0), (inf, 0), (200, 0), (-200, 0)])
def test_extreme_sinks(sink: float, gradient: float) -> None:
    case = Case(sq=1, skv=3, sinks=True)
    arguments = case.arguments()
    arguments["q"].zero_()
    arguments["v"].fill_(1)
    arguments["sinks"].fill_(sink)
    arguments = backward_arguments(case, arguments)
    arguments["grad_out"].fill_(1)
    assert check_backward(case, arguments)["sinks"].tolist() == pytest.approx([gradient] * 2, 1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_sinks_of_any_float_type(dtype: torch.dtype) -> None:
    case = Case(heads=4, k_heads=1, sq=20, sinks=True)
    arguments = case.arguments()
    check_backward(case, arguments | {"sinks": placed(arguments["sinks"].to(dtype))})


@both_modes
def test_a_loss_made_of_the_lse_alone(deterministic: bool) -> None:
    case = Case(sq=96, skv=96, lse_gradient=True, deterministic=deterministic)
    arguments = backward_arguments(case)
    arguments["grad_out"].zero_()
    arguments["grad_lse"].fill_(1)
    gradients = check_backward(case, arguments)
    assert gradients["q"].any()
    assert not gradients["v"].any()


def test_halves_merged_by_their_lse_give_the_gradients_of_the_whole() -> None:
    case = Case(sq=96, skv=96, layout="bhsd", dtype=torch.float16)
    whole = backward_arguments(case)
    halves = [
        case.arguments() | {name: whole[name][:, :, keys] for name in "kv"}
        for keys in (slice(48), slice(48, None))
    ]
    results = [expected(half) for half in halves]
    outs = torch.stack([x.out for x in results]).requires_grad_()
    lses = torch.stack([x.lse for x in results]).requires_grad_()
    (outs * lses.softmax(0)[..., None]).sum(0).backward(whole["grad_out"].double())
    assert outs.grad is not None
    assert lses.grad is not None

    parts = []
    for half, grad_out, grad_lse in zip(halves, outs.grad, lses.grad, strict=True):
        arriving = {"grad_out": placed(grad_out.half()), "grad_lse": placed(grad_lse.float())}
        arguments = backward_arguments(case, half) | arriving
        parts.append(run_backward(arguments))
        assert_gradients_match(arguments, parts[-1])
    for name, wanted in expected_gradients(whole).items():
        pieces = [part[name].double() for part in parts]
        merged = sum(pieces) if name == "q" else torch.cat(pieces, 2)
        assert (merged - wanted.value).norm() < torch.finfo(case.dtype).eps * wanted.value.norm()


@pytest.mark.parametrize(
    ("size", "bias_dtype"),
    sample(
        [(64, None), (64, torch.bool), (128, None), (128, torch.bool), (256, None)],
        emulator=[(64, None), (64, torch.bool)],
        cpu=[(64, None)],
    ),
    ids=str,
)
def test_a_bias_whose_rows_can_be_read_in_wide_pieces(size, bias_dtype) -> None:
    aligned = Case(sq=136, skv=400, d=size, bias="hqk", bias_dtype=bias_dtype, deterministic=True)
    for case in (aligned, replace(aligned, window=(261, 3)), replace(aligned, bias="k")):
        check(case)
        check_backward(case)
