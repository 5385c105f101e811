"""A sequence that is spread over ranks."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from treadle._errors import InvalidArgumentError
from treadle.distributed._arguments import describe, eager, require_tensors, wide_zeros
from treadle.distributed._layout import spread
from treadle.distributed._peers import Facts, peers_of
from treadle.distributed._rows import Rows, constant, resized

_Kept = TypeVar("_Kept")


class Shards:
    """How the tokens of a sequence, or of a packed batch, are spread over a group's ranks.

    Every rank makes one from the same arguments, which sends nothing. All get the same number of
    tokens, to within one, and hold theirs in order. Share it among a model's layers, since it keeps
    the plans of their transfers.

    Args:
        lengths: The tokens of the whole sequence, or of each document of a packed batch.
        group: A process group. By default all ranks.
        balanced: Even out the work of causal attention, by giving each rank an early and a late
            part of every long document. Otherwise each gets one stretch, which suits windows.
    """

    __module__ = "treadle.distributed"

    def __init__(
        self, lengths: int | Sequence[int], group: Any = None, *, balanced: bool = True
    ) -> None:
        self._lengths = _checked_lengths(lengths)
        self._balanced = bool(balanced)
        self._peers = peers_of(group)
        self._layout = spread(self._lengths, self._peers.size, self._balanced)
        self._pieces = self._layout.held[self._peers.rank]
        self._count = self._layout.counts[self._peers.rank]
        self._plans: dict[Hashable, Any] = {}

    def __repr__(self) -> str:
        return (
            f"<Shards of {sum(self._lengths)} tokens in {len(self._lengths)} documents, "
            f"balanced={self._balanced}, layout {self._layout.digest}>"
        )

    @eager
    def shard(self, whole: Tensor, dim: int = 1) -> Tensor:
        """Return this rank's tokens of a tensor that has all along `dim`. It may be a view."""
        require_tensors({"whole": whole}, {})
        dim = _checked_dim("whole", whole, dim, sum(self._lengths), "all the tokens")
        return self._tokens(self._peers.rank).take(whole, dim)

    @eager
    def gather(self, part: Tensor, dim: int = 1) -> Tensor:
        """Return all the ranks' tokens in order. Their gradients at it are added up."""

        def check() -> Facts:
            require_tensors({"part": part}, {})
            return self._facts({"part": part}, dim)

        self._peers.agree("gather", part, check)
        return _Gather.apply(part, self, dim % part.dim())

    def positions(self, device: Any = None) -> Tensor:
        """Return the place of each of this rank's tokens within its document, as int64."""
        shifts = [x.start - self._layout.chains[x.document][0].start - x.row for x in self._pieces]
        counts = constant([x.length for x in self._pieces], device)
        shifted = constant(shifts, device).repeat_interleave(counts, output_size=self._count)
        return shifted + torch.arange(self._count, device=shifted.device)

    def _kept(self, key: Hashable, make: Callable[[], _Kept]) -> _Kept:
        if key not in self._plans:
            self._plans[key] = make()
        kept: _Kept = self._plans[key]
        return kept

    def _tokens(self, rank: int) -> Rows:
        return self._kept(("tokens", rank), lambda: Rows(x.tokens for x in self._layout.held[rank]))

    def _offsets(self, batch: int, device: Any) -> Tensor:
        """Return the bounds of this rank's pieces, with the rows of a batch end to end."""
        starts = (row * self._count + x.row for row in range(batch) for x in self._pieces)
        return self._kept(
            ("offsets", batch, device), lambda: constant([*starts, batch * self._count], device)
        )

    def _facts(self, tensors: Mapping[str, Any], dim: int = 1, rows_per_token: int = 1) -> Facts:
        """Check that the tensors have this rank's tokens along `dim`, and describe them."""
        facts: dict[str, object] = {"shards": self}
        for name, x in tensors.items():
            count, meaning = self._count * rows_per_token, f"the tokens of rank {self._peers.rank}"
            own_dim = None if x is None else _checked_dim(name, x, dim, count, meaning)
            facts[name] = describe(x, own_dim)
        return facts


def require_shards(shards: Any) -> None:
    if not isinstance(shards, Shards):
        raise InvalidArgumentError(
            f"shards is a {type(shards).__name__}, but must be a treadle.distributed.Shards"
        )


def _checked_lengths(lengths: Any) -> list[int]:
    given = lengths.tolist() if hasattr(lengths, "tolist") else lengths
    try:
        found = [operator.index(x) for x in (given if isinstance(given, Sequence) else [given])]
        if min(found, default=0) >= 0:
            return found
    except TypeError:
        pass
    raise InvalidArgumentError(
        f"lengths is {lengths!r}, but must be a number of tokens, or a list with one for each "
        "document"
    )


def _checked_dim(name: str, tensor: Tensor, dim: int, size: int, meaning: str) -> int:
    if not -tensor.dim() <= dim < tensor.dim() or tensor.shape[dim] != size:
        raise InvalidArgumentError(
            f"{name} has shape {tuple(tensor.shape)}, but its dim {dim} must be {size}, for "
            f"{meaning}"
        )
    return int(dim % tensor.dim())


class _Gather(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, part: Tensor, shards: Shards, dim: int) -> Tensor:
        peers, counts = shards._peers, shards._layout.counts
        ctx.shards, ctx.dim, ctx.call = shards, dim, peers.calls
        with peers.transferring():
            part = part.contiguous()
            shapes = [(rank, resized(part, count, dim)) for rank, count in enumerate(counts)]
            parts = peers.exchange([(rank, part) for rank, _ in shapes], shapes, part).wait()
        whole = part.new_empty(resized(part, sum(counts), dim))
        for rank, values in enumerate(parts):
            shards._tokens(rank).put(whole, values, dim)
        return whole

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, grad: Tensor) -> Any:
        shards, peers = ctx.shards, ctx.shards._peers
        ranks, shape = range(peers.size), resized(grad, shards._count, ctx.dim)
        with peers.differentiating("gather", ctx.call, grad):
            sends = [(x, shards._tokens(x).take(grad, ctx.dim)) for x in ranks]
            parts = peers.exchange(sends, [(rank, shape) for rank in ranks], grad).wait()
        total = wide_zeros(parts[0])
        for part in parts:
            total += part
        return total.to(grad.dtype), None, None
