"""Lengths and offsets that live on the device."""

from dataclasses import replace

import pytest
import torch

from harness.case import Case, packed
from harness.check import check, run
from harness.device import DTYPES, sample

INDEX_DTYPES = [torch.int32, torch.int64]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("index_dtype", INDEX_DTYPES, ids=str)
def test_padded_batch(causal: bool, index_dtype: torch.dtype) -> None:
    case = Case(heads=1, sq=140, skv=200, q_lengths=(140, 1, 65, 0), kv_lengths=(129, 200, 17, 9))
    check(replace(case, causal=causal, index_dtype=index_dtype))


def test_lengths_of_one_side_only() -> None:
    check(Case(q_lengths=(3, 70), causal=True))
    check(Case(kv_lengths=(3, 149), causal=True))


def test_sinks_count_in_empty_rows_but_not_in_padding() -> None:
    check(Case(q_lengths=(5, 70, 0), kv_lengths=(0, 20, 3), causal=True, sinks=True))


@pytest.mark.parametrize("dtype", sample(DTYPES, emulator=[torch.bfloat16]), ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_packed_batch(dtype: torch.dtype, causal: bool) -> None:
    lengths = [130, 1, 64, 17, 193]
    check(replace(packed(lengths, lengths), dtype=dtype, causal=causal))


@pytest.mark.parametrize("diagonal", ["top_left", "bottom_right"])
def test_packed_batch_with_grouped_heads_and_a_window(diagonal: str) -> None:
    case = replace(packed([33, 70, 1], [200, 15, 129]), heads=4, k_heads=1, window=(40, 3))
    check(replace(case, diagonal=diagonal, index_dtype=torch.int64))


def test_one_side_packed_and_the_other_dense() -> None:
    check(Case(q_offsets=(0, 1, 70), kv_lengths=(150, 99), causal=True))
    check(Case(kv_offsets=(0, 130, 150), causal=True))


@pytest.mark.parametrize("size", sample([128, 256], emulator=[64]))
def test_empty_sequences(size: int) -> None:
    q_lengths, kv_lengths = [0, 0, 300, 70], [0, 5, 300, 0]
    check(replace(packed(q_lengths, kv_lengths), heads=1, d=size))
    check(Case(heads=1, sq=300, skv=300, d=size, q_lengths=q_lengths, kv_lengths=kv_lengths))


@pytest.mark.parametrize(("sq", "skv"), [(0, 0), (9, 0), (0, 9), (9, 9)])
def test_no_tokens_at_all(sq: int, skv: int) -> None:
    check(Case(sq=sq, skv=skv, q_offsets=(0, 0, 0), kv_offsets=(0, 0, 0)))


def test_a_batch_of_no_sequences_with_slopes_for_each_gives_zeros() -> None:
    arguments = Case(q_offsets=(0, 70), kv_offsets=(0, 150), alibi="bh").arguments()
    for name in ("q_offsets", "kv_offsets", "alibi_slopes"):
        arguments[name] = arguments[name][:-1]
    assert arguments["alibi_slopes"].shape == (0, 2)
    out, lse = run(arguments)
    assert out.shape == (70, 2, 64)
    assert (out == 0).all()
    assert (lse == -torch.inf).all()


@pytest.mark.parametrize("offsets", [(0, 12, 20), (140, 152, 256)])
def test_unused_packed_rows_are_ignored_and_cleared(offsets: tuple[int, ...]) -> None:
    case = Case(sq=256, skv=256, q_offsets=offsets, kv_offsets=offsets)
    out, lse = check(replace(case, q_lengths=(9, 5), kv_lengths=(9, 5)))
    assert (out != 0).any(-1).sum() == lse.isfinite().sum() == 2 * (9 + 5)


def test_nan_in_one_sequence_does_not_reach_its_neighbours() -> None:
    arguments = packed([20, 30, 40], [50, 60, 70]).arguments()
    clean, _ = check(arguments)
    arguments["q"][20:50] = arguments["k"][50:110] = arguments["v"][50:110] = torch.nan
    out, _ = run(arguments)
    assert torch.equal(out[:20], clean[:20])
    assert torch.equal(out[50:], clean[50:])


@pytest.mark.parametrize("index_dtype", INDEX_DTYPES, ids=str)
def test_lengths_out_of_range_are_clamped(index_dtype: torch.dtype) -> None:
    low, high = torch.iinfo(index_dtype).min, torch.iinfo(index_dtype).max
    case = Case(q_lengths=(-1, high, 71, low, 5), kv_lengths=(9, high, 151, 9, low), causal=True)
    check(replace(case, heads=1, index_dtype=index_dtype))


@pytest.mark.parametrize("index_dtype", INDEX_DTYPES, ids=str)
def test_offsets_out_of_range_are_clamped(index_dtype: torch.dtype) -> None:
    low, high = torch.iinfo(index_dtype).min, torch.iinfo(index_dtype).max
    case = Case(q_offsets=(low, 10, 500, high), kv_offsets=(-3, 100, high, high), causal=True)
    check(replace(case, index_dtype=index_dtype))


def test_a_length_past_the_end_of_a_packed_tensor_is_cut() -> None:
    case = Case(q_offsets=(0, 60, 70), kv_offsets=(0, 140, 150), causal=True)
    check(replace(case, q_lengths=(60, 50), kv_lengths=(140, 100)))


def test_sequences_may_share_keys() -> None:
    check(Case(q_offsets=(0, 20, 50, 70), kv_offsets=(30, 0, 30, 0), kv_lengths=(100, 150, 7)))


def test_query_offsets_out_of_order_stay_inside_the_tensors() -> None:
    """The sequences overlap, so the values are unspecified."""
    out, _ = run(Case(q_offsets=(60, 0, 2**30, -7, 70), kv_offsets=(0, 9, 70, 80, 150)).arguments())
    assert out.isfinite().all()
