"""Causal conv1d over a sequence that is spread over ranks."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import treadle
from treadle._causal_conv import Activation, _is_silu
from treadle._errors import InvalidArgumentError
from treadle.distributed._arguments import describe, eager, require_tensors
from treadle.distributed._layout import Layout, Piece
from treadle.distributed._peers import Facts
from treadle.distributed._shards import Shards, require_shards
from treadle.torch._causal_conv import _run_backward
from treadle.torch._wanted import with_gaps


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
    if len(shards._pieces) <= 1:
        return _Convolution.apply(x, weight, bias, shards, len(x), activation)
    batch, channels, tokens = x.shape
    packed = x.mT.reshape(1, batch * tokens, channels).mT if batch != 1 else x
    out = _Convolution.apply(packed, weight, bias, shards, batch, activation)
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


def _unpacked(x: Tensor, shards: Shards, batch: int) -> Tensor:
    """Return a view with the rows of the batch apart."""
    return x if len(x) == batch else x[0].unflatten(1, (batch, shards._count)).transpose(0, 1)


class _Convolution(torch.autograd.Function):  # type: ignore[misc]
    """Convolves this rank's pieces, which are packed if there are several."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, shards: Shards, batch: int, activation: Any
    ) -> Tensor:
        peers, width, pieces = shards._peers, weight.shape[1] - 1, len(shards._pieces)
        ctx.shards, ctx.call, ctx.silu = shards, peers.calls, _is_silu(activation)
        with peers.transferring():
            ctx.offsets = shards._offsets(batch, x.device) if pieces > 1 else None
            ctx.ends = tails, heads = shards._kept(("conv", width), lambda: _ends(shards, width))
            own = _unpacked(x, shards, batch)
            states = x.new_zeros(batch, max(pieces, 1), x.shape[1], width)
            sends = [(peer, own[index]) for peer, index in tails]
            received = peers.exchange(
                sends, [(peer, states[i].shape) for peer, i in heads], x
            ).wait()
        for (_, index), part in zip(heads, received, strict=True):
            states[index] = part
        ctx.save_for_backward(x, weight, bias, states)
        return treadle.causal_conv1d(
            x,
            weight,
            bias,
            activation=activation,
            offsets=ctx.offsets,
            initial_state=states.flatten(0, 1),
        )

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, bias, states = ctx.saved_tensors
        shards, (tails, heads) = ctx.shards, ctx.ends
        inputs = x, weight, bias, None, states.flatten(0, 1), None, ctx.offsets, "direct", ctx.silu
        wanted = *ctx.needs_input_grad[:3], False, ctx.needs_input_grad[0]

        def gradients() -> Any:
            return with_gaps(_run_backward(*inputs, grad, None, wanted), wanted)

        if not wanted[0]:
            return *gradients()[:3], None, None, None
        with shards._peers.differentiating("causal_conv1d", ctx.call, grad):
            found = gradients()
            own, grad_states = _unpacked(found[0], shards, len(states)), found[4].view(states.shape)
            sends = [(peer, grad_states[index]) for peer, index in heads]
            shapes = [(peer, own[index].shape) for peer, index in tails]
            received = shards._peers.exchange(sends, shapes, x).wait()
        for (_, index), part in zip(tails, received, strict=True):
            own[index].add_(part)
        return *found[:3], None, None, None
