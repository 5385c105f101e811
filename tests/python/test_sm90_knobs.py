"""Every schedule of the Hopper kernel gives the right result, whichever one is the default."""

from dataclasses import replace

import pytest
import torch

import treadle
from harness import device
from harness.backward import check_backward
from harness.case import Case
from harness.check import check
from harness.cudnn import Session, random
from treadle import _tuning

pytestmark = pytest.mark.hopper

DENSE = [
    Case(batch=2, heads=4, k_heads=2, sq=333, skv=401, causal=True),
    Case(heads=3, sq=700, skv=650, window=(150, 30)),
    Case(batch=3, sq=130, skv=20),
]


@pytest.mark.parametrize(
    "knobs",
    [
        {"consumers": 2, "key_block": 176, "width_step": 48, "kv_stages": 2},
        {"consumers": 2, "key_block": 128, "q_in_registers": 1, "q_stages": 1},
        {"consumers": 3, "key_block": 64, "q_stages": 1, "staged_output": 0},
        {"multicast": 1, "cluster": 2, "kv_stages": 2},
        {"multicast": 1, "cluster": 1, "kv_stages": 2, "pack_shift": 0},
    ],
    ids=str,
)
def test_knobs_do_not_change_the_result(knobs):
    with _tuning.knobs(**knobs):
        for case in DENSE:
            check(case)


PACKED = Case(
    heads=4,
    k_heads=2,
    sq=500,
    skv=520,
    causal=True,
    q_offsets=(3, 3, 290, 300, 480),
    kv_offsets=(0, 9, 300, 300, 515),
    kv_lengths=(9, 280, 0, 200),
)


@pytest.mark.parametrize(
    "sizes",
    device.sample(
        [(8, 8), (32, 64), (40, 40), (64, 64), (72, 72), (96, 96), (104, 40), (128, 128)],
        emulator=[(104, 40)],
    ),
    ids=str,
)
def test_a_single_backward_pass_gives_the_same_gradients(sizes):
    with _tuning.knobs(single_pass=1):
        for case in [
            *DENSE,
            PACKED,
            Case(sq=200, skv=300, q_lengths=(0, 130), kv_lengths=(7, 150)),
        ]:
            check_backward(replace(case, d=sizes[0], dv=sizes[1]))


DROPOUT = {"d": 128, "dropout": 0.2, "dtype": torch.float16}
BIAS = {"d": 72, "bias": "hqk", "alibi": "h", "sinks": True}


@pytest.mark.parametrize(
    "options",
    device.sample(
        [
            BIAS,
            {"dropout": 0.2},
            DROPOUT,
            {"dropout": 0.3, "bias": "bqk", "bias_gradient": False},
            {"alibi": "bh"},
            {"score_function": "alibi"},
            {"d": 128, "score_function": "straight_through"},
            {"bias": "bhqk", "bias_gradient": False},
            {"d": 128, "bias": "qk", "bias_dtype": torch.float32},
            {"d": 40, "bias": "bqk", "bias_dtype": torch.bool},
        ],
        emulator=[BIAS, DROPOUT],
    ),
    ids=str,
)
def test_a_single_backward_pass_takes_score_options(options):
    padded = Case(heads=4, k_heads=2, sq=200, skv=300, q_lengths=(77, 200), kv_lengths=(7, 151))
    cases = [replace(case, **options) for case in (DENSE[0], DENSE[2], padded)]
    if "bias" in options:
        cases += [replace(cases[-1], bias=axes, window=(90, 21)) for axes in ("bk", "hq")]
    with _tuning.knobs(single_pass=1):
        for case in cases:
            check_backward(case)


@pytest.mark.parametrize(
    "knobs",
    [
        {"unit_heads": 1},
        {"unit_heads": 2},
        {"unit_heads": 1, "single_pass": 1},
        {"split_roles": 1, "dq_consumers": 3, "dq_block": 48, "dq_held_in_registers": 0},
    ],
    ids=str,
)
def test_knobs_do_not_change_the_gradients(knobs):
    with _tuning.knobs(**knobs):
        check_backward(DENSE[0])
        check_backward(PACKED)


def test_split_roles_hand_over_every_feature():
    features = {"softcap": 3.0, "dropout": 0.3, "bias": "hqk", "alibi": "h", "sinks": True}
    with _tuning.knobs(split_roles=1):
        check_backward(replace(DENSE[0], **features))


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        ({"stages": 2}, "no knob named stages"),
        ({"key_block": 100}, "key_block is 100"),
        ({"key_block": 256, "kv_stages": 8}, "shared memory"),
        ({"consumers": 3, "key_block": 192, "kv_stages": 2}, "registers"),
    ],
)
def test_impossible_knobs_are_refused(knobs, message):
    with _tuning.knobs(**knobs), pytest.raises(treadle.InvalidArgumentError, match=message):
        check(Case())


def backward_graph(queries, **options):
    session = Session(**options)
    q, out, grad = (random(1, 1, queries, 128, seed=seed) for seed in range(3))
    k, v = (random(1, 1, 600, 128, seed=seed) for seed in (3, 4))
    stats = (q.float() @ k.float().mT / 16).logsumexp(-1, keepdim=True)
    inputs = map(session.input, (q, k, v, out, grad, stats))
    return session, session.graph.sdpa_backward(*inputs, attn_scale=1 / 16)


def test_few_queries_sum_their_gradient_only_in_the_spare_workspace():
    sizes, results = [], []
    for is_thrifty in (False, True):
        session, gradients = backward_graph(60, is_override_shape_enabled=is_thrifty)
        results.append(session.run(*gradients))
        sizes.append(session.graph.get_workspace_size())
    assert sizes[0] > 60 * 128 * 4 > sizes[1]
    for one_pass, two_passes in zip(*results, strict=True):
        torch.testing.assert_close(one_pass, two_passes, atol=1e-3, rtol=2e-3)


@pytest.mark.parametrize(
    "mask", [{}, {"causal": True}, {"window": (40, 9), "diagonal": "top_left"}], ids=repr
)
def test_a_single_pass_with_dropout_skips_only_what_is_hidden(mask):
    lengths = {"q_lengths": (300, 33, 160, 0), "kv_lengths": (145, 290, 16, 7)}
    with _tuning.knobs(single_pass=1):
        check_backward(Case(heads=2, k_heads=1, sq=300, skv=290, dropout=0.3, **lengths, **mask))
