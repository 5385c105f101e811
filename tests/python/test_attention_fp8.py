"""Attention in FP8 and MXFP8 by conversion, and the hazards of FP8 on every engine."""

import random
from dataclasses import replace
from math import inf, nan
from typing import Any

import pytest
import torch

import treadle
from harness import device, emulator
from harness.case import packed, serving
from harness.check import describe_mismatch
from harness.float8 import (
    CONVERTED,
    E4M3,
    E5M2,
    Float8Case,
    as_float8,
    check_converted,
    check_converted_backward,
    run_float8,
    widened,
)
from harness.memory import placed
from harness.reference import expected
from treadle import flash_attn

not_emulated = pytest.mark.devices("cpu", "cuda")
# The engines of the forward pass with many queries and heads up to 256, the planner's choice first.
FORWARD_ENGINES = ["sm90_fp8", CONVERTED] if device.ENGINE == "sm90" else [CONVERTED]
each_engine = pytest.mark.parametrize("engine", FORWARD_ENGINES)

PACKED = replace(packed([70, 0, 5, 33], [90, 7, 0, 33]), causal=True)
# It leaves rows unused before, between and after its sequences.
GAPPED = replace(
    PACKED, sq=120, skv=140, q_offsets=[2, 72, 72, 80, 115], q_lengths=[64, 0, 5, 33],
    kv_offsets=[3, 93, 100, 100, 133],
)  # fmt: skip

FORWARD = {
    "packed": as_float8(GAPPED, heads=4, k_heads=2, out_dtype=E4M3, out_scale=64),
    "mxfp8": Float8Case(blocks="dds", causal=True, q_lengths=[70, 9], kv_lengths=[150, 33]),
    "plain": Float8Case(descales=None, amax=False),
    "e5m2": Float8Case(float8=E5M2, out_dtype=E5M2, out_scale=0.3, descales="", layout="bhsd"),
    "float16": Float8Case(out_dtype=torch.float16, descales="h", window=(20, 3), sinks=True),
    "scaled float16": Float8Case(out_dtype=torch.float16, out_scale=-3, batch=2, gaps=True),
    "saturated": Float8Case(out_dtype=E4M3, out_scale=4096),
    "a descale a query head": Float8Case(heads=6, k_heads=2, v_heads=3, descale_heads=3, batch=2),
    "scores": Float8Case(bias="bhqk", alibi="h", softcap=4, kv_lengths=[150, 20], batch=2),
    "dropout": Float8Case(dropout=0.3, d=192, dv=128),
    "pages": Float8Case(page_size=24, kv_lengths=[150, 1, 0], kv_starts=[7, 0, 0], causal=True),
    "decode": Float8Case(sq=2, skv=3000, heads=8, k_heads=1, d=128, page_size=64, out_dtype=E4M3),
    "serving": as_float8(serving([1, 40, 3], [200, 40, 77]), batch_invariant=True),
    "many queries": Float8Case(sq=300, skv=330, kv_starts=[5], out_dtype=torch.float16),
    "heads of 512": Float8Case(d=512, causal=True, heads=4, k_heads=1, out_dtype=E4M3),
    "pages of 320": Float8Case(d=320, page_size=16, kv_lengths=[150, 31]),
    "latent": Float8Case(sq=2, heads=16, k_heads=1, d=576, dv=512, v_in_k=True, page_size=64),
    "no keys": Float8Case(skv=0),
    "no queries": Float8Case(sq=0),
    "heads of 72": Float8Case(d=72, dv=40, page_size=16, kv_lengths=[150, 31], kv_starts=[9, 0]),
    "mxfp8 across": Float8Case(blocks="ssd", float8=E5M2, d=80, layout="bhsd", gaps=True),
    "mxfp8 scaled": Float8Case(blocks="ddd", out_dtype=E4M3, out_scale=8, kv_starts=[35]),
}  # fmt: skip
if device.NAME == "cpu":
    FORWARD["odd heads"] = Float8Case(d=7, dv=131, storage="bdhs", out_dtype=E4M3)

