"""Gradients of batches whose lengths and offsets live on the device."""

from dataclasses import replace

import pytest
import torch

from harness.backward import backward_arguments, both_modes, check_backward, run_backward
from harness.case import Case, packed
from harness.device import sample

INDEX_DTYPES = [torch.int32, torch.int64]


@both_modes
@pytest.mark.parametrize("causal", [False, True])
def test_padded_batch(causal: bool, deterministic: bool) -> None:
    case = Case(heads=1, sq=140, skv=280, q_lengths=(140, 1, 65, 0), kv_lengths=(129, 280, 17, 9))
    check_backward(replace(case, causal=causal, deterministic=deterministic, lse_gradient=causal))


def test_lengths_of_one_side_only() -> None:
    check_backward(Case(q_lengths=(3, 70), causal=True))
    check_backward(Case(kv_lengths=(3, 149), causal=True))


@both_modes
@pytest.mark.parametrize("causal", [False, True])
def test_packed_batch(causal: bool, deterministic: bool) -> None:
    lengths = [130, 1, 64, 17, 193]
    check_backward(replace(packed(lengths, lengths), causal=causal, deterministic=deterministic))


@both_modes
@pytest.mark.parametrize("diagonal", ["top_left", "bottom_right"])
def test_packed_batch_with_grouped_heads_and_a_window(diagonal: str, deterministic: bool) -> None:
    case = replace(packed([33, 70, 1], [200, 15, 129]), heads=4, k_heads=1, window=(40, 3))
    case = replace(case, diagonal=diagonal, index_dtype=torch.int64, lse_gradient=True)
    check_backward(replace(case, deterministic=deterministic))


def test_one_side_packed_and_the_other_dense() -> None:
    check_backward(Case(q_offsets=(0, 1, 70), kv_lengths=(150, 99), causal=True))
    check_backward(Case(kv_offsets=(0, 130, 150), causal=True))


def test_sinks_count_in_empty_rows_but_not_in_padding() -> None:
    case = Case(q_lengths=(5, 70, 0), kv_lengths=(0, 20, 3), sinks=True, lse_gradient=True)
    check_backward(replace(case, causal=True))
    check_backward(replace(case, sq=100, q_offsets=(2, 9, 85, 90)))


@pytest.mark.parametrize("axes", ["bhqk", "qk", "bk"])
def test_the_bias_gradient_is_zero_past_the_lengths(axes: str) -> None:
    check_backward(Case(q_lengths=(5, 70, 0), kv_lengths=(140, 20, 3), bias=axes))
    check_backward(replace(packed([5, 70, 0], [140, 20, 3]), bias=axes))


@both_modes
@pytest.mark.parametrize("size", sample([128, 256], emulator=[64]))
def test_empty_sequences(size: int, deterministic: bool) -> None:
    q_lengths, kv_lengths = [0, 0, 300, 70], [0, 5, 300, 0]
    padded = Case(sq=300, skv=300, q_lengths=q_lengths, kv_lengths=kv_lengths)
    for case in (packed(q_lengths, kv_lengths), padded):
        check_backward(replace(case, heads=1, d=size, deterministic=deterministic))


@pytest.mark.parametrize(("sq", "skv"), [(0, 0), (9, 0), (0, 9), (9, 9)])
def test_no_tokens_at_all(sq: int, skv: int) -> None:
    case = Case(sq=sq, skv=skv, q_offsets=(0, 0, 0), kv_offsets=(0, 0, 0), sinks=True)
    assert not any(x.any() for x in check_backward(case).values())


@both_modes
@pytest.mark.parametrize("k_heads", [1, 2])
@pytest.mark.parametrize("offsets", [(0, 12, 20), (140, 152, 256)])
def test_unused_packed_rows_are_ignored_and_cleared(
    offsets: tuple[int, ...], k_heads: int, deterministic: bool
) -> None:
    case = Case(k_heads=k_heads, sq=256, skv=256, q_offsets=offsets, kv_offsets=offsets)
    case = replace(case, q_lengths=(9, 5), kv_lengths=(9, 5), lse_gradient=True)
    for gradient in check_backward(replace(case, deterministic=deterministic)).values():
        assert gradient.flatten(1).any(1).sum() == 9 + 5


def test_nan_in_one_sequence_does_not_reach_its_neighbours() -> None:
    case = replace(packed([20, 30, 40], [50, 60, 70]), deterministic=True)
    arguments = backward_arguments(case)
    clean = check_backward(case, arguments)
    spoilt = {"q": slice(20, 50), "k": slice(50, 110), "v": slice(50, 110)}
    for name, rows in (spoilt | {"out": spoilt["q"], "grad_out": spoilt["q"]}).items():
        arguments[name][rows] = torch.nan
    arguments["lse"][:, spoilt["q"]] = torch.nan
    for name, gradient in run_backward(arguments).items():
        gradient[spoilt[name]] = clean[name][spoilt[name]]
        assert torch.equal(gradient, clean[name]), name


@both_modes
@pytest.mark.parametrize("index_dtype", INDEX_DTYPES, ids=str)
def test_lengths_and_offsets_out_of_range_are_clamped(
    index_dtype: torch.dtype, deterministic: bool
) -> None:
    low, high = torch.iinfo(index_dtype).min, torch.iinfo(index_dtype).max
    for case in (
        Case(q_lengths=(-1, high, 71, low, 5), kv_lengths=(9, high, 151, 9, low)),
        Case(q_offsets=(low, 10, 500, high), kv_offsets=(-3, 100, high, high)),
        Case(q_offsets=(0, 60, 70), q_lengths=(60, high), kv_lengths=(140, 100)),
        Case(kv_offsets=(0, 140, 150), kv_lengths=(140, high)),
    ):
        case = replace(case, heads=1, causal=True, index_dtype=index_dtype)
        check_backward(replace(case, deterministic=deterministic))


@both_modes
@pytest.mark.parametrize("k_heads", [1, 2])
@pytest.mark.parametrize(
    "offsets", [(60, 0, 2**30, -7, 70), (0, 150) * 8 + (0,)], ids=["few", "many"]
)
def test_sequences_that_overlap_stay_inside_the_tensors(
    offsets: tuple[int, ...], k_heads: int, deterministic: bool
) -> None:
    """Together they have more rows than the tensors. Their gradients are unspecified."""
    case = Case(k_heads=k_heads, sq=150, q_offsets=offsets, kv_offsets=offsets)
    arguments = backward_arguments(replace(case, deterministic=deterministic))
    assert run_backward(arguments).keys() == {"q", "k", "v"}
