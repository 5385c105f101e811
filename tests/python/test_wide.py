"""The forward pass with heads above 256, and latent attention (MLA)."""

from dataclasses import replace
from math import inf
from random import Random

import pytest
import torch

import treadle
from harness import device, emulator
from harness.case import Case, packed, serving
from harness.check import attention, check, kernels_fetched, poisoned_results, run
from harness.device import sample
from treadle import _tuning

WIDE = Case(heads=4, k_heads=2, sq=70, skv=200, d=512, causal=True)
# A key is 512 latent columns, which are also the value, and 64 more.
MLA = Case(
    heads=16, k_heads=1, sq=1, skv=700, d=576, dv=512, v_in_k=True, causal=True, page_size=64,
    kv_lengths=(700, 0, 1, 130),
)  # fmt: skip
QV = replace(MLA, d=64, v_in_k=False, qv=True)
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FEATURES = {
    "window": {"window": (90, 0)},
    "short window": {"window": (5, 1), "causal": False},
    "top left": {"diagonal": "top_left"},
    "no mask": {"causal": False},
    "sinks": {"sinks": True},
    "softcap": {"softcap": 2.0},
    "alibi": {"alibi": "bh"},
    "bias": {"bias": "bhqk"},
    "mask": {"bias": "bqk", "bias_dtype": torch.bool},
    "dropout": {"dropout": 0.3},
    "negative scale": {"scale": -0.05},
    "float16": {"dtype": torch.float16},
}
EVERYTHING = {
    "window": (100, 0), "sinks": True, "softcap": 4.0, "alibi": "h", "bias": "bhqk", "dropout": 0.1
}  # fmt: skip
both_forms = pytest.mark.parametrize(
    "form", sample([MLA, QV], emulator=[MLA]), ids=lambda case: "qv" if case.qv else "v in k"
)
on_gpus = pytest.mark.devices("emulator", "cuda")


@pytest.mark.parametrize(
    ("d", "dv"),
    sample(
        [(size, size) for size in (264, 320, 392, 448, 512)]
        + [(576, 512), (520, 8), (8, 512), (264, 72)],
        emulator=[(264, 264), (512, 512)],
        cpu=[(264, 264), (512, 512), (576, 512)],
    ),
)
def test_head_sizes(d: int, dv: int) -> None:
    """H14."""
    heads = sample([8, 4], emulator=[2, 1])
    check(Case(heads=heads[0], k_heads=heads[1], sq=200, skv=200, d=d, dv=dv, causal=True))


@pytest.mark.parametrize(
    "feature", sample(list(FEATURES), emulator=["short window", "sinks"], cpu=["window"])
)
def test_each_feature(feature: str) -> None:
    check(replace(WIDE, **FEATURES[feature]))


@pytest.mark.parametrize("feature", sample(list(FEATURES)[:5], emulator=["window"], cpu=["window"]))
def test_masks_and_sinks_in_latent_decode(feature: str) -> None:
    check(replace(MLA, sq=2, **FEATURES[feature]))


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("case", [WIDE, replace(QV, sq=3)], ids=["prefill", "decode"])
def test_every_feature_at_once(case: Case) -> None:
    check(replace(case, gaps=True, **EVERYTHING))


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("case", [WIDE, QV], ids=["prefill", "decode"])
def test_a_score_function(case: Case) -> None:
    check(replace(case, skv=704, score_function="mixed"))


def test_rows_that_see_no_key() -> None:
    """H2."""
    out, lse = check(replace(WIDE, sq=150, skv=2))
    assert not out[:, :148].any()
    assert (lse[..., :148] == -inf).all()
    check(replace(WIDE, skv=0))


@pytest.mark.parametrize(
    ("heads", "k_heads", "v_heads"),
    sample(
        [(3, 3, 3), (6, 1, 1), (12, 6, 3), (128, 1, 1)], emulator=[(12, 6, 3)], cpu=[(12, 6, 3)]
    ),
)
def test_head_ratios(heads: int, k_heads: int, v_heads: int) -> None:
    check(replace(WIDE, heads=heads, k_heads=k_heads, v_heads=v_heads, sq=17, skv=70))


