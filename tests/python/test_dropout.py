"""Dropout: one mask, the same in both passes and on every engine, that looks random."""

from dataclasses import replace
from math import nan
from typing import Any

import pytest
import torch
from torch import Tensor

import treadle
from harness import dropout
from harness.backward import backward_arguments, both_modes, check_backward
from harness.case import Case, packed
from harness.check import assert_matches, attention, check, poisoned_results
from harness.device import DTYPES, sample
from harness.memory import is_untouched, placed

DROPPING = Case(dropout=0.1)


def both_passes(case: Case) -> None:
    check_backward(case, own_forward=True)


@pytest.mark.parametrize("dtype", sample(DTYPES, emulator=[torch.bfloat16]), ids=str)
@pytest.mark.parametrize("probability", [1e-12, 0.1, 0.5, 0.97])
def test_probabilities(probability: float, dtype: torch.dtype) -> None:
    both_passes(Case(batch=2, dropout=probability, dtype=dtype, lse_gradient=True))


@both_modes
@pytest.mark.parametrize(
    "window", sample([(None, None), (None, 0), (70, 9)], emulator=[(None, 0), (70, 9)]), ids=str
)
def test_masks_and_grouped_heads(
    window: tuple[int | None, int | None], deterministic: bool
) -> None:
    case = replace(DROPPING, batch=2, heads=4, k_heads=1, sq=140, skv=270, window=window)
    both_passes(replace(case, deterministic=deterministic))


@pytest.mark.parametrize("size", sample([128, 256], emulator=[256]))
def test_head_sizes(size: int) -> None:
    both_passes(replace(DROPPING, heads=6, k_heads=2, sq=140, skv=200, d=size, causal=True))


def test_packed_and_padded_batches() -> None:
    both_passes(replace(packed([70, 0, 131], [9, 5, 200]), dropout=0.3, sinks=True))
    both_passes(Case(q_lengths=(70, 3), kv_lengths=(9, 150), dropout=0.3, sinks=True))


@pytest.mark.parametrize("state", [(0, 0), (-1, -1), (2**63 - 1, 2**32), (-(2**63), 1)], ids=str)
def test_all_bits_of_the_seed_and_the_offset_count(state: tuple[int, int]) -> None:
    both_passes(replace(DROPPING, rng_state=state))


def masks_of_both_passes(state: tuple[int, int]) -> Tensor:
    """With equal scores, and V and dO the identity, O and dV show the mask."""
    case = replace(DROPPING, batch=2, sq=64, skv=64, layout="bhsd", rng_state=state)
    arguments = case.arguments()
    arguments["q"].zero_()
    arguments["v"].copy_(torch.eye(64))
    arguments = backward_arguments(case, arguments, own_forward=True)
    arguments["grad_out"].copy_(torch.eye(64))
    mask: Tensor = arguments["out"] != 0
    assert torch.equal(check_backward(case, arguments)["v"].mT != 0, mask)
    return mask.flatten(0, 1)


def test_the_mask_follows_the_state_and_differs_between_heads() -> None:
    first = masks_of_both_passes((7, 0))
    assert torch.equal(masks_of_both_passes((7, 0)), first)
    others = [masks_of_both_passes(state) for state in [(7, 4), (8, 0)]]
    assert len(torch.cat([first, *others]).flatten(1).unique(dim=0)) == 12


def test_the_lse_ignores_dropout() -> None:
    _, lse = check(DROPPING)
    plain = Case().arguments()
    assert_matches(plain, check(plain)[0], lse)


def test_a_probability_of_zero_is_no_dropout() -> None:
    out, _ = check(DROPPING.arguments() | {"dropout": 0.0})
    assert torch.equal(out, check(Case())[0])


@pytest.mark.devices("cuda")
def test_a_graph_reads_the_state_at_each_replay() -> None:
    arguments = DROPPING.arguments()
    check(arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = treadle.attention(**arguments)
    for _ in range(2):
        arguments["rng_state"] += 4
        graph.replay()
        assert_matches(arguments, out)


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("dropout", -0.1, "-0.1"),
        ("dropout", 1.0, "1"),
        ("dropout", nan, "nan"),
        ("dropout", "half", "half"),
        ("rng_state", torch.zeros(3, dtype=torch.int64), "3"),
        ("rng_state", torch.zeros(2), "float32"),
        ("rng_state", (1, 2), "tuple"),
    ],
)
def test_a_bad_argument_is_named_with_its_value(name: str, value: Any, shown: str) -> None:
    arguments = DROPPING.arguments() | {name: placed(value) if torch.is_tensor(value) else value}
    results = poisoned_results(arguments)
    with pytest.raises(treadle.InvalidArgumentError, match=f"{name}.*{shown}"):
        attention(**arguments, **results)
    assert is_untouched(results["out"])


@pytest.mark.devices("cpu")
def test_the_reference_generator_gives_the_published_answer() -> None:
    words = dropout.philox(list(torch.zeros(4, dtype=torch.int64)), (0, 0))
    assert [int(x) for x in words] == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_the_mask_looks_like_independent_draws(probability: float) -> None:
    kept = dropout.kept(probability, torch.tensor([1, 0]), (2, 2, 512, 1024)).double()
    noise = (kept - (1 - probability)) / (probability * (1 - probability)) ** 0.5

    def deviations(values: Tensor) -> float:
        return float(values.mean().abs() * values.numel() ** 0.5)

    assert deviations(noise) < 5
    for axis, lag in [(0, 1), (1, 1), (2, 1), (2, 64), (3, 1), (3, 2), (3, 3), (3, 8), (3, 256)]:
        length = noise.shape[axis] - lag
        pairs = noise.narrow(axis, 0, length) * noise.narrow(axis, lag, length)
        assert deviations(pairs) < 5, (axis, lag)
    # The counts of single rows and columns spread as a binomial's.
    for axis in (2, 3):
        assert float(noise.sum(axis).var()) / noise.shape[axis] == pytest.approx(1, abs=0.15)
