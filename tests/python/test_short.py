"""Hopper's kernels for many heads of short sequences."""

from dataclasses import replace
from itertools import accumulate
from random import Random

import pytest
import torch

import treadle
from harness import device
from harness.backward import assert_repeats_bit_for_bit, backward_arguments, check_backward
from harness.case import Case
from harness.check import check, kernels_fetched
from harness.cudnn import new_graph
from harness.draw import draw_call, draw_kernel
from treadle import _tuning

pytestmark = pytest.mark.hopper

PLAIN = Case(batch=2, heads=2, sq=49, skv=77, d=40, dv=24)
FEATURES = replace(PLAIN, softcap=3.0, dropout=0.3, bias="hqk", alibi="h", lse_gradient=True)


def check_both(case, **knobs):
    with _tuning.knobs(short=1, **knobs):
        check(case)
        # The backward kernel leaves the sinks' gradient to the other route.
        check_backward(replace(case, sinks=False), own_forward=True)


def shortened(random, case, longest):
    """Draws lengths of at most `longest` keys, in the forms that the case has."""
    batch, changes = len(case.q_lengths or case.kv_lengths or range(case.batch)), {}
    for side, rows, most in (("q", "sq", 2 * longest), ("kv", "skv", longest)):
        is_packed = getattr(case, f"{side}_offsets") is not None
        most = most // batch if is_packed else most
        lengths = [random.choice([0, 1, 16, 17, random.randint(1, most - 8)]) for _ in range(batch)]
        # With fewer queries, the call would be decoding.
        changes[rows] = random.randint(max(*lengths, 17), most)
        if getattr(case, f"{side}_lengths") is not None:
            changes[f"{side}_lengths"] = lengths
        if is_packed:
            offsets = list(accumulate((x + random.randint(0, 2) for x in lengths), initial=2))
            changes |= {f"{side}_offsets": offsets, rows: max(offsets[-1] + 3, 17)}
    return replace(case, **changes)


@pytest.mark.parametrize("case", [PLAIN, FEATURES], ids=["plain", "features"])
def test_lengths_around_the_strips(case):
    for sq, skv in [(1, 1), (16, 16), (17, 15), (49, 49), (64, 65), (150, 128), (200, 7)]:
        check_both(replace(case, sq=sq, skv=skv, causal=sq % 2 == 0, sinks=sq > 20))


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("size", [8, 16, 32, 56, 64, 72, 80, 96, 128])
def test_head_sizes(size, dtype):
    for length in (33, 128):
        check_both(Case(batch=3, heads=4, k_heads=2, sq=length, skv=length, d=size, dtype=dtype))


@pytest.mark.parametrize("seed", device.sample(range(16), emulator=[0]))
def test_random_calls(seed):
    random = Random(seed)
    kernel = draw_kernel(random) if seed else replace(FEATURES, heads=3, k_heads=1)
    kernel = replace(kernel, d=min(kernel.d, 128), dv=kernel.dv and min(kernel.dv, 128))
    for call in range(12):
        check_both(shortened(random, draw_call(random, kernel, ragged=call > 2), 128))


@pytest.mark.parametrize("warps", [1, 3, 8])
def test_the_forward_kernel_takes_many_queries_and_more_keys(warps):
    case = replace(PLAIN, heads=6, k_heads=2, v_heads=1, sq=130, skv=290, window=(200, 3))
    with _tuning.knobs(short=1, short_warps=warps):
        check(case)
        check(replace(case, q_lengths=(130, 21), kv_lengths=(5, 277)))


def test_unused_rows_of_packed_tensors_are_written():
    ends = {"q_offsets": (40, 45, 45, 70), "kv_offsets": (3, 20, 31, 33)}
    check_both(replace(PLAIN, sq=300, skv=120, **ends))


def test_the_gradients_repeat_bit_for_bit():
    case = replace(PLAIN, heads=4, k_heads=2, deterministic=True)
    with _tuning.knobs(short=1):
        assert_repeats_bit_for_bit(backward_arguments(case), case)


@pytest.mark.parametrize(
    "case",
    [replace(PLAIN, d=136), replace(PLAIN, skv=5000), replace(PLAIN, page_size=16)],
    ids=repr,
)
def test_the_knob_is_refused_where_the_kernel_does_not_serve(case):
    with _tuning.knobs(short=1), pytest.raises(ValueError, match="knob short is 1"):
        check(case)


def takes_the_short_route(batch, keys):
    graph = new_graph()
    dims = (batch, 4, keys, 64)
    q, k, v = (
        graph.tensor_like(torch.empty(dims, dtype=torch.bfloat16, device="cuda")) for _ in "qkv"
    )
    out, _ = graph.sdpa(q, k, v, generate_stats=False)
    out.set_output(True).set_data_type(torch.bfloat16)
    graph.build([treadle.cudnn.heur_mode.A])
    return "short sequence" in graph.explain()


@pytest.mark.devices("cuda")
def test_only_many_short_sequences_take_the_route():
    assert takes_the_short_route(500, 49)
    assert not takes_the_short_route(500, 1000)
    assert not takes_the_short_route(2, 49)


@pytest.mark.devices("cuda")
@pytest.mark.parametrize(("first", "then", "size"), [(20, 600, 88), (600, 20, 104)])
def test_a_length_on_the_other_route_compiles_nothing(first, then, size, monkeypatch):
    monkeypatch.delenv("TREADLE_TEST_LOAD_LATE")
    counts = []
    for length in (first, then):
        case = Case(batch=80, heads=4, sq=length, skv=length, d=8, dv=size)
        check(case)
        check_backward(case)
        counts.append(kernels_fetched())
    assert counts[0] == counts[1]
