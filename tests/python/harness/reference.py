"""Attention in float64, and how far from it a correct kernel may land.

Query rows are i and key columns j. With d the key on the diagonal of row i:

    S = softcap * tanh(scale * q_i.k_j / softcap) + bias - slope * |j - d|
    S = -inf unless the bias keeps it, j < kv_length and d - left <= j <= d + right
    LSE = log(exp(sink) + sum_j exp(S)),  P = exp(S - LSE),  O = (M * P) V

With qv, the product q_i.k_j has qv_i.v_j added. A score function takes the place of the soft cap.
M is 0 where dropout drops a weight, and otherwise 1 / (1 - dropout).
A row that sees no key has O = 0 and LSE = sink. Rows past q_length have O = 0 and LSE = -inf.
A KV cache is first turned into the plain K and V that it stands for.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Any

import torch
from torch import Tensor

from harness import dropout, score_functions

# Keyword arguments of treadle.attention, q, k and v among them.
Arguments = dict[str, Any]
CACHE_OPTIONS = ("page_table", "v_page_table", "kv_starts", "k_descale", "v_descale")


@dataclass(frozen=True)
class Expected:
    out: Tensor
    out_bound: Tensor
    lse: Tensor
    lse_bound: Tensor


@dataclass(frozen=True)
class Sequences:
    """Where the batch lies in the query or the key tensors."""

    lengths: Tensor
    # (B, longest): the packed row at each position. None for a dense tensor.
    rows: Tensor | None


@dataclass(frozen=True)
class Dense:
    """A call in float64, as (B, Hq, S, ...) with zeros for padding."""

    queries: Sequences
    q: Tensor
    # These two keep their own heads. `k` and `v` repeat them for each query head, which is slow.
    grouped_k: Tensor
    grouped_v: Tensor
    bias: Tensor | None
    sink: Tensor
    scores: Tensor
    # The most that each score may be off.
    errors: Tensor
    dropout_factors: Tensor

    @cached_property
    def k(self) -> Tensor:
        return with_heads(self.grouped_k, self.q.shape[1])

    @cached_property
    def v(self) -> Tensor:
        return with_heads(self.grouped_v, self.q.shape[1])

    def dropped(self, weights: Tensor) -> Tensor:
        """Returns M * `weights`."""
        return weights * self.dropout_factors if self.dropout_factors.dim() else weights


@torch.enable_grad()
def with_heads(tensor: Tensor, heads: int) -> Tensor:
    return tensor.repeat_interleave(heads // tensor.shape[1], 1)


def grouped_product(left: Tensor, right: Tensor) -> Tensor:
    """Returns `left @ right`, where neighbouring heads of `left` may share one of `right`."""
    (batch, heads, rows, depth), groups = left.shape, right.shape[1]
    product = left.reshape(batch, groups, heads // groups * rows, depth) @ right
    return product.view(batch, heads, rows, right.shape[-1])


def page_table(arguments: Arguments, name: str) -> Tensor | None:
    """Returns the table of "q", "k" or "v", if it has one."""
    if name == "v" and arguments.get("v_page_table") is not None:
        return arguments["v_page_table"]
    return None if name == "q" else arguments.get("page_table")


def axis_size(arguments: Arguments, name: str, axis: str) -> int:
    tensor = arguments[name]
    axes = "shd" if tensor.dim() == 3 else arguments.get("layout", "bshd")
    return tensor.shape[axes.index(axis)]


def extent(arguments: Arguments, name: str) -> int:
    """Returns the most rows that a sequence can have in "q", "k" or "v"."""
    if name == "q" and arguments.get("max_q_length") is not None:
        return arguments["max_q_length"]
    rows, table = axis_size(arguments, name, "s"), page_table(arguments, name)
    if table is None:
        return rows
    rows *= table.shape[1] if len(arguments[name]) else 0
    bias = arguments.get("bias")
    return rows if bias is None or bias.shape[-1] == 1 else min(rows, bias.shape[-1])


def has_cache(arguments: Arguments) -> bool:
    given = any(arguments.get(name) is not None for name in CACHE_OPTIONS)
    return given or arguments["k"].itemsize == 1


def sequences(arguments: Arguments, side: str) -> Sequences:
    """Clamps the lengths and offsets of `side`, "q" or "kv", to the tensor."""
    tensor = arguments[side[0]]
    lengths, offsets = arguments.get(f"{side}_lengths"), arguments.get(f"{side}_offsets")
    if offsets is None:
        rows = extent(arguments, side[0])
        if lengths is None:
            lengths = torch.full((len(tensor),), rows, device=tensor.device)
        return Sequences(lengths.long().clamp(0, rows), None)
    starts = offsets.long().clamp(0, len(tensor))
    lengths = starts.diff() if lengths is None else lengths.long()
    lengths = lengths.clamp(min=0).minimum(len(tensor) - starts[:-1])
    if side == "q":
        lengths = lengths.clamp(max=extent(arguments, "q"))
    positions = torch.arange(int(lengths.max()), device=tensor.device)
    return Sequences(lengths, starts[:-1, None] + positions)


def used_positions(lengths: Tensor, extent: int) -> Tensor:
    return torch.arange(extent, device=lengths.device) < lengths[:, None]


def unpack(arguments: Arguments, name: str, where: Sequences) -> Tensor:
    """Returns a tensor as float64 (B, Hq, S, D) with zeros for padding."""
    tensor: Tensor = arguments[name]
    if where.rows is not None:
        tensor = tensor[where.rows.clamp(max=len(tensor) - 1)].transpose(1, 2)
    elif arguments.get("layout", "bshd") == "bshd":
        tensor = tensor.transpose(1, 2)
    used = used_positions(where.lengths, tensor.shape[2])
    tensor = tensor.to(torch.float64, memory_format=torch.contiguous_format, copy=True)
    return tensor if used.all() else tensor.masked_fill_(~used[:, None, :, None], 0)


def cache_rows(arguments: Arguments, name: str) -> Tensor:
    """Returns "k" or "v" as float64 (B, H, S, D), through its page table and descale."""
    tensor, table = arguments[name].double(), page_table(arguments, name)
    if table is None:
        rows = unpack(arguments | {name: tensor}, name, sequences(arguments, "kv"))
    else:
        pool = tensor.transpose(1, 2) if arguments.get("layout") == "bhsd" else tensor
        table = table.long().clamp(0, len(pool) - 1)[:, : table.shape[1] if len(pool) else 0]
        rows = pool[table].flatten(1, 2).transpose(1, 2)[:, :, : extent(arguments, name)]
    descale = arguments.get(f"{name}_descale")
    return rows if descale is None else rows * descale.double()[..., None, None]


def without_cache(arguments: Arguments) -> Arguments:
    """Returns the same call with K and V dense, in float64 and starting at key 0."""
    if not has_cache(arguments):
        return arguments
    k, v = cache_rows(arguments, "k"), cache_rows(arguments, "v")
    rows = min(k.shape[2], v.shape[2])
    if page_table(arguments, "k") is None:
        ends = sequences(arguments, "kv").lengths
    elif (ends := arguments.get("kv_lengths")) is None:
        ends = torch.full((len(k),), rows, device=k.device)
    ends, starts = ends.long().clamp(0, rows), arguments.get("kv_starts")
    starts = torch.zeros_like(ends) if starts is None else starts.long().clamp(min=0).minimum(ends)
    kept = (starts[:, None] + torch.arange(rows, device=k.device)).clamp(max=rows - 1)
    sequence = torch.arange(len(k), device=k.device)[:, None]
    k, v = (x.transpose(1, 2)[sequence, kept].transpose(1, 2) for x in (k, v))
    if arguments.get("layout", "bshd") == "bshd":
        k, v = k.transpose(1, 2), v.transpose(1, 2)
    plain = {name: x for name, x in arguments.items() if name not in CACHE_OPTIONS}
    return plain | {"k": k, "v": v, "kv_lengths": ends - starts, "kv_offsets": None}


def unpack_lse(lse: Tensor, where: Sequences) -> Tensor:
    """Returns LSE or its gradient as float64 (B, Hq, S, 1) with zeros for padding."""
    rows = lse.T if where.rows is not None else lse
    return unpack({"lse": rows[..., None], "layout": "bhsd"}, "lse", where)


def softmax_lse(scores: Tensor, sink: Tensor) -> tuple[Tensor, Tensor]:
    logits = torch.cat([scores, sink.expand(*scores.shape[:-1], 1)], -1)
    peak, place = logits.max(-1, keepdim=True)
    void = peak.isinf()
    has_void = bool(void.any())
    p = (logits.masked_fill(void, 0) if has_void else logits).softmax(-1)
    # The largest weight is exp(peak - LSE).
    lse = torch.where(void, peak.detach(), peak - p.gather(-1, place).log())
    return (p.masked_fill(void, 0) if has_void else p)[..., :-1].contiguous(), lse


def accumulator_roundoff(dtype: torch.dtype) -> float:
    # Doubled for float64, where the reference errs as much as the kernel.
    return 2.0**-52 if dtype == torch.float64 else 2.0**-24


def smallest_step(dtype: torch.dtype) -> float:
    """Returns the least positive number. Subnormals other than float16's may be flushed to 0."""
    element = torch.finfo(dtype)
    return element.smallest_normal * (element.eps if dtype == torch.float16 else 1)