BACKWARD = {
    "packed": as_float8(GAPPED, heads=4, k_heads=2, descale_heads=4, out_dtype=torch.float16),
    "plain": Float8Case(descales=None),
    "causal": Float8Case(causal=True, d=128, batch=2, float8=E5M2, lse_gradient=True, gaps=True),
    "lengths": Float8Case(q_lengths=[70, 9], kv_lengths=[33, 0], deterministic=True, sinks=True),
    "heads of 256": Float8Case(d=256, heads=4, k_heads=1, window=(30, 0), layout="bhsd"),
    "heads of 512": Float8Case(d=512, causal=True),
    "scores": Float8Case(bias="hqk", softcap=4, dropout=0.2),
    "mxfp8": Float8Case(blocks="ddd", causal=True, d=192, dv=128),
    "mxfp8 across": Float8Case(blocks="dds", kv_lengths=[150, 40], out_dtype=torch.float16),
}


@pytest.mark.parametrize("name", device.sample(list(FORWARD), emulator=list(FORWARD)[:2]))
def test_forward(name: str) -> None:
    check_converted(FORWARD[name])


@not_emulated
@pytest.mark.parametrize("name", BACKWARD)
def test_backward(name: str) -> None:
    check_converted_backward(BACKWARD[name])


@not_emulated
@pytest.mark.parametrize("seed", range(12 if device.NAME == "cpu" else 4))
def test_random_calls(seed: int) -> None:
    draw = random.Random(seed)
    batch, k_heads, group = draw.randint(1, 3), draw.randint(1, 2), draw.choice([1, 3])
    q_lengths, kv_lengths = ([draw.randint(0, 140) for _ in range(batch)] for _ in "qk")
    dense = Float8Case(sq=140, skv=140, q_lengths=q_lengths, kv_lengths=kv_lengths)
    is_packed = draw.random() < 0.5
    case = replace(
        as_float8(packed(q_lengths, kv_lengths)) if is_packed else dense,
        heads=k_heads * group, k_heads=k_heads, descale_heads=draw.choice([1, group]),
        float8=draw.choice([E4M3, E5M2]), causal=draw.random() < 0.5, gaps=draw.random() < 0.5,
        blocks=None if is_packed else draw.choice([None, "dds", "sdd"]), seed=seed,
    )  # fmt: skip
    check_converted(
        replace(case, out_dtype=draw.choice([E4M3, E5M2]), out_scale=draw.random() * 99)
    )
    check_converted_backward(case)


@not_emulated
def test_sequences_that_share_their_keys_keep_their_own_descales() -> None:
    case = Float8Case(sq=300, q_offsets=[0, 140, 300], kv_offsets=[0, 0, 150], kv_lengths=[150, 90])
    arguments = case.arguments() | {"engine": CONVERTED}
    for name in "kv":
        arguments[f"{name}_descale"] = placed(torch.tensor([[0.5, 2], [1, 0.25]]))
    out, _ = run_float8(arguments, CONVERTED)
    dense = {name: arguments[name].bfloat16().expand(2, -1, -1, -1) for name in "kv"}
    wanted = expected(widened(arguments | dense | {"kv_offsets": None}))
    assert not describe_mismatch("out", out, wanted.out, wanted.out_bound)


@not_emulated
def test_descales_that_fit_the_keys_heads_are_not_rounded() -> None:
    arguments = Float8Case(spread=8, heads=4, k_heads=2, batch=2).arguments()
    arguments["q_descale"] *= 1.003
    _, lse = run_float8(arguments | {"engine": CONVERTED}, CONVERTED)
    exact = {name: arguments[name] for name in ("k", "v", "v_descale")}
    exact["k_descale"] = arguments["q_descale"].double() * arguments["k_descale"]
    wanted = expected(exact | {"q": arguments["q"].bfloat16()})
    assert not describe_mismatch("lse", lse, wanted.lse, wanted.lse_bound)


