"""Reuse of plans and kernels, threads, streams and CUDA graphs."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

import treadle
from harness import device
from harness.case import Case
from harness.check import assert_matches, attention, check, kernels_fetched, poisoned_results, run
from harness.memory import placed
from harness.reference import Arguments
from harness.threads import on_new_threads

REPEATS = {"cuda": 200, "cpu": 10, "emulator": 2}[device.NAME]
VARIANTS = {
    "plain": Case(heads=1),
    "causal": Case(heads=1, d=128, causal=True),
    "wide": Case(heads=1, d=256, causal=True),
    "window": Case(heads=4, k_heads=1, window=(100, 0)),
    "bias": Case(heads=1, bias="qk"),
    "lengths": Case(heads=1, kv_lengths=(900, 0, 100)),
}


@pytest.mark.parametrize("length", device.sample([128, 1000], emulator=[128]))
@pytest.mark.parametrize("variant", device.sample(list(VARIANTS), emulator=["plain", "lengths"]))
def test_repeated_runs_give_the_same_bits(variant: str, length: int) -> None:
    arguments = replace(VARIANTS[variant], sq=length, skv=length).arguments()
    out, lse = check(arguments)
    results = [poisoned_results(arguments) for _ in range(REPEATS)]
    busy = torch.ones(2048, 2048, dtype=torch.bfloat16, device=device.MEMORY)
    rival = torch.cuda.Stream() if device.NAME == "cuda" else None
    for result in results:
        if rival is not None:
            with torch.cuda.stream(rival):
                busy @ busy
        attention(**arguments, **result)
    assert torch.stack([(x["out"] == out).all() & (x["lse"] == lse).all() for x in results]).all()


def test_new_lengths_batches_and_strides_compile_next_to_nothing(monkeypatch) -> None:
    monkeypatch.delenv("TREADLE_TEST_LOAD_LATE")
    check(Case(heads=1, sq=71, skv=149))
    before = kernels_fetched()
    for step in range({"cuda": 100, "cpu": 20, "emulator": 8}[device.NAME]):
        case = Case(batch=1 + step % 3, heads=1, sq=1 + 11 * step, skv=2 + 23 * step)
        arguments = replace(case, gaps=step % 2 == 0, causal=step % 5 == 0).arguments()
        attention(**arguments, **poisoned_results(arguments))
    # Decoding has two.
    assert kernels_fetched() - before <= 2


@pytest.mark.devices("cpu")
def test_host_memory_levels_off_as_new_lengths_arrive() -> None:
    q, kv = torch.ones(1, 1, 1, 8), torch.ones(1, 12000, 1, 8)

    def resident_bytes_after(lengths: range) -> int:
        for length in lengths:
            treadle.attention(q, kv[:, :length], kv[:, :length])
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    settled = resident_bytes_after(range(10000, 12000))
    assert resident_bytes_after(range(10000)) - settled < 4 << 20


def test_calls_that_differ_in_one_respect_do_not_share_a_plan() -> None:
    base = Case(heads=1, sq=20, skv=40, kv_lengths=(33, 7))
    check(base)
    arguments = base.arguments()
    k, v = placed(torch.stack([arguments["k"], arguments["v"]], 2)).unbind(2)
    check(arguments | {"k": k, "v": v})
    check(replace(base, dtype=torch.float16))
    check(replace(base, index_dtype=torch.int64))
    check(replace(base, kv_lengths=None, q_lengths=(13, 7)))
    check(replace(base, scale=0.3))
    check(replace(base, window=(3, None)))
    check(replace(base, window=(None, 3)))
    check(replace(base, window=(None, 3), diagonal="top_left"))


def test_a_plan_serves_new_buffers_and_new_lengths() -> None:
    case = Case(q_offsets=(0, 30, 70), kv_offsets=(0, 140, 150), causal=True)
    first = case.arguments()
    check(first)
    check(replace(case, q_offsets=(3, 3, 61), kv_offsets=(9, 20, 149), seed=1))
    check(first)


@pytest.mark.devices("cpu", "cuda")
def test_threads_share_a_plan_on_their_own_streams() -> None:
    case = Case(heads=4, k_heads=1, sq=300, skv=300, kv_lengths=(300, 70, 190), causal=True)
    calls = [replace(case, seed=seed).arguments() for seed in range(8)]

    def work(arguments: Arguments) -> list[torch.Tensor]:
        if device.NAME == "cpu":
            return [run(arguments)[0] for _ in range(5)]
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            outs = [treadle.attention(**arguments) for _ in range(20)]
        stream.synchronize()
        assert treadle.last_engine() == device.ENGINE
        return outs

    results = on_new_threads([partial(work, arguments) for arguments in calls])
    for arguments, outs in zip(calls, results, strict=True):
        assert_matches(arguments, outs[0])
        assert all(torch.equal(out, outs[0]) for out in outs)


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("named", [False, True])
def test_a_call_queues_behind_its_stream(named: bool) -> None:
    arguments = Case().arguments()
    wanted, _ = check(arguments)
    q = arguments["q"]
    late = arguments | {"q": torch.zeros_like(q)}
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(20_000_000)
        late["q"].copy_(q)
    with torch.cuda.stream(torch.cuda.current_stream() if named else stream):
        out = treadle.attention(**late, stream=stream.cuda_stream if named else None)
    stream.synchronize()
    assert torch.equal(out, wanted)


def capture(arguments: Arguments) -> tuple[torch.cuda.CUDAGraph, torch.Tensor, torch.Tensor]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = treadle.attention(**arguments, return_lse=True)
    return graph, out, lse


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("packed", [False, True])
def test_a_graph_reads_its_lengths_at_each_replay(packed: bool) -> None:
    case = Case(heads=4, k_heads=1, sq=300, skv=4000, causal=True)
    batches = [replace(case, kv_lengths=x) for x in [(1, 1), (4000, 0), (130, 2999)]]
    if packed:
        offsets = [
            ((0, 1, 2), (0, 1, 2)),
            ((0, 300, 300), (0, 4000, 4000)),
            ((5, 9, 280), (0, 7, 900)),
        ]
        batches = [replace(case, q_offsets=q, kv_offsets=kv) for q, kv in offsets]
    arguments = batches[0].arguments()
    run(arguments)
    graph, out, lse = capture(arguments)
    for batch in batches:
        for name, value in batch.arguments().items():
            if isinstance(value, torch.Tensor):
                arguments[name].copy_(value)
        out.fill_(torch.nan)
        lse.fill_(torch.nan)
        graph.replay()
        assert_matches(arguments, out, lse, label=batch)


@pytest.mark.devices("cuda")
def test_first_use_of_a_kernel_during_capture(
    monkeypatch: pytest.MonkeyPatch, tmp_path: Path
) -> None:
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    # No other test has these head sizes.
    arguments = Case(d=56, dv=24, dtype=torch.float16).arguments()
    before = kernels_fetched()
    graph, out, lse = capture(arguments)
    assert kernels_fetched() > before
    graph.replay()
    assert_matches(arguments, out, lse)


@pytest.mark.devices("cuda")
def test_warm_up_on_one_thread_and_capture_on_another() -> None:
    arguments = Case(sq=71, skv=151).arguments()
    on_new_threads([partial(run, arguments)])
    graph, out, lse = on_new_threads([partial(capture, arguments)])[0]
    for _ in range(2):
        out.fill_(torch.nan)
        graph.replay()
        assert_matches(arguments, out, lse)
