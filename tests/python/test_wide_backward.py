"""Gradients for head sizes above 256, whose Hopper engine passes P and dS through memory."""

import contextlib
from dataclasses import replace
from random import Random

import pytest
import torch

import treadle
from harness import device, emulator
from harness.autograd import check_autograd
from harness.backward import (
    assert_gradients_match,
    assert_repeats_bit_for_bit,
    backward_arguments,
    backward_engine,
    check_backward,
    run_backward,
)
from harness.case import Case, packed
from harness.cudnn import FLOAT, Session, engines
from harness.device import sample
from treadle import _tuning, cudnn
from treadle.flash_attn import flash_attn_func

# The CPU engine treats all sizes alike, so it runs only a few of these tests.
on_gpu_kernels = pytest.mark.devices("emulator", "cuda")

# Each head size is two more kernels, so most tests share these.
SIZES = {"d": 264, "dv": 40} if device.NAME != "cuda" else {"d": 512, "dv": 512}
BASE = Case(heads=1, **SIZES)


def in_rounds_of(blocks: int, **others: int) -> contextlib.AbstractContextManager[None]:
    """Small rounds cut short sequences as the default ones cut long ones. `sm80` has none."""
    rounds = {"round_blocks": blocks} if device.ENGINE == "sm90" else {}
    return _tuning.knobs(**rounds, **others)


@pytest.mark.parametrize(
    ("d", "dv"),
    sample(
        [(264, 264), (512, 512), (576, 512), (384, 128), (8, 448), (504, 280)],
        emulator=[(576, 512)],
        cpu=[(264, 264), (512, 512)],
    ),
)
def test_head_sizes(d: int, dv: int) -> None:
    dtype = torch.float16 if d % 3 == 0 else torch.bfloat16
    case = Case(heads=8, k_heads=4, sq=200, skv=200, d=d, dv=dv, dtype=dtype, causal=True)
    check_backward(replace(case, heads=2, k_heads=1) if device.NAME == "emulator" else case)


@on_gpu_kernels
def test_lengths_at_tile_edges() -> None:
    for length in sample([1, 63, 64, 65, 127, 128, 129, 255, 256, 257, 513], emulator=[1, 129]):
        check_backward(replace(BASE, sq=length, skv=length, causal=True))
        check_backward(replace(BASE, sq=length, skv=77))
        check_backward(replace(BASE, sq=50, skv=length))


@on_gpu_kernels
@pytest.mark.parametrize("empty", ["batch", "sq", "skv"])
def test_empty_tensors(empty: str) -> None:
    extents = {"batch": 2, "sq": 5, "skv": 7, empty: 0}
    gradients = check_backward(replace(BASE, **extents))
    assert not any(x.any() for x in gradients.values())


@on_gpu_kernels
def test_rows_that_see_no_key() -> None:
    gradients = check_backward(replace(BASE, sq=300, skv=2, causal=True, lse_gradient=True))
    assert not gradients["q"][:, :298].any()


@on_gpu_kernels
@pytest.mark.parametrize(("sq", "skv"), [(1, 128), (100, 100), (192, 192)])
def test_scores_far_below_zero(sq: int, skv: int) -> None:
    case = replace(BASE, sq=sq, skv=skv, scale=8 / BASE.d)
    arguments = case.arguments()
    arguments["q"].fill_(4)
    arguments["k"].fill_(-4)
    check_backward(case, arguments)


@on_gpu_kernels
@pytest.mark.parametrize(("k_heads", "v_heads"), [(2, 2), (2, 3)])
def test_grouped_heads_with_sinks(k_heads: int, v_heads: int) -> None:
    case = replace(BASE, heads=6, k_heads=k_heads, v_heads=v_heads, sq=40, skv=140, gaps=True)
    check_backward(replace(case, causal=True, sinks=True, lse_gradient=True))


