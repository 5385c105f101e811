"""Causal masks and windows."""

import pytest
import torch

from harness import emulator
from harness.case import Case
from harness.check import attention, check, poisoned_results, run
from harness.device import sample

Window = tuple[int | None, int | None]
DIAGONALS = ["top_left", "bottom_right"]
WINDOWS: list[Window] = [
    (0, 0), (0, None), (None, 0), (None, 5), (1, 1), (17, 40), (63, 0), (64, 64), (127, 0),
    (128, 0), (129, None), (300, 129), (2**31 - 1, 2**31 - 1), (2**40, 2**62),
]  # fmt: skip


@pytest.mark.parametrize("diagonal", DIAGONALS)
@pytest.mark.parametrize(
    ("sq", "skv"),
    [(1, 300), (300, 1), (100, 333), (333, 100), (700, 129)],
)
def test_causal_with_unequal_lengths(diagonal: str, sq: int, skv: int) -> None:
    check(Case(sq=sq, skv=skv, causal=True, diagonal=diagonal))


@pytest.mark.parametrize("diagonal", DIAGONALS)
@pytest.mark.parametrize("window", sample(WINDOWS, emulator=WINDOWS[::2] + WINDOWS[-1:]), ids=str)
def test_windows(diagonal: str, window: Window) -> None:
    for sq, skv in [(520, 520), (150, 700), (700, 150)]:
        check(Case(heads=1, sq=sq, skv=skv, window=window, diagonal=diagonal))


@pytest.mark.parametrize("size", [64, 128, 256])
def test_window_with_grouped_heads(size: int) -> None:
    check(Case(heads=4, k_heads=1, sq=150, skv=420, d=size, causal=True, window=(127, None)))


def test_causal_overrides_the_right_window() -> None:
    check(Case(causal=True, window=(20, 30)))


def test_rows_that_see_no_key() -> None:
    out, lse = check(Case(sq=4, skv=2, causal=True))
    assert (out[:, :2] == 0).all()
    assert (lse[..., :2] == -torch.inf).all()


def test_a_window_of_zero_is_not_an_absent_window() -> None:
    arguments = Case(sq=130, skv=130, causal=True, window=(0, None)).arguments()
    assert torch.equal(run(arguments)[0], arguments["v"])


def test_defaults_are_the_usual_scale_and_no_mask() -> None:
    explicit = Case(sq=130, skv=130, scale=1 / 8).arguments()
    results = poisoned_results(explicit)
    attention(q=explicit["q"], k=explicit["k"], v=explicit["v"], **results)
    assert torch.equal(results["out"], check(explicit)[0])


def test_the_diagonal_follows_the_length_and_not_the_capacity() -> None:
    arguments = Case(sq=2, skv=16, kv_lengths=(5, 9), causal=True).arguments()
    v = arguments["v"]
    arguments["q"].zero_()
    v.mul_(0).add_(torch.arange(16, device=v.device)[:, None, None])
    out, _ = check(arguments)
    assert out[:, :, 0, 0].tolist() == [[1.5, 2], [3.5, 4]]


@pytest.mark.devices("emulator")
def test_hidden_tiles_are_not_visited() -> None:
    def matrix_products(case: Case) -> int:
        before = emulator.matrix_instructions()
        run(case.arguments())
        return emulator.matrix_instructions() - before

    full = matrix_products(Case(heads=1, sq=2048, skv=2048))
    assert 0 < matrix_products(Case(heads=1, sq=2048, skv=2048, causal=True)) < 0.65 * full
    assert 0 < matrix_products(Case(heads=1, sq=2048, skv=2048, window=(127, 0))) < 0.25 * full