def scale_of(arguments: Arguments) -> float:
    scale = arguments.get("scale")
    return float(arguments["q"].shape[-1] ** -0.5 if scale is None else scale)


def scores_and_errors(
    arguments: Arguments, lengths: tuple[Tensor, Tensor], dtype: torch.dtype, tanh_error: float
) -> tuple[Tensor, Tensor]:
    """Returns S, and the most that each score may be off when computed in the accumulator type.

    Q, K and the bias are dense.
    """
    q, k = arguments["q"], arguments["k"]
    (_, heads, sq, size), skv = q.shape, k.shape[2]
    roundoff = accumulator_roundoff(dtype)
    i, j = torch.arange(sq, device=q.device)[:, None], torch.arange(skv, device=q.device)
    nq, nkv = (x.view(-1, 1, 1, 1) for x in lengths)
    ahead = j - (i if arguments.get("diagonal") == "top_left" else i + nkv - nq)
    visible = (i < nq) & (j < nkv)

    scale = scale_of(arguments)
    scores = grouped_product(q, k.mT) * scale
    errors = grouped_product(q.detach().abs(), k.detach().abs().mT)
    errors *= abs(scale) * (size + 8) * roundoff
    if (softcap := arguments.get("softcap")) is not None:
        scores = softcap * torch.tanh(scores / softcap)
        errors += 8 * roundoff * softcap + tanh_error * scores.abs()
    if arguments.get("score_mod") is not None:
        scores, errors = score_functions.modified(arguments, scores, errors, roundoff, tanh_error)
    if (bias := arguments.get("bias")) is not None:
        if bias.dtype == torch.bool:
            visible = visible & bias
        else:
            scores += bias.double()
            errors += 8 * roundoff * bias.double().abs()
    if (slopes := arguments.get("alibi_slopes")) is not None:
        penalty = slopes.double().reshape(-1, heads, 1, 1) * ahead.abs()
        scores -= penalty
        errors += 8 * roundoff * penalty.abs()

    left, right = arguments.get("window", (None, None))
    if left is not None:
        visible = visible & (ahead >= -left)
    if right is not None:
        visible = visible & (ahead <= right)
    if arguments.get("causal"):
        visible = visible & (ahead <= 0)
    return scores.where(visible, -inf), errors


