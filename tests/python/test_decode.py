"""A few new tokens a sequence against many keys, which a GPU splits over its multiprocessors."""

from dataclasses import replace
from math import inf
from random import Random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import treadle
from harness import device
from harness.case import Case, packed, serving
from harness.check import attention, check, kernels_fetched, poisoned_results, run
from harness.device import sample
from harness.memory import placed, poisoned
from treadle import _tuning

DECODE = Case(heads=8, k_heads=2, sq=1, skv=1200, kv_lengths=(1100, 0, 1, 130), causal=True)
FEATURES = {
    "window": {"window": (700, 0)},
    "short window": {"window": (5, 1), "causal": False},
    "top left": {"diagonal": "top_left"},
    "no mask": {"causal": False},
    "sinks": {"sinks": True},
    "softcap": {"softcap": 2.0},
    "alibi": {"alibi": "bh"},
    "bias": {"bias": "bhqk"},
    "shared bias": {"bias": "k", "bias_dtype": torch.float32},
    "mask": {"bias": "bqk", "bias_dtype": torch.bool},
    "dropout": {"dropout": 0.3},
    "negative scale": {"scale": -0.2},
}
EVERYTHING = {
    "window": (900, 0), "sinks": True, "softcap": 4.0, "alibi": "h", "bias": "bhqk", "dropout": 0.1
}  # fmt: skip


def check_cut(case: Case) -> None:
    """Caches that are short enough for a test would otherwise stay whole."""
    if device.NAME != "emulator":
        check(case)
    if device.NAME != "cpu":
        with _tuning.knobs(whole_keys=0):
            check(case)


@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("tokens", sample(range(1, 17), emulator=[1, 3]))
def test_every_count_of_new_tokens(tokens: int, page_size: int | None) -> None:
    check_cut(replace(DECODE, sq=tokens, page_size=page_size))


@pytest.mark.parametrize("dtype", sample(device.DTYPES, emulator=[torch.float16]), ids=str)
def test_types(dtype: torch.dtype) -> None:
    check_cut(replace(DECODE, dtype=dtype, page_size=16, spread=4))


@pytest.mark.parametrize("keys", [6, 300])
def test_float16_is_rounded_only_at_the_end(keys: int) -> None:
    """Weights in float16 would move a quarter of the results to a neighbouring value."""
    generator = torch.Generator().manual_seed(keys)
    q, k, v = (
        torch.randn(2, heads, rows, 32, generator=generator).half()
        for heads, rows in [(8, 2), (2, keys), (2, keys)]
    )
    exact = scaled_dot_product_attention(q.double(), k.double(), v.double(), enable_gqa=True)
    out = poisoned(q.shape, q.dtype)
    attention(q=placed(q), k=placed(k), v=placed(v), out=out, layout="bhsd")
    assert treadle.last_engine() == device.DECODE_ENGINE
    torch.testing.assert_close(out.cpu().double(), exact, rtol=2**-11, atol=2e-6)


@pytest.mark.parametrize("tokens", sample([1, 2, 16], emulator=[2]))
@pytest.mark.parametrize(
    "feature", sample(list(FEATURES), emulator=["window", "short window", "top left", "sinks"])
)
def test_each_feature(feature: str, tokens: int) -> None:
    check_cut(replace(DECODE, sq=tokens, page_size=16, **FEATURES[feature]))


@pytest.mark.parametrize("size", sample([64, 128, 256], emulator=[64]))
@pytest.mark.parametrize(("tokens", "page_size"), sample([(1, None), (7, 16)], emulator=[(7, 16)]))
def test_every_feature_at_once(size: int, tokens: int, page_size: int | None) -> None:
    check_cut(replace(DECODE, d=size, sq=tokens, page_size=page_size, gaps=True, **EVERYTHING))


@pytest.mark.parametrize(
    ("d", "dv"),
    sample(
        [(size, size) for size in range(8, 257, 8)]
        + [(192, 128), (64, 256), (256, 64), (8, 256), (256, 8), (72, 40)],
        emulator=[(24, 32), (72, 136), (256, 256)],
    ),
)
def test_head_sizes(d: int, dv: int) -> None:
    dtype = torch.float16 if d % 24 == 0 else torch.bfloat16
    check_cut(replace(DECODE, d=d, dv=dv, dtype=dtype, sq=2, page_size=16))


