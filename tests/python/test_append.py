"""treadle.append_kv."""

import random
from typing import Any

import numpy as np
import pytest
import torch
from torch import Tensor

import treadle
from harness import device, rowwise
from harness.memory import is_untouched, placed, poisoned
from harness.reference import Arguments
from harness.rowwise import check_append
from treadle import _tuning

E4M3, E5M2 = rowwise.FLOAT8
BF16 = torch.bfloat16
with_pytorch = pytest.mark.devices("cpu", "cuda")


def integers(values: Any, dtype: torch.dtype = torch.int32) -> Tensor:
    return placed(torch.as_tensor(values, dtype=dtype))


def draw(
    lengths: tuple[int, ...] = (0, 7, 20),
    rows: int | list[int] = 3,
    *,
    heads: tuple[int, int] = (2, 2),
    sizes: tuple[int, int] = (64, 64),
    page: int | None = None,
    pairs: int = 0,
    dtype: torch.dtype = BF16,
    cached: torch.dtype | None = None,
    angles: torch.dtype = torch.float32,
    layout: str = "bshd",
    order: tuple[int, ...] | None = None,
    **others: Any,
) -> Arguments:
    """A list of `rows` makes packed sequences, between two tokens that belong to none."""
    torch.manual_seed(0)
    batch, capacity = len(lengths), 30
    arguments = {"kv_lengths": integers(lengths), "layout": layout}
    outer = [batch, rows]
    if isinstance(rows, list):
        arguments["kv_offsets"], outer = integers(np.cumsum([1, *rows])), [sum(rows) + 2]
    cache_outer = [batch, capacity]
    if page:
        columns = -(-capacity // page)
        cache_outer = [batch * columns + 1, page]
        arguments["page_table"] = integers(torch.randperm(cache_outer[0])[1:].view(batch, columns))

    def arranged(x: Tensor) -> Tensor:
        return x.transpose(1, 2) if layout == "bhsd" and x.dim() == 4 else x

    for name, count, size in zip("kv", heads, sizes, strict=True):
        arguments[name] = arranged(placed(torch.randn(*outer, count, size, dtype=dtype), gaps=True))
        cache = poisoned([*cache_outer, count, size], cached or dtype, order=order, gaps=True)
        arguments[f"{name}_cache"] = arranged(cache)
    if pairs:
        turns = torch.randn(40, pairs, dtype=torch.float64)
        arguments |= {"cos": placed(turns.cos().to(angles)), "sin": placed(turns.sin().to(angles))}
        arguments["q"] = arranged(placed(torch.randn(*outer, 3 * heads[0], sizes[0], dtype=dtype)))
        if isinstance(rows, list):
            arguments["q_offsets"] = arguments["kv_offsets"]
    return arguments | others


@pytest.mark.parametrize("pairs", [0, 32])
@pytest.mark.parametrize("dtype", [*device.DTYPES, *[torch.float32] * (device.NAME != "cpu")])
def test_every_type(dtype: torch.dtype, pairs: int) -> None:
    check_append(draw(dtype=dtype, angles=dtype, pairs=pairs))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (0, 2, 3, 1)], ids=str)
@pytest.mark.parametrize("page", [None, 1, 3, 16, 256])
def test_page_sizes_and_pool_layouts(page: int | None, order: tuple[int, ...]) -> None:
    check_append(draw(rows=9, page=page, order=order))


@pytest.mark.parametrize("k_is_paged", [False, True])
def test_v_has_a_table_of_its_own(k_is_paged: bool) -> None:
    other = draw(page=5)
    table = integers(other["page_table"].flip(0), torch.int64)
    check_append(draw(page=4 if k_is_paged else None, v_cache=other["v_cache"], v_page_table=table))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("size", "pairs"), [(64, 32), (128, 16), (64, 4), (7, 3), (576, 144)])
def test_rotation(size: int, pairs: int, interleaved: bool) -> None:
    check_append(draw(sizes=(size, 32), heads=(2, 1), pairs=pairs, interleaved=interleaved))


@pytest.mark.parametrize("q_positions", [None, [3, 2, 1], [[5, 5, 5], [0, 9, 1], [-4, 39, 99]]])
@pytest.mark.parametrize("positions", [[-1, 30, 2**63 - 1], [[2, 1, 0], [7, 7, 8], [40, -1, 3]]])
def test_positions_may_differ_from_slots_and_are_clamped(positions: Any, q_positions: Any) -> None:
    arguments = draw(pairs=32, positions=integers(positions, torch.int64))
    check_append(arguments | ({"q_positions": integers(q_positions)} if q_positions else {}))


@pytest.mark.parametrize("rows", [[1, 1, 1], [0, 9, 2], [4, 0, 0], [0, 0, 0]], ids=str)
def test_packed_rows(rows: list[int]) -> None:
    check_append(draw(rows=rows, page=4, pairs=32))


