"""The gated delta rule over a sequence that is spread over ranks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from treadle import _core
from treadle._delta_rule import Arrays, BetaActivation, DecayActivation, Options, Transition
from treadle._errors import InvalidArgumentError
from treadle.distributed._arguments import describe, eager, require_tensors
from treadle.distributed._layout import Piece
from treadle.distributed._peers import Facts
from treadle.distributed._rows import cut
from treadle.distributed._scan import Place, scan
from treadle.distributed._shards import Shards, require_shards
from treadle.torch._delta_rule import transition

_BY_TOKEN = ("q", "decay")
_BY_UPDATE = ("k", "v", "beta", "write")
_FLOATS = Arrays._fields[: Arrays._fields.index("offsets")]
# The most columns that the GPU engines take.
_WIDEST_STATE = 256


@eager
def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    *,
    shards: Shards,
    decay: Tensor | None = None,
    write: Tensor | None = None,
    scale: float | None = None,
    updates_per_token: int = 1,
    normalize_qk: bool = False,
    decay_activation: DecayActivation = "none",
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    beta_activation: BetaActivation = "none",
) -> Tensor:
    """Compute `treadle.delta_rule` within each document of `shards`, for this rank's tokens.

    The other arguments are those of `treadle.delta_rule`, with this rank's tokens for T. Each
    document starts from zeros, and only states and their transitions travel. The gradients of
    `a_log` and `dt_bias` are this rank's parts of sums. It raises as `attention` does.
    """
    require_shards(shards)
    arrays = Arrays(q, k, v, beta, decay, write, None, a_log, dt_bias)
    options = Options(
        scale, updates_per_token, normalize_qk, decay_activation, lower_bound, beta_activation
    )

    def check() -> Facts:
        named = arrays._asdict()
        require_tensors({name: named[name] for name in Arrays._fields[:4]}, named)
        if type(updates_per_token) is not int or updates_per_token < 1:
            raise InvalidArgumentError(
                f"updates_per_token is {updates_per_token!r}, but must be a positive integer"
            )
        facts = {
            **shards._facts({name: named[name] for name in _BY_TOKEN}),
            **shards._facts({name: named[name] for name in _BY_UPDATE}, 1, updates_per_token),
        }
        with torch.no_grad():
            _run(_sliced(arrays, range(0), options), options)
        return {
            **facts,
            "a_log": describe(a_log),
            "dt_bias": describe(dt_bias),
            **options._asdict(),
        }

    shards._peers.agree("delta_rule", q, check)
    return _DeltaRule.apply(shards, options, *arrays[: len(_FLOATS)])


def _run(arrays: Arrays, options: Options, out: Tensor | None = None) -> Tensor:
    return _core.delta_rule(arrays, options, False, out, False, None, None)[0]


def _sliced(arrays: Arrays, rows: range, options: Options) -> Arrays:
    parts = {}
    for names, step in ((_BY_TOKEN, 1), (_BY_UPDATE, options.updates_per_token)):
        for name in names:
            if (x := getattr(arrays, name)) is not None:
                parts[name] = x[:, rows.start * step : rows.stop * step]
    return arrays._replace(**parts)


def _empty_state(arrays: Arrays) -> Tensor:
    batch, _, heads, values = arrays.v.shape
    return arrays.v.new_empty((batch, heads, arrays.k.shape[3], values), dtype=torch.float32)


def _transition(arrays: Arrays, options: Options) -> Transition:
    """Find the offset and the matrix in one pass if they fit, as columns of a state."""
    keys, values = arrays.k.shape[3], arrays.v.shape[3]
    if keys + values > _WIDEST_STATE or arrays.write is not None:
        return Transition(*transition(arrays, options, None))
    arrays = arrays._replace(v=torch.nn.functional.pad(arrays.v, (0, keys)))
    start = _empty_state(arrays).zero_()
    start.diagonal(values, 2, 3).fill_(1)
    arrays = arrays._replace(initial_state=start)
    end = _core.delta_rule(arrays, options, False, False, None, None, None)[1]
    return Transition(end[..., values:], end[..., :values])


class _Launch:
    """This rank's pieces as the sequences of one call, which is packed if there are several."""

    def __init__(self, shards: Shards, arrays: Arrays) -> None:
        self._shards, self.state = shards, _empty_state(arrays)
        self._is_packed = len(shards._pieces) > 1

    def rows(self, tensor: Any) -> Any:
        return tensor.flatten(0, 1)[None] if self._is_packed and tensor is not None else tensor

    def arrays(self, arrays: Arrays, states: Mapping[Piece, Tensor]) -> Arrays:
        parts = {name: self.rows(getattr(arrays, name)) for name in _BY_TOKEN + _BY_UPDATE}
        if self._is_packed:
            parts["offsets"] = self._shards._offsets(len(self.state), self.state.device)
        return arrays._replace(**parts, initial_state=self.states(states))

    def states(self, states: Mapping[Piece, Tensor]) -> Tensor | None:
        if not states:
            return None
        if not self._is_packed:
            return states[self._shards._pieces[0]]
        zeros = self.state.zero_()
        return torch.stack([states.get(x, zeros) for x in self._shards._pieces], 1).flatten(0, 1)


