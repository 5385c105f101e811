"""How the benchmark times contenders, compares their outputs and sums up."""

from typing import Any

import pytest
import torch

from harness.bench import BRIEF
from treadle.bench import (
    report,
    timing,
)
from treadle.bench.attention import peers, training
from treadle.bench.attention.work import Work
from treadle.bench.contest import compare_norms, compare_outputs, time_contenders
from treadle.bench.results import Result, estimate_absent_peers, summarise

pytestmark = pytest.mark.devices("cpu")


@pytest.mark.parametrize("compare", [compare_outputs, compare_norms])
def test_one_wrong_gradient_fails_the_row(compare: Any) -> None:
    result, theirs = Result("row"), {"dK": torch.ones(9), "dV": torch.ones(9)}
    compare(result, {"treadle": theirs | {"dK": theirs["dK"] * 0.9}, "peer": theirs})
    assert "dK" in str(result.error)
    assert result.differences == pytest.approx({"peer": 0.1})


def test_one_run_that_differs_is_found() -> None:
    values = iter([0, 0, 1] + [0] * 50)
    varying = training.varying(lambda: {"dQ": torch.tensor(next(values)), "dK": torch.ones(2)})
    assert varying == ["dQ"]


def test_the_slowdown_has_a_mean_and_a_worst_row() -> None:
    results = [Result(f"row {x}", measured={"treadle": x, "default": 100}) for x in (110, 140)]
    (line,) = training.slowdown([*results, Result("broken", error="failed")])
    assert line == "slowdown: mean 25.0%, worst 40.0% (row 140); 2 rows gave the same bits 50 times"


def test_a_row_without_peers_takes_its_expected_drift() -> None:
    short = Result("short", measured={"cudnn": 10}, recorded={"cudnn": 10})
    paged = Result("paged", recorded={"fa3": 100}, expected_drift=0.7)
    estimate_absent_peers([short, paged])
    assert paged.estimated == pytest.approx({"fa3": 70})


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


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_one_wrong_element_fails_the_row(value: float) -> None:
    ours, theirs = torch.ones(2, 100_000, dtype=torch.bfloat16)
    result = Result("row")
    compare_outputs(result, {"treadle": ours, "peer": theirs})
    assert result.error is None
    ours[7] = value
    compare_outputs(result, {"treadle": ours, "peer": theirs})
    assert "peer" in str(result.error)


def test_a_peer_that_lacks_a_feature_is_shown_as_refusing() -> None:
    result, inputs = Result("row"), Work(1, 40, 2, 1, 16, sinks=True).inputs("cpu", seed=0)
    time_contenders(result, peers.entries(inputs, ["torch"], []), BRIEF, "cpu")
    assert list(result.measured) == ["treadle"]
    assert "sinks" in result.refused["torch"]
    assert "torch refused" in report.table("suite", [result], with_summary=True)
