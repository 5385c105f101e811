"""Sparse attention, selected attention and the indexer, with `sm80` pinned.

Their own tests serve it too where the `sm90` engines decline the device, as they do under
TREADLE_TEST_SHARED_KIB. These go through each of its kernels in every run.
"""

from collections.abc import Iterator

import pytest
import torch

import test_indexer as indexer
import test_selected_attention as selected
from harness import device
from harness.sparse import SparseCase, check_sparse, check_sparse_backward
from treadle import _tuning

pytestmark = pytest.mark.devices("emulator", "cuda")

SMALL = SparseCase(heads=20, d=88, dv=72, slots=140, lengths=(140, 0, 33), sinks=True)


@pytest.fixture(autouse=True)
def _pinned(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    monkeypatch.setattr(device, "ENGINE", "sm80")
    with _tuning.engine("sm80"):
        yield


@pytest.mark.parametrize(
    "case", device.sample([SMALL, SparseCase(heads=128, slots=300)], emulator=[SMALL]), ids=repr
)
def test_sparse_attention(case: SparseCase) -> None:
    check_sparse(case.arguments() | {"indexer_topk": 40}, engine="sm80")
    check_sparse_backward(case)


@pytest.mark.parametrize("parts", [1, 3, 11])
def test_parts_of_the_slots_are_merged(parts: int) -> None:
    with _tuning.knobs(parts=parts):
        check_sparse(SMALL.arguments(), engine="sm80")


def test_selected_attention() -> None:
    selected.check(selected.draw(12, 2, (80, 48), 64, "packed"))


def test_scores_in_float8_in_passes_over_the_heads() -> None:
    with _tuning.knobs(passes=2):
        indexer.check_scores(indexer.draw(20, 48, "packed", dtype=torch.float8_e4m3fn))


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("listed", [0, 70])
def test_scores_and_their_gradients(listed: int) -> None:
    request = indexer.draw(12, 48, "causal", listed=listed)
    indexer.check_scores(request)
    indexer.check_gradients(request)
