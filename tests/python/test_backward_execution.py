"""The backward pass on large work, run after run, in CUDA graphs, and the memory it takes."""

from collections.abc import Iterator
from dataclasses import replace
from random import Random

import pytest
import torch

import treadle
from harness import device, emulator
from harness.backward import (
    assert_gradients_match,
    assert_repeats_bit_for_bit,
    attention_backward,
    backward_arguments,
    both_modes,
    check_backward,
    poisoned_gradients,
    run_backward,
)
from harness.case import Case, packed
from harness.check import kernels_fetched

# Each has several times more tiles of keys than a GPU has multiprocessors, or very long loops.
MANY_TILES = {
    "full": Case(batch=12, heads=16, sq=200, skv=390),
    "causal": Case(batch=7, heads=16, sq=400, skv=400, d=128, causal=True),
    "grouped": Case(batch=20, heads=12, k_heads=6, sq=140, skv=400, d=128, causal=True),
    "few groups": Case(heads=8, k_heads=1, sq=1400, skv=1400, d=128, causal=True),
    "wide": Case(batch=8, heads=16, k_heads=8, sq=300, skv=400, d=256, causal=True),
    "uneven": Case(batch=8, heads=14, sq=400, skv=330, d=192, dv=128, causal=True),
    "window": Case(batch=4, heads=16, k_heads=8, sq=520, skv=520, window=(127, 0), sinks=True),
    "bias": Case(batch=10, heads=16, sq=300, skv=300, bias="hqk"),
    "dropout": Case(batch=10, heads=16, sq=300, skv=300, dropout=0.1),
    "long": Case(heads=1, sq=4096, skv=4096, causal=True, window=(127, None)),
    "long keys": Case(heads=1, sq=200, skv=50000, dtype=torch.float16),
    "long queries": Case(heads=1, sq=50000, skv=200),
}
REPEATED = {
    "plain": Case(sq=260, skv=520),
    "grouped": Case(heads=4, k_heads=1, sq=390, skv=390, d=128, causal=True),
    "wide": Case(heads=2, k_heads=1, sq=260, skv=260, d=256, causal=True),
    "packed": replace(packed([300, 0, 70], [390, 9, 200]), k_heads=1, window=(150, 20)),
    "bias and sinks": Case(batch=3, sq=130, skv=260, bias="k", sinks=True),
}


@pytest.fixture(autouse=True)
def _share_the_gpu() -> Iterator[None]:
    """Gives gigabytes back to the other test processes."""
    yield
    torch.cuda.empty_cache()


@pytest.mark.devices("cuda")
@both_modes
@pytest.mark.parametrize("name", MANY_TILES)
def test_many_tiles(name: str, deterministic: bool) -> None:
    check_backward(replace(MANY_TILES[name], deterministic=deterministic))


@both_modes
@pytest.mark.parametrize(
    ("batch", "longest", "size"),
    [
        pytest.param(24, 400, 128, marks=pytest.mark.devices("cuda")),
        (100 if device.NAME == "emulator" else 300, 40, 64),
    ],
)
def test_many_uneven_sequences(batch: int, longest: int, size: int, deterministic: bool) -> None:
    random = Random(batch)
    q, kv = ([max(random.randint(-9, longest), 0) for _ in range(batch)] for _ in range(2))
    padded = Case(sq=longest, skv=longest, q_lengths=q, kv_lengths=kv)
    for case in (replace(packed(q, kv), sq=sum(q) + 300), padded):
        check_backward(replace(case, k_heads=1, d=size, causal=True, deterministic=deterministic))


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("form", ["batches", "heads", "packed"])
def test_more_sequences_or_heads_than_a_grid_axis_holds(form: str) -> None:
    lengths = [16 if device.NAME == "cuda" else 2] * 80000
    case = {
        "batches": Case(batch=65536, heads=1, sq=2, skv=2),
        "heads": Case(heads=65536, sq=2, skv=2),
        "packed": replace(packed(lengths, lengths), heads=1),
    }[form]
    check_backward(replace(case, d=8))