@pytest.mark.parametrize("tokens", sample([1, 5], emulator=[1]))
@pytest.mark.parametrize(
    ("heads", "k_heads"),
    sample(
        [(3, 3), (28, 4), (40, 8), (24, 4), (64, 4), (34, 2), (64, 1), (71, 1), (128, 1)],
        emulator=[(3, 3), (14, 2), (71, 1)],
    ),
)
def test_head_ratios(heads: int, k_heads: int, tokens: int) -> None:
    case = replace(DECODE, heads=heads, k_heads=k_heads, skv=600, kv_lengths=(600, 33))
    check_cut(replace(case, sq=tokens, d=128, sinks=True))


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("size", [64, 256])
def test_the_most_rows_for_one_key_head(size: int) -> None:
    check_cut(Case(heads=128, k_heads=1, sq=16, skv=560, d=size, page_size=16, causal=True))


@pytest.mark.parametrize(("k_heads", "v_heads"), [(6, 3), (3, 6), (4, 6), (1, 12), (3, 1)])
def test_keys_and_values_have_different_head_counts(k_heads: int, v_heads: int) -> None:
    check_cut(replace(DECODE, heads=12, k_heads=k_heads, v_heads=v_heads, page_size=16))


def test_queries_of_several_lengths() -> None:
    check_cut(replace(DECODE, sq=4, q_lengths=(4, 2, 0, 3), sinks=True))
    check_cut(serving([4, 0, 1, 3], [900, 5, 0, 2], heads=8, k_heads=2))
    check_cut(replace(packed([1, 2, 1], [700, 2, 90]), heads=8, k_heads=2, causal=True))


def test_more_packed_sequences_than_a_warp_has_lanes() -> None:
    queries, keys = ([index * 37 % most for index in range(70)] for most in (3, 90))
    case = replace(packed(queries, keys), heads=2, k_heads=1, d=32, causal=True, max_q_length=2)
    check(case)
    assert treadle.last_engine() == device.DECODE_ENGINE


def test_unused_packed_rows_are_cleared() -> None:
    case = replace(DECODE, sq=400, q_offsets=(3, 4, 9, 300, 302), q_lengths=(1, 2, 1, 2))
    check(replace(case, max_q_length=2, page_size=16))


@pytest.mark.parametrize("most", sample([0, 1, 4, 20, 500], emulator=[1, 20]))
def test_max_q_length_cuts_longer_sequences(most: int) -> None:
    case = Case(heads=8, k_heads=2, q_offsets=(0, 1, 31, 34), sq=34, causal=True)
    out, _ = check(replace(case, max_q_length=most))
    assert out.any(-1).all(-1).sum() == sum(min(length, most) for length in (1, 30, 3))


