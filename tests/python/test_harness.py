"""The harness must notice small faults, or the other tests prove nothing."""

from collections.abc import Callable
from dataclasses import replace

import pytest
import torch
from torch import Tensor

from harness.backward import Gradients, assert_gradients_match, backward_arguments
from harness.case import Case
from harness.check import assert_matches
from harness.gradients import expected_gradients
from harness.memory import guards_are_intact, poisoned
from harness.reference import Arguments, expected

pytestmark = pytest.mark.devices("cpu")

CASE = Case(heads=1, sq=64, skv=1000, kv_lengths=(999,), window=(900, 30))
FAULTS: dict[str, Callable[[Arguments], Arguments]] = {
    "one key too few": lambda _: {"window": (899, 30)},
    "one key too many": lambda _: {"window": (900, 31)},
    "scale off by 1%": lambda _: {"scale": 1.01 / 8},
    "length off by one": lambda arguments: {"kv_lengths": arguments["kv_lengths"] - 1},
}


def rounded(arguments: Arguments) -> tuple[Tensor, Tensor]:
    exact = expected(arguments)
    return exact.out.to(arguments["q"].dtype), exact.lse.float()


def test_the_reference_agrees_with_pytorch() -> None:
    arguments = Case(heads=4, k_heads=2, layout="bhsd", bias="hqk", dtype=torch.float64).arguments()
    q, k, v, bias = (arguments[name] for name in ("q", "k", "v", "bias"))
    theirs = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)
    assert_matches(arguments, theirs)


@pytest.mark.parametrize("fault", FAULTS)
def test_small_faults_show_in_both_results(fault: str) -> None:
    arguments = CASE.arguments()
    out, lse = rounded(arguments)
    assert_matches(arguments, out, lse)
    wrong_out, wrong_lse = rounded(arguments | FAULTS[fault](arguments))
    with pytest.raises(AssertionError, match=r"out \["):
        assert_matches(arguments, wrong_out, lse)
    with pytest.raises(AssertionError, match=r"lse \["):
        assert_matches(arguments, out, wrong_lse)


def test_one_unwritten_element_is_found() -> None:
    arguments = CASE.arguments()
    out, _ = rounded(arguments)
    out[0, 17, 0, 5] = torch.nan
    with pytest.raises(AssertionError, match=r"\[0, 17, 0, 5\]: nan"):
        assert_matches(arguments, out)


@pytest.mark.parametrize("element", [-1, 8, 3 * 16])
def test_a_stray_write_is_found_even_if_it_is_nan(element: int) -> None:
    tensor = poisoned((3, 8), torch.bfloat16, gaps=True).zero_()
    assert guards_are_intact(tensor)
    tensor.as_strided((1,), (1,), tensor.storage_offset() + element).fill_(torch.nan)
    assert not guards_are_intact(tensor)


def rounded_gradients(arguments: Arguments) -> Gradients:
    return {x: y.value.to(arguments[x].dtype) for x, y in expected_gradients(arguments).items()}


def test_the_reference_gradients_agree_with_pytorch() -> None:
    case = Case(batch=2, heads=4, k_heads=2, layout="bhsd", bias="hqk", dtype=torch.float64)
    arguments = backward_arguments(case)
    leaves = {x: arguments[x].clone().requires_grad_() for x in ("q", "k", "v", "bias")}
    out = torch.nn.functional.scaled_dot_product_attention(*leaves.values(), enable_gqa=True)
    theirs = torch.autograd.grad(out, list(leaves.values()), arguments["grad_out"])
    assert_gradients_match(arguments, dict(zip(leaves, theirs, strict=True)))


@pytest.mark.parametrize("fault", FAULTS)
def test_small_faults_show_in_every_gradient(fault: str) -> None:
    arguments = backward_arguments(replace(CASE, bias="qk"))
    assert_gradients_match(arguments, rounded_gradients(arguments))
    for name, wrong in rounded_gradients(arguments | FAULTS[fault](arguments)).items():
        with pytest.raises(AssertionError, match=f"grad_{name}"):
            assert_gradients_match(arguments, {name: wrong})