@not_emulated
@each_engine
@pytest.mark.parametrize("keys", [8192, 131072])
def test_h10_equal_weights_over_many_keys_do_not_drift(keys: int, engine: str) -> None:
    q = torch.zeros(1, 128, 1, 128, device=device.MEMORY).to(E4M3)
    ones = torch.ones(1, keys, 1, 128, device=device.MEMORY).to(E4M3)
    arguments = {"q": q, "k": ones, "v": ones, "out_dtype": torch.float16, "engine": engine}
    out, lse = run_float8(arguments, engine)
    assert (out.float() - 1).abs().max() <= 0.01
    torch.testing.assert_close(lse, torch.full_like(lse, keys).log())


@not_emulated
@each_engine
def test_h2_a_sequence_without_keys_gives_zeros_in_fp8(engine: str) -> None:
    case = Float8Case(d=192, dv=128, kv_lengths=[0, 0], out_dtype=E4M3, out_scale=100)
    arguments = case.arguments() | {"engine": engine}
    out, lse = run_float8(arguments, engine)
    assert (out.float() == 0).all()
    assert (lse == -inf).all()
    assert arguments["out_amax"].item() == 0


@pytest.mark.devices("cuda")
@each_engine
@pytest.mark.parametrize("rows", [128, 1000])
def test_h13_masked_heads_of_256_give_the_same_bits_on_a_busy_gpu(rows: int, engine: str) -> None:
    case = Float8Case(heads=1, sq=rows, skv=rows, d=256, causal=True)
    arguments = case.arguments() | {"engine": engine}
    first, _ = run_float8(arguments, engine)
    noise, other = torch.randn(2048, 2048, device="cuda").bfloat16(), torch.cuda.Stream()
    for _ in range(200):
        with torch.cuda.stream(other):
            noise @ noise
        assert torch.equal(treadle.attention(**arguments), first)


@pytest.mark.devices("emulator")
def test_h13_the_order_of_the_blocks_changes_no_bit() -> None:
    results = []
    for seed in (1, 2):
        emulator.set_seed(seed)
        results.append(check_converted(FORWARD["packed"]).view(torch.uint8))
    assert torch.equal(*results)


@not_emulated
@each_engine
def test_nan_reaches_the_amax(engine: str) -> None:
    arguments = Float8Case(out_dtype=E4M3).arguments() | {"engine": engine}
    arguments["v"][0, 3, 1, 5] = nan
    run_float8(arguments, engine)
    assert arguments["out_amax"].isnan().all()


@not_emulated
def test_flash_attention_takes_fp8_and_gives_bfloat16() -> None:
    dense = Float8Case(batch=2, heads=4, k_heads=2, amax=False).arguments()
    q, k, v = (dense[name] for name in "qkv")
    descales = {f"{name}_descale": dense[f"{name}_descale"] for name in "qkv"}
    wanted = treadle.attention(q, k, v, **descales)
    assert treadle.last_engine() == FORWARD_ENGINES[0]
    assert wanted.dtype == torch.bfloat16
    assert not torch.equal(wanted, treadle.attention(q, k, v))
    assert torch.equal(flash_attn.flash_attn_func(q, k, v, **descales), wanted)
    assert torch.equal(flash_attn.flash_attn_with_kvcache(q, k, v, **descales), wanted)

    caches = [torch.cat([x.float()[:, :147], x.float()[:, :3]], 1).to(E4M3) for x in (k, v)]
    new = {"k": k[:, 147:], "v": v[:, 147:], "cache_seqlens": 147}
    flash_attn.flash_attn_with_kvcache(q, *caches, **new, **descales)
    assert all(torch.equal(x.float(), y.float()) for x, y in zip(caches, (k, v), strict=True))
    with pytest.raises(treadle.InvalidArgumentError, match="k has type float8_e4m3fn"):
        flash_attn.flash_attn_with_kvcache(q.half(), *(x.half() for x in caches), **new)

    offsets = [placed(torch.tensor([0, rows, 2 * rows], dtype=torch.int32)) for rows in (70, 150)]
    tokens = (x.flatten(0, 1) for x in (q, k, v))
    out = flash_attn.flash_attn_varlen_func(*tokens, *offsets, 70, 150, **descales)
    torch.testing.assert_close(out, wanted.flatten(0, 1))

    k, v = k[:, :70], v[:, :70]
    qkv = torch.cat([x.view(torch.uint8) for x in (q, k, v)], 2).view(E4M3)
    out = flash_attn.flash_attn_qkvpacked_func(qkv, num_heads_q=4, **descales)
    assert torch.equal(out, treadle.attention(q, k, v, **descales))