@on_gpu_kernels
@pytest.mark.hopper
@pytest.mark.parametrize("unit_heads", sample([1, 2, 4], emulator=[2]))
@pytest.mark.parametrize("blocks", sample([1, 3, 7], emulator=[3]))
def test_sums_are_carried_from_round_to_round(blocks: int, unit_heads: int) -> None:
    case = replace(BASE, heads=4, k_heads=1, sq=300, skv=420, causal=True)
    with in_rounds_of(blocks, unit_heads=unit_heads):
        check_backward(case)


@on_gpu_kernels
def test_lengths_and_offsets_out_of_range_stay_inside_the_tensors() -> None:
    high = 2**31 - 1
    with in_rounds_of(2):
        check_backward(replace(BASE, q_lengths=(-1, high, 71), kv_lengths=(9, high, -high)))
        check_backward(replace(BASE, q_offsets=(-9, 10, 500), kv_offsets=(-3, 100, high)))
        # Sequences that overlap have unspecified gradients.
        offsets = (0, 150) * 8 + (0,)
        case = replace(BASE, sq=150, q_offsets=offsets, kv_offsets=offsets)
        assert run_backward(backward_arguments(case)).keys() == {"q", "k", "v"}


@pytest.mark.devices("cuda")
def test_more_sequences_than_the_schedule_has_threads() -> None:
    lengths = [Random(i).choice([0, 0, 0, 0, 0, 0, 0, 1, 9]) for i in range(270)]
    with in_rounds_of(100):
        check_backward(replace(packed(lengths, lengths), heads=1, max_q_length=9, **SIZES))


def random_case(random: Random) -> Case:
    longest = 700 if device.NAME == "cuda" else 330
    batch = random.randint(1, 3)
    q, kv = ([max(random.randint(-40, longest), 0) for _ in range(batch)] for _ in range(2))
    group = random.choice([1, 2, 3])
    case = random.choice(
        [
            Case(batch=batch, sq=q[0], skv=kv[0]),
            Case(sq=longest, skv=longest, q_lengths=q, kv_lengths=kv),
            replace(packed(q, kv), sq=sum(q) + random.randint(0, 200), skv=sum(kv) + 150),
        ]
    )
    return replace(
        case,
        heads=group,
        k_heads=1,
        window=(random.choice([None, 0, 70, 256]), random.choice([None, 0, 0, 130])),
        diagonal=random.choice(["top_left", "bottom_right"]),
        lse_gradient=random.random() < 0.3,
        seed=random.randrange(1000),
        **SIZES,
    )


@on_gpu_kernels
@pytest.mark.parametrize("seed", sample(range(16), emulator=range(4)))
def test_random_batches_and_bands(seed: int) -> None:
    random = Random(seed)
    case = random_case(random)
    with in_rounds_of(random.choice([1, 2, 5, 1000]), unit_heads=random.choice([1, case.heads])):
        check_backward(case)


# Without ALiBi, which leaves some keys a dBias below the unit of the deterministic fixed point.
FIXED_POINT = {"softcap": 5.0, "dropout": 0.3, "bias": "hk", "deterministic": True}


@on_gpu_kernels
@pytest.mark.parametrize(
    "scores",
    sample(
        [
            {"alibi": "h", "scale": -0.05},
            {"bias": "bhqk", "bias_dtype": torch.bool},
            {"bias": "qk", "dtype": torch.float16},
            {"bias": "bhqk", "bias_gradient": False},
            {"score_function": "mixed"},
            {"score_function": "clipped", "dropout": 0.2},
            {"softcap": 5.0, "dropout": 0.3, "alibi": "bh", "bias": "bhqk"},
            FIXED_POINT,
        ],
        emulator=[FIXED_POINT],
    ),
    ids=str,
)
def test_score_options(scores: dict) -> None:
    case = replace(BASE, heads=2, sq=140, skv=270, q_lengths=(140, 9), kv_lengths=(261, 100))
    with in_rounds_of(4):
        check_backward(replace(case, causal=True, **scores))


