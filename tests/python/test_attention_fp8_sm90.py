"""The forward kernel on FP8 tensor cores."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch

import treadle
from harness import device
from harness.case import packed, serving
from harness.check import describe_mismatch
from harness.float8 import (
    E4M3,
    E5M2,
    Float8Case,
    as_float8,
    assert_output_matches,
    run_float8,
    widened,
)
from harness.gradients import Bounded
from harness.memory import placed
from harness.reference import bounded, expected, scale_of, softmax_lse
from treadle._tuning import knobs

pytestmark = pytest.mark.hopper
ENGINE = "sm90_fp8"
# The tensor cores cut each term of a sum off 13 bits below the largest.
CUT = 2.0**-13


def bounded_in_fp8(dense, dtype, *, scale):
    """Adds to the bounds of a 16-bit kernel what the tensor cores cut off, and P's rounding."""
    largest = dense.q.norm(dim=-1)[..., None] * dense.k.norm(dim=-1)[..., None, :]
    wide = bounded(replace(dense, errors=dense.errors + 8 * CUT * abs(scale) * largest), dtype)
    p, _ = softmax_lse(dense.scores, dense.sink)
    total, spread = p @ dense.v.abs(), 6 * (p.square() @ dense.v.square()).sqrt()
    rounding = torch.finfo(E4M3).eps / 2 * total.minimum(spread)
    # The largest weight is 256, and the least that e4m3 holds is 2^-9.
    underflow = p.clamp(max=2.0**-18) @ dense.v.abs()
    return replace(wide, out_bound=wide.out_bound + rounding + underflow + 64 * CUT * total)


def check(case, **changes):
    arguments = case.arguments() | changes
    out, lse = run_float8(arguments, ENGINE, gaps=case.gaps)
    bound = partial(bounded_in_fp8, scale=scale_of(arguments))
    wanted = expected(widened(arguments), tanh_error=2.0**-11, bound=bound)
    report = describe_mismatch("lse", lse, wanted.lse, wanted.lse_bound)
    assert_output_matches(arguments, out, Bounded(wanted.out, wanted.out_bound), report)
    return out


LONG = Float8Case(sq=300, skv=700, d=128, heads=4, k_heads=2, batch=2)
PACKED = as_float8(packed([140, 0, 5, 33], [420, 7, 0, 33]), causal=True, heads=4, k_heads=2)
CASES = {
    "packed": replace(PACKED, d=192, dv=48, out_dtype=E4M3, out_scale=64, sinks=True),
    "pages": Float8Case(
        d=256, page_size=24, skv=400, kv_lengths=[400, 1, 0], causal=True, float8=E5M2
    ),
    "plain": replace(LONG, descales=None, amax=False),
    "many tiles": replace(LONG, sq=1100, skv=1100, batch=5, heads=8, causal=True),
    "window": replace(LONG, window=(150, 20), layout="bhsd", gaps=True),
    "top left": replace(LONG, causal=True, diagonal="top_left"),
    "more queries than keys": replace(LONG, skv=100, causal=True),
    "one block of keys": replace(LONG, sq=3, skv=128),
    "sharp": replace(LONG, spread=30),
    "negative scale": replace(LONG, scale=-0.2, causal=True),
    "no scale": replace(LONG, scale=0, causal=True),
    "a descale a query head": replace(LONG, heads=8, descale_heads=8),
    "heads of K and V apart": replace(LONG, heads=6, v_heads=3, descale_heads=3),
    "sixteen heads a tile": replace(LONG, heads=32, k_heads=1, causal=True),
    "soft cap": replace(LONG, softcap=4, causal=True, out_dtype=torch.float16),
    "e5m2": replace(LONG, float8=E5M2, out_dtype=E5M2, out_scale=-0.3, descales=""),
    "saturated": replace(LONG, out_dtype=E4M3, out_scale=4096),
    "lengths": replace(LONG, q_lengths=[300, 9], kv_lengths=[129, 700]),
    "left padding": replace(LONG, kv_lengths=[700, 300], kv_starts=[131, 0]),
    "serving": as_float8(serving([1, 140, 3], [200, 140, 777]), d=128),
    "no keys": replace(LONG, skv=0),
    "no queries": replace(LONG, sq=0, skv=64),
}  # fmt: skip


@pytest.mark.parametrize("name", device.sample(list(CASES), emulator=list(CASES)[:2]))
def test_cases(name):
    check(CASES[name])


