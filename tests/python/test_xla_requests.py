"""The calls that stored JAX programs hold, as each release wrote them. A fixture never changes."""

import json
from pathlib import Path

import pytest

from treadle import _core

FIXTURES = Path(__file__).resolve().parents[1] / "xla"


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("release", ["0.1.0"])
def test_a_releases_requests_are_still_read_and_planned(release: str) -> None:
    stored = json.loads((FIXTURES / f"requests-{release}.json").read_text())
    assert len(stored) >= 8
    for request, results in stored.items():
        assert [list(x) for x in _core.xla_results(request)] == results, request
        assert _core.xla_workspace_bytes(request, -1) >= 0