@on_gpu_kernels
def test_what_is_too_wide_is_refused() -> None:
    arguments = backward_arguments(replace(BASE, sq=3, skv=3, d=584))
    with pytest.raises(treadle.UnsupportedError, match=r"head size 584; .* of 8 up to 576"):
        run_backward(arguments)


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("compiled", sample([False, True], emulator=[], cpu=[False]))
def test_autograd(compiled: bool) -> None:
    def call(given: dict) -> tuple:
        return treadle.attention(**given, return_lse=True)

    case = replace(BASE, heads=4, k_heads=2, causal=True, sinks=True)
    function = torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call
    check_autograd(case.arguments(), function)


@pytest.mark.devices("cpu", "cuda")
def test_flash_attns_function() -> None:
    def call(given: dict) -> torch.Tensor:
        return flash_attn_func(*(given[x] for x in "qkv"), causal=True, deterministic=True)

    check_autograd(replace(BASE, heads=4, k_heads=2, causal=True).arguments(), call)


def test_cudnns_graph() -> None:
    case = replace(BASE, layout="bhsd", diagonal="top_left", causal=True, dtype=torch.float16)
    arguments, session = backward_arguments(replace(case, scale=0.05)), Session()
    names = {"q": "q", "k": "k", "v": "v", "o": "out", "dO": "grad_out"}
    saved = {theirs: session.input(arguments[ours]) for theirs, ours in names.items()}
    stats = session.input(arguments["lse"][..., None])
    results = session.graph.sdpa_backward(
        **saved, stats=stats, attn_scale=0.05, use_causal_mask=True
    )
    gradients = session.run(*results)
    assert engines(session.graph) == [backward_engine(arguments)]
    assert_gradients_match(arguments, dict(zip("qkv", gradients, strict=True)))


@on_gpu_kernels
def test_the_workspace_is_never_quadratic() -> None:
    def reported(length: int) -> int:
        graph = cudnn.pygraph(io_data_type=cudnn.data_type.BFLOAT16, compute_data_type=FLOAT)
        sizes = {"q": BASE.d, "k": BASE.d, "v": BASE.dv, "o": BASE.dv, "dO": BASE.dv, "stats": 1}
        saved = {
            name: graph.tensor([1, 8, length, size], [8 * length * size, length * size, size, 1])
            for name, size in sizes.items()
        }
        saved["stats"].set_data_type(FLOAT)
        for gradient in graph.sdpa_backward(**saved):
            gradient.set_output(True)
        graph.build([cudnn.heur_mode.A])
        return graph.get_workspace_size()

    assert 0 < reported(200) < 3 << 20
    for length in (1 << 13, 1 << 15, 1 << 19):
        assert reported(length) < (300 << 20) + 21 * 1024 * length


@on_gpu_kernels
@pytest.mark.parametrize("length", sample([128, 1000], emulator=[140]))
def test_runs_give_the_same_bits(length: int) -> None:
    case = replace(BASE, heads=2, k_heads=1, sq=length, skv=length, causal=True, deterministic=True)
    with in_rounds_of(5):
        assert_repeats_bit_for_bit(backward_arguments(case), case)


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("blocks", [40, 2304])
def test_many_tiles(blocks: int) -> None:
    with in_rounds_of(blocks):
        check_backward(replace(BASE, heads=4, k_heads=2, sq=2300, skv=2500, causal=True))


@pytest.mark.devices("emulator")
def test_hidden_tiles_are_not_visited() -> None:
    def matrix_products(**options: object) -> int:
        arguments = backward_arguments(replace(BASE, sq=768, skv=768, **options))
        before = emulator.matrix_instructions()
        run_backward(arguments)
        return emulator.matrix_instructions() - before

    full = matrix_products()
    assert 0 < matrix_products(window=(127, 0)) < 0.4 * full
    assert 0 < matrix_products(q_lengths=[128], kv_lengths=[256]) < full / 15