def densify(arguments: Arguments, dtype: torch.dtype, tanh_error: float) -> Dense:
    """Everything up to the softmax, for a kernel whose element type is `dtype`."""
    queries, keys = sequences(arguments, "q"), sequences(arguments, "kv")
    q, k, v = unpack(arguments, "q", queries), *(unpack(arguments, x, keys) for x in "kv")
    _, heads, sq, _ = q.shape
    if arguments.get("qv") is not None:
        if k.shape[1] != v.shape[1]:
            k, v = with_heads(k, heads), with_heads(v, heads)
        q, k = torch.cat([q, unpack(arguments, "qv", queries)], -1), torch.cat([k, v], -1)
    if (bias := arguments.get("bias")) is not None:
        bias = bias[(None,) * (4 - bias.dim())][..., :sq, : k.shape[2]]
    scores, errors = scores_and_errors(
        arguments | {"q": q, "k": k, "bias": bias},
        (queries.lengths, keys.lengths),
        dtype,
        tanh_error,
    )

    used, sinks = used_positions(queries.lengths, sq), arguments.get("sinks")
    sinks = q.new_full((heads,), -inf) if sinks is None else sinks.double()
    sink = torch.where(used[:, None, :, None], sinks[:, None, None], -inf)
    factors = q.new_ones(())
    if probability := arguments.get("dropout"):
        kept = dropout.kept(probability, arguments["rng_state"], scores.shape)
        factors = kept.double() / (1 - probability)
    return Dense(queries, q, k, v, bias, sink, scores, errors.detach(), factors)