@pytest.mark.parametrize("page_size", [None, 16])
def test_empty_splits(page_size: int | None) -> None:
    heads, size = sample([32, 128], emulator=[4, 64], cpu=[8, 64])
    case = Case(heads=heads, k_heads=heads // 4, d=size, sq=1, skv=8192, page_size=page_size)
    out, lse = check(replace(case, kv_lengths=(0, 1, 129, 8192)))
    assert not out[0].any()
    assert (lse[0] == -inf).all()


def test_one_long_sequence_among_many_short_ones() -> None:
    longest, others = sample([9000, 40], emulator=[3000, 9], cpu=[9000, 12])
    lengths = [*range(0, 7 * others, 7)]
    lengths.insert(others // 2, longest)
    check(Case(heads=4, k_heads=1, sq=1, skv=longest, kv_lengths=lengths, page_size=16))


@pytest.mark.parametrize("size", sample([48, 128, 256], emulator=[128]))
@pytest.mark.parametrize("page_size", sample([None, 3, 16], emulator=[8]))
@pytest.mark.parametrize("batch", sample([33, 110, 1100], emulator=[35], cpu=[33]))
def test_many_sequences(batch: int, page_size: int | None, size: int) -> None:
    """More tiles get other blocks, and more sequences a longer search."""
    lengths = [index * 37 % 150 for index in range(batch)]
    case = Case(heads=8, k_heads=4, d=size, sq=1, skv=150, kv_lengths=lengths)
    check(replace(case, page_size=page_size))


@pytest.mark.devices("emulator", "cuda")
@pytest.mark.parametrize("seed", sample(range(8), emulator=range(6)))
def test_short_sequences_get_the_same_bits_in_a_long_cache(seed: int) -> None:
    """The host keeps the tiles of a short cache whole, and the device the many of a long one."""
    random = Random(seed)
    batch = random.randint(*sample([140, 180], emulator=[5, 20]))
    k_heads, tokens = random.choice([1, 2, 3]), random.choice([1, 3])
    lengths = [random.randint(0, 60) for _ in range(batch)]
    case = Case(heads=5 * k_heads, k_heads=k_heads, sq=tokens, skv=1700, kv_lengths=lengths)
    arguments = replace(case, causal=True).arguments()
    short = arguments | {name: arguments[name][:, :64] for name in "kv"}
    for whole, found in zip(check(short), run(arguments), strict=True):
        assert torch.equal(whole, found)


@pytest.mark.devices("emulator", "cuda")
@pytest.mark.parametrize(
    "knobs",
    sample(
        [
            {"teams": 3, "decode_block": 16, "decode_stages": 3, "least_keys": 1, "lanes": 1},
            {"team_warps": 4, "teams": 1, "decode_block": 128, "overhead_keys": 0},
            {"teams": 1, "blocks_per_sm": 8, "decode_block": 16, "overhead_keys": 1000},
        ],
        emulator=[{"teams": 3, "decode_block": 16, "decode_stages": 3, "least_keys": 1}],
    ),
    ids=str,
)
def test_knobs(knobs: dict[str, int]) -> None:
    with _tuning.knobs(**knobs):
        check(replace(DECODE, sq=5, page_size=8, window=(1000, 0)))


@pytest.mark.devices("emulator", "cuda")
def test_knobs_that_do_not_fit_are_refused() -> None:
    with _tuning.knobs(blocks_per_sm=16), pytest.raises(ValueError, match="knobs do not fit"):
        run(DECODE.arguments())


def test_splits_that_are_hidden_whole() -> None:
    arguments = Case(heads=4, k_heads=1, sq=1, skv=3000, bias="hk").arguments()
    bias = arguments["bias"]
    bias[:, 0, :, :2900] = bias[:, 1, :, 50:] = bias[:, 2] = bias[:, 3, :, 9:2990] = -inf
    check(arguments)


def test_splits_whose_peaks_are_far_apart() -> None:
    check(Case(heads=4, k_heads=1, sq=1, skv=3000, spread=60))


@pytest.mark.parametrize(("sink", "wanted"), [(0, 0.75), (-inf, 1), (inf, 0)])
def test_a_sink_counts_once_however_the_keys_are_split(sink: float, wanted: float) -> None:
    arguments = Case(heads=4, k_heads=1, sq=1, skv=3072, sinks=True).arguments()
    arguments["q"].zero_()
    arguments["v"].fill_(1)
    arguments["sinks"].fill_(1024).log_().add_(sink)
    out, _ = check(arguments)
    assert (out == wanted).all()


def test_nan_in_one_sequence_does_not_reach_its_neighbours() -> None:
    arguments = replace(DECODE, kv_lengths=(700, 1100, 600)).arguments()
    clean, _ = check(arguments)
    arguments["v"][1, 1000] = torch.nan
    out, _ = run(arguments)
    assert out[1].isnan().all()
    assert torch.equal(out[::2], clean[::2])


def test_repeated_runs_give_the_same_bits() -> None:
    arguments = replace(DECODE, skv=2400, kv_lengths=(2300, 0, 1, 130), page_size=16).arguments()
    out, lse = check(arguments)
    for _ in range({"cuda": 100, "cpu": 10, "emulator": 2}[device.NAME]):
        again = run(arguments)
        assert torch.equal(again[0], out)
        assert torch.equal(again[1], lse)


@pytest.mark.parametrize("paged", [False, True])
def test_new_lengths_batches_and_page_counts_compile_nothing(paged: bool) -> None:
    def call(step: int) -> None:
        case = Case(batch=1 + step % 3, heads=4, k_heads=1, sq=1, skv=2 + 41 * step)
        case = replace(case, kv_lengths=[case.skv - step % 2] * case.batch, gaps=step % 2 == 1)
        arguments = replace(case, page_size=16 if paged else None).arguments()
        attention(**arguments, **poisoned_results(arguments))

    call(0)
    before = kernels_fetched()
    for step in sample(range(1, 101), emulator=[1, 2, 30, 100]):
        call(step)
    assert kernels_fetched() == before
