"""The benchmark's arithmetic, its handling of failures, and its command."""

import argparse
import json
import multiprocessing
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch

from harness import device
from harness.reference import expected
from treadle import bench
from treadle.bench import (
    command,
    conv,
    delta_accuracy,
    delta_rule,
    matmul,
    native_sparse,
    norm,
    pointwise,
    quantization,
    report,
    selection,
    timing,
)
from treadle.bench.attention import activations, cache, decode, masked, peers, speed, training
from treadle.bench.attention.cache_work import CacheWork
from treadle.bench.attention.work import Work
from treadle.bench.contest import compare_norms, compare_outputs, time_contenders
from treadle.bench.results import Limits, Result, Row, estimate_absent_peers, summarise
from treadle.bench.rowwise import speed as rowwise
from treadle.bench.rowwise.work import AppendWork, MergeWork

on_cpu = pytest.mark.devices("cpu")
BRIEF = timing.Schedule(rounds=1, burst_seconds=0, rest_seconds=0)


@pytest.fixture(autouse=True)
def _keep_the_thread_count(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TREADLE_NUM_THREADS", str(torch.get_num_threads()))


def run_command(*words: object) -> int:
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    return bench.run(parser.parse_args([str(word) for word in words]))


@on_cpu
@pytest.mark.parametrize(
    "work",
    [
        Work(2, 37, 4, 2, 16, 8),
        Work(2, 37, 2, 2, 8, causal=True),
        Work(2, 37, 2, 2, 8, causal=True, window=5),
        Work(1, 37, 2, 2, 8, causal=True, documents=(30, 1, 6)),
        Work(2, 37, 2, 2, 8, kv_lengths=(37, 4)),
    ],
    ids=lambda work: work.name,
)
def test_flops_count_the_pairs_that_the_inputs_make_visible(work: Work) -> None:
    inputs = work.inputs("cpu", seed=0)
    # With equal scores, exp(LSE) counts a row's keys.
    pairs = expected(inputs | {"scale": 0.0}).lse.exp().sum().round().item()
    assert work.flops == 2 * pairs * (work.size + work.v_size)


@on_cpu
def test_listed_rows_give_the_rates_recorded_with_their_times() -> None:
    rates = [work.flops / min(times.values()) * 1e-6 for work, times in speed.LISTED.items()]
    assert rates == pytest.approx([514, 734, 761, 732, 364, 552, 110, 676, 786, 622], rel=0.005)


@on_cpu
def test_training_rows_give_the_rates_recorded_with_their_times() -> None:
    table = training.LISTED | training.FEATURES
    rates = [work.flops / min(times.values()) * 1e-6 for work, times in table.items()]
    recorded = [312, 627, 626, 665, 298, 543, 91, 464, 525, 503, 275, 270, 283, 347]
    assert rates == pytest.approx(recorded, rel=0.006)


@on_cpu
@pytest.mark.parametrize("options", [{"causal": True}, {"bias": True}, {"dropout": 0.1}], ids=str)
def test_a_training_step_agrees_with_pytorch(options: dict[str, Any]) -> None:
    work = Work(4, 200, 8, 4, 32, bhsd=True, backward=True, dtype=torch.float32, **options)
    result, entries = Result("row"), peers.entries(work.inputs("cpu", seed=0), ["torch"], [])
    with torch.no_grad():
        time_contenders(result, entries, BRIEF, "cpu", random=work.dropout > 0)
        outputs = entries["treadle"]()()
    assert (result.error, list(result.differences)) == (None, ["torch"])
    assert list(outputs) == ["the output", "dQ", "dK", "dV"]
    assert not any(x.requires_grad for x in outputs.values())


@on_cpu
@pytest.mark.parametrize("compare", [compare_outputs, compare_norms])
def test_one_wrong_gradient_fails_the_row(compare: Any) -> None:
    result, theirs = Result("row"), {"dK": torch.ones(9), "dV": torch.ones(9)}
    compare(result, {"treadle": theirs | {"dK": theirs["dK"] * 0.9}, "peer": theirs})
    assert "dK" in str(result.error)
    assert result.differences == pytest.approx({"peer": 0.1})


@on_cpu
def test_a_refused_shape_is_drawn_again() -> None:
    first = training.random_work(0, lambda _: True)
    assert [replace(work, backward=False) for work in first] == speed.random_work(0)
    assert training.random_work(0, lambda _: False) == first
    works = training.random_work(0, lambda work: work.size <= 192)
    assert max(work.size for work in works) <= 192 < max(work.size for work in first)
    assert [work.causal for work in works] == [work.causal for work in first]


@on_cpu
def test_one_run_that_differs_is_found() -> None:
    values = iter([0, 0, 1] + [0] * 50)
    varying = training.varying(lambda: {"dQ": torch.tensor(next(values)), "dK": torch.ones(2)})
    assert varying == ["dQ"]


@on_cpu
def test_the_slowdown_has_a_mean_and_a_worst_row() -> None:
    results = [Result(f"row {x}", measured={"treadle": x, "default": 100}) for x in (110, 140)]
    (line,) = training.slowdown([*results, Result("broken", error="failed")])
    assert line == "slowdown: mean 25.0%, worst 40.0% (row 140); 2 rows gave the same bits 50 times"


@on_cpu
def test_decode_rows_give_the_rates_recorded_with_their_times() -> None:
    rates = [work.bytes / min(times.values()) * 1e-6 for work, times in decode.LISTED.items()]
    assert rates == pytest.approx([0.06, 0.41, 1.16, 2.96, 2.65, 3.04, 2.93, 2.64], abs=0.02)


SMALL_CACHE = CacheWork((37, 50, 9), heads=4, kv_heads=2, size=16, capacity=70)


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize(
    ("changes", "baseline"),
    [
        ({"page_size": 1}, "dense"),
        ({"page_size": 16, "hnd": True, "queries": 5}, "dense"),
        ({"page_size": 16, "fp8": True}, "bf16"),
        ({"batch_invariant": True}, "default"),
        ({"page_size": 16, "latent": 8}, "dense"),
        ({"page_size": 16, "queries": (20, 1, 1)}, "apart"),
    ],
    ids=str,
)
def test_every_cache_holds_the_same_tokens(changes: dict[str, Any], baseline: str) -> None:
    work, result = replace(SMALL_CACHE, **changes), Result("row")
    contenders = cache.entries(work, baseline, device.NAME, seed=1)
    outputs = {name: set_up()() for name, set_up in contenders.items()}
    compare_outputs(result, outputs | {"reference": work.reference(device.NAME, seed=1)})
    assert (result.error, list(result.differences)) == (None, [baseline, "reference"])


@on_cpu
def test_pages_are_shuffled_and_none_is_shared() -> None:
    work = replace(SMALL_CACHE, page_size=4)
    inputs = work.inputs("cpu", seed=0)
    rows = zip(inputs["page_table"].tolist(), work.lengths, strict=True)
    pages = [page for row, length in rows for page in row[: -(-length // 4)]]
    assert pages != sorted(pages) == list(range(len(inputs["k"])))


@on_cpu
@pytest.mark.parametrize("causal", [False, True])
def test_flops_over_a_cache_count_the_visible_pairs(causal: bool) -> None:
    work = replace(SMALL_CACHE, queries=7, causal=causal)
    pairs = expected(work.inputs("cpu", seed=0) | {"scale": 0.0}).lse.exp().sum().round().item()
    assert work.flops == 4 * pairs * work.size


@on_cpu
@pytest.mark.parametrize(
    ("changes", "checked_by"),
    [
        ({}, "torch"),
        ({"queries": 3, "causal": False}, "torch"),
        ({"queries": 3}, "the reference"),
        ({"lengths": (37, 20)}, "the reference"),
        ({"page_size": 16}, "the reference"),
    ],
    ids=str,
)
def test_a_decode_row_is_checked_by_a_peer_or_the_reference(
    changes: dict[str, Any], checked_by: str
) -> None:
    work, result = replace(SMALL_CACHE, **{"lengths": (37, 37)} | changes), Result("row")
    entries = peers.entries(work.inputs("cpu", seed=0), ["torch", "flex"], [], decode.PEERS)
    time_contenders(result, entries, BRIEF, "cpu", reference=lambda: work.reference("cpu", 0))
    assert (result.error, list(result.differences)) == (None, [checked_by])
    assert "flex" in result.refused


@on_cpu
def test_random_decode_shapes_follow_the_seed() -> None:
    works = decode.random_work(3)
    assert works == decode.random_work(3) != decode.random_work(4)
    assert len(set(works)) == 20
    assert all(work.lengths[0] % 2 == 1 and work.bytes < 1.2 * 2**30 for work in works)
    assert sum(work.queries != 1 for work in works) == 5


@on_cpu
def test_a_row_without_peers_takes_its_expected_drift() -> None:
    short = Result("short", measured={"cudnn": 10}, recorded={"cudnn": 10})
    paged = Result("paged", recorded={"fa3": 100}, expected_drift=0.7)
    estimate_absent_peers([short, paged])
    assert paged.estimated == pytest.approx({"fa3": 70})


@on_cpu
def test_saved_results_give_the_floor_and_the_curve_again(
    tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    rows = [
        Result(f"L{x}", bytes=4000 * x, limits=Limits(4, 2), length=x, measured=times)
        for x, times in [(1, {"treadle": 5}), (8000, {"treadle": 32, "cudnn": 40})]
    ]
    saved, drawn = tmp_path / "out.json", tmp_path / "out.svg"
    report.write_json(saved, {"gpu": "some card"}, {"decode-lengths": rows, "listed": []})
    assert report.read_json(saved)[1]["decode-lengths"] == rows
    assert run_command("decode-lengths", "--from-json", saved, "--chart", drawn) == 0
    assert "L8000 32 us 50% 20 62% 1.250 cudnn 40" in " ".join(capsys.readouterr().out.split())
    assert all(f">{x}<" in drawn.read_text() for x in ("some card", "cuDNN", "floor"))
    assert drawn.stat().st_size < 30_000
    assert run_command("cache", "--from-json", saved) == 2


@on_cpu
def test_a_row_that_hangs_ends_the_run_and_keeps_the_rows_before(tmp_path: Path) -> None:
    def run() -> None:
        rows = [Row("quick", lambda _: None), Row("hung", lambda _: time.sleep(100))]
        command.SUITES["cpu"] = command.Suite(lambda _: rows, needs_gpu=False)
        run_command("cpu", "--timeout", 1, "--json", tmp_path / "out.json")

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    assert process.exitcode == 1
    assert [row.name for row in report.read_json(tmp_path / "out.json")[1]["cpu"]] == ["quick"]


@on_cpu
@pytest.mark.parametrize(
    "work",
    [
        AppendWork(3, 9, 2, 32, 7),
        AppendWork(3, 9, 2, 32, 7, 6, fp8=True),
        MergeWork(3, 2, 9, 2, 32),
    ],
    ids=lambda work: work.name,
)
def test_appending_and_merging_agree_with_pytorch(work: rowwise.Work) -> None:
    result, args = Result("row"), argparse.Namespace(peers=["torch", "cudnn"], seed=0)
    time_contenders(result, rowwise.entries(work, args, "cpu"), BRIEF, "cpu")
    assert (result.error, list(result.refused)) == (None, ["cudnn"])
    assert result.differences["torch"] < 1e-3
    assert rowwise.random_work(3) == rowwise.random_work(3) != rowwise.random_work(4)


@on_cpu
@pytest.mark.parametrize("kind", pointwise.KINDS)
def test_pointwise_work_agrees_with_pytorch_and_counts_its_bytes(kind: str) -> None:
    work, result = pointwise.Work(kind, 20, 36), Result("row")
    inputs, args = work.inputs("cpu", 0), argparse.Namespace(peers=["torch", "cudnn"])
    time_contenders(result, pointwise.entries(work, args, inputs), BRIEF, "cpu")
    assert (result.error, list(result.refused)) == (None, ["cudnn"])
    assert work.bytes == sum(x.nbytes for x in (*inputs, work.with_treadle(inputs)()))
    assert pointwise.random_work(3) == pointwise.random_work(3) != pointwise.random_work(4)


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("kind", [matmul.PLAIN, matmul.SWIGLU, matmul.GELU, matmul.SCALED])
def test_matmul_work_agrees_with_its_peers(kind: str) -> None:
    work, result = matmul.Work(kind, 24, 48, 40, "cr"), Result("row")
    entries = matmul.entries(work, ["cublas", "torch", "cudnn"], work.inputs(device.NAME, 0))
    time_contenders(result, entries, BRIEF, device.NAME)
    assert (result.error, list(result.differences)) == (None, ["cublas", "torch"])
    assert matmul.random_work(3) == matmul.random_work(3) != matmul.random_work(4)


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
def test_matmul_in_other_types_agrees_with_its_peers(dtype: torch.dtype) -> None:
    work = matmul.Work(matmul.PLAIN, 32, 48, 64, "rc", dtype, allow_tf32=dtype == torch.float32)
    result, inputs = Result("row"), work.inputs(device.NAME, 0)
    time_contenders(result, matmul.entries(work, ["cublas", "torch"], inputs), BRIEF, device.NAME)
    assert (result.error, list(result.differences)) == (None, ["cublas", "torch"])


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize(
    "name", device.sample(["nvfp4"], emulator=[], cpu=list(quantization.FORMATS))
)
def test_quantized_work_is_checked(name: str) -> None:
    for is_back in (False, True):
        result = Result("row")
        quantization.Conversion(is_back, name, 160, 256, True).fill(result, BRIEF, device.NAME, 0)
        assert result.error is None
        assert 2.5 < result.bytes / (160 * 256) < 3.2
    work, result = quantization.Product("bf16", name, 24, 48, 256), Result("row")
    entries = work.entries(["cublas", "torch"], work.operands(device.NAME, 0))
    time_contenders(result, entries, BRIEF, device.NAME)
    assert (result.error, list(result.differences)) == (None, ["cublas"])
    assert quantization.products(3) == quantization.products(3) != quantization.products(4)


@on_cpu
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("kind", [norm.LAYER, norm.RMS, norm.ADAPTIVE, norm.INSTANCE, norm.BATCH])
def test_norm_work_agrees_with_pytorch(kind: str, backward: bool) -> None:
    shape = (3, 4, 24) if kind == norm.ADAPTIVE else (3, 4, 5, 8)
    work = norm.Work(kind, shape, backward, kind == norm.RMS, kind == norm.BATCH, torch.float32)
    result, inputs = Result("row"), work.inputs("cpu", 0)
    time_contenders(result, norm.entries(work, ["torch", "cudnn"], inputs), BRIEF, "cpu")
    assert (result.error, list(result.refused)) == (None, ["cudnn"])
    assert len(work.with_treadle(inputs)()) == 1 + work.residual + backward * (len(inputs) - 1)
    assert norm.random_work(3) == norm.random_work(3) != norm.random_work(4)


@on_cpu
@pytest.mark.parametrize("groups", [1, 8])
def test_conv_work_agrees_with_pytorch(groups: int) -> None:
    work = conv.Work(2, 8, 8, 9, 3, 2, groups, backward=groups == 1, is_fused=groups > 1)
    result, inputs = Result("row"), work.inputs("cpu", 0)
    ours = {"treadle": lambda: work.with_treadle(inputs)}
    time_contenders(result, ours, BRIEF, "cpu", reference=work.with_pytorch(inputs))
    assert (result.error, list(result.differences)) == (None, ["the reference"])
    assert len(conv.resnet50()) == 23
    assert conv.random_work(3) == conv.random_work(3) != conv.random_work(4)


@on_cpu
def test_conv_totals_weigh_rows_by_time_and_means_leave_out_depthwise() -> None:
    dense = Result("dense", flops=1, measured={"treadle": 30, "cudnn": 15})
    depthwise = Result("depthwise", bytes=1, measured={"treadle": 10, "cudnn": 20})
    assert conv.total_time([dense, depthwise]) == ["all 2 rows: 40 us against 35, ratio 0.875"]
    assert conv.dense_mean([dense, depthwise]) == ["dense rows: geometric mean 0.500; worst 0.500"]
    assert conv.total_time([Result("failed")]) == conv.dense_mean([depthwise]) == []


@on_cpu
@pytest.mark.parametrize("kind", [delta_rule.GDN, delta_rule.GDN2, delta_rule.GDP])
def test_a_delta_rules_decode_step_agrees_with_pytorch(kind: str, monkeypatch: Any) -> None:
    monkeypatch.setattr(delta_rule, "Schedule", lambda _: BRIEF)
    work = delta_rule.Work(kind, 3, 1, 4, 32, group=2, transposed=kind == delta_rule.GDN2)
    args = argparse.Namespace(peers=["torch", "cudnn"], engine="", seed=0, rounds=1)
    delta_rule.contest(result := Result("row"), work, args, "cpu")
    assert (result.error, list(result.refused)) == (None, ["cudnn"])
    assert result.differences["torch"] < 1e-3
    step = replace(work, tokens=5, backward=True)
    inputs = step.inputs("cpu", 0)
    results = step.with_treadle(inputs)()
    twice_read = sum(x.nbytes for x in inputs.values()) * 2 - inputs["grad_out"].nbytes
    assert step.bytes == twice_read + sum(x.nbytes for x in results.values())
    delta_rule.compare(result, results, "peer", results | {"grad_k": results["grad_k"] * 1.05})
    assert "grad_k" in str(result.error)
    assert delta_rule.random_work(3) == delta_rule.random_work(3) != delta_rule.random_work(4)


@on_cpu
@pytest.mark.parametrize("kind", [delta_rule.GDN2, delta_rule.GDP])
def test_a_delta_rules_errors_are_held_to_their_limits(kind: str, monkeypatch: Any) -> None:
    work = delta_rule.Work(kind, 2, 9, 2, 16, backward=True, group=2)
    rows = delta_accuracy.rows_of(work, argparse.Namespace(engine="", seed=0), "cpu")
    for row in rows:
        with torch.no_grad():
            row.fill(result := Result(row.name))
        assert 0 < result.measured["treadle"] < 0.004
        assert result.error is None
    monkeypatch.setattr(delta_accuracy, "error_limit", lambda _: 1e-4)
    rows[0].fill(result := Result("out"))
    assert result.error == "the error is above 0.0001"


@on_cpu
def test_every_suite_can_be_named() -> None:
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    assert parser.parse_args(list(command.SUITES)).suites == list(command.SUITES)


@on_cpu
def test_random_shapes_follow_the_seed() -> None:
    works = speed.random_work(3)
    assert works == speed.random_work(3) != speed.random_work(4)
    assert len(set(works)) == 20
    assert all(work.length % 2 == 1 and work.size % 8 == 0 for work in works)
    assert sum(work.causal for work in works) == 10


@on_cpu
def test_contenders_take_turns_in_rotation_after_a_rest(monkeypatch: pytest.MonkeyPatch) -> None:
    events: list[object] = []

    class Scripted:
        def __init__(self, output: str, times: list[float]) -> None:
            self.output, self.times = output, times

        def burst(self, seconds: float) -> list[float]:
            events.append((self.output, seconds))
            return [self.times.pop()]

    monkeypatch.setattr(timing.time, "sleep", events.append)
    timers = {x: Scripted(x, times) for x, times in [("a", [1, 90, 2]), ("b", [5, 4, 6])]}
    assert timing.race(timers, timing.Schedule(rounds=3)) == {"a": 2, "b": 5}
    assert events == [event for name in "abbaab" for event in (0.15, (name, 0.025))]


@on_cpu
def test_an_absent_peer_is_corrected_by_the_drift_of_those_that_ran() -> None:
    records = {"fa3": 100.0, "cudnn": 120.0, "fa2": 200.0}
    drifted = Result("a", measured={"treadle": 110, "cudnn": 145.2, "fa2": 200}, recorded=records)
    alone = Result("b", measured={"treadle": 11, "varlen": 50}, recorded={"fa3": 20})
    present = Result("c", measured={"treadle": 10, "fa3": 11}, recorded={"fa3": 10})
    estimate_absent_peers([drifted, alone, present])
    assert drifted.estimated == pytest.approx({"fa3": 110})
    assert alone.estimated == pytest.approx({"fa3": 22})
    assert present.estimated == {}
    assert [x.ratio for x in (drifted, alone, present)] == pytest.approx([1, 2, 1.1])
    table = report.table("listed", [drifted, present], with_summary=True)
    assert "fa3 110*" in table
    assert "fa3 11\n" in table
    assert "not measured" in table


@on_cpu
def test_the_summary_leaves_out_rows_that_failed_or_had_no_peer() -> None:
    summary = summarise(
        [
            Result("ahead", measured={"treadle": 1, "x": 8, "y": 9}),
            Result("behind", measured={"treadle": 2, "x": 1}),
            Result("alone", measured={"treadle": 1}),
            Result("wrong", measured={"treadle": 1, "x": 100}, error="differs"),
        ]
    )
    assert summary is not None
    assert (summary.rows, summary.worst_row, summary.worst_ratio) == (2, "behind", 0.5)
    assert summary.geometric_mean == pytest.approx(2)


@on_cpu
@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_one_wrong_element_fails_the_row(value: float) -> None:
    ours, theirs = torch.ones(2, 100_000, dtype=torch.bfloat16)
    result = Result("row")
    compare_outputs(result, {"treadle": ours, "peer": theirs})
    assert result.error is None
    ours[7] = value
    compare_outputs(result, {"treadle": ours, "peer": theirs})
    assert "peer" in str(result.error)


@on_cpu
def test_a_peer_that_lacks_a_feature_is_shown_as_refusing() -> None:
    result, inputs = Result("row"), Work(1, 40, 2, 1, 16, sinks=True).inputs("cpu", seed=0)
    time_contenders(result, peers.entries(inputs, ["torch"], []), BRIEF, "cpu")
    assert list(result.measured) == ["treadle"]
    assert "sinks" in result.refused["torch"]
    assert "torch refused" in report.table("suite", [result], with_summary=True)


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("peer", "window"), [("fa2", None), ("varlen", 128)])
def test_graph_replays_agree_with_a_peer(peer: str, window: int | None, backward: bool) -> None:
    work = Work(2, 300, 4, 1, 64, causal=True, window=window, backward=backward)
    inputs = work.inputs("cuda", seed=0)
    result = Result("row")
    time_contenders(result, peers.entries(inputs, [peer], []), BRIEF, "cuda")
    assert (result.error, result.refused) == (None, {})
    assert list(result.measured) == ["treadle", peer]


@on_cpu
def test_the_cpu_suite_writes_a_table_json_and_a_chart(
    tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    files = ["--json", tmp_path / "out.json", "--chart", tmp_path / "out.png"]
    assert run_command("cpu", "--rows", "S333", "--rounds", 1, *files) == 0
    suite = json.loads((tmp_path / "out.json").read_text())["suites"]["cpu"]
    (row,) = suite["rows"]
    assert row["ratio"] == row["measured"]["torch"] / row["measured"]["treadle"]
    assert row["differences"]["torch"] < 1e-5
    assert f"geometric mean {row['ratio']:.3f}" in capsys.readouterr().out
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@on_cpu
def test_a_failing_row_does_not_lose_the_others(
    monkeypatch: pytest.MonkeyPatch, tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    def fail(_: object = None) -> None:
        raise RuntimeError("out of luck")

    rows = [Row("bad", fail, fail), Row("good", lambda x: x.measured.update(treadle=1, peer=3))]
    monkeypatch.setitem(command.SUITES, "cpu", command.Suite(lambda _: rows, needs_gpu=False))
    assert run_command("cpu", "--json", tmp_path / "out.json") == 1
    assert "FAILED bad: out of luck" in capsys.readouterr().out
    written = json.loads((tmp_path / "out.json").read_text())["suites"]["cpu"]["rows"]
    assert [row["ratio"] for row in written] == [None, 3]


@on_cpu
def test_accuracy_on_the_activations_of_a_model_in_a_folder(tmp_path: Path) -> None:
    import tokenizers
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=64, intermediate_size=8, num_hidden_layers=4,
        num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=50,
    )  # fmt: skip
    transformers.LlamaModel(config).save_pretrained(tmp_path / "tiny")
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(x): x for x in range(256)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(
        tmp_path / "tiny"
    )

    saved, written = tmp_path / "saved.pt", tmp_path / "out.json"
    assert run_command("--model", tmp_path / "tiny", "--save-activations", saved) == 0
    assert activations.load(saved)["tiny layer 3"]["k"].shape == (1, 50, 2, 16)
    assert (
        run_command("accuracy", "--rows", "model", "--activations", saved, "--json", written) == 0
    )
    rows = json.loads(written.read_text())["suites"]["accuracy"]["rows"]
    assert len({row["name"] for row in rows}) == 8
    assert all(0 < row["measured"]["treadle"] < 2**-8 for row in rows)

    words = ["--rows", "model", "--activations", saved, "--json", written]
    assert run_command("train-accuracy", *words) == 0
    rows = json.loads(written.read_text())["suites"]["train-accuracy"]["rows"]
    assert len({row["name"] for row in rows}) == 24
    assert all(0 < row["measured"][name] < 2**-6 for row in rows for name in ("treadle", "torch"))


@on_cpu
@pytest.mark.parametrize(
    ("words", "shown"),
    [
        (["cpu", "--rows", "nothing"], "nothing"),
        (["cpu", "--json", "no/such/folder.json"], "no/such"),
        (["cpu", "--chart", "chart.txt"], ".png"),
        (["listed"], "needs a GPU"),
        (["--from-json", "absent.json"], "absent.json"),
    ],
)
def test_requests_that_cannot_be_served(
    words: list[str],
    shown: str,
    monkeypatch: pytest.MonkeyPatch,
    capsys: pytest.CaptureFixture[str],
) -> None:
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert run_command(*words) == 2
    assert shown in capsys.readouterr().err


@on_cpu
def test_a_missing_pytorch_is_named(
    monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> None:
    monkeypatch.setitem(sys.modules, "torch", None)
    assert run_command() == 2
    assert "pip install torch" in capsys.readouterr().err


@pytest.mark.parametrize(
    "work",
    [
        selection.TopK(5, 90, 7),
        selection.Indexer(2, 20, 50, 4, 16, float8=True, top_k=9),
        selection.Indexer(1, 20, 50, 4, 16, listed=6, backward=True),
        selection.Indexer(1, 20, 50, 4, 16, backward=True),
        selection.Lmsd(9, 32),
        selection.Lmsd(9, 32, backward=True),
        native_sparse.NativeSparse(1, 150, 4, 2, 16),
        native_sparse.NativeSparse(1, 150, 4, 2, 16, backward=True),
    ],
    ids=lambda work: work.name,
)
def test_selection_work_agrees_with_its_reference(work: selection.Work) -> None:
    result = Result(work.name)
    selection.fill(result, work, None, BRIEF, "cpu", 0)
    assert result.error is None and "the reference" in result.differences
    assert result.flops or result.bytes


SMALL_DOCUMENTS = Work(1, 200, 2, 2, 16, causal=True, documents=(130, 1, 69))


@on_cpu
@pytest.mark.parametrize(
    "case",
    [
        masked.Blocks(Work(1, 300, 2, 2, 16, backward=True), 64, 0.4),
        masked.Hstu(replace(SMALL_DOCUMENTS, backward=True)),
        masked.Hstu(SMALL_DOCUMENTS, one_query=True),
    ],
    ids=lambda case: case.name,
)
def test_sparse_and_hstu_work_agrees_with_pytorch(case: masked.Blocks | masked.Hstu) -> None:
    result = Result(case.name)
    masked.time_and_check(result, case, BRIEF, "cpu", 0)
    assert result.error is None and "the reference" in result.differences
    assert masked.random_cases(3) == masked.random_cases(3) != masked.random_cases(4)


@on_cpu
@pytest.mark.parametrize(
    "work", [SMALL_DOCUMENTS, Work(2, 130, 2, 1, 16, causal=True, backward=True)]
)
def test_a_plan_says_what_the_built_in_masks_say(work: Work) -> None:
    result, inputs = Result(work.name), work.inputs("cpu", 0)
    time_contenders(result, masked.plan_entries(work, inputs, [], True), BRIEF, "cpu")
    assert result.error is None and masked.BUILT_IN in result.differences
