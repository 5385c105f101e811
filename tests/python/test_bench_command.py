"""The command `treadle bench`: its files, and its handling of failures."""

import argparse
import json
import multiprocessing
import sys
import time
from pathlib import Path

import pytest
import torch

from treadle import bench
from treadle.bench import (
    command,
    report,
)
from treadle.bench.attention import activations
from treadle.bench.results import Limits, Result, Row

pytestmark = pytest.mark.devices("cpu")


@pytest.fixture(autouse=True)
def _keep_the_thread_count(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TREADLE_NUM_THREADS", str(torch.get_num_threads()))


def run_command(*words: object) -> int:
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    return bench.run(parser.parse_args([str(word) for word in words]))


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


def test_every_suite_can_be_named() -> None:
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    assert parser.parse_args(list(command.SUITES)).suites == list(command.SUITES)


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


def test_a_missing_pytorch_is_named(
    monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> None:
    monkeypatch.setitem(sys.modules, "torch", None)
    assert run_command() == 2
    assert "pip install torch" in capsys.readouterr().err
