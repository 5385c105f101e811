"""The benchmark's work outside attention agrees with its peers, and is counted rightly."""

import argparse
from dataclasses import replace
from typing import Any

import pytest
import torch

from harness import device
from harness.bench import BRIEF
from treadle.bench import (
    conv,
    delta_accuracy,
    delta_rule,
    matmul,
    native_sparse,
    norm,
    pointwise,
    quantization,
    selection,
)
from treadle.bench.contest import compare_outputs, time_contenders
from treadle.bench.frontend import norms as frontend_norms
from treadle.bench.frontend import pointwise as frontend_pointwise
from treadle.bench.frontend import rope
from treadle.bench.frontend.attention import Sdpa
from treadle.bench.frontend.program import built
from treadle.bench.results import TREADLE, Result
from treadle.bench.rowwise import speed as rowwise
from treadle.bench.rowwise.work import AppendWork, MergeWork

on_cpu = pytest.mark.devices("cpu")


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


@on_cpu
@pytest.mark.parametrize(
    "suite", [frontend_norms, frontend_pointwise, rope], ids=["norms", "pointwise", "rope"]
)
def test_norms_and_pointwise_programs_agree_with_their_references(suite: Any) -> None:
    shape = (3, 8, 4, 96 if suite is rope else 5)
    small = [replace(x, shape=shape[: len(x.shape)]) for x in suite.all_work(0)]
    for work in dict.fromkeys(small):
        result, inputs = Result(work.name), work.inputs("cpu", 0)
        outputs = {TREADLE: built(work, inputs, "cpu")(), "float64": work.reference(inputs)}
        compare_outputs(result, outputs)
        assert (work.name, result.error) == (work.name, None)


@on_cpu
@pytest.mark.parametrize(
    "options",
    [{"causal": True, "alibi": True}, {"bias": "bk"}, {"causal": True, "window": 5, "softcap": 2}],
    ids=str,
)
def test_attention_programs_agree_with_their_reference(options: dict[str, Any]) -> None:
    for work in Sdpa(2, 19, 19, 6, 2, 16, **options).both_passes():
        result, inputs = Result(work.name), work.inputs("cpu", 0)
        outputs = {TREADLE: built(work, inputs, "cpu")(), "torch": work.reference(inputs)}
        compare_outputs(result, outputs)
        assert (work.name, result.error) == (work.name, None)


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
@pytest.mark.parametrize("kind", [norm.INSTANCE, norm.BATCH])
def test_image_norms_are_held_to_float64_and_not_to_a_peer(kind: str) -> None:
    work = norm.Work(kind, (3, 4, 5, 8), backward=True)
    inputs = work.inputs("cpu", 0)
    right, reference = work.with_treadle(inputs), work.reference(inputs)
    assert {x.dtype for x in reference().values()} == {torch.float64}

    def rounded() -> dict[str, torch.Tensor]:
        return {name: x.bfloat16().to(x.dtype) for name, x in right().items()}

    for ours, theirs in ((right, rounded), (rounded, rounded)):
        result, entries = Result("row"), {"treadle": lambda x=ours: x, "peer": lambda x=theirs: x}
        time_contenders(result, entries, BRIEF, "cpu", reference=reference, trusts_peers=False)
        assert (result.error is None) == (ours is right)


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
