"""A bias that many tiles share changes their order, and one that none share needs no sums."""

from dataclasses import replace
from random import Random

import pytest
import torch

from harness import device
from harness.backward import backward_arguments, check_backward
from harness.case import Case
from harness.check import check
from harness.cudnn import new_graph
from harness.memory import poisoned
from treadle import _tuning

OWN = Case(batch=2, heads=2, sq=150, skv=272, bias="bhqk")


@pytest.mark.hopper
@pytest.mark.parametrize("axes", ["hqk", "bqk", "qk"])
@pytest.mark.parametrize("units", [1, 2, 7])
def test_every_order_of_a_shared_bias_gives_the_same_result(axes, units):
    case = Case(batch=3, heads=6, k_heads=2, sq=150, skv=200, bias=axes, causal=units == 2)
    with _tuning.knobs(bias_units=0):
        wanted, _ = check(case)
    with _tuning.knobs(bias_units=units):
        assert torch.equal(check(case)[0], wanted)
        check_backward(case)


@pytest.mark.hopper
def test_cut_tiles_follow_that_order():
    case = Case(batch=3, heads=2, sq=300, skv=300, bias="hqk")
    cuts = {"parts": 2, "cut_tiles": 7, "least_steps": 1}
    with _tuning.knobs(bias_units=2, **cuts):
        check(case)
    both = {prefix + name: value for prefix in ("dq_", "dk_") for name, value in cuts.items()}
    with _tuning.knobs(bias_units=2, **both):
        check_backward(case)


@pytest.mark.parametrize(
    "case",
    device.sample(
        [
            OWN,
            replace(OWN, bias_dtype=torch.float32),
            replace(OWN, d=128, dtype=torch.float16, dropout=0.2),
            replace(OWN, d=256, softcap=3.0),
            replace(OWN, d=320),
            replace(OWN, dtype=torch.float32),
        ],
        emulator=[OWN],
        cpu=[OWN],
    ),
    ids=repr,
)
def test_a_gradient_with_one_term_in_each_element(case):
    random = Random(0)
    for changes in (
        {},
        {"causal": True, "skv": 275},
        {"window": (37, 5), "sq": 272},
        {"q_lengths": (150, 3), "kv_lengths": (9, 270)},
        {"batch": 1, "bias": "hqk", "heads": 4, "k_heads": 1, "deterministic": True},
    ):
        check_backward(replace(case, **changes, gaps=random.random() < 0.4))


def test_such_a_gradient_may_lie_in_any_order():
    arguments = backward_arguments(replace(OWN, causal=True))
    gradient = poisoned(arguments["bias"].shape, OWN.dtype, order=[0, 1, 3, 2])
    check_backward(OWN, arguments | {"grad_bias": gradient})


@pytest.mark.hopper
def test_such_a_gradient_from_the_kernel_for_short_sequences():
    with _tuning.knobs(short=1):
        for changes in ({}, {"causal": True}, {"kv_lengths": (77, 5)}):
            check_backward(replace(OWN, sq=49, skv=77, **changes))


@pytest.mark.hopper
def test_such_a_gradient_takes_no_workspace():
    graph = new_graph()

    def tensor(width, dtype=torch.bfloat16):
        like = torch.empty(2, 2, 1024, width, device="meta")
        return graph.tensor(list(like.shape), list(like.stride()), data_type=dtype)

    q, k, v, out, grad = (tensor(64) for _ in range(5))
    stats, bias, grad_bias = tensor(1, torch.float32), tensor(1024), tensor(1024)
    results = graph.sdpa_backward(q, k, v, out, grad, stats, bias=bias, dBias=grad_bias)
    for result in (*results, grad_bias):
        result.set_output(True).set_data_type(torch.bfloat16)
    graph.deselect_workspace_greater_than(1 << 20)
    graph.build()
    assert graph.get_workspace_size() <= 1 << 20