def bounded(dense: Dense, dtype: torch.dtype) -> Expected:
    """Carries the scores' errors through the softmax, and adds those of rounding P and O."""
    roundoff, element = accumulator_roundoff(dtype), torch.finfo(dtype)
    p, lse = softmax_lse(dense.scores, dense.sink)
    v, weights = dense.grouped_v, dense.dropped(p)
    out, v_size = grouped_product(weights, v), v.abs()

    # Subtracting the row's maximum, the exponential, and a sum over the keys in blocks.
    per_row = roundoff * (8 * lse.abs().nan_to_num(posinf=0) + 32 + v.shape[2] / 8)
    errors = dense.errors.where(p != 0, 0).expm1_()
    lse_bound = (p * errors).sum(-1, keepdim=True) + per_row
    from_scores = grouped_product(weights * (errors + (lse_bound + per_row)), v_size)

    # The roundings of P are independent, so by Hoeffding's inequality their sum stays within six
    # times their norm. In a long row that is far below the worst case.
    spread = 6 * grouped_product(weights.square(), v.square()).sqrt()
    from_rounding = element.eps / 2 * grouped_product(weights, v_size).minimum(spread)
    # Weights far below the row's largest are subnormal in float16.
    smallest = smallest_step(dtype)
    from_underflow = grouped_product(dense.dropped(p.clamp(max=smallest / 2)), v_size)

    before_store = from_scores + from_rounding + from_underflow
    out_bound = before_store + element.eps / 2 * (out.abs() + before_store) + smallest
    # A row with no weight is exactly 0.
    out_bound = out_bound.masked_fill(weights.sum(-1, keepdim=True) == 0, 0)
    return Expected(out, out_bound, lse[..., 0], lse_bound[..., 0])


def exact(dense: Dense, dtype: torch.dtype) -> Expected:
    """Spares a caller who needs only the values the work of their bounds."""
    p, lse = softmax_lse(dense.scores, dense.sink)
    out, lse = grouped_product(dense.dropped(p), dense.grouped_v), lse[..., 0]
    return Expected(out, torch.zeros_like(out), lse, torch.zeros_like(lse))


def expected(
    arguments: Arguments,
    *,
    tanh_error: float = 0,
    bound: Callable[[Dense, torch.dtype], Expected] = bounded,
) -> Expected:
    """Returns what treadle.attention(**arguments) owes, in the shapes it returns.

    `tanh_error` is the relative error of the soft cap's tanh, beyond rounding.
    """
    call = densify(without_cache(arguments), arguments["q"].dtype, tanh_error)
    dense = bound(call, arguments["q"].dtype)
    queries, (_, heads, sq, _) = call.queries, call.q.shape
    used = used_positions(queries.lengths, sq)

    if (rows := queries.rows) is not None:

        def pack(tensor: Tensor, unused: float) -> Tensor:
            packed = tensor.new_full((len(arguments["q"]), heads, *tensor.shape[3:]), unused)
            packed[rows[used]] = tensor.transpose(1, 2)[used]
            return packed

        lse, lse_bound = pack(dense.lse, -inf).T, pack(dense.lse_bound, 0).T
        return Expected(pack(dense.out, 0), pack(dense.out_bound, 0), lse, lse_bound)
    if arguments.get("layout", "bshd") == "bhsd":
        return dense
    out, out_bound = dense.out.transpose(1, 2), dense.out_bound.transpose(1, 2)
    return Expected(out, out_bound, dense.lse, dense.lse_bound)