def _places(shards: Shards, step: int) -> list[Place]:
    """Return this rank's pieces of the documents that are cut, forwards or with -1 backwards."""

    def find() -> list[Place]:
        documents = dict.fromkeys(x.document for x in shards._pieces)
        chains = (shards._layout.chains[x][::step] for x in documents)
        rank = shards._peers.rank
        return [(c, i) for c in chains if len(c) > 1 for i, x in enumerate(c) if x.rank == rank]

    return shards._kept(("places", step), find)


def _followed(shards: Shards) -> list[Piece]:
    """Return this rank's pieces that do not end their documents."""
    return [chain[i] for chain, i in _places(shards, 1) if i < len(chain) - 1]


class _DeltaRule(torch.autograd.Function):  # type: ignore[misc]
    """A piece takes the state S to M S + U, and a gradient A at its end to M.T A + G at its start.

    So each pass finds U or G for its pieces alone, scans, and runs the pieces from the true values.
    """

    @staticmethod
    def forward(ctx: Any, shards: Shards, options: Options, *tensors: Any) -> Tensor:
        arrays, peers = Arrays(*tensors), shards._peers
        ctx.shards, ctx.options, ctx.call = shards, options, peers.calls
        with peers.transferring():
            launch = _Launch(shards, arrays)
            transitions = {
                x: _transition(_sliced(arrays, x.all_rows, options), options)
                for x in _followed(shards)
            }
            states = scan(peers, _places(shards, 1), transitions, launch.state)
        out = arrays.v.new_empty(*arrays.q.shape[:2], *arrays.v.shape[2:])
        _run(launch.arrays(arrays, states), options, launch.rows(out))
        ctx.continuing = list(states)
        ctx.save_for_backward(*tensors, *states.values(), *(x.matrix for x in transitions.values()))
        return out

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, grad: Tensor) -> Any:
        shards, options, saved = ctx.shards, ctx.options, iter(ctx.saved_tensors)
        tensors = [next(saved) for _ in _FLOATS]
        arrays, transitions = Arrays(*tensors), {}
        states = {piece: next(saved) for piece in ctx.continuing}
        transposed = {piece: next(saved).mT for piece in _followed(shards)}
        with shards._peers.differentiating("delta_rule", ctx.call, grad):
            launch = _Launch(shards, arrays)
            for piece, state in states.items():
                rows, at_start = piece.all_rows, torch.empty_like(state)
                inputs = _sliced(arrays, rows, options)._replace(initial_state=state)
                wanted = tuple(at_start if name == "initial_state" else None for name in _FLOATS)
                _core.delta_rule_backward(inputs, options, cut(grad, rows), None, wanted, None)
                transitions[piece] = Transition(transposed.get(piece), at_start)
            at_ends = scan(shards._peers, _places(shards, -1), transitions, launch.state)
        gradients = [
            x.new_empty(x.shape) if is_wanted else None
            for x, is_wanted in zip(tensors, ctx.needs_input_grad[2:], strict=True)
        ]
        _core.delta_rule_backward(
            launch.arrays(arrays, states),
            options,
            launch.rows(grad),
            launch.states(at_ends),
            launch.arrays(Arrays(*gradients), {})[: len(_FLOATS)],
            None,
        )
        return None, None, *gradients
