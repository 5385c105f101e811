"""Runs append and merge on the device under test, into poison, and has their float64 references."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import treadle
from harness import device, emulator
from harness.check import describe_mismatch
from harness.memory import guards_are_intact, poisoned
from harness.reference import Arguments
from treadle import _append, _core

ENGINE = "cpu" if device.NAME == "cpu" else "cuda"
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


@contextlib.contextmanager
def _on_device() -> Iterator[Callable[[Any], Any]]:
    """Yields a function that makes a tensor an array of the device under test."""
    with emulator.Registry() as registry:
        emulated = device.NAME == "emulator"
        yield lambda x: emulator.DeviceArray(x, registry) if emulated and x is not None else x
    assert treadle.last_engine() == ENGINE


def _assert_close(name: str, actual: Tensor, wanted: Tensor, bound: Tensor) -> None:
    """NaN is wanted where nothing may be written."""
    actual = actual.cpu().double()
    both_nan = actual.isnan() & wanted.isnan()
    report = describe_mismatch(name, *(x.masked_fill(both_nan, 0) for x in (actual, wanted, bound)))
    assert not report, report


def _rounding(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Half the spacing of `dtype` at each value."""
    info = torch.finfo(dtype)
    return values.abs().clamp(min=info.tiny).log2().floor().exp2() * info.eps / 2


def _arithmetic(dtype: torch.dtype) -> float:
    return 2.0**-50 if dtype == torch.float64 else 2.0**-21


def _on_host(arguments: Arguments) -> Arguments:
    """Copies the tensors, with floats in float64 and rows before heads."""

    def copy(x: Tensor) -> Tensor:
        x = x.cpu().double().clone() if x.is_floating_point() else x.cpu().clone()
        return x.transpose(1, 2) if x.dim() == 4 and arguments.get("layout") == "bhsd" else x

    given = {name: x for name, x in arguments.items() if x is not None}
    return {name: copy(x) if isinstance(x, Tensor) else x for name, x in given.items()}


def _row_indices(rows: Tensor, offsets: Tensor | None) -> list[list[Any]]:
    """Where each row of each sequence lies in `rows`."""
    if offsets is None:
        return [[(b, i) for i in range(rows.shape[1])] for b in range(len(rows))]
    ends = offsets.clamp(0, len(rows)).tolist()
    return [list(range(ends[b], ends[b + 1])) for b in range(len(ends) - 1)]


def _rotated(row: Tensor, given: Arguments, positions: Tensor, b: int, i: int) -> Tensor:
    """Rotates (heads, size) as complex numbers."""
    cos, sin = given["cos"], given["sin"]
    position = int(positions[b]) + i if positions.dim() == 1 else int(positions[b, i])
    turn = torch.complex(cos, sin)[min(max(position, 0), len(cos) - 1)]
    n = len(turn)
    x, y = slice(0, n), slice(n, 2 * n)
    if given.get("interleaved"):
        x, y = slice(0, 2 * n, 2), slice(1, 2 * n, 2)
    turned, row = torch.complex(row[:, x], row[:, y]) * turn, row.clone()
    row[:, x], row[:, y] = turned.real, turned.imag
    return row


