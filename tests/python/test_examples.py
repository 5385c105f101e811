"""The examples, and the code in the manual."""

import re
import runpy
import sys
from collections import Counter
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any
from unittest import mock

import pytest

import treadle
from harness import delta_rule, device, process, rowwise

pytestmark = [pytest.mark.devices("cpu", "cuda"), pytest.mark.timeout(300, method="thread")]

ROOT = Path(__file__).resolve().parents[2]


def run_here(name: str, *arguments: str) -> tuple[str, Counter[tuple[str, str]]]:
    """Returns what an example printed, and its calls. A new process would import transformers."""
    path, before = str(ROOT / "examples" / "python" / name), Counter(treadle.engine_calls())
    with (
        mock.patch.object(sys, "argv", [path, *arguments]),
        redirect_stdout(StringIO()) as printed,
        pytest.raises(SystemExit) as end,
    ):
        runpy.run_path(path, run_name="__main__")
    assert end.value.code == 0, printed.getvalue()
    return printed.getvalue(), Counter(treadle.engine_calls()) - before


def test_the_example_matches_its_reference() -> None:
    variables = {"CUDA_VISIBLE_DEVICES": ""} if device.NAME == "cpu" else {}
    printed = process.output(str(ROOT / "examples" / "python" / "attention.py"), **variables)
    assert f"engine: {device.ENGINE}\n" in printed


def test_the_server_matches_its_reference() -> None:
    variables = {"CUDA_VISIBLE_DEVICES": ""} if device.NAME == "cpu" else {}
    printed = process.output(str(ROOT / "examples" / "python" / "serve.py"), **variables)
    assert f"engine: {device.DECODE_ENGINE}\n" in printed
    assert f"from a CUDA graph: {0 if device.NAME == 'cpu' else 39}\n" in printed


def test_a_cache_in_onnx_runtime_matches_its_reference() -> None:
    pytest.importorskip("onnxruntime", reason="ONNX Runtime needs Python 3.11")
    variables = {"CUDA_VISIBLE_DEVICES": ""} if device.NAME == "cpu" else {}
    printed = process.output(str(ROOT / "examples" / "python" / "onnx_decode.py"), **variables)
    replays = 0 if device.NAME == "cpu" else 7
    assert "Treadle runs: attend write_k write_v\n" in printed
    assert f"Attention on {device.DECODE_ENGINE}: 8 steps, {replays} of them replayed" in printed


@pytest.mark.devices("cpu")
def test_a_pretrained_model_fine_tunes_as_with_eager_attention() -> None:
    """The example downloads the model, and fails unless its logits and losses match."""
    printed, calls = run_here("finetune.py")
    losses = [float(loss) for loss in re.findall(r"^ +\d+ +\S+ +(\S+)$", printed, re.MULTILINE)]
    assert losses[0] > losses[1] > losses[2]
    # Three steps through 30 layers.
    assert calls["attention", "cpu"] == calls["attention_backward", "cpu"] == 90


@pytest.mark.devices("cpu")
def test_a_tiny_llama_learns_as_with_pytorchs_attention() -> None:
    printed, calls = run_here("train_llama.py", "--tiny")
    steps = re.findall(r"^ +\d+ +(\S+) +(\S+) +\S+ +\S+$", printed, re.MULTILINE)
    stock, ours = ([float(step[column]) for step in steps] for column in (0, 1))
    assert len(ours) == 50
    assert ours == pytest.approx(stock, abs=1e-3)
    assert ours[-1] < ours[0] / 2
    assert calls["attention_backward", "cpu"] == 100


def test_a_hybrid_model_agrees_with_transformers(monkeypatch: pytest.MonkeyPatch) -> None:
    """It runs in this process, which saves importing transformers once more."""
    example = runpy.run_path(str(ROOT / "examples" / "python" / "hybrid.py"))
    for name, function in list(vars(example["modeling"]).items()):
        if name.startswith(("torch_", "causal_conv1d_")):
            monkeypatch.setattr(example["modeling"], name, function)
    key = ("delta_rule", delta_rule.RECURRENT)
    before = treadle.engine_calls().get(key, 0)
    assert example["main"]() == 0
    assert treadle.engine_calls()[key] == before + 6


def test_a_resnet_agrees_with_transformers() -> None:
    """Its weights are random, which spares a download."""
    example = runpy.run_path(str(ROOT / "examples" / "python" / "resnet.py"))
    before = treadle.engine_calls().get(("conv", device.ENGINE), 0)
    assert example["main"](["--tiny"]) == 0
    assert treadle.engine_calls()["conv", device.ENGINE] == before + 12


def test_the_code_in_the_manual_of_linear_attention_runs() -> None:
    manual = (ROOT / "docs" / "linear-attention.md").read_text()
    names: dict[str, Any] = {}
    for block in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(block.replace('"cuda"', f'"{device.NAME}"'), names)
    assert (names["out"] - names["state"]).norm() < 0.012 * names["state"].norm()
    assert names["pool"].flatten(1).any(1).nonzero().tolist() == [[3]]


@pytest.mark.parametrize(
    ("page", "engine"),
    [
        ("attention.md", device.ENGINE),
        ("conv.md", device.ENGINE),
        ("kv-cache.md", rowwise.ENGINE),
        pytest.param("attention-fp8.md", "converted", marks=pytest.mark.devices("cpu")),
    ],
)
def test_the_code_in_the_manual_runs(page: str, engine: str) -> None:
    manual = (ROOT / "docs" / page).read_text()
    names: dict[str, Any] = {}
    for block in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(block.replace('"cuda"', f'"{device.NAME}"'), names)
        assert names.pop("out").isfinite().all()
    assert treadle.last_engine() == engine
