"""Hopper's kernels cut tiles into parts where that fills the GPU."""

from dataclasses import replace
from itertools import accumulate
from random import Random

import pytest
import torch

import treadle
from harness import device, emulator
from harness.backward import check_backward
from harness.case import Case
from harness.check import assert_matches, check, kernels_fetched
from harness.cudnn import new_graph
from harness.memory import poisoned
from treadle import _tuning

pytestmark = pytest.mark.hopper

DENSE = Case(batch=2, heads=4, k_heads=2, sq=150, skv=530, causal=True)
PACKED = replace(
    DENSE,
    sq=400,
    skv=900,
    q_offsets=(3, 3, 290, 300, 380),
    kv_offsets=(0, 9, 600, 600, 890),
    kv_lengths=(9, 580, 0, 280),
)
SQUARE = Case(heads=1, sq=650, skv=650, causal=True)
FEATURES = {"softcap": 3.0, "dropout": 0.3, "bias": "hqk", "alibi": "h", "sinks": True}


def cut(parts, *prefixes, tiles=4096, **others):
    """Cuts the last `tiles`, however short."""
    knobs = {"parts": parts, "cut_tiles": tiles, "least_steps": 1}
    names = {prefix + name: value for prefix in prefixes or [""] for name, value in knobs.items()}
    return _tuning.knobs(**names, **others)


@pytest.mark.parametrize(
    "case",
    device.sample(
        [
            DENSE,
            SQUARE,
            PACKED,
            replace(DENSE, d=128, dtype=torch.float16, window=(300, None), gaps=True),
            replace(DENSE, d=256, causal=False),
            replace(DENSE, d=72, dv=40, v_heads=1),
            replace(DENSE, **FEATURES),
            replace(DENSE, q_lengths=(150, 70), sinks=True),
            replace(DENSE, kv_lengths=(530, 300), page_size=16, window=(333, None)),
            replace(DENSE, kv_starts=(3, 77), cache_dtype=torch.float8_e4m3fn, descales="bh"),
            replace(DENSE, q_lengths=(150, 1), kv_lengths=(400, 530), page_size=1),
        ],
        emulator=[DENSE, SQUARE, PACKED],
    ),
    ids=repr,
)
def test_parts_give_the_result(case):
    with cut(1):
        whole, _ = check(case)
    with cut(3):
        assert not torch.equal(check(case)[0], whole), "nothing was cut"
    with cut(9, tiles=3):
        check(case)


def test_a_cluster_shares_its_parts():
    with cut(2, tiles=3, multicast=1, cluster=2, kv_stages=2):
        check(replace(DENSE, sq=333))


@pytest.mark.devices("cuda")
def test_a_row_under_the_lowest_bias_weighs_its_parts_alike():
    arguments = replace(DENSE, causal=False, bias="qk", bias_dtype=torch.float32).arguments()
    arguments["bias"][..., 5, :] = torch.finfo(torch.float32).min
    arguments["bias"][..., 6, :400] = -torch.inf
    with cut(4):
        check(arguments)


@pytest.mark.parametrize(
    "case",
    device.sample(
        [
            replace(DENSE, sq=400),
            SQUARE,
            PACKED,
            replace(SQUARE, d=128, dtype=torch.float16, window=(300, None), gaps=True),
            replace(DENSE, d=256, causal=False),
            replace(DENSE, sq=400, d=72, dv=40, q_lengths=(400, 300), kv_lengths=(200, 530)),
            replace(DENSE, sq=400, **FEATURES),
            replace(DENSE, sq=400, deterministic=True, bias="hqk"),
        ],
        emulator=[replace(DENSE, batch=1, sq=300)],
    ),
    ids=repr,
)
def test_parts_give_the_gradients(case):
    heads = case.heads // (case.k_heads or case.heads)
    with cut(1, "dq_", "dk_", unit_heads=heads):
        whole = check_backward(case)
    with cut(3, "dq_", "dk_", unit_heads=heads):
        parted = check_backward(case)
    assert not any(torch.equal(whole[x], parted[x]) for x in "qk")
    if case.d <= 128 and case.bias is None:
        with cut(5, "dk_", tiles=3, unit_heads=heads, single_pass=1):
            check_backward(case)