def test_rows_outside_every_sequence_get_zeros():
    unused = {"sq": 190, "q_offsets": [2, 145, 145, 152, 186], "q_lengths": [140, 0, 5, 33]}
    check(replace(CASES["packed"], **unused))


@pytest.mark.devices("cuda")
@pytest.mark.parametrize(
    ("d", "dv"), [(16, 16), (48, 80), (64, 64), (192, 128), (160, 144), (240, 208)]
)
def test_head_sizes(d, dv):
    check(replace(LONG, d=d, dv=dv, causal=True))


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("chosen", [{"kv_stages": 2, "q_stages": 1}, {"consumers": 2}], ids=str)
def test_knobs(chosen):
    with knobs(**chosen):
        check(CASES["many tiles"])


@pytest.mark.parametrize("size", device.sample([128, 256], emulator=[128]))
@pytest.mark.parametrize("causal", [False, True])
def test_a_transposed_copy_of_v_changes_no_bit(size, causal):
    case = replace(LONG, d=size, sq=140, skv=300, v_heads=4, causal=causal, gaps=True)
    results = []
    for copies in (0, 1):
        with knobs(copies_values=copies):
            results.append(check(case))
    assert torch.equal(*results)


@pytest.mark.devices("cuda")
def test_descales_may_be_negative_or_zero():
    descales = placed(torch.tensor([[1.5, -0.5], [0, 1]]))
    check(replace(LONG, causal=True), q_descale=descales, v_descale=descales.flip(0))


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("seed", range(12))
def test_random_batches(seed):
    draw = random.Random(seed)
    batch, k_heads, group = draw.randint(1, 4), draw.randint(1, 2), draw.choice([1, 3, 4])
    q_lengths = [draw.randint(17, 400), *(draw.randint(0, 400) for _ in range(batch))]
    kv_lengths = [draw.randint(0, 600) for _ in q_lengths]
    dense = Float8Case(sq=400, skv=600, q_lengths=q_lengths, kv_lengths=kv_lengths)
    check(
        replace(
            draw.choice([dense, as_float8(packed(q_lengths, kv_lengths))]),
            heads=k_heads * group, k_heads=k_heads, d=draw.choice([128, 256]), seed=seed,
            window=draw.choice([(None, None), (None, 0), (draw.randint(0, 300), 7)]),
        )
    )  # fmt: skip


@pytest.mark.parametrize("size", device.sample([128, 256], emulator=[256]))
def test_a_query_that_picks_one_key_gets_its_row_of_v_exactly(size):
    """Rounded weights hide a misplaced key or column from the other tests."""
    case = replace(CASES["pages"], d=size, sq=150, kv_lengths=[150], causal=False, descales=None)
    arguments, generator = case.arguments(), torch.Generator().manual_seed(0)
    keys = torch.randn(1, 150, 2, size, generator=generator).sign()
    values = torch.randn(1, 150, 2, size, generator=generator).to(E5M2)
    order = torch.randperm(150, generator=generator)
    arguments["q"] = placed((16 * keys[:, order]).to(E5M2))
    for name, rows in (("k", keys.to(E5M2)), ("v", values)):
        pages = torch.nn.functional.pad(rows[0].view(torch.uint8), (0, 0, 0, 0, 0, 18))
        table = arguments["page_table"][0, :7].long()
        arguments[name].view(torch.uint8)[table] = pages.view(7, 24, 2, size).to(device.MEMORY)
    out, _ = run_float8(arguments, ENGINE)
    assert torch.equal(out.cpu(), values.bfloat16()[:, order])


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("size", [128, 256])
def test_the_error_does_not_grow_with_the_keys(size):
    """With values of one sign, what the tensor cores cut off would add up."""
    generator = torch.Generator("cuda").manual_seed(0)
    q, k, v = (
        torch.randn(1, rows, 1, size, device="cuda", generator=generator).add(shift).to(E4M3)
        for rows, shift in ((128, 0), (131072, 0), (131072, 3))
    )
    out = treadle.attention(q, k, v, out_dtype=torch.float16)
    assert treadle.last_engine() == ENGINE
    q, k, v = (x[0, :, 0].double() for x in (q, k, v))
    wanted = (q @ k.T * size**-0.5).softmax(-1) @ v
    torch.testing.assert_close(out[0, :, 0].double(), wanted, rtol=0.01, atol=0)
