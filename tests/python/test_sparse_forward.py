"""The forward pass of DeepSeek's sparse attention on a GPU."""

from dataclasses import replace
from math import inf
from random import Random

import pytest
import torch

import treadle
from harness import device
from harness.device import sample
from harness.memory import placed
from harness.reference import Arguments
from harness.sparse import Reference, SparseCase, assert_within, check_sparse, on_device, table_of
from treadle import _tuning

pytestmark = pytest.mark.devices("emulator", "cuda")

BASE = SparseCase()
# With the indexer's LSE the keys are not split, so the two take different kernels.
both_walks = pytest.mark.parametrize("indexer_topk", [0, 3], ids=["split", "whole"])


def check(case: SparseCase, indexer_topk: int = 0) -> dict[str, torch.Tensor]:
    return check_sparse(case.arguments() | {"indexer_topk": indexer_topk})


@pytest.mark.parametrize(
    ("heads", "d"),
    sample(
        [(24, 512), (33, 576), (96, 576), (128, 512), (128, 576), (70, 200)],
        emulator=[(128, 576)],
    ),
)
@both_walks
def test_heads_and_sizes(heads: int, d: int, indexer_topk: int) -> None:
    dtype = torch.float16 if heads % 3 == 1 else torch.bfloat16
    case = SparseCase(tokens=2, heads=heads, d=d, slots=600, keys=300, dtype=dtype, sinks=True)
    check(case, indexer_topk)


@both_walks
@pytest.mark.parametrize("sinks", [False, True])
def test_bad_repeated_and_absent_indices(sinks: bool, indexer_topk: int) -> None:
    """H31."""
    rows = [(3, -1, 100, 3), (-1, -1, -1, -1), (2**31 - 1, -(2**31), 99, 0)]
    results = check(replace(BASE, indices=rows, sinks=sinks, gaps=True), indexer_topk)
    assert not results["out"][1].any()
    assert (results["lse"][1] == inf).all()


@pytest.mark.parametrize("indexer_topk", sample([0, 1, 64, 65, 130, 300], emulator=[0, 64, 130]))
def test_lengths_at_block_edges(indexer_topk: int) -> None:
    lengths = (0, 1, 63, 64, 65, 129, 300, -5, 1000)
    check(replace(BASE, slots=300, keys=2000, lengths=lengths, sinks=True), indexer_topk)


@pytest.mark.hopper
def test_claimed_tiles_give_the_bits_of_dealt_ones() -> None:
    lengths = [index * 37 % 270 for index in range(sample([700], emulator=[20])[0])]
    case, outputs = replace(BASE, slots=270, lengths=lengths), []
    for claims in (0, 1):
        with _tuning.knobs(claims=claims):
            outputs.append(check(case, indexer_topk=3)["out"])
    assert torch.equal(*outputs)


@pytest.mark.parametrize("empty", ["tokens", "keys", "slots"])
def test_empty_tensors(empty: str) -> None:
    assert not check(replace(BASE, sinks=True, **{empty: 0}))["out"].any()


def test_infinite_sinks() -> None:
    arguments = replace(BASE, sinks=True).arguments()
    arguments["sinks"][:2] = placed(torch.tensor([inf, -inf]))
    assert not check_sparse(arguments)["out"][:, 0].any()


def test_the_indexers_lse_is_exact_beside_far_larger_scores() -> None:
    arguments = replace(BASE, indices=[range(70)]).arguments()
    arguments["kv"][20:70] *= 200
    check_sparse(arguments | {"indexer_topk": 20})


def in_float8(arguments: Arguments, narrow: int, runs: int) -> Arguments:
    """Puts the first columns in FP8, with scales that are powers of two and so round nothing."""
    kv = arguments["kv"].cpu()
    parts = {"kv": kv[:, :narrow].to(torch.float8_e4m3fn)}
    if narrow < kv.shape[1]:
        parts["kv_tail"] = kv[:, narrow:]
    if runs:
        powers = torch.randint(-2, 2, (len(kv), runs), generator=torch.Generator().manual_seed(0))
        parts["kv_scales"] = (2.0**powers).where(kv[:, :1].isfinite(), torch.nan)
    return arguments | {name: placed(x, gaps=True) for name, x in parts.items()}


@pytest.mark.parametrize(
    ("d", "narrow", "runs"),
    sample(
        [(576, 512, 4), (512, 448, 7), (576, 576, 9), (560, 128, 0)],
        emulator=[(576, 512, 4)],
    ),
)
def test_rows_in_fp8(d: int, narrow: int, runs: int) -> None:
    case = replace(BASE, d=d, slots=200, lengths=(200, 0, 65))
    check_sparse(in_float8(case.arguments(), narrow, runs))


@pytest.mark.devices("cuda")
def test_scaled_rows_are_rounded_once_to_the_type_of_q() -> None:
    arguments = in_float8(replace(BASE, lengths=(70, 0, 65)).arguments(), 512, 4)
    arguments["kv_scales"] *= 0.5 + torch.rand_like(arguments["kv_scales"])
    rounded = table_of(arguments).float().bfloat16()
    plain = arguments | {"kv": rounded, "kv_scales": None, "kv_tail": None}
    wanted = Reference(plain).results(0)["out"]
    assert_within({"out": treadle.sparse_attention(**arguments)}, {"out": wanted})


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("fp8", [False, True])
def test_many_tokens_give_the_same_bits_in_every_run(fp8: bool) -> None:
    """H13."""
    lengths = [index * 37 % 200 for index in range(1200)]
    arguments = replace(BASE, slots=200, keys=3000, lengths=lengths).arguments()
    arguments = in_float8(arguments, 512, 4) if fp8 else arguments
    out = check_sparse(arguments)["out"]
    assert all(torch.equal(treadle.sparse_attention(**arguments), out) for _ in range(100))


@pytest.mark.parametrize("seed", sample(range(30), emulator=range(3)))
def test_random_cases(seed: int) -> None:
    random = Random(seed)
    tokens, slots = random.randint(1, 200 if device.NAME == "cuda" else 4), random.randint(1, 400)
    lengths = [random.randint(0, slots) for _ in range(tokens)]
    case = replace(
        BASE,
        slots=slots,
        keys=random.choice([1, 40, 700]),
        lengths=lengths,
        scale=random.choice(sample([None, -0.1], emulator=[None])),
        sinks=random.random() < 0.5,
        gaps=random.random() < 0.5,
        seed=seed,
    )
    check(case, random.choice([0, random.randint(1, slots)]))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (lambda: replace(BASE, dv=256).arguments(), "v_size is 256; it must be at most 512, and"),
        (lambda: in_float8(BASE.arguments(), 496, 0), "with kv_tail both must be multiples of 64"),
        (lambda: in_float8(BASE.arguments(), 512, 64), "covers 8 columns"),
    ],
)
def test_what_the_kernel_lacks_is_refused(arguments, reason: str) -> None:
    with pytest.raises(treadle.UnsupportedError, match=reason):
        on_device(treadle.sparse_attention, arguments())