def expected_append(arguments: Arguments) -> dict[str, tuple[Tensor, Tensor]]:
    """Returns the caches, and q if there is one, each with a bound on its error."""
    given = _on_host(arguments)
    lengths, slack = given["kv_lengths"], _arithmetic(arguments["k"].dtype)
    positions = given.get("positions", lengths)
    tables = {"k": given.get("page_table"), "v": given.get("v_page_table", given.get("page_table"))}
    capacity = min(
        given[f"{name}_cache"].shape[1] * (1 if table is None else table.shape[1])
        for name, table in tables.items()
    )
    wanted = {}
    for name, table in tables.items():
        cache, dtype = given[f"{name}_cache"], arguments[f"{name}_cache"].dtype
        bound = torch.zeros_like(cache)
        descale = given.get(f"{name}_descale", torch.ones(1)).expand(len(lengths), cache.shape[2])
        rotates = name == "k" and "cos" in given
        for b, indices in enumerate(_row_indices(given[name], given.get("kv_offsets"))):
            for i, index in enumerate(indices):
                if not 0 <= (place := int(lengths[b]) + i) < capacity:
                    continue
                column, slot = divmod(place, cache.shape[1])
                if not 0 <= (page := b if table is None else int(table[b, column])) < len(cache):
                    continue
                row = given[name][index] / descale[b, :, None]
                error = slack * row.abs().amax(-1, keepdim=True)
                row = _rotated(row, given, positions, b, i) if rotates else row
                cache[page, slot] = row = row.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
                if rotates or dtype in FLOAT8:
                    bound[page, slot] = _rounding(row, dtype) + error
        wanted[f"{name}_cache"] = cache, bound
    if "q" in given:
        q, positions = torch.full_like(given["q"], torch.nan), given.get("q_positions", positions)
        for b, indices in enumerate(_row_indices(q, given.get("q_offsets"))):
            for i, index in enumerate(indices):
                q[index] = _rotated(given["q"][index], given, positions, b, i)
        error = slack * given["q"].abs().amax(-1, keepdim=True)
        wanted["q"] = q, _rounding(q, arguments["q"].dtype) + error
    return wanted


def assert_appended(wanted: dict[str, tuple[Tensor, Tensor]], actual: Arguments) -> None:
    written = _on_host(actual)
    for name, (values, bound) in wanted.items():
        _assert_close(name, written[name], values, bound)


def check_append(arguments: Arguments) -> None:
    """Takes the arguments of `treadle.append_kv`, with the caches in poison."""
    wanted, before = expected_append(arguments), arguments["kv_lengths"].tolist()
    lengths = poisoned([len(before)], arguments["kv_lengths"].dtype)
    q = poisoned(arguments["q"].shape, arguments["q"].dtype) if "q" in arguments else None
    with _on_device() as wrap:
        arrays = tuple(wrap(arguments.get(name)) for name in _append.Arrays._fields)
        scalars = arguments.get("layout", "bshd"), arguments.get("interleaved", False)
        _core.append_kv(arrays, *scalars, wrap(lengths), wrap(q), None)

    actual = arguments | {"q": q}
    assert_appended(wanted, actual)
    assert all(guards_are_intact(x) for x in (lengths, *(actual[name] for name in wanted)))
    given = _on_host(arguments)
    counts = map(len, _row_indices(given["k"], given.get("kv_offsets")))
    assert lengths.tolist() == [old + new for old, new in zip(before, counts, strict=True)]
    assert given["kv_lengths"].tolist() == before


def check_merge(outputs: list[Tensor], lses: list[Tensor], layout: str = "bshd") -> None:
    out, lse = poisoned(outputs[0].shape, outputs[0].dtype), poisoned(lses[0].shape, lses[0].dtype)
    with _on_device() as wrap:
        parts = tuple(map(wrap, outputs)), tuple(map(wrap, lses))
        _core.merge_attention(*parts, layout, wrap(out), wrap(lse), None)
    assert guards_are_intact(out)
    assert guards_are_intact(lse)

    logs = torch.stack(lses).cpu().double()
    logs = logs.masked_fill(logs.isinf(), -torch.inf)
    wanted_lse, slack = logs.logsumexp(0), 8 * _arithmetic(out.dtype)
    _assert_close("lse", lse, wanted_lse, slack * (1 + wanted_lse.abs().nan_to_num(posinf=0)))
    if layout == "bshd" or out.dim() == 3:
        logs = logs.transpose(-1, -2)
    values = torch.stack([x.cpu().double() for x in outputs])
    terms = (logs.softmax(0)[..., None] * values).masked_fill(logs.isinf()[..., None], 0)
    wanted = terms.sum(0)
    _assert_close("out", out, wanted, _rounding(wanted, out.dtype) + slack * terms.abs().sum(0))
