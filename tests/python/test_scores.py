"""What changes the scores: scale, soft cap, bias, ALiBi and sinks."""

from math import inf, log

import pytest
import torch

import treadle
from harness.case import Case
from harness.check import assert_matches, check, run
from harness.device import DTYPES, sample
from harness.memory import placed

BIAS_DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.bool]


@pytest.mark.parametrize("scale", [1e-6, 0.3, 1.0, 0.0, -0.125])
def test_scale(scale: float) -> None:
    check(Case(scale=scale, causal=True))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("spread", [8, 1000])
def test_large_scores(dtype: torch.dtype, spread: float) -> None:
    check(Case(skv=400, spread=spread, dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("step", [0.01, 0.3, -0.3])
def test_the_row_maximum_moves_from_tile_to_tile(dtype: torch.dtype, step: float) -> None:
    arguments = Case(heads=1, sq=20, skv=700, dtype=dtype).arguments()
    q, k = arguments["q"], arguments["k"]
    q[..., 0] = 8
    k[..., 0] = step * torch.arange(700, device=k.device)[:, None]
    check(arguments)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("sq", "skv"), [(1, 128), (100, 100), (192, 192)])
def test_scores_whose_exponential_underflows(sq: int, skv: int, masked: bool) -> None:
    arguments = Case(sq=sq, skv=skv).arguments()
    arguments["q"].fill_(4)
    arguments["k"].fill_(-4)
    if masked:
        arguments["bias"] = placed(torch.ones(1, 1, sq, skv, dtype=torch.bool))
    _, lse = check(arguments)
    assert lse.flatten().tolist() == pytest.approx([log(skv) - 128] * lse.numel(), abs=1e-4)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("softcap", "spread"), [(2.0, 1), (50.0, 1), (30.0, 40), (0.5, 1000)])
def test_soft_cap(dtype: torch.dtype, softcap: float, spread: float) -> None:
    check(Case(softcap=softcap, spread=spread, dtype=dtype, causal=True))


def test_soft_cap_with_a_negative_scale() -> None:
    check(Case(softcap=3.0, scale=-0.5, causal=True))


def test_the_soft_cap_comes_before_the_bias() -> None:
    arguments = Case(sq=1, skv=2, softcap=2.0, bias="k").arguments()
    arguments["q"].zero_()
    arguments["v"][:, 0], arguments["v"][:, 1] = 1, 1000
    arguments["bias"][..., 0], arguments["bias"][..., 1] = 0, -inf
    assert (run(arguments)[0] == 1).all()


@pytest.mark.parametrize("dtype", BIAS_DTYPES, ids=str)
@pytest.mark.parametrize(
    ("sq", "skv"), sample([(43, 43), (200, 384), (130, 301)], emulator=[(43, 171)])
)
def test_bias_types(dtype: torch.dtype, sq: int, skv: int) -> None:
    check(Case(batch=2, sq=sq, skv=skv, bias="bhqk", bias_dtype=dtype))


@pytest.mark.parametrize("axes", ["qk", "bk", "hqk", "bqk", "hk", "k", "bhq", "h"])
def test_bias_broadcasts(axes: str) -> None:
    check(Case(batch=2, sq=43, skv=43, bias=axes))


def test_bias_with_grouped_heads() -> None:
    check(Case(heads=8, k_heads=2, sq=50, bias="hqk", causal=True))


@pytest.mark.parametrize("strides", ["expanded", "transposed", "sliced"])
def test_bias_strides(strides: str) -> None:
    arguments = Case(batch=2, sq=48, skv=48, bias="hqk").arguments()
    bias = arguments["bias"]
    arguments["bias"] = {
        "expanded": bias[:, :1, :1].expand(2, 2, 48, 48),
        "transposed": bias.mT,
        "sliced": placed(torch.cat([bias[..., :1], bias], -1))[..., 1:],
    }[strides]
    check(arguments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bool], ids=str)
def test_a_causal_mask_given_as_a_bias(dtype: torch.dtype) -> None:
    causal = Case(sq=32, skv=32, dtype=torch.float16, causal=True).arguments()
    mask = torch.ones(1, 1, 32, 32, dtype=torch.bool).tril()
    bias = mask if dtype == torch.bool else mask.to(dtype).log()
    assert_matches(causal, *run(causal | {"causal": False, "bias": placed(bias)}))


def test_a_mask_made_of_the_lowest_float() -> None:
    arguments = Case(skv=300, bias="qk", bias_dtype=torch.float32).arguments()
    arguments["bias"][..., :200] = -inf
    arguments["bias"].clamp_(min=torch.finfo(torch.float32).min)
    check(arguments)


def test_a_mask_row_that_hides_everything() -> None:
    arguments = Case(bias="qk", bias_dtype=torch.bool).arguments()
    arguments["bias"][:, :, 3] = False
    out, lse = check(arguments)
    assert (out[:, 3] == 0).all()
    assert (lse[..., 3] == -inf).all()


@pytest.mark.parametrize("key", [0, 511])
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16], ids=str)
def test_all_tiles_but_one_are_masked(key: int, dtype: torch.dtype) -> None:
    arguments = Case(sq=9, skv=512).arguments()
    mask = (torch.arange(512) == key).view(1, 1, 1, 512)
    arguments["bias"] = placed(mask if dtype == torch.bool else mask.to(dtype).log())
    out, _ = check(arguments)
    assert (out == arguments["v"][:, key : key + 1]).all()


@pytest.mark.parametrize("diagonal", ["top_left", "bottom_right"])
@pytest.mark.parametrize(("axes", "causal"), [("h", True), ("bh", False)])
def test_alibi(diagonal: str, axes: str, causal: bool) -> None:
    check(Case(batch=2, heads=4, k_heads=1, sq=40, alibi=axes, causal=causal, diagonal=diagonal))


def test_standard_alibi_slopes() -> None:
    assert [float(x) for x in treadle.alibi_slopes(8)] == [2.0**-n for n in range(1, 9)]
    between_powers = [2.0**-n for n in (2, 4, 6, 8, 1, 3)]
    assert [float(x) for x in treadle.alibi_slopes(6)] == between_powers


@pytest.mark.parametrize(("sq", "skv"), [(1, 200), (150, 70)])
@pytest.mark.parametrize("k_heads", [1, 4])
def test_sinks(sq: int, skv: int, k_heads: int) -> None:
    check(Case(heads=4, k_heads=k_heads, sq=sq, skv=skv, sinks=True, causal=True))


@pytest.mark.parametrize(("sink", "value"), [(0, 0.75), (-inf, 1), (inf, 0), (200, 0), (-200, 1)])
def test_extreme_sinks(sink: float, value: float) -> None:
    arguments = Case(sq=1, skv=3, sinks=True).arguments()
    arguments["q"].zero_()
    arguments["v"].fill_(1)
    arguments["sinks"].fill_(sink)
    out, _ = check(arguments)
    assert out.flatten().tolist() == pytest.approx([value] * out.numel(), abs=1e-30)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_sinks_and_slopes_of_any_float_type(dtype: torch.dtype) -> None:
    arguments = Case(heads=4, k_heads=1, sq=20, sinks=True, alibi="h").arguments()
    check(arguments | {x: placed(arguments[x].to(dtype)) for x in ("sinks", "alibi_slopes")})