def test_lengths_and_packed_batches() -> None:
    check(replace(WIDE, q_lengths=(70, 0, 33, 5), kv_lengths=(200, 9, 0, 65), sinks=True))
    case = replace(packed([1, 0, 130, 64, 20], [300, 5, 130, 1, 0]), heads=2, k_heads=1, d=512)
    check(replace(case, causal=True))
    check(replace(case, sq=260, q_offsets=(3, 4, 9, 140, 205, 230), q_lengths=(1, 2, 9, 64, 0)))


@pytest.mark.devices("cuda")
def test_many_tiles_on_each_multiprocessor() -> None:
    check(replace(WIDE, batch=2, heads=8, sq=1500, skv=1500))
    lengths = [index * 37 % 300 for index in range(90)]
    check(replace(packed(lengths, lengths), heads=4, k_heads=2, d=512, causal=True))


@pytest.mark.parametrize("page_size", sample([1, 3, 8, 48, 64, 256], emulator=[16], cpu=[3]))
@pytest.mark.parametrize("tokens", sample([2, 70], emulator=[70]))
def test_pages(tokens: int, page_size: int) -> None:
    check(replace(WIDE, sq=tokens, page_size=page_size, kv_lengths=(200, 67), window=(110, 0)))


@pytest.mark.parametrize("page_size", sample([None, 16], emulator=[None]))
def test_left_padding(page_size: int | None) -> None:
    check(replace(WIDE, page_size=page_size, kv_lengths=(200, 90), kv_starts=(7, 89)))


@both_forms
@pytest.mark.parametrize(
    ("heads", "tokens"),
    sample(
        [
            (16, 1),
            (16, 4),
            (16, 5),
            (20, 3),
            (40, 2),
            (64, 1),
            (71, 1),
            (128, 1),
            (128, 2),
            (8, 16),
        ],
        emulator=[(40, 2)],
        cpu=[(20, 3)],
    ),
)
def test_latent_decode(heads: int, tokens: int, form: Case) -> None:
    check(replace(form, heads=heads, sq=tokens))


@pytest.mark.devices("cpu", "cuda")
@both_forms
@pytest.mark.parametrize("page_size", sample([None, 1, 5, 16, 128], emulator=[], cpu=[5]))
def test_latent_caches(page_size: int | None, form: Case) -> None:
    check(replace(form, page_size=page_size))


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize(("d", "dv"), [(512, 512), (296, 264)])
def test_latent_sizes(d: int, dv: int) -> None:
    check(replace(MLA, d=d, dv=dv))


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize(("d", "dv"), [(32, 64), (8, 136)])
def test_qv_sizes(d: int, dv: int) -> None:
    check(replace(QV, d=d, dv=dv, heads=4, k_heads=2, sq=40, page_size=None, layout="bhsd"))


@pytest.mark.parametrize("form", sample([MLA, QV], emulator=[QV]), ids=lambda case: f"qv={case.qv}")
def test_latent_serving_steps(form: Case) -> None:
    shape = {name: getattr(form, name) for name in ("k_heads", "d", "dv", "v_in_k", "qv")}
    if device.NAME != "emulator":
        check(serving([4, 0, 1, 9], [300, 5, 0, 9], heads=8, page_size=64, **shape))
    check(serving([1, 30, 2], [300, 40, 2], heads=4, page_size=64, **shape))


@pytest.mark.parametrize(
    ("case", "dtype"),
    sample(
        [
            (MLA, E4M3),
            (replace(MLA, d=304, dv=272, page_size=None), E5M2),
            (replace(WIDE, d=400), E4M3),
        ],
        emulator=[(replace(WIDE, d=272), E4M3)],
        cpu=[(MLA, E4M3)],
    ),
    ids=repr,
)
def test_fp8_caches(case: Case, dtype: torch.dtype) -> None:
    check(replace(case, cache_dtype=dtype, descales="bh"))


def test_a_plan_made_for_v_in_k_serves_v_elsewhere() -> None:
    arguments = MLA.arguments()
    check(arguments)
    before = kernels_fetched()
    check(arguments | {"v": replace(MLA, seed=0).arguments()["k"].neg_()[..., :512]})
    assert kernels_fetched() == before