@pytest.mark.parametrize("seed", range(2 if device.NAME == "emulator" else 24))
def test_the_planners_own_cuts_of_long_rows_or_columns(seed):
    random = Random(seed)
    few, many = random.randrange(17, 130), random.randrange(1500, 2500)
    group = random.choice([1, 2, 3])
    case = Case(heads=group, k_heads=1, sq=few, skv=many, causal=seed % 4 == 0, seed=seed)
    if seed % 2:
        case = replace(case, sq=many, skv=few)
    check(case)
    check_backward(case)


@pytest.mark.devices("cuda")
def test_a_length_that_is_cut_compiles_nothing(monkeypatch):
    monkeypatch.delenv("TREADLE_TEST_LOAD_LATE")
    whole = Case(heads=1, sq=41, skv=41, d=8, dv=24, deterministic=True)
    check(whole)
    check_backward(whole)
    before = kernels_fetched()
    for case in (replace(whole, skv=20000), replace(whole, sq=20000)):
        check(case)
        check_backward(case)
    assert kernels_fetched() == before


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("short_ones", [3, 33])
def test_the_order_of_like_sequences_changes_no_bit(short_ones):
    ends = tuple(accumulate([0, *[2] * short_ones, 400]))
    keys = tuple(range(0, 2000 * len(ends), 2000))
    case = Case(heads=1, sq=ends[-1], skv=keys[-1], q_offsets=ends, kv_offsets=keys)
    arguments = case.arguments()
    first, _ = check(arguments)
    # The same sequences, but for their place in the table.
    moved = arguments | {
        "q": arguments["q"].roll(400, 0),
        "q_offsets": torch.tensor([0, *(400 + x for x in ends[:-1])]).to(arguments["q_offsets"]),
        **{name: arguments[name].roll(2000, 0) for name in "kv"},
    }
    assert torch.equal(check(moved)[0], first.roll(400, 0))


def long_cache_graph(**options):
    arguments = Case(heads=1, sq=40, skv=3000, layout="bhsd", dtype=torch.float16).arguments()
    graph = new_graph(**options)
    pack = {graph.tensor(x.shape, x.stride()): x for x in map(arguments.get, "qkv")}
    out, _ = graph.sdpa(*pack, generate_stats=False, attn_scale=64**-0.5)
    result = poisoned(arguments["q"].shape, torch.float16)
    out.set_output(True).set_dim(result.shape).set_stride(result.stride())
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([])

    def run(workspace):
        result.fill_(torch.nan)
        with emulator.Registry() as registry:
            tensors = pack | {out: result}
            if device.NAME == "emulator":
                tensors = {name: emulator.DeviceArray(x, registry) for name, x in tensors.items()}
                if workspace is not None:
                    workspace = emulator.DeviceArray(workspace, registry)
            graph.execute(tensors, workspace)
        assert_matches(arguments, result)

    return graph, run


def test_a_plan_that_cuts_also_runs_with_the_least_workspace():
    graph, run = long_cache_graph()
    graph.build_plans()
    assert "cuts 1 of 1 tiles along their keys" in graph.explain()
    workspace = poisoned([graph.get_workspace_size()], torch.uint8)
    run(workspace)
    run(None)
    with pytest.raises(treadle.InvalidArgumentError, match="this plan needs"):
        run(workspace[:-1])


@pytest.mark.parametrize("overrides_shapes", [False, True])
def test_a_graph_that_must_spare_memory_keeps_its_engine(overrides_shapes):
    graph, run = long_cache_graph(is_override_shape_enabled=overrides_shapes)
    if not overrides_shapes:
        graph.deselect_workspace_greater_than(0)
    graph.build_plans()
    assert graph.get_workspace_size() == 0
    assert "engine sm90" in graph.explain()
    run(None)
