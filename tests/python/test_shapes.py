"""Types, head sizes, head counts and lengths."""

import pytest
import torch

import treadle
from harness.case import Case
from harness.check import assert_matches, attention, check, poisoned_results
from harness.device import DTYPES, ENGINE, sample
from harness.memory import guards_are_intact

TILE_EDGES = [1, 15, 16, 17, 63, 64, 65, 127, 128, 129, 191, 192, 193, 255, 256, 257, 383, 385]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_plain_attention(dtype: torch.dtype, causal: bool) -> None:
    check(Case(sq=256, skv=256, dtype=dtype, causal=causal))


@pytest.mark.parametrize("size", sample(range(8, 257, 8), emulator=[8, 40, 128, 256]))
def test_every_head_size(size: int) -> None:
    dtype = torch.float16 if size % 24 == 0 else torch.bfloat16
    check(Case(sq=200, skv=200, d=size, dtype=dtype, causal=True))
    check(Case(batch=2, heads=1, sq=33, skv=401, d=size, dtype=dtype))


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("size", [8, 24, 72, 256])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_head_sizes_in_wide_types(size: int, dtype: torch.dtype) -> None:
    check(Case(sq=200, skv=300, d=size, dv=264 - size, dtype=dtype, causal=True))


@pytest.mark.parametrize(
    ("d", "dv"),
    sample(
        [(192, 128), (64, 256), (256, 64), (8, 256), (256, 8), (72, 40), (96, 136)],
        emulator=[(192, 128), (72, 136)],
    ),
)
def test_value_size_differs_from_key_size(d: int, dv: int) -> None:
    check(Case(heads=4, k_heads=2, sq=130, skv=300, d=d, dv=dv, causal=True))


@pytest.mark.parametrize("ratio", sample([1, 2, 3, 4, 6, 7, 8, 16, 32, 71], emulator=[3, 4, 16]))
@pytest.mark.parametrize(
    ("sq", "skv"), sample([(1, 300), (37, 140), (200, 200)], emulator=[(19, 90)])
)
def test_grouped_heads(ratio: int, sq: int, skv: int) -> None:
    check(Case(batch=2, heads=2 * ratio, k_heads=2, sq=sq, skv=skv, causal=True))


@pytest.mark.parametrize(("k_heads", "v_heads"), [(6, 3), (3, 6), (4, 6), (1, 12), (3, 1)])
def test_keys_and_values_have_different_head_counts(k_heads: int, v_heads: int) -> None:
    check(Case(heads=12, k_heads=k_heads, v_heads=v_heads, sq=20, skv=70))


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("length", TILE_EDGES)
def test_lengths_at_tile_edges(size: int, length: int) -> None:
    check(Case(heads=1, d=size, sq=length, skv=length, causal=True))
    check(Case(heads=1, d=size, sq=length, skv=77))
    check(Case(heads=1, d=size, sq=50, skv=length))


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("size", sample([64, 128, 256], emulator=[], cpu=[64]))
def test_every_key_count_up_to_three_tiles(size: int) -> None:
    arguments = Case(heads=1, d=size, sq=3, skv=400, kv_lengths=range(401)).arguments()
    check(arguments)
    check(arguments | {"engine": ENGINE})


@pytest.mark.parametrize("empty", ["batch", "sq", "skv"])
def test_empty_tensors(empty: str) -> None:
    extents = {"batch": 2, "sq": 5, "skv": 7, empty: 0}
    out, lse = check(Case(batch=extents["batch"], sq=extents["sq"], skv=extents["skv"]))
    assert (out == 0).all()
    assert (lse == -torch.inf).all()


def test_without_lse() -> None:
    arguments = Case(causal=True).arguments()
    out = poisoned_results(arguments)["out"]
    attention(**arguments, out=out)
    assert treadle.last_engine() == ENGINE
    assert guards_are_intact(out)
    assert_matches(arguments, out)
