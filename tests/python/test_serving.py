"""A server's step on a GPU: captured once and replayed, and never waiting for the device."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor

import treadle
from harness import device, rowwise
from harness.case import Case, serving
from harness.check import assert_matches, kernels_fetched, run
from harness.memory import POISON, placed
from harness.reference import Arguments
from harness.threads import on_new_threads
from treadle import flash_attn, flash_attn2

DECODE = Case(heads=8, k_heads=2, sq=1, skv=4000, kv_lengths=(1, 1), page_size=16, causal=True)
on_a_gpu = pytest.mark.devices("cuda")


@contextlib.contextmanager
def never_waiting() -> Iterator[None]:
    """Makes it an error for PyTorch to wait for the device, or to read from it."""
    if device.NAME != "cuda":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def capture(call: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, call()


def load(arguments: Arguments, case: Case) -> None:
    """Puts another batch's pages, table and lengths into the tensors of `arguments`."""
    for name, value in case.arguments().items():
        if isinstance(value, Tensor):
            arguments[name].view(torch.uint8).fill_(POISON)
            arguments[name][: len(value)] = value


@on_a_gpu
@pytest.mark.parametrize(
    "features", [{}, {"cache_dtype": torch.float8_e4m3fn}, {"batch_invariant": True}], ids=str
)
def test_a_replay_reads_lengths_and_pages_afresh(features: dict[str, Any]) -> None:
    case = replace(DECODE, **features)
    arguments = replace(case, kv_lengths=(4000, 4000)).arguments()
    load(arguments, case)
    run(arguments)
    graph, (out, lse) = capture(lambda: treadle.attention(**arguments, return_lse=True))
    for seed, lengths in enumerate([(1, 1), (4000, 0), (130, 2999), (0, 0), (4000, 4000)]):
        load(arguments, replace(case, kv_lengths=lengths, seed=seed))
        out.fill_(torch.nan)
        graph.replay()
        assert_matches(arguments, out, lse, label=lengths)
        assert torch.equal(out, run(arguments)[0])


def step_of(arguments: Arguments, lengths: Tensor, new: Tensor) -> Callable[[], Tensor]:
    """Appends a row, and attends to the first 100 keys and to the rest apart."""
    q, k, v, table = (arguments[name] for name in ("q", "k", "v", "page_table"))
    split = torch.full_like(lengths, 100)

    def step() -> Tensor:
        ends = treadle.append_kv(*new, k, v, lengths, page_table=table)
        parts = [
            treadle.attention(q, k, v, page_table=table, return_lse=True, **keys)
            for keys in (
                {"kv_lengths": ends.minimum(split)},
                {"kv_lengths": ends, "kv_starts": split},
            )
        ]
        lengths.copy_(ends)
        return treadle.merge_attention(*zip(*parts, strict=True))[0]

    return step


@on_a_gpu
@pytest.mark.parametrize("warm_up", ["none", "on another thread"])
def test_a_captured_step_advances_its_own_lengths(
    warm_up: str, monkeypatch: pytest.MonkeyPatch, tmp_path: Path
) -> None:
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    # No other test has this decode kernel.
    d = 88 if warm_up == "none" else 104
    case = replace(DECODE, d=d, dv=d, dtype=torch.float16, heads=2, kv_lengths=(600, 120))
    ours, theirs = case.arguments(), case.arguments()
    new = placed(torch.randn(2, 2, 1, 2, d).half())
    step, eager = (step_of(x, x["kv_lengths"].sub_(25), new) for x in (ours, theirs))
    if warm_up != "none":
        on_new_threads([eager])
        theirs["kv_lengths"].sub_(1)
    before = kernels_fetched()
    graph, out = capture(step)
    assert (kernels_fetched() > before) == (warm_up == "none")
    for _ in range(25):
        new.normal_()
        graph.replay()
        assert torch.equal(out, eager())
    assert ours["kv_lengths"].tolist() == [600, 120]


@pytest.mark.devices("cpu", "cuda")
def test_nothing_waits_for_the_device() -> None:
    """This counts first calls too, which plan and load kernels."""
    decode = replace(DECODE, skv=300, kv_lengths=(300, 120)).arguments()
    fp8 = {"cache_dtype": torch.float8_e4m3fn, "descales": "h"}
    mixed = serving([1, 40, 0], [200, 90, 7], heads=8, k_heads=2, **fp8).arguments()
    q, (new, dense) = decode["q"], (placed(torch.randn(2, 2, n, 2, 64).bfloat16()) for n in (1, 50))
    step = step_of(decode, decode["kv_lengths"] - 1, new)
    slots, turns = placed(torch.tensor([1, 0])), placed(torch.randn(50, 32))
    rotary = {"rotary_cos": turns.cos(), "rotary_sin": turns.sin(), "cache_batch_idx": slots}

    before = treadle.engine_calls().get(("append_kv", rowwise.ENGINE), 0)
    with never_waiting():
        merged, out = step(), treadle.attention(**mixed)
        for module in (flash_attn, flash_attn2):
            for length in (7, slots[0], slots):
                module.flash_attn_with_kvcache(
                    q, *dense, *new, cache_seqlens=length, return_softmax_lse=True, **rotary
                )
    assert treadle.engine_calls()["append_kv", rowwise.ENGINE] == before + 7
    assert_matches(mixed, out)
    torch.testing.assert_close(merged, run(decode)[0], atol=4e-3, rtol=2e-2)
