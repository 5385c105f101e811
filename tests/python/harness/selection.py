"""Float64 references for scores of keys and selected attention, and calls with poisoned results."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, inf

import treadle
from harness import device, emulator, memory
from treadle import _core
from treadle._selection import ARRAY_COUNT, Request


@contextlib.contextmanager
def arrays_on_device(values: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    if device.NAME != "emulator":
        yield tuple(values)
        return
    with emulator.on_device({str(i): value for i, value in enumerate(values)}) as arrays:
        yield tuple(arrays.values())


def call(function: Callable[..., Any], *arguments: Any, **options: Any) -> list[Tensor]:
    """Returns the results, which the function allocates, on the CPU."""
    with arrays_on_device([*arguments, *options.values()]) as given:
        results = function(
            *given[: len(arguments)], **dict(zip(options, given[len(arguments) :], strict=True))
        )
        results = results if isinstance(results, (tuple, list)) else [results]
        return [x.cpu() if isinstance(x, Tensor) else emulator.to_host(x) for x in results]


def run(request: Request, wanted: Sequence[Tensor], types: Sequence[torch.dtype]) -> list[Tensor]:
    """Writes results of the wanted shapes into poison, and checks the engine and the guards."""
    gaps = not request.top_k
    results = [memory.poisoned(x.shape, t, gaps=gaps) for x, t in zip(wanted, types, strict=True)]
    placed = [memory.placed(x, gaps=True) if isinstance(x, Tensor) else x for x in request]
    with arrays_on_device([*placed, *results]) as arrays:
        _core.selection(arrays[: len(request)], arrays[len(request) :])
    assert treadle.last_engine() == device.ENGINE
    assert all(map(memory.guards_are_intact, results))
    return [result.cpu() for result in results]


def integers(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def on_grid(generator: torch.Generator, *shape: int, dtype: torch.dtype) -> Tensor:
    """Values whose products and sums are exact, so that no ReLU hangs on a rounding."""
    return (torch.randint(-6, 7, shape, generator=generator) / 4).to(dtype)


def widened(request: Request) -> Request:
    def widen(x: Any) -> Any:
        return x.detach().cpu().double() if x is not None and x.is_floating_point() else x

    return Request(*map(widen, request[:ARRAY_COUNT]), *request[ARRAY_COUNT:])


def _sequences(request: Request) -> Iterator[tuple[Any, Any, Tensor, Tensor]]:
    """Yields each sequence's indices into q and k, each query's reach in keys, and its mask."""
    if request.q_offsets is None:
        places = [((b, slice(None)), (b, slice(None))) for b in range(len(request.q))]
    else:
        bounds = (itertools.pairwise(x.tolist()) for x in (request.q_offsets, request.kv_offsets))
        places = [((slice(*a),), (slice(*b),)) for a, b in zip(*bounds, strict=True)]
    for n, (rows, keys) in enumerate(places):
        count = len(request.k[keys])
        if request.kv_lengths is not None:
            count = max(min(count, int(request.kv_lengths[n])), 0)
        if request.max_kv_length is not None:
            count = min(count, request.max_kv_length)
        first = keys[-1].start or 0
        position = 0 if request.q_positions is None else int(request.q_positions[n])
        reach = (torch.arange(len(request.q[rows])) + position + 1) // request.ratio
        reach = reach if request.causal else torch.full_like(reach, 2**30)
        yield (
            rows,
            (*keys[:-1], slice(first, first + count)),
            reach,
            torch.arange(count) < reach[:, None],
        )


def _grouped(request: Request) -> Request:
    """Gives the arrays the dim of K's heads, if they lack it."""
    if request.k.ndim == request.q.ndim:
        return request
    names = {"k": -2, "v": -2, "indices": -2, "k_descale": -1}
    given = {name: x for name in names if (x := getattr(request, name)) is not None}
    return request._replace(**{name: x.unsqueeze(names[name]) for name, x in given.items()})