@not_emulated
def test_a_traced_call_has_the_type_of_an_eager_one() -> None:
    arguments = Float8Case(out_dtype=E5M2, out_scale=3, amax=False).arguments()
    on_meta = {n: x.to("meta") if isinstance(x, torch.Tensor) else x for n, x in arguments.items()}
    traced, eager = treadle.attention(**on_meta), treadle.attention(**arguments)
    assert (traced.dtype, traced.shape) == (eager.dtype, eager.shape) == (E5M2, (1, 70, 2, 64))
    compiled = torch.compile(
        lambda: treadle.attention(**arguments), backend="eager", fullgraph=True
    )
    assert torch.equal(compiled().view(torch.uint8), eager.view(torch.uint8))
    with pytest.raises(treadle.UnsupportedError, match="a traced call cannot write to it"):
        treadle.attention(**on_meta, out_amax=torch.empty(1, device="meta"))


def _ones(*shape: int, dtype: torch.dtype = torch.float32) -> Any:
    return torch.ones(shape).to(dtype)


WIDE = {name: _ones(1, 8, 4, 64, dtype=torch.bfloat16) for name in "qkv"}


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": _ones(1, 8, 4, 64, dtype=E5M2)}, "k.* has type float8_e5m2 but q"),
        ({"k": WIDE["k"]}, "k.* has type bfloat16 but q"),
        ({"q_descale": _ones(3)}, "H divides q's 4 heads"),
        ({"q_descale": _ones(2, 4)}, r"q_descale.* has dims \(2, 4\)"),
        ({"q_descale": _ones(1, dtype=torch.float16)}, "it must be float32"),
        ({"out_scale": _ones(2)}, "it needs one element"),
        ({"out_amax": _ones(2)}, "out_amax"),
        ({"out_dtype": torch.float32}, "out_dtype is 'float32'"),
        ({"k_descale": _ones(1, 8, 4, 3, dtype=torch.float8_e8m0fnu)}, r"it needs \(1, 4, 8, 2\)"),
        ({"k_descale": _ones(2, dtype=torch.float8_e8m0fnu)}, "block scales must have 4 dims"),
        ({"simulate_nvfp4": True}, "both must be float16 or bfloat16"),
        (WIDE | {"q_descale": _ones(1)}, "q_descale.* is given but q has type bfloat16"),
        (WIDE | {"out_dtype": E4M3}, "out_dtype is given but q has type bfloat16"),
        (WIDE | {"out_amax": _ones(1)}, "is given but q has type bfloat16"),
    ],
)
def test_bad_arguments_are_refused(changes: dict[str, Any], message: str) -> None:
    arguments = {name: _ones(1, 8, 4, 64, dtype=E4M3) for name in "qkv"}
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        treadle.attention(**arguments | changes)


@pytest.mark.devices("cpu")
def test_autograd_is_refused_for_fp8() -> None:
    q = _ones(1, 8, 4, 64, dtype=E4M3).requires_grad_()
    with pytest.raises(treadle.UnsupportedError, match=r"treadle\.attention_backward"):
        treadle.attention(q, q, q)
