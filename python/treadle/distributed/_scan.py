"""The state before each piece of a document, in a logarithmic number of exchanges."""

from collections.abc import Generator, Mapping, Sequence

from torch import Tensor

from treadle._delta_rule import Transition
from treadle.distributed._layout import Piece
from treadle.distributed._peers import Peers


def scan(
    peers: Peers,
    chains: Sequence[Sequence[Piece]],
    transitions: Mapping[Piece, Transition],
    like: Tensor,
) -> Generator[None, None, dict[Piece, Tensor]]:
    """Return the state before each of this rank's pieces, but for a chain's first, which has zeros.

    It yields between the start of each exchange and the wait for it.

    Args:
        chains: The pieces of each document, in the direction in which the state flows.
        transitions: Of this rank's pieces, but for a chain's last. A first one needs no matrix.
        like: Has the shape and type of a state.
    """
    own = [(c, i) for c in chains for i, piece in enumerate(c) if piece.rank == peers.rank]
    matrix_shape = (*like.shape[:-1], like.shape[-2])
    # Each covers its piece and those before it, `distance` in all. One that goes back to the start
    # of its chain is only ever applied to zeros, so its matrix is neither sent nor kept up.
    spans = dict(transitions)
    distance = 1
    while any(distance < len(chain) - 1 for chain, _ in own):
        sends, shapes = [], []
        for chain, i in own:
            if i + distance < len(chain) - 1:
                span = spans[chain[i]]
                parts = span if i >= distance else [span.offset]
                sends += [(chain[i + distance].rank, part) for part in parts]
        waiting = [(chain, i) for chain, i in own if distance <= i < len(chain) - 1]
        for chain, i in waiting:
            sizes = [matrix_shape, like.shape] if i >= 2 * distance else [like.shape]
            shapes += [(chain[i - distance].rank, size) for size in sizes]
        transfer = peers.exchange(sends, shapes, like)
        yield
        received = iter(transfer.wait())
        for chain, i in waiting:
            later = spans[chain[i]]
            if i >= 2 * distance:
                spans[chain[i]] = Transition(next(received), next(received)).then(later)
            else:
                spans[chain[i]] = Transition(None, later.apply(next(received)))
        distance *= 2

    sends = [(c[i + 1].rank, spans[c[i]].offset) for c, i in own if i + 1 < len(c)]
    shapes = [(chain[i - 1].rank, like.shape) for chain, i in own if i]
    transfer = peers.exchange(sends, shapes, like)
    yield
    return dict(zip((chain[i] for chain, i in own if i), transfer.wait(), strict=True))