@pytest.mark.parametrize("name", REPEATED)
def test_deterministic_runs_give_the_same_bits(name: str) -> None:
    case = replace(REPEATED[name], deterministic=True)
    arguments = backward_arguments(case)
    check_backward(case, arguments)
    assert_repeats_bit_for_bit(arguments, case)


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("size", [64, 128, 256])
def test_large_deterministic_runs_give_the_same_bits(size: int) -> None:
    case = Case(heads=16, k_heads=2, sq=2048, skv=2048, d=size, causal=True)
    arguments = case.arguments()
    out, lse = treadle.attention(**arguments, return_lse=True)
    results = {"out": out, "lse": lse, "grad_out": torch.randn_like(out), "deterministic": True}
    assert_repeats_bit_for_bit(arguments | results, case)


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("length", [128, 1000])
def test_every_run_on_a_busy_gpu_matches(length: int, size: int) -> None:
    arguments = backward_arguments(Case(heads=1, sq=length, skv=length, d=size, causal=True))
    busy, rival = torch.ones(2048, 2048, dtype=torch.bfloat16, device="cuda"), torch.cuda.Stream()
    runs = []
    for _ in range(200):
        with torch.cuda.stream(rival):
            busy @ busy
        result = treadle.attention_backward(**arguments)
        runs.append((result.q, result.k, result.v))
    stacks = dict(zip("qkv", map(torch.stack, zip(*runs, strict=True)), strict=True))
    for extreme in (torch.amin, torch.amax):
        assert_gradients_match(arguments, {name: extreme(x, 0) for name, x in stacks.items()})


def test_new_lengths_batches_and_strides_compile_nothing(monkeypatch) -> None:
    monkeypatch.delenv("TREADLE_TEST_LOAD_LATE")

    def call(step: int) -> None:
        case = Case(batch=1 + step % 3, heads=1, sq=1 + 11 * step, skv=2 + 23 * step)
        run_backward(backward_arguments(replace(case, gaps=step % 2 == 0, causal=step % 5 == 0)))

    call(7)
    before = kernels_fetched()
    for step in range(30 if device.NAME == "cuda" else 7):
        call(step)
    assert kernels_fetched() == before


def test_calls_that_differ_in_one_respect_do_not_share_a_plan() -> None:
    base = Case(heads=1, sq=20, skv=40, kv_lengths=(33, 7))
    for changes in ({}, {"lse_gradient": True}, {"scale": 0.3}, {"gaps": True}, {"causal": True}):
        check_backward(replace(base, **changes))


def workspace_bytes(case: Case) -> int:
    """The values do not matter here, so no reference is computed."""
    arguments = case.arguments()
    lse = arguments["q"].new_zeros(case.heads, case.sq, dtype=torch.float32)
    arguments |= {"out": arguments["q"], "lse": lse, "grad_out": arguments["q"]}
    arguments |= poisoned_gradients(arguments) | {"deterministic": case.deterministic}
    if device.NAME == "emulator":
        before = emulator.counter("allocated_bytes")
        attention_backward(**arguments)
        return emulator.counter("allocated_bytes") - before
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    attention_backward(**arguments)
    return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)


@pytest.mark.devices("cuda", "emulator")
@both_modes
def test_the_workspace_follows_the_tokens_and_not_the_longest_sequence(deterministic: bool) -> None:
    def taken(lengths: list[int]) -> int:
        case = replace(packed(lengths, lengths), k_heads=1, window=(0, 0))
        return workspace_bytes(replace(case, deterministic=deterministic))

    # Enough for all three gradients in float32, over a sequence padded to whole tiles.
    per_row = 3 * 2 * 64 * 4
    alone = taken([2048])
    assert 0 < alone < 4.5 * taken([512])
    assert taken([2048] + [1] * 32) - alone <= 32 * 128 * per_row


@pytest.mark.devices("emulator")
@both_modes
def test_a_packed_call_never_waits_for_the_device(deterministic: bool) -> None:
    arguments = backward_arguments(replace(packed([9, 70], [140, 3]), deterministic=deterministic))
    before = emulator.counter("synchronizations")
    run_backward(arguments)
    assert emulator.counter("synchronizations") == before


@pytest.mark.devices("cuda")
@both_modes
def test_a_graph_reads_its_offsets_at_each_replay(deterministic: bool) -> None:
    case = Case(heads=4, k_heads=1, sq=300, skv=2000, causal=True, deterministic=deterministic)
    offsets = [((0, 1, 2), (0, 1, 2)), ((0, 300, 300), (0, 2000, 2000)), ((5, 9, 280), (0, 7, 900))]
    batches = [replace(case, q_offsets=q, kv_offsets=kv) for q, kv in offsets]
    arguments = backward_arguments(batches[0])
    run_backward(arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = treadle.attention_backward(**arguments)
    gradients = {"q": result.q, "k": result.k, "v": result.v}
    for batch in batches:
        for name, value in backward_arguments(batch).items():
            if isinstance(value, torch.Tensor):
                arguments[name].copy_(value)
        for gradient in gradients.values():
            gradient.fill_(torch.nan)
        graph.replay()
        assert_gradients_match(arguments, gradients, label=batch)
