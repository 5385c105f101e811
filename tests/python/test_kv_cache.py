"""Pages, left padding and FP8, in decode and in prefill."""

from dataclasses import replace

import pytest
import torch

import treadle
from harness import device
from harness.case import Case, serving
from harness.check import assert_matches, check, run
from harness.device import sample
from harness.draw import FLOAT8
from harness.memory import placed
from treadle import _tuning

DENSE = Case(heads=8, k_heads=2, skv=700, kv_lengths=(700, 333, 17), causal=True)
PAGED = replace(DENSE, page_size=16)

decode_and_prefill = pytest.mark.parametrize("sq", [1, 40], ids=["decode", "prefill"])
index_types = pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)


@decode_and_prefill
@pytest.mark.parametrize("storage", ["bshd", "bhsd"])
@pytest.mark.parametrize("size", sample([1, 3, 16, 24, 64, 128, 256, 1000], emulator=[3, 256]))
def test_page_sizes_and_pool_layouts(sq: int, storage: str, size: int) -> None:
    case = replace(PAGED, sq=sq, page_size=size, storage=storage)
    check(replace(case, shared_pages=200 // size, kv_lengths=(700, 333, 201)))


@decode_and_prefill
def test_pools_follow_the_layout(sq: int) -> None:
    arguments = replace(PAGED, sq=sq, layout="bhsd", gaps=True, index_dtype=torch.int64).arguments()
    assert arguments["k"].shape[1:] == (2, 16, 64)
    check(arguments)


@decode_and_prefill
@pytest.mark.parametrize("axis", [0, 1, 2, 3])
def test_keys_and_values_interleaved_in_one_pool(sq: int, axis: int) -> None:
    arguments = replace(PAGED, sq=sq).arguments()
    k, v = placed(torch.stack([arguments["k"], arguments["v"]], axis)).unbind(axis)
    check(arguments | {"k": k, "v": v})


@decode_and_prefill
@pytest.mark.parametrize(("k_size", "v_size"), [(16, 16), (16, 5), (64, 256), (None, 16)])
def test_values_with_a_table_of_their_own(sq: int, k_size: int | None, v_size: int) -> None:
    check(replace(PAGED, sq=sq, page_size=k_size, v_page_size=v_size))


@decode_and_prefill
def test_packed_keys_with_paged_values(sq: int) -> None:
    arguments = replace(DENSE, sq=sq, v_page_size=16).arguments()
    k = torch.cat([rows[:n] for rows, n in zip(arguments["k"], DENSE.kv_lengths, strict=True)])
    offsets = placed(torch.tensor([0, 700, 1033, 1050]))
    check(arguments | {"k": placed(k), "kv_offsets": offsets, "kv_lengths": None})


@decode_and_prefill
def test_without_lengths_the_whole_table_is_used(sq: int) -> None:
    arguments = replace(PAGED, sq=sq, batch=2, skv=160, kv_lengths=None).arguments()
    assert "kv_lengths" not in arguments
    check(arguments)


@decode_and_prefill
def test_a_table_in_any_order_or_broadcast(sq: int) -> None:
    arguments = replace(PAGED, sq=sq).arguments()
    table = arguments["page_table"]
    check(arguments | {"page_table": placed(table, order=(1, 0))})
    check(arguments | {"page_table": table[:1].expand_as(table)})


@decode_and_prefill
@pytest.mark.parametrize("cache_dtype", [None, torch.float8_e4m3fn], ids=str)
def test_stale_contents_do_not_leak_in(sq: int, cache_dtype: torch.dtype | None) -> None:
    case = replace(PAGED, sq=sq, skv=64, kv_lengths=(1, 13, 17), cache_dtype=cache_dtype)
    stale = case.arguments()
    assert (stale["page_table"] == -1).any()
    clean = {name: placed(stale[name].float().nan_to_num().to(stale[name].dtype)) for name in "kv"}
    clean["page_table"] = placed(stale["page_table"].clamp(min=0))
    torch.testing.assert_close(check(stale), run(stale | clean), rtol=0, atol=0)


@decode_and_prefill
def test_the_diagonal_follows_the_length_and_not_the_table(sq: int) -> None:
    arguments = replace(PAGED, sq=sq, skv=64, kv_lengths=(sq + 4, sq + 8)).arguments()
    arguments["q"].zero_()
    for table in arguments["page_table"].tolist():
        for index, page in enumerate(table):
            rows = torch.arange(16 * index, 16 * index + 16, device=device.MEMORY)
            arguments["v"][page].mul_(0).add_(rows[:, None, None])
    out, _ = check(arguments)
    assert out[:, 0, 0, 0].tolist() == [2, 4]


@decode_and_prefill
@index_types
def test_lengths_and_starts_out_of_range_are_clamped(sq: int, index_dtype: torch.dtype) -> None:
    low, high = torch.iinfo(index_dtype).min, torch.iinfo(index_dtype).max
    case = replace(PAGED, sq=sq, skv=96, index_dtype=index_dtype)
    check(replace(case, kv_lengths=(high, -1, 97, low, 9)))
    for page_size in (None, 16):
        case = replace(case, kv_lengths=(high, 50, 50, 50, -4), page_size=page_size)
        check(replace(case, kv_starts=(90, low, high, 51, -9)))


@decode_and_prefill
@index_types
def test_page_numbers_out_of_range_are_clamped(sq: int, index_dtype: torch.dtype) -> None:
    arguments = replace(PAGED, sq=sq, index_dtype=index_dtype).arguments()
    table, limits = arguments["page_table"], torch.iinfo(index_dtype)
    for name in "kv":
        pool = arguments[name]
        pool[0], pool[-1] = pool[table[0, 0]], pool[table[0, 1]]
    wrong = [-1, limits.min, len(arguments["k"]), limits.max, limits.max // 2 + 2]
    table[0, 3:8] = table[1, 15:20] = table.new_tensor(wrong)
    check(arguments)


@decode_and_prefill
@pytest.mark.parametrize("empty", ["pool", "table", "page"])
def test_a_cache_with_no_room_gives_zeros(sq: int, empty: str) -> None:
    arguments = replace(PAGED, sq=sq).arguments()
    cuts = {
        "pool": {name: arguments[name][:0] for name in "kv"},
        "table": {"page_table": arguments["page_table"][:, :0]},
        "page": {name: arguments[name][:, :0] for name in "kv"},
    }
    out, lse = run(arguments | cuts[empty])
    assert not out.any()
    assert (lse == -torch.inf).all()


@decode_and_prefill
def test_a_batch_with_no_sequences(sq: int) -> None:
    arguments = replace(PAGED, sq=sq).arguments()
    arguments |= {name: arguments[name][:0] for name in ("kv_lengths", "page_table")}
    assert run(arguments | {"q": arguments["q"][:0]})[0].numel() == 0
    out, lse = run(arguments | {"q": arguments["q"][0], "q_offsets": placed(torch.tensor([0]))})
    assert not out.any()
    assert (lse == -torch.inf).all()


@pytest.mark.parametrize(("sq", "batch"), [(1, 1), (1, 40), (40, 1)])
def test_the_longest_sequences(sq: int, batch: int) -> None:
    """A window over one repeated page. So many keys in a batch are counted more coarsely."""
    size, pages = 2048, 2**18 - 1
    case = replace(PAGED, sq=sq, skv=size, kv_lengths=(size,), page_size=size, window=(1100, 0))
    short = case.arguments()
    out, lse = run(short | {
        "q": short["q"].expand(batch, -1, -1, -1),
        "page_table": short["page_table"][:, :1].expand(batch, pages),
        "kv_lengths": placed(torch.full((batch,), size * pages)),
    })  # fmt: skip
    for index in {0, batch // 2, batch - 1}:
        assert_matches(short, out[index, None], lse[index, None])


def test_a_pool_is_refused_rather_than_copied() -> None:
    arguments = replace(PAGED, sq=1).arguments()
    pool = placed(arguments["k"], order=(0, 1, 3, 2))
    with pytest.raises(treadle.InvalidArgumentError, match="pool of pages is never copied"):
        run(arguments | {"k": pool})


@decode_and_prefill
def test_a_bias_narrower_than_the_table_bounds_the_lengths(sq: int) -> None:
    arguments = replace(PAGED, sq=sq, bias="bhqk").arguments()
    check(arguments)
    check(arguments | {"bias": arguments["bias"][..., :100]})


@decode_and_prefill
@pytest.mark.parametrize("page_size", [None, 16])
def test_left_padding(sq: int, page_size: int | None) -> None:
    case = replace(DENSE, sq=sq, page_size=page_size, kv_starts=(131, 0, 17))
    check(case)
    check(replace(case, diagonal="top_left", window=(20, 0), kv_starts=(699, 16, 3)))
    check(replace(case, batch=3, skv=320, kv_lengths=None))


@decode_and_prefill
def test_left_padding_in_packed_keys(sq: int) -> None:
    check(replace(DENSE, sq=sq, kv_lengths=None, kv_offsets=(3, 600, 690), kv_starts=(77, 1)))


@decode_and_prefill
def test_features_count_keys_from_the_start(sq: int) -> None:
    case = replace(PAGED, sq=sq, kv_starts=(131, 7, 1), window=(400, 0), sinks=True)
    check(replace(case, softcap=4.0, alibi="h", bias="bhqk", dropout=0.1))


@pytest.mark.parametrize("size", sample([8, 72, 128, 192, 256], emulator=[72]))
def test_head_sizes_in_prefill(size: int) -> None:
    dv = 128 if size == 192 else size
    check(replace(PAGED, heads=2, k_heads=2, v_heads=1, sq=150, d=size, dv=dv))


def test_chunked_prefill() -> None:
    check(serving([130, 64, 17], [430, 64, 700], heads=8, k_heads=2))
    check(serving([130, 64, 17], [430, 64, 700], heads=8, k_heads=2, max_q_length=None))


@pytest.mark.parametrize(
    "features",
    [{}, {"window": (200, 0), "sinks": True}, {"batch_invariant": True}, {"page_size": None}],
    ids=str,
)
@pytest.mark.parametrize("size", sample([64, 128, 256], emulator=[64], cpu=[64]))
def test_a_batch_mixes_prefill_and_decode(size: int, features: dict) -> None:
    q_lengths = [1, 140, 1, 0, 4, 5, 16, 17, 1, 2]
    kv_lengths = [1100, 300, 1, 50, 600, 5, 200, 90, 0, 1]
    heads = 8 if device.NAME == "cuda" else 4
    case = serving(q_lengths, kv_lengths, heads=heads, k_heads=heads // 4, d=size, **features)
    check(case)
    check(replace(case, sq=140, q_offsets=None, max_q_length=None, q_lengths=q_lengths))
    # No tile of so short a cache is cut, and `sm90` would leave it all to the prefill kernel.
    short = serving(
        [1, 140, 4], [1000, 200, 600], heads=heads, k_heads=heads // 4, d=size, **features
    )
    check(short)
    if device.ENGINE == "sm90":
        with _tuning.knobs(beside_decode=1):
            check(short)


def test_the_prefill_engine_serves_decode_too() -> None:
    check(replace(PAGED, sq=1, kv_starts=(5, 0, 16)).arguments() | {"engine": device.ENGINE})


@decode_and_prefill
@pytest.mark.parametrize(
    ("dtype", "cache_dtype"),
    sample(
        [(dtype, cache) for dtype in device.DTYPES for cache in FLOAT8],
        emulator=[(torch.bfloat16, FLOAT8[0]), (torch.float16, FLOAT8[1])],
    ),
    ids=str,
)
def test_fp8_with_each_kind_of_descale(
    sq: int, dtype: torch.dtype, cache_dtype: torch.dtype
) -> None:
    case = replace(PAGED, sq=sq, dtype=dtype, cache_dtype=cache_dtype)
    for descales in (None, "", "h", "bh"):
        check(replace(case, descales=descales, gaps=descales == "bh"))


@decode_and_prefill
def test_fp8_with_one_descale_and_without_pages(sq: int) -> None:
    arguments = replace(DENSE, sq=sq, v_heads=1, cache_dtype=FLOAT8[0], descales="bh").arguments()
    check(arguments | {"k_descale": None})
    check(arguments | {"v_descale": None})


@decode_and_prefill
@pytest.mark.parametrize(
    ("d", "dv"),
    sample([(16, 16), (80, 48), (128, 128), (192, 128), (256, 256)], emulator=[(80, 48)]),
)
def test_fp8_head_sizes_with_every_feature(sq: int, d: int, dv: int) -> None:
    case = replace(PAGED, sq=sq, d=d, dv=dv, cache_dtype=FLOAT8[0], descales="h", sinks=True)
    check(replace(case, softcap=3.0, alibi="h", bias="hk", window=(500, 0), kv_starts=(9, 0, 2)))


@decode_and_prefill
@pytest.mark.parametrize(
    ("dtype", "cache_dtype"), [(torch.bfloat16, FLOAT8[0]), (torch.float16, FLOAT8[1])], ids=str
)
def test_every_finite_fp8_value_is_read_exactly(
    sq: int, dtype: torch.dtype, cache_dtype: torch.dtype
) -> None:
    case = replace(PAGED, sq=sq, skv=16, kv_lengths=(1, 1), causal=False, dtype=dtype)
    arguments = replace(case, cache_dtype=cache_dtype).arguments()
    values = torch.arange(256).byte().view(cache_dtype).float().nan_to_num(0, 0, 0).view(2, 2, 64)
    for page, row in zip(arguments["page_table"][:, 0].tolist(), values, strict=True):
        arguments["v"][page, 0].copy_(row.to(cache_dtype))
    out, _ = check(arguments)
    assert torch.equal(out[:, -1, ::4].float().cpu(), values)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("cache_dtype", FLOAT8, ids=str)
def test_fp8_infinities_and_nan_are_passed_on(cache_dtype: torch.dtype) -> None:
    arguments = Case(heads=1, sq=1, skv=1, d=3, dv=256, cache_dtype=cache_dtype).arguments()
    arguments["v"].view(torch.uint8).copy_(torch.arange(256))
    wanted = arguments["v"].bfloat16()
    torch.testing.assert_close(run(arguments)[0], wanted, rtol=0, atol=0, equal_nan=True)
