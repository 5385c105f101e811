"""HSTU attention, in both passes."""

from dataclasses import replace
from random import Random

import pytest
import torch

import treadle
from harness import device
from harness.backward import poisoned_gradients
from harness.case import Case, packed, serving
from harness.device import sample
from harness.hstu import arriving_gradient, check_hstu, check_hstu_backward, hstu_arguments
from harness.masks import Mask, interval_mask
from harness.memory import guards_are_intact, placed
from treadle import MaskPlan
from treadle._tuning import knobs

# The emulator compiles each kernel, so it keeps to this head size.
BASE = replace(packed((1, 129, 0, 300), (1, 129, 0, 300)), d=128, spread=2)
LAST_QUERIES = replace(packed((5, 70, 130), (200, 70, 64)), d=128, spread=2)


def check_both(case: Case, mask: Mask | None = None) -> None:
    check_hstu(case, mask)
    check_hstu_backward(case, mask)


@pytest.mark.parametrize(
    "case",
    [
        BASE,
        replace(BASE, causal=True, gaps=True, sq=440, skv=450),
        replace(BASE, window=(40, 7), scale=-0.3),
        replace(LAST_QUERIES, causal=True, heads=4, k_heads=2),
        replace(LAST_QUERIES, spread=300),
    ],
    ids=repr,
)
def test_bands(case: Case) -> None:
    check_both(case)


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize(
    "case",
    [
        *(replace(BASE, d=d, causal=True) for d in (32, 64, 256)),
        *(replace(BASE, dtype=dtype) for dtype in device.DTYPES[2:]),
        Case(batch=2, sq=200, skv=1100, d=192, dv=128, layout="bhsd", dtype=torch.float16),
        Case(q_lengths=(70, 0, 3), kv_lengths=(20, 150, 0)),
    ],
    ids=repr,
)
def test_sizes_and_types(case: Case) -> None:
    check_both(case)


@pytest.mark.devices("emulator", "cuda")
@pytest.mark.parametrize("d", sample([32, 64, 128], emulator=[128]))
def test_the_single_backward_pass(d: int) -> None:
    with knobs(single_pass=1):
        check_hstu_backward(replace(BASE, d=d, causal=True))


@pytest.mark.devices("cpu", "cuda")
def test_intervals() -> None:
    check_both(LAST_QUERIES, interval_mask(LAST_QUERIES, 5))


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("group", [1, 7])
def test_contexts_and_targets(group: int) -> None:
    case = replace(packed((200, 30, 0, 90), (200, 150, 4, 90)), d=128)
    contexts, targets = torch.tensor([70, 130, 0, 0]), torch.tensor([50, 10, 2, 90])
    q_offsets, kv_offsets = torch.tensor(case.q_offsets), torch.tensor(case.kv_offsets)
    keys, j = kv_offsets.diff()[:, None, None], torch.arange(200)
    own = j[:, None] + keys - q_offsets.diff()[:, None, None]
    history = keys - targets[:, None, None]
    in_group = (j - history) // group == (own - history) // group
    visible = (j <= own) & ((j < history) | in_group)
    visible |= (own < contexts[:, None, None]) & (j < history)
    plan = MaskPlan.from_targets(
        *map(placed, (q_offsets, kv_offsets)),
        case.sq,
        case.skv,
        contexts=placed(contexts),
        targets=placed(targets),
        target_group=group,
    )
    check_both(case, Mask(plan, visible[:, None]))


@pytest.mark.parametrize("d", sample([32, 128, 256], emulator=[128]))
def test_one_query(d: int) -> None:
    case = replace(packed((1, 1, 0, 1, 1), (3000, 1, 9, 0, 260)), d=d, max_q_length=1, causal=True)
    check_hstu(case)
    assert treadle.last_engine() == device.DECODE_ENGINE
    check_hstu(replace(case, window=(100, 0)))


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("queries", [(1, 1, 1), (1, 150, 40)])
def test_pages(queries: tuple[int, ...]) -> None:
    check_hstu(serving(queries, (300, 150, 77), d=128, page_size=128))


@pytest.mark.parametrize("seed", sample(range(30), cpu=range(8), emulator=range(2)))
def test_random_batches(seed: int) -> None:
    random = Random(seed)
    keys = [random.randrange(350) for _ in range(random.randrange(1, 5))]
    case = packed([random.choice([n, random.randrange(n + 20)]) + 17 for n in keys], keys)
    window = (random.choice([None, 0, 33, 200]), random.choice([None, 0, 0, 50]))
    check_both(replace(case, d=128, heads=random.randrange(1, 4), window=window, seed=seed))


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("d", [32, 128])
def test_results_are_whole_for_a_kernel_queued_right_behind(d: int) -> None:
    case = replace(BASE, d=d, causal=True, gaps=True, deterministic=True)
    wanted = torch.cat([check_hstu(case), *check_hstu_backward(case).values()])
    arguments = hstu_arguments(case)
    grad_out, buffers = arriving_gradient(arguments), poisoned_gradients(arguments, case)
    results = []
    for _ in range(200):
        for buffer in buffers.values():
            buffer.fill_(torch.nan)
        out = treadle.hstu_attention(**arguments).clone()
        treadle.hstu_attention_backward(
            **arguments | buffers, grad_out=grad_out, deterministic=True
        )
        results.append(torch.cat([out, *buffers.values()]))
    assert (torch.stack(results) == wanted).all()
    assert all(map(guards_are_intact, buffers.values()))
