"""The example, and the code in the manual."""

import re
from pathlib import Path
from typing import Any

import pytest

import treadle
from harness import device, process

pytestmark = pytest.mark.devices("cpu", "cuda")

ROOT = Path(__file__).resolve().parents[2]


def test_the_example_matches_its_reference() -> None:
    variables = {"CUDA_VISIBLE_DEVICES": ""} if device.NAME == "cpu" else {}
    printed = process.output(str(ROOT / "examples" / "python" / "attention.py"), **variables)
    assert f"engine: {device.ENGINE}\n" in printed


def test_the_code_in_the_manual_runs() -> None:
    manual = (ROOT / "docs" / "attention.md").read_text()
    names: dict[str, Any] = {}
    for block in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(block.replace('"cuda"', f'"{device.NAME}"'), names)
        assert names.pop("out").isfinite().all()
    assert treadle.last_engine() == device.ENGINE
