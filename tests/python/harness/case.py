"""A short description of a call, from which its seeded random inputs are made."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import accumulate
from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from harness.memory import placed
from harness.pages import paginate
from harness.reference import Arguments, sequences, used_positions
from harness.score_functions import score_function


@dataclass(frozen=True, kw_only=True, repr=False)
class Case:
    """Fields named like an option of treadle.attention mean the same."""

    batch: int = 1
    heads: int = 2
    k_heads: int | None = None
    # By default as many as K has.
    v_heads: int | None = None
    # Rows of the tensors: for a packed one, of all its sequences together.
    sq: int = 70
    skv: int = 150
    d: int = 64
    dv: int | None = None
    dtype: torch.dtype = torch.bfloat16
    layout: str = "bshd"
    # The order of the axes in memory, if not that of `layout`.
    storage: str | None = None
    gaps: bool = False
    scale: float | None = None
    causal: bool = False
    diagonal: str = "bottom_right"
    window: tuple[int | None, int | None] = (None, None)
    softcap: float | None = None
    # A name in score_functions.py.
    score_function: str | None = None
    # Any of these four sets the batch size.
    q_lengths: Sequence[int] | None = None
    kv_lengths: Sequence[int] | None = None
    q_offsets: Sequence[int] | None = None
    kv_offsets: Sequence[int] | None = None
    max_q_length: int | None = None
    index_dtype: torch.dtype = torch.int32
    # K and V go to pools with one table. With `v_page_size`, V has a table of its own.
    page_size: int | None = None
    v_page_size: int | None = None
    # Every sequence starts with this many pages of the first.
    shared_pages: int = 0
    kv_starts: Sequence[int] | None = None
    # An FP8 type for K and V, and the axes of their descales: "", "h" or "bh".
    cache_dtype: torch.dtype | None = None
    descales: str | None = None
    batch_invariant: bool = False
    # V is a view of K's first columns.
    v_in_k: bool = False
    qv: bool = False
    # The axes of "bhqk" along which the bias varies.
    bias: str | None = None
    bias_dtype: torch.dtype | None = None
    # The axes of the slopes: "h" or "bh".
    alibi: str | None = None
    sinks: bool = False
    dropout: float = 0
    rng_state: tuple[int, int] = (2**40 + 5, 2**33 + 12)
    # These three concern the backward pass. Only a float bias has a gradient.
    deterministic: bool = False
    lse_gradient: bool = False
    bias_gradient: bool = True
    # The standard deviation of Q, and so of the scores.
    spread: float = 1
    seed: int = 0

    def __repr__(self) -> str:
        changed = (x.name for x in fields(self) if getattr(self, x.name) != x.default)
        return "Case(" + ", ".join(f"{name}={getattr(self, name)!r}" for name in changed) + ")"

    def arguments(self) -> Arguments:
        """Returns the same values on every device, with NaN wherever a kernel must not look."""
        random = torch.Generator().manual_seed(self.seed)
        k_heads, batch = self.k_heads or self.heads, self._batch_size()
        shapes = {
            "q": (self.q_offsets, self.sq, self.heads, self.d),
            "k": (self.kv_offsets, self.skv, k_heads, self.d),
            "v": (self.kv_offsets, self.skv, self.v_heads or k_heads, self.dv or self.d),
        }
        arguments: Arguments = {
            name: getattr(self, name)
            for name in ("layout", "scale", "causal", "diagonal", "window", "softcap")
        }
        for name, (offsets, *shape) in shapes.items():
            axes = self.layout if offsets is None else "shd"
            extents = dict(zip("bshd", (batch, *shape), strict=True))
            values = torch.randn([extents[axis] for axis in axes], generator=random)
            values *= self.spread if name == "q" else 1
            arguments[name] = self._stored(values.to(self.dtype))
        for name in ("q_lengths", "kv_lengths", "q_offsets", "kv_offsets", "kv_starts"):
            if (numbers := getattr(self, name)) is not None:
                arguments[name] = placed(torch.tensor(numbers, dtype=self.index_dtype))
        if self.max_q_length is not None:
            arguments["max_q_length"] = self.max_q_length
        if self.batch_invariant:
            arguments["batch_invariant"] = True
        if self.bias is not None:
            arguments["bias"] = placed(self._bias(self.bias, random), gaps=self.gaps)
        if self.alibi is not None:
            slopes = torch.rand(batch, self.heads, generator=random) ** 3 / 2
            arguments["alibi_slopes"] = placed(slopes if self.alibi == "bh" else slopes[0])
        if self.sinks:
            arguments["sinks"] = placed(3 + 2 * torch.randn(self.heads, generator=random))
        if self.dropout:
            arguments["dropout"] = self.dropout
            arguments["rng_state"] = placed(torch.tensor(self.rng_state))
        if self.score_function is not None:
            scores = (batch, self.heads, self.sq, self.skv)
            arguments |= score_function(self.score_function, scores, random)
        if self.qv:
            values = torch.randn(*arguments["q"].shape[:-1], self.dv or self.d, generator=random)
            arguments["qv"] = self._stored(values.mul(self.spread).to(self.dtype))
        poison_padding(arguments)
        arguments = arguments | self._descales(random) | self._cache(arguments, random)
        if self.v_in_k:
            arguments["v"] = arguments["k"][..., : self.dv or self.d]
        return arguments

    def _stored(self, values: Tensor) -> Tensor:
        axes = self.layout if values.dim() == 4 else "shd"
        order = [axes.index(axis) for axis in self.storage or axes if axis in axes]
        return placed(values, order=order, gaps=self.gaps)

    def _descales(self, random: torch.Generator) -> Arguments:
        if self.descales is None:
            return {}
        descales, k_heads = {}, self.k_heads or self.heads
        for name, heads in (("k_descale", k_heads), ("v_descale", self.v_heads or k_heads)):
            shape = {"": (), "h": (heads,), "bh": (self._batch_size(), heads)}[self.descales]
            descales[name] = placed(0.3 + 1.4 * torch.rand(shape, generator=random), gaps=self.gaps)
        return descales

    def _cache(self, dense: Arguments, random: torch.Generator) -> Arguments:
        """Returns what takes the place of the dense K and V."""
        cache: Arguments = {}
        shuffle, rows_axis = random.get_state(), self.layout.index("s")
        for name, size in (("k", self.page_size), ("v", self.v_page_size or self.page_size)):
            values = dense[name]
            if size is not None:
                is_own = name == "v" and self.v_page_size is not None
                rows, used = values.transpose(1, rows_axis).cpu(), ~unused_rows(dense, "kv").cpu()
                pool, table = paginate(
                    rows, used, size, random if is_own else random.set_state(shuffle)
                )
                table[:, : self.shared_pages] = table[:1, : self.shared_pages].clone()
                table = placed(table.to(self.index_dtype), gaps=self.gaps)
                cache["v_page_table" if is_own else "page_table"] = table
                values = pool.transpose(1, rows_axis)
                if self.kv_lengths is None and self.skv % size:
                    lengths = torch.full((len(table),), self.skv, dtype=self.index_dtype)
                    cache["kv_lengths"] = placed(lengths)
            if size is not None or self.cache_dtype is not None:
                cache[name] = self._stored(values.cpu().to(self.cache_dtype or self.dtype))
        return cache

    def _batch_size(self) -> int:
        if offsets := self.q_offsets or self.kv_offsets:
            return len(offsets) - 1
        return len(self.q_lengths or self.kv_lengths or range(self.batch))

    def _bias(self, axes: str, random: torch.Generator) -> Tensor:
        sq = self.sq if self.max_q_length is None else self.max_q_length
        extents = {"b": self._batch_size(), "h": self.heads, "q": sq, "k": self.skv}
        shape = [extent if axis in axes else 1 for axis, extent in extents.items()]
        kept = torch.rand(shape, generator=random) < 0.8
        if self.bias_dtype == torch.bool:
            return kept
        values = torch.randn(shape, generator=random).masked_fill(~kept, -inf)
        return values.to(self.bias_dtype or self.dtype)


def packed(q_lengths: Sequence[int], kv_lengths: Sequence[int]) -> Case:
    return Case(
        sq=sum(q_lengths),
        skv=sum(kv_lengths),
        q_offsets=[0, *accumulate(q_lengths)],
        kv_offsets=[0, *accumulate(kv_lengths)],
    )


def serving(q_lengths: Sequence[int], kv_lengths: Sequence[int], **others: Any) -> Case:
    """A server's step: packed queries that are the last tokens of their paged sequences."""
    usual = {
        "skv": max(kv_lengths),
        "max_q_length": max(q_lengths),
        "page_size": 16,
        "causal": True,
    }
    return Case(
        sq=sum(q_lengths),
        q_offsets=[0, *accumulate(q_lengths)],
        kv_lengths=kv_lengths,
        **usual | others,
    )


