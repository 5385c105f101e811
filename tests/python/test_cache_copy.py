"""Hopper's prefill first copies the keys that many queries read, if TMA cannot read the cache."""

from dataclasses import replace
from random import Random

import pytest
import torch

from harness import device, emulator
from harness.case import Case, serving
from harness.check import assert_matches, check, kernels_fetched, run
from harness.cudnn import new_graph
from harness.draw import FLOAT8
from harness.memory import placed, poisoned
from treadle import _tuning

pytestmark = pytest.mark.hopper

ROWS = Case(heads=8, k_heads=2, sq=40, skv=700, kv_lengths=(700, 0, 333), causal=True, page_size=3)
NARROW = replace(ROWS, page_size=16, cache_dtype=FLOAT8[0], descales="bh")


def check_copied(case: Case, rows: int | None = None, **knobs: int) -> None:
    """A copy changes no bit, wherever it runs out of room."""
    arguments = case.arguments()
    room = {} if rows is None else {"copy_rows": rows}
    is_counted = device.NAME == "emulator"
    start = is_counted and emulator.counter("tma_bytes")
    with _tuning.knobs(**{"copy_readers": 1} | room | knobs):
        copied = check(arguments)
    between = is_counted and emulator.counter("tma_bytes")
    with _tuning.knobs(**knobs | {"copy_rows": 0}):
        torch.testing.assert_close(copied, run(arguments), rtol=0, atol=0)
    if is_counted:
        assert between - start > emulator.counter("tma_bytes") - between, "no copy was read"


@pytest.mark.parametrize(
    "case",
    device.sample(
        [
            *(replace(ROWS, d=size) for size in (8, 64, 72, 128, 256)),
            *(replace(NARROW, d=size) for size in (16, 64, 128, 256)),
            replace(NARROW, d=80, dv=48, v_heads=1, page_size=None, gaps=True),
            replace(NARROW, d=192, dv=128, dtype=torch.float16, cache_dtype=FLOAT8[1]),
            replace(ROWS, page_size=None, v_page_size=5, storage="bhsd"),
            replace(ROWS, page_size=1, index_dtype=torch.int64, batch_invariant=True),
            replace(ROWS, bias="bhqk", window=(201, 0), softcap=4.0, dropout=0.1),
            replace(NARROW, page_size=1, alibi="h", dropout=0.5),
            *(replace(case, window=(150, 0)) for case in (ROWS, NARROW)),
            replace(NARROW, page_size=None, kv_lengths=None, kv_offsets=(3, 600, 690)),
        ],
        emulator=[replace(NARROW, sq=20, window=(150, 0))],
    ),
    ids=repr,
)
def test_a_copy_gives_the_same_bits(case: Case) -> None:
    for rows in device.sample([None, 416], emulator=[416]):
        check_copied(case, rows)


@pytest.mark.parametrize("seed", device.sample(range(12), emulator=[0]))
def test_random_batches_copy_some_of_their_sequences(seed: int) -> None:
    random = Random(seed)
    q_lengths = [130, *(random.choice([0, 1, 20, 50, 140]) for _ in range(4))]
    kv_lengths = [count + random.randrange(300) for count in q_lengths]
    case = serving(q_lengths, kv_lengths, heads=8, k_heads=2, page_size=3, seed=seed)
    case = replace(case, kv_starts=[random.randrange(9) for _ in q_lengths])
    check_copied(case, 32 * random.randint(8, 30), copy_readers=40, parts=random.randint(1, 3))


def test_more_sequences_than_a_block_has_threads() -> None:
    lengths = [0] * 300
    lengths[2], lengths[255], lengths[256], lengths[299] = 33, 70, 20, 45
    check_copied(serving([min(count, 17) for count in lengths], lengths, heads=1, page_size=3))


@pytest.mark.devices("cuda")
def test_a_length_that_is_copied_compiles_nothing(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delenv("TREADLE_TEST_LOAD_LATE")
    short = replace(ROWS, d=24, dv=8)
    check(short)
    before = kernels_fetched()
    check(replace(short, sq=2100, skv=3000, kv_lengths=(3000, 70)))
    assert kernels_fetched() == before


def paged_graph(batch: int, queries: int, pool: int, width: int):
    """Pages of one row, for 16 query heads on one of K and V."""
    graph = new_graph()

    def declare(dims, **others):
        return graph.tensor(dims, torch.empty(dims, device="meta").stride(), **others)

    q, k, v = map(declare, [(batch, 16, queries, 64), (pool, 1, 1, 64), (pool, 1, 1, 64)])
    table, q_lengths, kv_lengths = (
        declare((batch, 1, count, 1), data_type=torch.int32) for count in (width, 1, 1)
    )
    out, _ = graph.sdpa(
        q, k, v, generate_stats=False, attn_scale=64**-0.5, use_padding_mask=True,
        seq_len_q=q_lengths, seq_len_kv=kv_lengths,
        paged_attention_k_table=table, paged_attention_v_table=table,
    )  # fmt: skip
    out.set_output(True).set_dim(q.get_dim()).set_stride(q.get_stride())
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([])
    return graph, (q, k, v, table, q_lengths, kv_lengths, out)


def test_the_copy_is_bounded_by_the_pool_and_by_a_limit() -> None:
    for pool, most_bytes in [(5000, 2 << 20), (1 << 24, 257 << 20)]:
        whole, thrifty = (paged_graph(64, 600, pool, width=1 << 20)[0] for _ in range(2))
        whole.build_plans()
        thrifty.deselect_workspace_greater_than(whole.get_workspace_size() - 1).build_plans()
        assert "first copies" in whole.explain()
        assert (
            most_bytes / 2 < whole.get_workspace_size() - thrifty.get_workspace_size() < most_bytes
        )


def test_a_plan_that_copies_also_runs_with_less_workspace() -> None:
    case = Case(heads=16, k_heads=1, sq=300, skv=90, kv_lengths=(90,), page_size=1, layout="bhsd")
    arguments = replace(case, dtype=torch.float16).arguments()
    table, result = arguments["page_table"], poisoned(arguments["q"].shape, torch.float16)
    indices = table, placed(torch.tensor([300]).int()), arguments["kv_lengths"]
    tensors = [*map(arguments.get, "qkv"), *(x.view(1, 1, -1, 1) for x in indices), result]
    sizes = []
    for most_bytes, lacking in [(1 << 30, 0), (1 << 10, 0), (1 << 30, 5000)]:
        graph, declared = paged_graph(1, 300, len(arguments["k"]), table.shape[1])
        graph.deselect_workspace_greater_than(most_bytes)
        graph.build_plans()
        sizes.append(graph.get_workspace_size())
        given = [*tensors, poisoned([sizes[-1] - lacking], torch.uint8)]
        result.fill_(torch.nan)
        with emulator.Registry() as registry:
            if device.NAME == "emulator":
                given = [emulator.DeviceArray(x, registry) for x in given]
            graph.execute(dict(zip(declared, given[:-1], strict=True)), given[-1])
        assert_matches(arguments, result)
    assert sizes[0] > 90 * 256 > sizes[1]