@pytest.mark.parametrize("offsets", [[0, 1, 2, 3], [-5, 2, 2, 99]], ids=str)
def test_q_has_offsets_of_its_own_and_they_are_clamped(offsets: list[int]) -> None:
    check_append(draw(rows=[2, 1, 3], pairs=32, q_offsets=integers(offsets)))


@pytest.mark.parametrize("size", [64, 10])
@pytest.mark.parametrize(("cached", "pairs"), [(E4M3, 0), (E4M3, 32), (E5M2, 0)])
def test_an_fp8_cache_is_scaled_and_saturates(cached: torch.dtype, pairs: int, size: int) -> None:
    k_descale = placed(torch.tensor([[0.3, 1e-5], [1, 0.01], [70, 0.002]]))
    descales = {"k_descale": k_descale, "v_descale": placed(torch.tensor([0.05]))}
    check_append(draw(page=4, sizes=(size, size), cached=cached, pairs=min(pairs, size // 2)))
    check_append(draw(sizes=(size, size), cached=cached, pairs=min(pairs, size // 2), **descales))


@pytest.mark.parametrize("page", [None, 5])
def test_rows_outside_the_cache_are_dropped(page: int | None) -> None:
    arguments = draw((-2, 28, 30, 2**30, -(2**31)), rows=4, page=page, pairs=32)
    check_append(arguments)
    check_append(draw(page=page, kv_lengths=integers([2**32, -(2**40), 2**32 + 1], torch.int64)))


def test_rows_of_a_page_outside_the_pool_are_dropped() -> None:
    table = integers([[-1, 1, 2], [2**32, 3, 4], [5, 6, 25]], torch.int64)
    check_append(draw((2, 2, 6), rows=4, page=4, page_table=table))


@pytest.mark.parametrize(("lengths", "rows"), [((), 3), ((4, 5), 0)])
def test_nothing_to_append(lengths: tuple[int, ...], rows: int) -> None:
    arguments = draw(lengths, rows, pairs=32)
    check_append(arguments)
    assert is_untouched(arguments["k_cache"])


@pytest.mark.parametrize("name", ["k", "v", "q", "cos"])
def test_an_address_that_suits_no_vector(name: str) -> None:
    arguments = draw(pairs=32)
    given = arguments[name]
    shifted = poisoned([given.numel() + 1], given.dtype)[1:].view(given.shape).copy_(given)
    check_append(arguments | {name: shifted})


@pytest.mark.parametrize("seed", range(30))
def test_random_calls(seed: int) -> None:
    choose = random.Random(seed)
    lengths = tuple(choose.randint(-2, 32) for _ in range(choose.randint(1, 9)))
    size = choose.choice([16, 24, 50, 128])
    arguments = draw(
        lengths,
        choose.choice([choose.randint(1, 5), [choose.randint(0, 4) for _ in lengths]]),
        heads=(choose.randint(1, 7), choose.randint(1, 3)),
        sizes=(size, choose.choice([8, size])),
        page=choose.choice([None, 1, 7, 16]),
        pairs=choose.choice([0, 8, size // 2]),
        cached=choose.choice([None, E4M3]),
        layout=choose.choice(["bshd", "bhsd"]),
    )
    knobs = {"blocks": choose.choice([1, 3, 1000]), "passes": choose.randint(1, 8)}
    with _tuning.knobs(**({"threads": 3} if device.NAME == "cpu" else knobs)):
        check_append(arguments)


@with_pytorch
def test_offsets_beyond_32_bits() -> None:
    """The memory between the slots is never touched, so on the CPU it is never really allocated."""
    memory = torch.empty(4 * 2**30 + 128, dtype=torch.uint8, device=device.MEMORY).view(E4M3)
    caches = [memory.as_strided((5, 1, 1, 64), (2**30, 64, 64, 1), start) for start in (0, 64)]
    rows = torch.arange(5.0, dtype=BF16, device=device.MEMORY).view(5, 1, 1, 1).expand(5, 1, 1, 64)
    treadle.append_kv(rows, -rows, *caches, integers([0] * 5))
    assert torch.equal(caches[0].to(BF16), rows)
    assert torch.equal(caches[1].to(BF16), -rows)


@with_pytorch
@pytest.mark.parametrize("backend", [None, "aot_eager", *["inductor"] * (device.NAME == "cuda")])
@pytest.mark.timeout(180, method="thread")
def test_the_function_eager_and_compiled(backend: str | None) -> None:
    arguments = draw(page=4, pairs=32, layout="bhsd", interleaved=True)
    arguments |= {name: arguments[name].clone() for name in ("k_cache", "v_cache")}
    wanted, version = rowwise.expected_append(arguments), arguments["v_cache"]._version
    append = treadle.append_kv
    if backend:
        append = torch.compile(append, backend=backend, fullgraph=True)
    lengths, q = append(**arguments)
    assert treadle.last_engine() == rowwise.ENGINE
    assert lengths.tolist() == [3, 10, 23]
    assert arguments["v_cache"]._version > version
    rowwise.assert_appended(wanted, arguments | {"q": q})


@with_pytorch
def test_the_operator_describes_itself_truly() -> None:
    from treadle._append import Arrays
    from treadle.torch import _rowwise

    given = draw(rows=[1, 0, 2], pairs=32, q_offsets=integers([0, 1, 1, 5]))
    arrays = [given[name].nan_to_num() if name in given else None for name in Arrays._fields]
    torch.library.opcheck(_rowwise._append_kv, (*arrays, "bshd", False))


@pytest.mark.devices("cpu")
def test_numpy_arrays_with_k_and_v_in_one_pool() -> None:
    pool, k = np.zeros((2, 4, 2, 1, 8), np.float32), np.ones((2, 1, 1, 8), np.float32)
    lengths = treadle.append_kv(k, 2 * k, pool[:, :, 0], pool[:, :, 1], np.array([3, 1]))
    assert lengths.tolist() == [4, 2]
    assert pool.sum((3, 4)).tolist() == [[[0, 0]] * 3 + [[8, 16]], [[0, 0], [8, 16], *[[0, 0]] * 2]]
    pool.flags.writeable = False
    with pytest.raises(treadle.InvalidArgumentError, match=r"^k_cache is read-only"):
        treadle.append_kv(k, k, pool[:, :, 0], pool[:, :, 1], lengths)


@pytest.mark.devices("cuda")
def test_a_replay_reads_the_lengths_and_pages_afresh() -> None:
    arguments = draw(page=4, pairs=32)
    treadle.append_kv(**arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        lengths, q = treadle.append_kv(**arguments)
    arguments["kv_lengths"].copy_(integers([11, 0, 5]))
    arguments["page_table"].copy_(arguments["page_table"].flip(0))
    wanted = rowwise.expected_append(arguments)
    graph.replay()
    assert lengths.tolist() == [14, 3, 8]
    rowwise.assert_appended(wanted, arguments | {"q": q})


BAD_INPUT = {
    "k has shape .* without kv_offsets": lambda a: {"k": a["k"][0]},
    "kv_offsets has shape": lambda a: {"k": a["k"][0], "kv_offsets": integers([])},
    "v has length 2 but k has 3": lambda a: {"v": a["v"][:, :2]},
    "v has type float16": lambda a: {"v": a["v"].half()},
    "k_cache has shape": lambda a: {"k_cache": a["k_cache"][0]},
    "k_cache has type float32": lambda a: {"k_cache": a["k_cache"].float()},
    "k_cache has head count 1": lambda a: {"k_cache": a["k_cache"][:, :, :1]},
    "v_cache has batch size 2": lambda a: {"v_cache": a["v_cache"][:2]},
    "v_cache has length 9": lambda a: {"v_cache": a["v_cache"][:, :9]},
    "k_cache .* overlaps itself": lambda a: {"k_cache": a["k_cache"][:1].expand(3, -1, -1, -1)},
    "_cache at .* overlaps ._cache": lambda a: {"v_cache": a["k_cache"]},
    "k_cache at .* overlaps v at .* in place": lambda a: {"v": a["k_cache"][:, :3]},
    "kv_lengths has dims": lambda a: {"kv_lengths": integers([1, 2])},
    "kv_lengths is a NoneType": lambda a: {"kv_lengths": None},
    "page_table.* has dims": lambda a: {"page_table": integers([[0]])},
    "k_descale is given but": lambda a: {"k_descale": placed(torch.ones(1))},
    "cos is given without sin": lambda a: {"sin": None},
    "q is given without cos": lambda a: {"cos": None, "sin": None},
    "cos has dims .* 1 to 32 pairs": lambda a: {"cos": a["cos"].repeat(1, 2)},
    "sin has dims": lambda a: {"sin": a["sin"][1:]},
    "positions has dims": lambda a: {"positions": integers([[0]] * 3)},
    "q has head size 32": lambda a: {"q": a["q"][..., :32]},
    "layout is": lambda a: {"layout": "sbhd"},
}


@with_pytorch
@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_is_refused_before_anything_is_written(message: str) -> None:
    arguments = draw(pairs=32)
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        treadle.append_kv(**arguments | BAD_INPUT[message](arguments))
    assert is_untouched(arguments["k_cache"])
    assert is_untouched(arguments["v_cache"])


@with_pytorch
def test_there_is_no_gradient() -> None:
    arguments = draw()
    arguments["v"].requires_grad_()
    with pytest.raises(treadle.UnsupportedError, match=r"follows v.*no_grad"):
        treadle.append_kv(**arguments)
