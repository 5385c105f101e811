"""With batch_invariant, a sequence's bits follow from that sequence alone."""

from collections.abc import Sequence
from dataclasses import replace

import pytest
import torch
from torch import Tensor

from harness import device
from harness.case import Case, serving
from harness.check import check, run
from harness.draw import FLOAT8
from harness.reference import Arguments
from treadle import _tuning

KEYS, NEIGHBOURS = device.sample([5000, 63], emulator=[1500, 5], cpu=[5000, 9])


def planted(alone: Arguments, batch: Case, index: int) -> Arguments:
    """Returns the arguments of `batch`, with the only sequence of `alone` at `index`."""
    arguments = batch.arguments()
    start, (q,) = batch.q_offsets[index], alone["q"]
    arguments["q"][start : start + len(q)] = q
    for name in "kv":
        (rows,), cache = alone[name].view(torch.uint8), arguments[name].view(torch.uint8)
        positions = torch.arange(len(rows), device=rows.device)
        positions += batch.kv_starts[index] if batch.kv_starts else 0
        if size := batch.page_size:
            cache[arguments["page_table"][index, positions // size], positions % size] = rows
        else:
            cache[index, positions] = rows
    return arguments | {x: alone[x] for x in ("sinks", "k_descale", "v_descale") if x in alone}


def assert_same_bits(actual: Sequence[Tensor], wanted: Sequence[Tensor], label: object) -> None:
    assert torch.equal(actual[0], wanted[0]), f"out differs in {label}"
    assert torch.equal(actual[1], wanted[1]), f"lse differs in {label}"


@pytest.mark.parametrize("queries", device.sample([1, 3, 4, 5, 16, 300], emulator=[1, 40]))
@pytest.mark.parametrize(
    "features",
    device.sample(
        [
            {},
            {"d": 128, "window": (KEYS // 2, 0), "sinks": True},
            {"cache_dtype": FLOAT8[0], "descales": "h"},
        ],
        emulator=[{}],
    ),
    ids=str,
)
def test_neighbours_capacity_and_pages_change_nothing(queries: int, features: dict) -> None:
    features = features | {"heads": 4, "k_heads": 1, "causal": True, "batch_invariant": True}
    alone = Case(sq=queries, skv=KEYS, **features).arguments()
    out, lse = check(alone)

    short = [(1, 1 + 9 * i) for i in range(NEIGHBOURS)]
    for before, after, others in [
        ([], [], {"skv": 2 * KEYS, "page_size": None}),
        ([], [], {"page_size": 3, "max_q_length": 400}),
        (short[:2], short[2:], {}),
        ([(150, 200)], [(2, KEYS)], {"page_size": 256, "skv": 2 * KEYS}),
        ([(1, 30)], [], {"kv_starts": (0, 37)}),
    ]:
        padding = others.get("kv_starts", [0])[-1]
        lengths = zip(*before, (queries, KEYS + padding), *after, strict=True)
        batch = serving(*lengths, seed=1, **features, **others)
        outs, lses = run(planted(alone, batch, len(before)))
        rows = slice(*batch.q_offsets[len(before) : len(before) + 2])
        assert_same_bits((outs[rows], lses[:, rows]), (out[0], lse[0]), batch)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("queries", [1, 5, 100])
def test_the_number_of_threads_changes_nothing(queries: int, dtype: torch.dtype) -> None:
    case = serving([queries, 1, queries], [4000, 513, 100], heads=8, k_heads=2, dtype=dtype)
    arguments = replace(case, window=(2900, 0), sinks=True, batch_invariant=True).arguments()
    with _tuning.knobs(threads=1):
        wanted = check(arguments)
    for threads in (2, 7, 32):
        with _tuning.knobs(threads=threads):
            assert_same_bits(run(arguments), wanted, threads)
