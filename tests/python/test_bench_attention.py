"""The benchmark's attention work agrees with its peers, and is counted rightly."""

from dataclasses import replace
from typing import Any

import pytest
import torch

from harness import device
from harness.bench import BRIEF
from harness.reference import expected
from treadle.bench.attention import cache, decode, masked, peers, speed, training
from treadle.bench.attention.cache_work import CacheWork
from treadle.bench.attention.work import Work
from treadle.bench.contest import compare_outputs, time_contenders
from treadle.bench.results import Result

on_cpu = pytest.mark.devices("cpu")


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
def test_a_refused_shape_is_drawn_again() -> None:
    first = training.random_work(0, lambda _: True)
    assert [replace(work, backward=False) for work in first] == speed.random_work(0)
    assert training.random_work(0, lambda _: False) == first
    works = training.random_work(0, lambda work: work.size <= 192)
    assert max(work.size for work in works) <= 192 < max(work.size for work in first)
    assert [work.causal for work in works] == [work.causal for work in first]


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
        ({"page_size": 1, "fp8": True, "queries": (20, 1, 1)}, "plain"),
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
def test_random_shapes_follow_the_seed() -> None:
    works = speed.random_work(3)
    assert works == speed.random_work(3) != speed.random_work(4)
    assert len(set(works)) == 20
    assert all(work.length % 2 == 1 and work.size % 8 == 0 for work in works)
    assert sum(work.causal for work in works) == 10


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
