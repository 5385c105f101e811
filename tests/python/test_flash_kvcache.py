"""flash_attn_with_kvcache, in both versions."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from math import inf
from typing import Any

import numpy as np
import pytest
import torch
from torch import Tensor

import treadle
from harness import device, rowwise
from harness.case import Case, serving
from harness.check import assert_matches, forward_engine
from harness.memory import placed
from harness.reference import Arguments
from treadle import flash_attn, flash_attn2

pytestmark = pytest.mark.devices("cpu", "cuda")

VERSION_2, VERSION_3 = flash_attn2.flash_attn_with_kvcache, flash_attn.flash_attn_with_kvcache
both_versions = pytest.mark.parametrize("function", [VERSION_2, VERSION_3], ids=["2", "3"])
# Its lengths are those after the new rows have been written.
STEP = Case(heads=4, k_heads=2, sq=3, skv=96, kv_lengths=(96, 3, 41))


def normal(*shape: int) -> Tensor:
    return placed(torch.randn(shape, dtype=torch.bfloat16))


def integers(*values: int) -> Tensor:
    return placed(torch.tensor(values, dtype=torch.int32))


def angles(pairs: int = 16) -> dict[str, Tensor]:
    turns = torch.randn(100, pairs, generator=torch.Generator().manual_seed(0))
    return {"cos": placed(turns.cos().bfloat16()), "sin": placed(turns.sin().bfloat16())}


def table_option(function: Callable[..., Any], arguments: Arguments) -> Arguments:
    return {"block_table" if function is VERSION_2 else "page_table": arguments.get("page_table")}


def check_read(function: Callable[..., Any], arguments: Arguments, **options: Any) -> None:
    given = {"cache_seqlens": arguments.get("kv_lengths")} | table_option(function, arguments)
    arrays = (arguments[name] for name in "qkv")
    out, lse = function(*arrays, **given | options, return_softmax_lse=True)
    assert treadle.last_engine() == forward_engine(arguments)
    assert_matches(arguments, out, lse.where(lse != inf, -inf))


def check_step(
    function: Callable[..., Any], case: Case, meaning: Arguments, **options: Any
) -> None:
    """`meaning` has the arguments of `append_kv` that the options stand for."""
    torch.manual_seed(0)
    arguments = case.arguments()
    offsets = arguments.get("q_offsets")
    k, v = (normal(*arguments["q"].shape[:-2], 2, 64) for _ in range(2))
    before = arguments["kv_lengths"] - (case.sq if offsets is None else offsets.diff().int())
    append = {"k": k, "v": v, "k_cache": arguments["k"], "v_cache": arguments["v"]}
    append |= {x: arguments[x] for x in ("page_table", "k_descale", "v_descale") if x in arguments}
    append |= {"kv_lengths": before.clone(), "kv_offsets": offsets, **meaning}
    wanted = rowwise.expected_append(append)

    options |= table_option(function, arguments)
    options |= {f"rotary_{name}": meaning.get(name) for name in ("cos", "sin")}
    out = function(*(arguments[name] for name in "qkv"), k, v, cache_seqlens=before, **options)
    assert treadle.last_engine() == forward_engine(arguments)
    assert torch.equal(before, append["kv_lengths"])
    rowwise.assert_appended(wanted, append)
    if "cos" in meaning:
        # The reference needs q rounded exactly as the call rounded it.
        _, arguments["q"] = treadle.append_kv(**append, q=arguments["q"], q_offsets=offsets)
    assert_matches(arguments, out)


def test_signatures_have_the_order_and_defaults_of_each_version() -> None:
    def signature(function: Callable[..., Any]) -> str:
        parameters = inspect.signature(function).parameters.values()
        return " ".join(
            x.name if x.default in (None, x.empty) else f"{x.name}={x.default}" for x in parameters
        )

    assert signature(VERSION_2) == (
        "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad "
        "block_table softmax_scale causal=False window_size=(-1, -1) softcap=0.0 "
        "rotary_interleaved=True alibi_slopes num_splits=0 return_softmax_lse=False"
    )
    assert signature(VERSION_3) == (
        "q k_cache v_cache k v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx "
        "cache_leftpad page_table cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens "
        "q_descale k_descale v_descale softmax_scale causal=False window_size=(-1, -1) "
        "attention_chunk=0 softcap=0.0 rotary_interleaved=True scheduler_metadata num_splits=0 "
        "pack_gqa sm_margin=0 return_softmax_lse=False"
    )


@both_versions
@pytest.mark.parametrize(
    ("options", "meaning"),
    [
        ({}, {"kv_lengths": None}),
        ({"num_splits": 7}, {"kv_lengths": (5, 0, 96), "page_size": 16}),
        ({"causal": True, "softmax_scale": 0.3}, {"causal": True, "scale": 0.3}),
        ({"window_size": (20, 1), "softcap": 2.0}, {"window": (20, 1), "softcap": 2.0}),
        ({"num_splits": 1}, {"batch_invariant": True}),
        ({"cache_seqlens": 17}, {"kv_lengths": (17, 17)}),
        ({"cache_seqlens": np.int64(17)}, {"kv_lengths": (17, 17)}),
    ],
    ids=str,
)
def test_options_are_translated(function: Any, options: Arguments, meaning: Arguments) -> None:
    check_read(function, replace(STEP, **meaning).arguments(), **options)


@both_versions
def test_one_length_in_a_tensor(function: Any) -> None:
    arguments = replace(STEP, kv_lengths=(17, 17)).arguments()
    check_read(function, arguments, cache_seqlens=arguments["kv_lengths"][0])


def test_version_2_has_alibi_and_an_lse_of_plus_infinity_for_no_keys() -> None:
    arguments = replace(STEP, alibi="bh").arguments()
    check_read(VERSION_2, arguments, alibi_slopes=arguments["alibi_slopes"])
    for function, wanted in ((VERSION_2, inf), (VERSION_3, -inf)):
        _, lse = function(*(arguments[x] for x in "qkv"), cache_seqlens=0, return_softmax_lse=True)
        assert (lse == wanted).all()


@both_versions
@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("rows", [1, 3, 20])
def test_new_rows_are_written_and_attended_to(function: Any, page_size: Any, rows: int) -> None:
    case = replace(STEP, sq=rows, kv_lengths=(96, rows, 41), page_size=page_size, causal=True)
    check_step(function, case, {}, causal=True)


@both_versions
@pytest.mark.parametrize("interleaved", [False, True])
def test_rotation(function: Any, interleaved: bool) -> None:
    meaning, option = angles() | {"interleaved": interleaved}, {"rotary_interleaved": interleaved}
    check_step(function, replace(STEP, causal=True), meaning, causal=True, **option)
    check_step(function, replace(STEP, window=(9, None)), meaning, window_size=(9, -1), **option)
    # Without a mask, every query has the position of the first.
    firsts = integers(93, 0, 38)[:, None].expand(3, 3)
    check_step(function, STEP, meaning | {"q_positions": firsts}, **option)


@both_versions
def test_left_padding_counts_in_lengths_and_positions(function: Any) -> None:
    case, meaning = replace(STEP, kv_starts=(50, 0, 7), causal=True), {"interleaved": True}
    check_step(function, case, angles() | meaning, causal=True, cache_leftpad=integers(50, 0, 7))


@pytest.mark.parametrize("causal", [False, True])
def test_version_3_packs_rows_and_takes_positions_and_an_fp8_cache(causal: bool) -> None:
    fp8 = {"cache_dtype": torch.float8_e4m3fn, "descales": "bh"}
    case = serving([1, 0, 4], [70, 9, 33], heads=4, k_heads=2, causal=causal, **fp8)
    arguments, positions = case.arguments(), integers(4, 0, 60)
    meaning = angles() | {"interleaved": True, "positions": positions}
    meaning |= {} if causal else {"q_positions": positions[:, None].expand(3, 5)}
    check_step(
        VERSION_3, case, meaning, causal=causal, rotary_seqlens=positions, max_seqlen_q=4,
        cu_seqlens_q=arguments["q_offsets"], cu_seqlens_k_new=arguments["q_offsets"],
        k_descale=arguments["k_descale"], v_descale=arguments["v_descale"],
    )  # fmt: skip


@both_versions
@pytest.mark.parametrize("slots", [[3, 0], None])
def test_a_cache_with_more_slots_than_the_batch(function: Any, slots: list[int] | None) -> None:
    torch.manual_seed(0)
    q, (k, v), caches = normal(2, 1, 4, 64), normal(2, 2, 1, 2, 64), normal(2, 5, 30, 2, 64)
    wanted, used = caches.clone(), slots or [0, 1]
    wanted[:, used, [29, 4]] = torch.stack([k, v])[:, :, 0]
    indices = slots and integers(*slots)
    out = function(q, *caches, k, v, cache_seqlens=integers(29, 4), cache_batch_idx=indices)
    assert torch.equal(caches, wanted)
    final = {"k": wanted[0, used], "v": wanted[1, used], "kv_lengths": integers(30, 5)}
    assert_matches({"q": q, **final}, out)


@both_versions
def test_cache_batch_idx_picks_rows_of_a_page_table(function: Any) -> None:
    arguments = replace(STEP, page_size=16).arguments()
    table = table_option(function, {"page_table": arguments["page_table"].roll(1, 0)})
    check_read(function, arguments, **table, cache_batch_idx=integers(1, 2, 0))


@both_versions
@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("outside", [-1, 3, 2**31 - 1])
def test_a_slot_outside_the_cache_gets_no_rows(function: Any, paged: bool, outside: int) -> None:
    q, new, caches = normal(2, 1, 4, 64), normal(2, 2, 1, 2, 64), normal(2, 3, 16, 2, 64)
    wanted = caches.clone()
    wanted[:, 1, 9] = new[:, 0, 0]
    table = table_option(function, {"page_table": integers(0, 1, 2)[:, None]} if paged else {})
    out = function(q, *caches, *new, cache_seqlens=9, cache_batch_idx=integers(1, outside), **table)
    assert torch.equal(caches, wanted)
    final = {"k": wanted[0, 1:2], "v": wanted[1, 1:2], "kv_lengths": integers(10)}
    assert_matches({"q": q[:1], **final}, out[:1])


def test_varlen_of_version_2_reads_pages() -> None:
    arguments = serving([30, 0, 4], [70, 9, 33], heads=4, k_heads=2).arguments()
    out = flash_attn2.flash_attn_varlen_func(
        *(arguments[name] for name in ("q", "k", "v", "q_offsets")), integers(0, 70, 79, 112),
        30, 70, causal=True, block_table=arguments["page_table"],
    )  # fmt: skip
    assert treadle.last_engine() == device.ENGINE
    assert_matches(arguments, out)


def test_varlen_of_version_2_needs_offsets_beside_pages() -> None:
    q, pool, table = normal(1, 2, 64), normal(1, 16, 2, 64), integers(0)[None]
    with pytest.raises(treadle.InvalidArgumentError, match="cu_seqlens_k is a NoneType"):
        flash_attn2.flash_attn_varlen_func(
            q, pool, pool, integers(0, 1), None, 1, 1, block_table=table
        )


@both_versions
@pytest.mark.parametrize("paged", [False, True])
def test_a_step_compiles_to_one_graph(function: Any, paged: bool) -> None:
    torch.manual_seed(0)
    q, new, caches = normal(2, 2, 4, 64), normal(2, 2, 2, 2, 64), normal(2, 2, 30, 2, 64)
    options = {f"rotary_{name}": x for name, x in angles().items()} | {"cache_seqlens": 11}
    if paged:
        options |= table_option(function, {"page_table": integers(1, 0)[:, None]})
        options["cache_batch_idx"] = integers(1, 0)
    copies = [cache.clone() for cache in caches]
    out = torch.compile(function, backend="aot_eager", fullgraph=True)(q, *copies, *new, **options)
    assert torch.equal(out, function(q, *caches, *new, **options))
    assert torch.equal(torch.stack(copies), caches)


@pytest.mark.devices("cpu")
def test_numpy_arrays() -> None:
    caches, new = np.ones((2, 1, 8, 1, 4)), np.full((1, 2, 1, 4), 6.0)
    turn = {"rotary_cos": np.ones((8, 2)), "rotary_sin": np.zeros((8, 2))}
    out = VERSION_3(0 * new, *caches, new, new, cache_seqlens=3, **turn)
    np.testing.assert_allclose(out, np.full_like(new, 3))
    pages = {"page_table": np.array([[9], [0]]), "cache_batch_idx": np.array([1])}
    np.testing.assert_allclose(VERSION_3(0 * new, *caches, cache_seqlens=5, **pages), out)


BAD_INPUT = {
    "k is given without v": {"v": None},
    "k is given without cache_seqlens": {"cache_seqlens": None},
    "rotary_cos is given without rotary_sin": {"rotary_cos": torch.ones(9, 8)},
    "cache_seqlens is 2.5": {"cache_seqlens": 2.5},
    "cache_seqlens is 1099511627776": {"cache_seqlens": 2**40},
    "cache_batch_idx has shape": {"cache_batch_idx": torch.zeros(2, 1).int()},
    "cache_batch_idx is a list": {"cache_batch_idx": [0, 1]},
    "cache_batch_idx .* each of the 2 sequences": {"cache_batch_idx": torch.zeros(1).int()},
    "cache_batch_idx .* type torch.bool": {"cache_batch_idx": torch.ones(2).bool()},
    "cache_seqlens has shape": {"cache_seqlens": torch.zeros(2, 1).int()},
    "q has shape": {"q": torch.zeros(64)},
    "window_size is": {"window_size": 3},
}


@both_versions
@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_is_refused_before_anything_is_written(function: Any, message: str) -> None:
    (k, v), caches = normal(2, 2, 1, 2, 64), normal(2, 2, 30, 2, 64).zero_()
    given = {"q": normal(2, 1, 4, 64), "k": k, "v": v, "cache_seqlens": 3} | BAD_INPUT[message]
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        function(k_cache=caches[0], v_cache=caches[1], **given)
    assert not caches.any()


def test_qv() -> None:
    arguments = replace(STEP, dv=512, qv=True).arguments()
    check_read(VERSION_3, arguments, qv=arguments["qv"])


def test_a_margin_is_served_unless_it_is_negative() -> None:
    check_read(VERSION_3, STEP.arguments(), sm_margin=8)
    with pytest.raises(treadle.InvalidArgumentError, match=r"^sm_margin is -1"):
        check_read(VERSION_3, STEP.arguments(), sm_margin=-1)


def test_positions_must_be_an_array() -> None:
    q, new, caches = normal(2, 1, 4, 64), normal(2, 2, 1, 2, 64), normal(2, 2, 30, 2, 64)
    rotary = {f"rotary_{name}": x for name, x in angles().items()}
    with pytest.raises(treadle.InvalidArgumentError, match="rotary_seqlens is a int"):
        VERSION_3(q, *caches, *new, cache_seqlens=3, rotary_seqlens=3, **rotary)
