"""The state before each piece of a document, in a logarithmic number of exchanges."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from treadle._delta_rule import Transition
from treadle.distributed._layout import Piece
from treadle.distributed._peers import Peers

# A document's pieces in the direction in which the state flows, and the place of one among them.
Place = tuple[Sequence[Piece], int]


def scan(
    peers: Peers, own: Sequence[Place], transitions: Mapping[Piece, Transition], like: Tensor
) -> dict[Piece, Tensor]:
    """Return the state before each of this rank's pieces, but for a chain's first, which has zeros.

    Args:
        own: This rank's pieces, by document and then by place.
        transitions: Of those, but for a chain's last. A first one needs no matrix.
        like: Has the shape and type of a state.
    """
    batch, heads, keys, values = like.shape
    senders = [(chain, i) for chain, i in own if i < len(chain) - 1]
    # Each is an offset and a matrix side by side, which makes one message and one product. It
    # covers its piece and those before it, `distance` in all. One that goes back to the start of
    # its chain is only ever applied to zeros, and so has no matrix.
    spans = {}
    for chain, i in senders:
        matrix, offset = transitions[chain[i]]
        spans[chain[i]] = (torch.cat([offset, matrix], 3) if i else offset).flatten(0, 1)
    distance = 1
    while any(distance < len(chain) - 1 for chain, _ in senders):
        sends = [
            (chain[i + distance].rank, spans[chain[i]].float())
            for chain, i in senders
            if i + distance < len(chain) - 1
        ]
        waiting = [(chain, i) for chain, i in senders if i >= distance]
        shapes = [
            (chain[i - distance].rank, (batch * heads, keys, values + keys * (i >= 2 * distance)))
            for chain, i in waiting
        ]
        received = peers.exchange(sends, shapes, like).wait()
        for (chain, i), earlier in zip(waiting, received, strict=True):
            # Neither autocast nor TF32 touches float64.
            offset, matrix = spans[chain[i]].double().split_with_sizes((values, keys), 2)
            spans[chain[i]] = span = matrix.bmm(earlier.double())
            span.narrow(2, 0, values).add_(offset)
        distance *= 2

    sends = [(chain[i + 1].rank, spans[chain[i]].float().view(like.shape)) for chain, i in senders]
    shapes = [(chain[i - 1].rank, like.shape) for chain, i in own if i]
    received = peers.exchange(sends, shapes, like).wait()
    return dict(zip((chain[i] for chain, i in own if i), received, strict=True))