def scores(request: Request) -> tuple[Tensor, Tensor]:
    """Returns the scores of a request in float64, and how many compete in a top-k."""
    r = _grouped(request)
    groups, hidden = r.k.shape[-2], -inf if r.lse is None else 0.0
    columns = r.k.shape[-3] if r.max_kv_length is None else r.max_kv_length
    width = -(-columns // r.block)
    result = r.q.new_full((*r.q.shape[:-2], groups, width * r.block + 1), hidden)
    competing = torch.zeros(result.shape[:-1], dtype=torch.int64)
    for rows, keys, reach, visible in _sequences(r):
        q, k = r.q[rows], r.k[keys]
        q = q if r.q_descale is None else q * r.q_descale[rows][..., None]
        k = k if r.k_descale is None else k * r.k_descale[keys][..., None]
        products = torch.einsum("ighd,jgd->ighj", q.unflatten(1, (groups, -1)), k)
        factors = (r.weights if r.lse is None else r.lse)[rows].unflatten(1, (groups, -1))[
            ..., None
        ]
        if r.lse is None:
            terms = (r.scale or 1) * factors * products.relu()
        else:
            terms = ((r.scale or q.shape[-1] ** -0.5) * products - factors).exp()
            terms = terms.masked_fill(factors.isinf(), 0)
        result[(*rows, ..., slice(len(k)))] = terms.sum(2).masked_fill(~visible[:, None], hidden)
        competing[rows] = (reach // r.block - r.reserved_last).clamp(0, -(-len(k) // r.block))[
            :, None
        ]
    if r.indices is None:
        result = result[..., :-1].unflatten(-1, (width, r.block)).sum(-1)
    else:
        is_outside = (r.indices < 0) | (r.indices >= columns)
        result = result.gather(-1, r.indices.long().masked_fill(is_outside, columns))
    if request.k.ndim < request.q.ndim:
        return result.squeeze(-2), competing.squeeze(-1)
    return result, competing


def masked_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: Any) -> Any:
    """Takes one sequence and a mask (Sq, G or 1, Skv). Returns the output and the LSE."""
    logits = torch.einsum("ighd,jgd->ighj", q.unflatten(1, (k.shape[1], -1)), k)
    logits = (logits * (scale or q.shape[-1] ** -0.5)).masked_fill(~visible[:, :, None], -inf)
    is_empty = ~visible.any(-1)[:, :, None, None]
    logits = logits.masked_fill(is_empty, 0)
    weights = logits.softmax(-1).masked_fill(is_empty, 0)
    lse = logits.logsumexp(-1).masked_fill(is_empty[..., 0], -inf)
    out = torch.einsum("ighj,jgd->ighd", weights, v)
    return out.flatten(1, 2), lse.flatten(1, 2)


def attention(request: Request) -> tuple[Tensor, Tensor]:
    r = _grouped(request)
    out = r.q.new_zeros(*r.q.shape[:-1], r.v.shape[-1])
    lse = r.q.new_full(r.q.shape[:-1], -inf)
    for rows, keys, _, visible in _sequences(r):
        owners = torch.arange(visible.shape[1]) // r.block
        is_listed = (r.indices[rows][..., None] == owners).any(-2)
        out[rows], lse[rows] = masked_attention(
            r.q[rows], r.k[keys], r.v[keys], is_listed & visible[:, None], r.scale
        )
    return out, lse


def top_k(values: Tensor, k: int, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The values and their indices, as `treadle.top_k` orders them."""
    count = values.shape[-1]
    if lengths is not None:
        values = values.masked_fill(torch.arange(count) >= lengths[..., None], -inf)
    padded = torch.nn.functional.pad(values, (0, k), value=-inf)
    best = padded.sort(dim=-1, descending=True, stable=True)
    order = best.indices[..., :k].masked_fill(best.values[..., :k] == -inf, count).sort().values
    return padded.gather(-1, order), order.masked_fill(order == count, -1).int()


def assert_near(found: Tensor, wanted: Tensor, rounded_to: torch.dtype, name: str = "") -> None:
    """Allows for storing, and for a rounding to `rounded_to` of terms as large as the largest."""
    finite = wanted.detach()[wanted.isfinite()]
    largest = float(finite.abs().max()) if finite.numel() else 0
    # Sums of hundreds of terms in the type itself lose a few more bits.
    unit = torch.finfo(rounded_to).eps * (0.5 if rounded_to.itemsize == 2 else 16)
    torch.testing.assert_close(
        found.detach().cpu().double(),
        wanted.detach(),
        rtol=torch.finfo(found.dtype).eps / 2,
        atol=unit * largest,
        msg=lambda text: f"{name}: {text}",
    )
