"""DeepSeek's sparse attention: the backward pass, and the forward pass on the CPU."""

import contextlib
from dataclasses import replace
from math import inf
from random import Random

import pytest
import torch

import treadle
from harness import device, emulator
from harness.device import DTYPES, sample
from harness.memory import placed
from harness.sparse import (
    SparseCase,
    check_sparse,
    check_sparse_backward,
    on_device,
    run_sparse_backward,
)
from treadle import _tuning

# Each head size and count is more kernels, so most tests share these.
BASE = SparseCase() if device.NAME == "cuda" else SparseCase(d=136, dv=72, heads=12)


def check(case: SparseCase) -> dict[str, torch.Tensor]:
    if device.NAME == "cpu":
        check_sparse(case.arguments())
    return check_sparse_backward(case)[1]


def in_rounds_of(tokens: int) -> contextlib.AbstractContextManager[None]:
    """The CPU engine's rounds have a query for each thread."""
    return _tuning.knobs(**{"threads" if device.NAME == "cpu" else "round_tokens": tokens})


@pytest.mark.parametrize(
    ("heads", "d"),
    sample(
        [(16, 512), (64, 512), (96, 576), (128, 576), (1, 8), (70, 200)],
        emulator=[(128, 576)],
        cpu=[(128, 576), (64, 512), (1, 3)],
    ),
)
def test_heads_and_sizes(heads: int, d: int) -> None:
    dtype = torch.float16 if heads % 3 == 1 else torch.bfloat16
    check(SparseCase(tokens=2, heads=heads, d=d, slots=150, keys=300, dtype=dtype, sinks=True))


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_types(dtype: torch.dtype) -> None:
    check(replace(BASE, dtype=dtype, sinks=True, gaps=True))


@pytest.mark.parametrize("sinks", [False, True])
def test_bad_repeated_and_absent_indices(sinks: bool) -> None:
    rows = [(3, -1, 100, 3), (-1, -1, -1, -1), (2**31 - 1, -(2**31), 99, 0)]
    gradients = check(replace(BASE, indices=rows, sinks=sinks))
    assert not gradients["q"][1].any()
    assert gradients["kv"].any(1).nonzero().flatten().tolist() == [0, 3, 99]


def test_lengths_at_tile_edges() -> None:
    lengths = (0, 1, 63, 64, 65, 127, 128, 129, 300, -5, 1000)
    check(replace(BASE, slots=300, keys=2000, lengths=lengths, sinks=True))


@pytest.mark.parametrize("empty", ["tokens", "keys", "slots"])
def test_empty_tensors(empty: str) -> None:
    gradients = check(replace(BASE, sinks=True, **{empty: 0}))
    assert not any(x.any() for x in gradients.values())


def test_scores_far_below_zero() -> None:
    case = replace(BASE, scale=8 / BASE.d)
    arguments = case.arguments()
    arguments["q"].fill_(4)
    arguments["kv"].fill_(-4)
    check_sparse_backward(case, arguments)


def test_infinite_sinks() -> None:
    case = replace(BASE, sinks=True)
    arguments = case.arguments()
    arguments["sinks"][:2] = placed(torch.tensor([inf, -inf]))
    gradients = check_sparse_backward(case, arguments)[1]
    assert not gradients["q"][:, 0].any()
    assert not gradients["sinks"][:2].any()


@pytest.mark.parametrize("seed", sample(range(12), emulator=range(4), cpu=range(6)))
def test_random_cases(seed: int) -> None:
    random = Random(seed)
    tokens, slots = random.randint(1, 45 if seed % 3 == 0 else 9), random.randint(1, 280)
    lengths = [random.randint(0, slots) for _ in range(tokens)]
    case = replace(
        BASE,
        tokens=tokens,
        slots=slots,
        keys=random.choice([1, 40, 700]),
        lengths=random.choice([None, lengths]),
        scale=random.choice([None, -0.1]),
        sinks=random.random() < 0.5,
        gaps=random.random() < 0.5,
        seed=seed,
    )
    with in_rounds_of(random.choice([1, 3, 40])):
        check(case)


def test_runs_give_the_same_bits() -> None:
    tokens = 700 if device.NAME == "cuda" else 5
    arguments, first = check_sparse_backward(replace(BASE, tokens=tokens, slots=140, sinks=True))
    for run in range(20 if device.NAME == "cuda" else 2):
        if device.NAME == "emulator":
            emulator.set_seed(run + 1)
        # The order of the sums follows neither the rounds nor the threads.
        with in_rounds_of(2 + 50 * run):
            again = run_sparse_backward(arguments)
        assert all(torch.equal(first[name], again[name]) for name in first)


@pytest.mark.devices("cpu", "cuda")
def test_more_queries_and_keys_than_a_grid_axis_holds() -> None:
    case = SparseCase(tokens=70000, keys=70000, slots=3, heads=1, d=8, sinks=True)
    arguments, first = check_sparse_backward(case)
    again = run_sparse_backward(arguments)
    assert all(torch.equal(first[name], again[name]) for name in first)


@pytest.mark.devices("cpu")
def test_the_indexers_lse_covers_the_leading_slots() -> None:
    arguments = replace(BASE, lengths=(70, 9, 0)).arguments()
    results = check_sparse(arguments | {"indexer_topk": 20})
    assert torch.equal(results["indexer_lse"][1:], results["lse"][1:])


@pytest.mark.devices("cpu")
def test_rows_in_fp8_with_scales_and_a_tail() -> None:
    arguments = SparseCase().arguments()
    kv = arguments["kv"]
    scales = 0.5 + torch.rand(len(kv), 4, generator=torch.Generator().manual_seed(0))
    narrow = kv[:, :512].to(torch.float8_e4m3fn)
    check_sparse(arguments | {"kv": narrow, "kv_scales": scales, "kv_tail": kv[:, 512:]})
    check_sparse(arguments | {"kv": kv.to(torch.float8_e4m3fn)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"q": x["q"][0]}, r"q has shape \(12, 136\)|q has shape \(16, 576\)"),
        (lambda x: {"kv": x["kv"][:, :8]}, r"kv is bfloat16 with dims \(100, 8\); it must be"),
        (lambda x: {"kv": x["kv"].half()}, "kv is float16 .* it must be bfloat16"),
        (lambda x: {"indices": x["indices"].long()}, "indices is int64 .* it must be int32"),
        (lambda x: {"indices": x["indices"][:2]}, r"indices .* with dims \(3, 70\)"),
        (lambda x: {"lengths": x["indices"][0]}, "lengths"),
        (lambda x: {"sinks": x["q"][0, :2, 0]}, r"sinks is bfloat16 with dims \(2"),
        (lambda x: {"kv_tail": x["kv"]}, "kv_scales and kv_tail go with float8_e4m3"),
        (lambda x: {"v_size": 1000}, "v_size is 1000; it must be from 1 to the head size"),
        (lambda x: {"indexer_topk": 71}, "indexer_topk is 71; it must be from 0 to the 70 slots"),
        (lambda x: {"scale": inf}, "scale is inf"),
    ],
)
def test_bad_input_is_refused(change, message: str) -> None:
    arguments = BASE.arguments()
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        on_device(treadle.sparse_attention, arguments | change(arguments))