def unused_rows(arguments: Arguments, side: str) -> Tensor:
    """Marks the rows of `side`, "q" or "kv", outside every sequence: (B, S), or (T) if packed."""
    tensor, where = arguments[side[0]], sequences(arguments, side)
    rows = (
        tensor.shape[arguments["layout"].index("s")] if where.rows is None else where.rows.shape[1]
    )
    used = used_positions(where.lengths, rows)
    if side == "kv" and "kv_starts" in arguments:
        used &= ~used_positions(arguments["kv_starts"], rows)
    if where.rows is None:
        return ~used
    unused = torch.ones(len(tensor), dtype=torch.bool, device=tensor.device)
    unused[where.rows[used]] = False
    return unused


def poison_padding(arguments: Arguments) -> None:
    """Writes NaN to what lies outside every sequence, in Q, K, V and a bias with all its axes."""
    queries, keys = sequences(arguments, "q"), sequences(arguments, "kv")
    for name, side in (("q", "q"), ("qv", "q"), ("k", "kv"), ("v", "kv")):
        if (tensor := arguments.get(name)) is None:
            continue
        rows = tensor if tensor.dim() == 3 else tensor.transpose(1, arguments["layout"].index("s"))
        rows.masked_fill_(unused_rows(arguments, side)[..., None, None], nan)

    bias = arguments.get("bias")
    if bias is not None and bias.is_floating_point() and min(bias.shape) > 1:
        bias.masked_fill_(~used_positions(queries.lengths, bias.shape[2])[:, None, :, None], nan)
        bias.masked_fill_(~used_positions(keys.lengths, bias.shape[3])[:, None, None, :], nan)
