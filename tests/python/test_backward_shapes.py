"""Gradients by type, head size, head count, length and mask."""

from dataclasses import replace

import pytest
import torch

from harness import emulator
from harness.backward import backward_arguments, both_modes, check_backward, run_backward
from harness.case import Case
from harness.device import DTYPES, sample
from harness.draw import EDGES

Window = tuple[int | None, int | None]
DIAGONALS = ["top_left", "bottom_right"]
WINDOWS: list[Window] = [
    (0, 0), (0, None), (None, 5), (17, 40), (63, 0), (64, 64), (127, 0), (128, 0), (129, None),
    (2**40, 2**62),
]  # fmt: skip


@both_modes
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_plain_attention(dtype: torch.dtype, causal: bool, deterministic: bool) -> None:
    check_backward(Case(sq=256, skv=256, dtype=dtype, causal=causal, deterministic=deterministic))


@pytest.mark.parametrize("size", sample([64, 128, 256], emulator=[64]))
def test_after_the_forward_pass(size: int) -> None:
    check_backward(Case(heads=4, k_heads=2, sq=150, skv=200, d=size, causal=True), own_forward=True)


@pytest.mark.parametrize(
    "size", sample(range(8, 257, 8), emulator=[40, 160], cpu=range(8, 257, 24))
)
def test_every_head_size(size: int) -> None:
    # Each mode meets every multiple of 16 or the size just below it.
    dtype = torch.float16 if size % 24 == 0 else torch.bfloat16
    case = Case(d=size, dtype=dtype, deterministic=size % 32 in (8, 0))
    check_backward(replace(case, heads=8, k_heads=4, sq=200, skv=200, causal=True))
    check_backward(replace(case, batch=2, heads=1, sq=33, skv=271))


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("size", [3, 72, 264, 512])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_head_sizes_in_wide_types(size: int, dtype: torch.dtype) -> None:
    check_backward(Case(sq=200, skv=200, d=size, dv=515 - size, dtype=dtype, causal=True))


@pytest.mark.parametrize(
    ("d", "dv", "deterministic"),
    sample(
        [(192, 128, False), (192, 128, True), (8, 256, False), (256, 64, True), (72, 136, True)],
        emulator=[(192, 128, False), (72, 136, True)],
    ),
)
def test_value_size_differs_from_key_size(d: int, dv: int, deterministic: bool) -> None:
    case = Case(heads=4, k_heads=2, sq=130, skv=300, d=d, dv=dv, causal=True)
    check_backward(replace(case, deterministic=deterministic))


@both_modes
@pytest.mark.parametrize("ratio", sample([2, 3, 4, 7, 8, 16, 71], emulator=[3, 8]))
@pytest.mark.parametrize(("sq", "skv"), sample([(1, 140), (70, 140)], emulator=[(70, 140)]))
def test_grouped_heads(sq: int, skv: int, ratio: int, deterministic: bool) -> None:
    case = Case(batch=2, heads=2 * ratio, k_heads=2, sq=sq, skv=skv, causal=True)
    check_backward(replace(case, deterministic=deterministic))


@both_modes
@pytest.mark.parametrize(("k_heads", "v_heads"), [(6, 3), (3, 6), (4, 6), (1, 12), (12, 1)])
def test_keys_and_values_have_different_head_counts(
    k_heads: int, v_heads: int, deterministic: bool
) -> None:
    case = Case(heads=12, k_heads=k_heads, v_heads=v_heads, sq=20, skv=140)
    check_backward(replace(case, deterministic=deterministic))


@both_modes
@pytest.mark.parametrize("size", [64, 128, 256])
def test_lengths_at_tile_edges(size: int, deterministic: bool) -> None:
    case = Case(heads=1, d=size, deterministic=deterministic)
    for length in sample(
        [*EDGES, 79, 80, 81, 95, 97, 383, 385], emulator=[1, 64, 81, 127, 129, 257]
    ):
        check_backward(replace(case, sq=length, skv=length, causal=True))
        check_backward(replace(case, sq=length, skv=77))
        check_backward(replace(case, sq=50, skv=length))


@pytest.mark.parametrize("empty", ["batch", "sq", "skv"])
def test_empty_tensors(empty: str) -> None:
    extents = {"batch": 2, "sq": 5, "skv": 7, empty: 0}
    gradients = check_backward(Case(batch=extents["batch"], sq=extents["sq"], skv=extents["skv"]))
    assert not any(x.any() for x in gradients.values())


@both_modes
@pytest.mark.parametrize("diagonal", DIAGONALS)
@pytest.mark.parametrize(("sq", "skv"), [(1, 300), (300, 1), (100, 333), (333, 100), (500, 129)])
def test_causal_with_unequal_lengths(sq: int, skv: int, diagonal: str, deterministic: bool) -> None:
    case = Case(heads=1, sq=sq, skv=skv, causal=True, diagonal=diagonal)
    check_backward(replace(case, deterministic=deterministic))


@both_modes
@pytest.mark.parametrize("window", sample(WINDOWS, emulator=WINDOWS[::3]), ids=str)
def test_windows(window: Window, deterministic: bool) -> None:
    case = Case(heads=1, window=window, deterministic=deterministic)
    check_backward(replace(case, sq=400, skv=400))
    for diagonal in DIAGONALS:
        check_backward(replace(case, sq=140, skv=520, diagonal=diagonal))
        check_backward(replace(case, sq=520, skv=140, diagonal=diagonal))


@both_modes
@pytest.mark.parametrize("size", [64, 128, 256])
def test_window_with_grouped_heads(size: int, deterministic: bool) -> None:
    case = Case(heads=4, k_heads=1, sq=150, skv=420, d=size, causal=True, window=(127, None))
    check_backward(replace(case, deterministic=deterministic))


def test_rows_that_see_no_key() -> None:
    gradients = check_backward(Case(sq=4, skv=2, causal=True, lse_gradient=True))
    assert not gradients["q"][:, :2].any()


@pytest.mark.devices("emulator")
@both_modes
def test_hidden_tiles_are_not_visited(deterministic: bool) -> None:
    def matrix_products(case: Case) -> int:
        arguments = backward_arguments(replace(case, heads=1, deterministic=deterministic))
        before = emulator.matrix_instructions()
        run_backward(arguments)
        return emulator.matrix_instructions() - before

    short, long = (matrix_products(Case(sq=n, skv=n, window=(127, 0))) for n in (512, 2048))
    assert 3.5 * short < long < 5 * short
    full = matrix_products(Case(sq=1024, skv=1024))
    assert 0 < matrix_products(Case(sq=1024, skv=1024, causal=True)) < 0.7 * full
    # A tile past the length takes one step, in which it writes its zeros.
    padded = matrix_products(Case(sq=2048, skv=2048, q_lengths=[256], kv_lengths=[256]))
    assert 0 < padded < full / 2
