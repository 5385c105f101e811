"""Attention that simulates NVFP4: O = f(P) f(V) with P = softmax(f(Q) f(K)^T), where f rounds."""

from dataclasses import replace

import pytest
import torch
from torch import Tensor

import treadle
from harness import device
from harness.backward import attention_backward, backward_arguments, poisoned_gradients
from harness.case import Case, packed
from harness.check import attention, describe_mismatch, poisoned_results, run
from harness.float8 import CONVERTED
from harness.gradients import Bounded, expected_gradients, pull_back
from harness.memory import guards_are_intact, placed
from harness.quantization import E2M1, E4M3, NVFP4, nearest
from harness.reference import Arguments, densify, expected, softmax_lse, unpack
from treadle import cudnn

CASES = {
    "window": Case(window=(37, 5), spread=2, heads=4, k_heads=2, q_lengths=[70, 21], sinks=True),
    "full": Case(d=128, spread=3, dtype=torch.float16, layout="bhsd"),
    "causal": Case(sq=200, skv=200, d=128, causal=True, deterministic=True),
    "packed": replace(packed([70, 0, 5, 33], [90, 7, 0, 33]), d=72, dv=40, gaps=True),
    "one query": Case(sq=1, spread=4, bias="hk"),
    "heads of 256": Case(d=256, spread=2),
}


def fake_nvfp4(x: Tensor) -> Tensor:
    exact = x.double().cpu()
    scales = nearest((NVFP4.amax(exact.nan_to_num()) / 6).clamp(min=2**-9), E4M3)
    scales = NVFP4.spread(scales, exact.shape)
    return (nearest(exact / scales, E2M1) * scales).where(~exact.isnan(), exact).to(x)


def rounded_weights(p: Tensor, dtype: torch.dtype) -> Bounded:
    """A weight near a tie may go either way, and so may its block's scale."""
    value = fake_nvfp4(p)
    moved = torch.stack([(fake_nvfp4(p * factor) - value).abs() for factor in (0.9999, 1.0001)])
    return Bounded(value, moved.amax(0) + torch.finfo(dtype).eps * value)


@pytest.mark.parametrize("name", device.sample(list(CASES), emulator=["window"]))
def test_both_passes(name: str) -> None:
    case = CASES[name]
    arguments = case.arguments()
    rounded = arguments | {x: placed(fake_nvfp4(arguments[x])) for x in "qkv"}
    results = poisoned_results(arguments, gaps=case.gaps)
    attention(**arguments | results, simulate_nvfp4=True)
    assert treadle.last_engine() == CONVERTED
    assert guards_are_intact(results["out"])

    leaves: Arguments = {"v": rounded["v"].double().requires_grad_()}
    dense = densify(rounded | leaves, case.dtype, 0)
    weights = rounded_weights(softmax_lse(dense.scores, dense.sink)[0], case.dtype)
    out, v = unpack(arguments | results, "out", dense.queries), dense.v.detach()
    report = describe_mismatch("out", out, weights.value @ v, weights.bound @ v.abs() + 1e-7)
    plain = expected(rounded)
    report += describe_mismatch("lse", results["lse"], plain.lse, plain.lse_bound)

    # The gradients of Q and K are those of plain attention on the rounded tensors.
    given = backward_arguments(case, rounded)
    gradients = expected_gradients(given | {"out": run(rounded)[0]})
    grad_out = unpack(given, "grad_out", dense.queries)
    sums = (weights.value.mT @ grad_out, weights.bound.mT @ grad_out.abs() + 1e-7)
    gradients["v"] = Bounded(*(pull_back([(dense.v, x)], [leaves["v"]])[0] for x in sums))
    buffers = poisoned_gradients(given, case)
    attention_backward(**given | arguments | buffers | {"out": results["out"]}, simulate_nvfp4=True)
    assert treadle.last_engine() == CONVERTED
    for of, wanted in gradients.items():
        report += describe_mismatch(f"grad_{of}", buffers[f"grad_{of}"], wanted.value, wanted.bound)
    assert not report, report


@pytest.mark.devices("cpu", "cuda")
def test_autograd_runs_the_same_backward_pass() -> None:
    arguments = CASES["causal"].arguments() | {"simulate_nvfp4": True, "deterministic": True}
    leaves = {name: arguments[name].clone().requires_grad_() for name in "qkv"}
    out, lse = treadle.attention(**arguments | leaves, return_lse=True)
    out.backward(arguments["q"])
    results = {"out": out.detach(), "lse": lse.detach(), "grad_out": arguments["q"]}
    wanted = treadle.attention_backward(**arguments | results)
    assert all(torch.equal(leaves[name].grad, getattr(wanted, name)) for name in "qkv")
    assert torch.equal(treadle.attention(**arguments), out)

    given = (arguments[name] for name in "qqkv")
    theirs = cudnn.nvfp4_attention_qat_backward(
        *(x.transpose(1, 2) for x in (*given, results["out"])), results["lse"], is_causal=True
    )
    for name, gradient in zip("qkv", theirs, strict=True):
        torch.testing.assert_close(gradient.transpose(1, 2), getattr(wanted, name))


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    "case", [Case(dropout=0.5), Case(page_size=16), Case(batch_invariant=True)], ids=repr
)
def test_what_it_does_not_go_with_is_refused(case: Case) -> None:
    with pytest.raises(treadle.UnsupportedError, match="simulate_nvfp4 does not go with"):
        treadle.attention(**case.arguments(), simulate_nvfp4=True)
