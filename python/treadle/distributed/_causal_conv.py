"""Causal conv1d over a sequence that is spread over ranks."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import treadle
from treadle._causal_conv import Activation
from treadle._errors import InvalidArgumentError
from treadle.distributed._arguments import describe, eager, require_tensors
from treadle.distributed._layout import Layout, Piece
from treadle.distributed._peers import Facts
from treadle.distributed._shards import Shards, require_shards


@eager
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    shards: Shards,
    activation: Activation = None,
) -> Tensor:
    """Compute `treadle.causal_conv1d` within each document of `shards`, for this rank's tokens.

    Only the W - 1 tokens before each cut travel. The gradients of `weight` and `bias` are this
    rank's parts of sums. It raises as `attention` does.

    Args:
        x: (B, D, this rank's tokens).
        weight: (D, W).
        bias: (D,).
        shards: How the tokens are spread.
        activation: As for `treadle.causal_conv1d`.
    """
    require_shards(shards)

    def check() -> Facts:
        require_tensors({"x": x, "weight": weight}, {"bias": bias})
        if x.dim() != 3:
            raise InvalidArgumentError(
                f"x has shape {tuple(x.shape)}, but must be (batch, channels, tokens)"
            )
        facts = {**shards._facts({"x": x}, 2), "weight": describe(weight), "bias": describe(bias)}
        with torch.no_grad():
            treadle.causal_conv1d(x[..., :0], weight, bias, activation=activation)
        return {**facts, "activation": activation}

    shards._peers.agree("causal_conv1d", x, check)
    x, states = _Histories.apply(x, shards, weight.shape[1] - 1)
    if len(shards._pieces) <= 1:
        return treadle.causal_conv1d(x, weight, bias, activation=activation, initial_state=states)
    batch, channels, tokens = x.shape
    out = treadle.causal_conv1d(
        x.mT.reshape(1, batch * tokens, channels).mT if batch != 1 else x,
        weight,
        bias,
        activation=activation,
        offsets=shards._offsets(batch, x.device),
        initial_state=states,
    )
    return out.mT.reshape(batch, tokens, channels).mT


class _Message(NamedTuple):
    """Rows of one rank that are columns of the history of a piece on another."""

    source: int
    rows: slice
    target: Piece
    columns: slice


def _messages(layout: Layout, width: int) -> Iterator[_Message]:
    for chain in layout.chains:
        for number, target in enumerate(chain):
            first = target.start - width
            # Pieces can be shorter than the history.
            for source in chain[max(number - width, 0) : number]:
                if rows := source.rows(max(first, source.start), source.stop):
                    columns = slice(source.stop - len(rows) - first, source.stop - first)
                    yield _Message(source.rank, slice(rows.start, rows.stop), target, columns)


def _ends(shards: Shards, width: int) -> tuple[Sequence[Any], Sequence[Any]]:
    """Return the peer and the index of each message: of those from x, and of those to states."""
    rank = shards._peers.rank
    numbers = {piece: number for number, piece in enumerate(shards._pieces)}
    messages = list(_messages(shards._layout, width))
    return (
        [(x.target.rank, (..., x.rows)) for x in messages if x.source == rank],
        [
            (x.source, (slice(None), numbers[x.target], slice(None), x.columns))
            for x in messages
            if x.target.rank == rank
        ],
    )


class _Histories(torch.autograd.Function):  # type: ignore[misc]
    """Gives x and the tokens before each piece. x passes through, so that its gradient does too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shards: Shards, width: int) -> tuple[Tensor, Tensor]:
        ctx.peers, ctx.call = shards._peers, shards._peers.calls
        with ctx.peers.transferring():
            ctx.ends = tails, heads = shards._kept(("conv", width), lambda: _ends(shards, width))
            ctx.shape = len(x), max(len(shards._pieces), 1), x.shape[1], width
            states = x.new_zeros(ctx.shape)
            sends = [(peer, x[index]) for peer, index in tails]
            shapes = [(peer, states[index].shape) for peer, index in heads]
            received = ctx.peers.exchange(sends, shapes, x).wait()
        for (_, index), part in zip(heads, received, strict=True):
            states[index] = part
        return x.view_as(x), states.flatten(0, 1)

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, grad_x: Tensor, grad_states: Tensor) -> Any:
        tails, heads = ctx.ends
        with ctx.peers.differentiating("causal_conv1d", ctx.call, grad_x):
            sends = [(peer, grad_states.reshape(ctx.shape)[index]) for peer, index in heads]
            shapes = [(peer, grad_x[index].shape) for peer, index in tails]
            received = ctx.peers.exchange(sends, shapes, grad_x).wait()
        # In place, as the convolution made grad_x for this function alone.
        for (_, index), part in zip(tails, received, strict=True):
            grad_x[index].add_(part)
        return grad_x, None, None
