"""Far more tiles than a GPU has multiprocessors, and sizes that overflow 16 or 32 bits."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from random import Random

import pytest
import torch

import treadle
from harness import device
from harness.case import Case
from harness.check import assert_matches, check, run
from harness.memory import placed

MANY_TILES = {
    "full": Case(batch=12, heads=16, sq=500, skv=300),
    "causal": Case(batch=3, heads=16, k_heads=4, sq=1100, skv=1100, d=128, causal=True),
    "wide": Case(batch=5, heads=16, k_heads=4, sq=600, skv=600, d=256, causal=True),
    "uneven": Case(batch=7, heads=14, k_heads=7, sq=700, skv=330, d=192, dv=128, causal=True),
    "window": Case(batch=2, heads=32, k_heads=4, sq=1000, skv=1000, window=(127, 0), sinks=True),
    "decode": Case(batch=150, heads=16, k_heads=4, sq=1, skv=200, d=128),
    "bias": Case(batch=12, heads=16, sq=400, skv=400, bias="hqk"),
    "long": Case(heads=1, sq=6000, skv=6000, d=128, causal=True),
    "long keys": Case(heads=1, sq=130, skv=70000, dtype=torch.float16),
}


@pytest.fixture(autouse=True)
def _share_the_gpu() -> Iterator[None]:
    """Gives gigabytes back to the other test processes."""
    yield
    torch.cuda.empty_cache()


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("name", MANY_TILES)
def test_many_tiles(name: str) -> None:
    check(MANY_TILES[name])


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("batch", "longest", "size"),
    [pytest.param(24, 500, 128, marks=pytest.mark.devices("cuda")), (700, 40, 64)],
)
def test_many_uneven_sequences(batch: int, longest: int, size: int, packed: bool) -> None:
    random = Random(batch)
    q, kv = ([max(random.randint(-9, longest), 0) for _ in range(batch)] for _ in range(2))
    case = Case(heads=4, k_heads=1, d=size, causal=True)
    if packed:
        case = replace(case, q_offsets=[0, *accumulate(q)], kv_offsets=[0, *accumulate(kv)])
        check(replace(case, sq=sum(q) + 300, skv=sum(kv)))
    else:
        check(replace(case, sq=longest, skv=longest, q_lengths=q, kv_lengths=kv))


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (1, 65536)])
def test_more_batches_or_heads_than_a_grid_axis_holds(batch: int, heads: int) -> None:
    check(Case(batch=batch, heads=heads, sq=2, skv=2, d=8))


@pytest.mark.devices("cpu", "cuda")
def test_more_packed_sequences_than_a_grid_axis_holds() -> None:
    offsets = range(0, 16 * 80000 + 1, 16)
    rows = offsets[-1]
    check(Case(heads=1, sq=rows, skv=rows, d=8, q_offsets=offsets, kv_offsets=offsets))


@pytest.mark.devices("cuda")
def test_batch_strides_beyond_32_bits() -> None:
    arguments = Case(batch=5, sq=40, skv=40).arguments()
    buffer = torch.empty(4 * 2**30 + 2**20, dtype=torch.bfloat16, device="cuda")
    q, k, v, out = buffer.as_strided((4, 5, 40, 2, 64), (2**16, 2**30, 128, 64, 1))
    for far, name in ((q, "q"), (k, "k"), (v, "v")):
        far.copy_(arguments[name])
    treadle.attention(q, k, v, out=out.fill_(torch.nan))
    assert_matches(arguments, out)


@pytest.mark.devices("cuda")
def test_packed_offsets_beyond_32_bits() -> None:
    """90000 tokens of 128 heads of 192 are over 2^31 elements."""
    rows = 90000
    last = Case(heads=128, k_heads=64, sq=3, skv=50, d=192, dv=128).arguments()
    q = torch.empty(rows, 128, 192, dtype=torch.bfloat16, device="cuda")
    out = torch.empty(rows, 128, 192, dtype=torch.bfloat16, device="cuda")[..., :128]
    q[-3:], out[-3:] = last["q"][0], torch.nan
    offsets = {"q_offsets": [rows - 3, rows], "kv_offsets": [0, 50]}
    options = {name: placed(torch.tensor(x, dtype=torch.int32)) for name, x in offsets.items()}
    treadle.attention(q, last["k"][0], last["v"][0], out=out, **options)
    assert_matches(last, out[None, -3:])
    assert not out[:-3:97].any()


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("name", ["causal", "window", "wide"])
def test_many_tiles_give_the_same_bits_every_time(name: str) -> None:
    arguments = MANY_TILES[name].arguments()
    first, _ = run(arguments)
    assert all(torch.equal(treadle.attention(**arguments), first) for _ in range(20))


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("sq", [1, 40], ids=["decode", "prefill"])
def test_cache_slots_beyond_32_bits(sq: int, paged: bool) -> None:
    """The memory between the slots is never touched, so on the CPU it is never really allocated."""
    case = Case(heads=4, k_heads=2, sq=sq, skv=48, kv_lengths=(48, 9, 30, 1, 47))
    arguments = replace(case, cache_dtype=torch.float8_e4m3fn).arguments()
    buffer = torch.empty(4 * 2**30 + 2**20, dtype=torch.float8_e4m3fn, device=device.MEMORY)
    slots = buffer.as_strided((2, 5, 48, 2, 64), (2**16, 2**30, 128, 64, 1))
    far = {name: slot.copy_(arguments[name]) for name, slot in zip("kv", slots, strict=True)}
    if paged:
        far["page_table"] = placed(torch.arange(5, dtype=torch.int32)[:, None])
    assert_matches(arguments, *run(arguments | far))


@pytest.mark.devices("cuda")
def test_packed_decode_beyond_32_bits() -> None:
    """90000 tokens of 128 heads of 192 are over 2^31 elements. One array serves as K and V."""
    rows = 90000
    last = Case(heads=128, sq=1, skv=50, d=192, dv=128).arguments()
    last["v"] = last["k"][..., :128]
    k = torch.zeros(rows, 128, 192, dtype=torch.bfloat16, device="cuda")
    k[-50:] = last["k"][0]
    offsets = placed(torch.tensor([0, 700, rows - 50, rows], dtype=torch.int32))
    q = last["q"].repeat(3, 1, 1, 1)
    out = treadle.attention(q, k, k[..., :128], kv_offsets=offsets)
    assert treadle.last_engine() == device.DECODE_ENGINE
    assert_matches(last, out[2:])
    assert not out[:2].any()
