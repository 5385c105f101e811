"""Bad input is refused by name, before anything is written."""

import re
from collections.abc import Callable
from math import inf, nan
from typing import Any

import pytest
import torch
from torch import Tensor

import treadle
from harness import device
from harness.case import Case
from harness.check import attention, check, poisoned_results
from harness.memory import is_untouched, placed, poisoned
from harness.reference import Arguments
from treadle import _tuning

GOOD = Case(batch=2, heads=6, k_heads=2, sq=43, skv=50)
PACKED = Case(q_offsets=(0, 9, 70), kv_offsets=(0, 9, 150))


def zeros(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Callable[[], Tensor]:
    return lambda: placed(torch.zeros(shape, dtype=dtype))


def poison(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Callable[[], Tensor]:
    return lambda: poisoned(shape, dtype)


# The argument, its bad value, and the text that shows this value in the message.
FAULTS: list[tuple[str, Any, str]] = [
    ("q", zeros(43, 6, 64), "43"),
    ("q", "text", "str"),
    ("k", None, "None"),
    ("k", zeros(3, 50, 2, 64), "3"),
    ("k", zeros(2, 50, 4, 64), "4"),
    ("k", zeros(2, 50, 2, 32), "32"),
    ("k", zeros(2, 50, 2, 64, dtype=torch.float16), "float16"),
    ("v", zeros(2, 51, 2, 64), "51"),
    ("v", zeros(2, 50, 5, 64), "5"),
    ("v", zeros(2, 50, 2, 64, dtype=torch.int32), "int32"),
    ("layout", "sbhd", "sbhd"),
    ("diagonal", "middle", "middle"),
    ("scale", nan, "nan"),
    ("scale", inf, "inf"),
    ("scale", "large", "large"),
    ("softcap", 0.0, "0"),
    ("softcap", -3.0, "-3"),
    ("softcap", nan, "nan"),
    ("window", (-2, None), "-2"),
    ("window", (None, -1), "-1"),
    ("window", (1, 2, 3), "3"),
    ("window", (1.5, 0), "1.5"),
    ("q_lengths", zeros(3, dtype=torch.int32), "3"),
    ("q_lengths", zeros(2, dtype=torch.float32), "float32"),
    ("kv_lengths", zeros(2, 7, dtype=torch.int32), "7"),
    ("kv_lengths", [50, 50], "list"),
    ("bias", zeros(2, 3, 43, 50), "3"),
    ("bias", zeros(2, 6, 43, 49), "49"),
    ("bias", zeros(7, 2, 6, 43, 50), "7"),
    ("bias", zeros(1, 1, 43, 50, dtype=torch.int32), "int32"),
    ("alibi_slopes", zeros(5, dtype=torch.float32), "5"),
    ("alibi_slopes", zeros(3, 6, dtype=torch.float32), "3"),
    ("sinks", zeros(2, dtype=torch.float32), "2"),
    ("sinks", zeros(6, dtype=torch.int64), "int64"),
    ("out", poison(2, 43, 6, 32), "32"),
    ("out", poison(2, 43, 6, 64, dtype=torch.float32), "float32"),
    ("out", lambda: poison(1, 43, 6, 64)().expand(2, -1, -1, -1), "0"),
    ("lse", poison(2, 43, 6, dtype=torch.float32), "43"),
    ("lse", poison(2, 6, 43), "bfloat16"),
    ("stream", "default", "default"),
]


def refusal(arguments: Arguments, error: type[Exception] = treadle.InvalidArgumentError) -> str:
    """Returns the message, having checked that the results are still poison."""
    with pytest.raises(error) as caught:
        attention(**arguments)
    assert is_untouched(arguments["out"])
    assert is_untouched(arguments["lse"])
    return str(caught.value)


def with_results(case: Case) -> Arguments:
    arguments = case.arguments()
    return arguments | poisoned_results(arguments)


def names(message: str, argument: str) -> bool:
    return re.search(rf"\b{argument}(\b|_left|_right)", message) is not None


@pytest.mark.parametrize(
    ("name", "value", "shown"), FAULTS, ids=[f"{name}-{shown}" for name, _, shown in FAULTS]
)
def test_a_bad_argument_is_named_with_its_value(name: str, value: Any, shown: str) -> None:
    message = refusal(with_results(GOOD) | {name: value() if callable(value) else value})
    assert names(message, name), message
    assert shown in message


@pytest.mark.parametrize("name", ["q_offsets", "kv_offsets"])
@pytest.mark.parametrize(
    "value",
    [
        zeros(3, dtype=torch.float32),
        zeros(3, 2, dtype=torch.int32),
        zeros(0, dtype=torch.int32),
        lambda: None,
    ],
    ids=["type", "rank", "empty", "missing"],
)
def test_bad_offsets(name: str, value: Callable[[], Tensor | None]) -> None:
    assert names(refusal(with_results(PACKED) | {name: value()}), name)


def test_offsets_of_different_batches() -> None:
    message = refusal(with_results(PACKED) | {"kv_offsets": zeros(8, dtype=torch.int32)()})
    assert "batch" in message
    assert "7" in message


@pytest.mark.parametrize("name", ["q", "v", "kv_lengths", "lse"])
def test_the_output_may_not_overlap_another_argument(name: str) -> None:
    arguments = with_results(Case(sq=50, skv=50, kv_lengths=(50,)))
    memory = arguments["out"].flatten().view(arguments[name].dtype)
    arguments[name] = memory[-arguments[name].numel() :].view(arguments[name].shape)
    message = refusal(arguments)
    assert "overlap" in message
    assert names(message, "out")
    assert names(message, name)


def test_the_output_may_not_overlap_itself() -> None:
    arguments = with_results(GOOD)
    out = arguments["out"]
    message = refusal(arguments | {"out": out.as_strided(out.shape, (64, 64, 64, 1))})
    assert names(message, "out")
    assert "overlap" in message


def test_an_unknown_engine_is_refused() -> None:
    message = refusal(with_results(GOOD) | {"engine": "abacus"}, treadle.Error)
    assert "abacus" in message
    assert device.ENGINE in message


def test_an_engine_of_another_device_is_refused() -> None:
    other = "sm90" if device.ENGINE == "cpu" else "cpu"
    assert other in refusal(with_results(GOOD) | {"engine": other}, treadle.UnsupportedError)


@pytest.mark.devices("cuda", "emulator")
@pytest.mark.parametrize(
    ("case", "shown"),
    [(Case(dtype=torch.float64), "float64"), (Case(d=584), "584"), (Case(dv=20), "20")],
    ids=["type", "wide head", "odd head"],
)
def test_what_the_gpu_does_not_serve_does_not_fall_back(case: Case, shown: str) -> None:
    message = refusal(with_results(case), treadle.UnsupportedError)
    assert "sm90" in message
    assert shown in message


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("name", ["k", "kv_lengths", "bias"])
def test_an_argument_on_another_device(name: str) -> None:
    arguments = with_results(Case(kv_lengths=(9,), bias="qk"))
    assert names(refusal(arguments | {name: arguments[name].cpu()}), name)


def test_a_plan_that_cannot_be_built_raises_and_leaves_no_trace() -> None:
    with _tuning.knobs(no_such_knob=1):
        assert "no_such_knob" in refusal(with_results(GOOD), treadle.Error)
    check(GOOD.arguments() | {"engine": device.ENGINE})