def test_one_long_sequence_among_many_short_ones() -> None:
    longest, others = sample([2500, 40], emulator=[500, 4], cpu=[2000, 9])
    lengths = [index * 37 % 150 for index in range(others)]
    lengths.insert(others // 2, longest)
    # The reference pads every sequence, and copies K and V for every head.
    check(replace(MLA, heads=2, skv=longest, kv_lengths=lengths, sinks=True))


@pytest.mark.devices("cpu", "cuda")
def test_batch_invariance() -> None:
    case = replace(MLA, sq=2, kv_lengths=(700, 130), window=(400, 0), batch_invariant=True)
    arguments = case.arguments()
    out, lse = check(arguments)
    for index in range(2):
        own = {name: arguments[name][index : index + 1] for name in ("kv_lengths", "page_table")}
        alone = run(arguments | own | {"q": arguments["q"][index : index + 1, 1:]})
        assert torch.equal(alone[0][0, 0], out[index, 1])
        assert torch.equal(alone[1][0, :, 0], lse[index, :, 1])


@pytest.mark.parametrize(
    "case",
    [
        replace(WIDE, heads=1, k_heads=1, sq=128, skv=128),
        replace(MLA, heads=128, skv=300, kv_lengths=(300,)),
    ],
    ids=["prefill", "decode"],
)
def test_repeated_runs_give_the_same_bits(case: Case) -> None:
    """H13."""
    arguments = case.arguments()
    out, lse = check(arguments)
    for seed in range({"cuda": 200, "cpu": 1, "emulator": 1}[device.NAME]):
        if device.NAME == "emulator":
            emulator.set_seed(seed + 1)
        again = run(arguments)
        assert torch.equal(again[0], out)
        assert torch.equal(again[1], lse)


@pytest.mark.devices("cuda")
@pytest.mark.hopper
@pytest.mark.parametrize("case", [WIDE, QV], ids=["prefill", "decode"])
@pytest.mark.parametrize(
    "knobs", [{"delayed": 0, "slots": 4}, {"delayed": 2, "cluster": 1, "held_panels": 3}], ids=str
)
def test_knobs(knobs: dict[str, int], case: Case) -> None:
    with _tuning.knobs(**knobs):
        check(case)


@on_gpus
def test_new_lengths_compile_nothing() -> None:
    def call(step: int) -> None:
        arguments = replace(WIDE, sq=17 + 20 * step, skv=1 + 70 * step).arguments()
        attention(**arguments, **poisoned_results(arguments))

    call(0)
    before = kernels_fetched()
    for step in sample(range(1, 20), emulator=[2]):
        call(step)
    assert kernels_fetched() == before


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (replace(WIDE, d=584, dv=64), "head size 584.*up to 576"),
        (replace(WIDE, d=576), "v has head size 576; it must be at most 512"),
        (replace(QV, d=72), "with qv it must be at most 64"),
    ],
)
def test_what_is_too_wide_is_refused(case: Case, reason: str) -> None:
    with pytest.raises(treadle.UnsupportedError, match=reason):
        run(case.arguments() | {"engine": "sm90_wide"})


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("seed", sample(range(8), emulator=[], cpu=range(3)))
def test_random_problems(seed: int) -> None:
    random = Random(seed)
    dv, k_heads = random.randrange(264, 513, 8), random.choice([1, 1, 2, 3])
    form = random.choice(
        [
            {"d": random.randrange(8, 577, 8)},
            {"d": dv + random.randrange(0, 65, 8), "v_in_k": True},
            {"d": random.randrange(8, 65, 8), "qv": True},
        ]
    )
    sq, skv = random.choice([1, 3, 16, 17, 150]), random.randint(1, 600)
    case = Case(
        heads=k_heads * random.choice([1, 2, 5, 16]),
        k_heads=k_heads,
        sq=sq,
        skv=skv,
        dv=dv,
        causal=random.random() < 0.7,
        window=(random.choice([None, random.randint(0, 200)]), None),
        q_lengths=[random.randint(0, sq), sq],
        kv_lengths=[skv, random.randint(0, skv)],
        page_size=random.choice([None, 7, 32, 64]),
        sinks=random.random() < 0.5,
        seed=seed,
    )
    check(replace(case, **form))
