"""The gated delta rule over a sequence that is spread over ranks."""

from collections.abc import Iterator, Mapping, Sequence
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
from treadle.distributed._pipeline import take_turns
from treadle.distributed._rows import cut
from treadle.distributed._scan import scan
from treadle.distributed._shards import Shards, require_shards
from treadle.torch._delta_rule import transition

_BY_TOKEN = ("q", "decay")
_BY_UPDATE = ("k", "v", "beta", "write")
_FLOATS = Arrays._fields[: Arrays._fields.index("offsets")]
# With fewer updates of value heads on a rank, a second stage's launches would outlast the kernels.
_OVERLAP_FROM = 1 << 21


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


class _Launch:
    """This rank's pieces as the sequences of one call, which is packed if there are several."""

    def __init__(self, shards: Shards, arrays: Arrays) -> None:
        self._shards, self._state = shards, _empty_state(arrays)
        self._is_packed = len(shards._pieces) > 1

    def rows(self, tensor: Any) -> Any:
        return tensor.flatten(0, 1)[None] if self._is_packed and tensor is not None else tensor

    def arrays(self, arrays: Arrays, states: Mapping[Piece, Tensor]) -> Arrays:
        parts = {name: self.rows(getattr(arrays, name)) for name in _BY_TOKEN + _BY_UPDATE}
        if self._is_packed:
            parts["offsets"] = self._shards._offsets(len(self._state), self._state.device)
        return arrays._replace(**parts, initial_state=self.states(states))

    def states(self, states: Mapping[Piece, Tensor]) -> Tensor | None:
        if not states:
            return None
        zeros = self._state.zero_()
        return torch.stack([states.get(x, zeros) for x in self._shards._pieces], 1).flatten(0, 1)


def _chains(shards: Shards) -> list[Sequence[Piece]]:
    """Return the documents of which this rank holds a part, but not all."""
    chains = (shards._layout.chains[x] for x in dict.fromkeys(x.document for x in shards._pieces))
    return [chain for chain in chains if len(chain) > 1]


def _own(shards: Shards, places: slice) -> list[Piece]:
    """Return this rank's pieces that have those places in their documents, in the scan's order."""
    return [x for chain in _chains(shards) for x in chain[places] if x.rank == shards._peers.rank]


def _stages(shards: Shards, arrays: Arrays, options: Options) -> list[range]:
    """Return the heads of k in each stage, which are the same on all ranks."""
    batch, heads = len(arrays.k), arrays.k.shape[2]
    updates = batch * max(shards._layout.counts) * options.updates_per_token * arrays.v.shape[2]
    if heads < 2 or updates < _OVERLAP_FROM or all(len(x) < 2 for x in shards._layout.chains):
        return [range(heads)]
    return [range(heads // 2), range(heads // 2, heads)]


def _of_heads(tensors: Sequence[Any], stage: range, heads: int) -> Sequence[Any]:
    """Return views of what belongs to those of the `heads` of k."""
    if len(stage) == heads:
        return tensors

    def part(x: Tensor) -> Tensor:
        dim = 2 if x.dim() > 2 else 0  # a_log and dt_bias have no batch and no tokens.
        group = x.shape[dim] // heads
        return x.narrow(dim, stage.start * group, len(stage) * group)

    return [None if x is None else part(x) for x in tensors]


def _forward(
    shards: Shards, options: Options, kept: list[Tensor], out: Tensor, *tensors: Any
) -> Iterator[None]:
    """Write one stage's `out`, and add the states and matrices of its pieces to `kept`."""
    arrays, chains = Arrays(*tensors), _chains(shards)
    transitions = {
        x: Transition(*transition(_sliced(arrays, x.all_rows, options), options, None))
        for x in _own(shards, slice(-1))
    }
    states = yield from scan(shards._peers, chains, transitions, _empty_state(arrays))
    launch = _Launch(shards, arrays)
    _run(launch.arrays(arrays, states), options, launch.rows(out))
    kept += [*states.values(), *(x.matrix for x in transitions.values())]


def _backward(
    shards: Shards,
    options: Options,
    kept: Iterator[Tensor],
    gradients: Arrays,
    grad: Tensor,
    *tensors: Any,
) -> Iterator[None]:
    """Write one stage's `gradients`. It takes its part of `kept` before it first yields."""
    arrays, transitions = Arrays(*tensors), {}
    states = {piece: next(kept) for piece in _own(shards, slice(1, None))}
    transposed = {piece: next(kept).mT for piece in _own(shards, slice(-1))}
    for piece, state in states.items():
        rows, at_start = piece.all_rows, torch.empty_like(state)
        inputs = _sliced(arrays, rows, options)._replace(initial_state=state)
        wanted = tuple(at_start if name == "initial_state" else None for name in _FLOATS)
        _core.delta_rule_backward(inputs, options, cut(grad, rows), None, wanted, None)
        transitions[piece] = Transition(transposed.get(piece), at_start)
    backwards = [chain[::-1] for chain in _chains(shards)]
    at_ends = yield from scan(shards._peers, backwards, transitions, _empty_state(arrays))
    launch = _Launch(shards, arrays)
    _core.delta_rule_backward(
        launch.arrays(arrays, states),
        options,
        launch.rows(grad),
        launch.states(at_ends),
        launch.arrays(gradients, {})[: len(_FLOATS)],
        None,
    )


class _DeltaRule(torch.autograd.Function):  # type: ignore[misc]
    """A piece takes the state S to M S + U, and a gradient A at its end to M.T A + G at its start.

    So each pass finds U or G for its pieces alone, scans, and runs the pieces from the true values.
    Heads are independent, so one stage of them computes while the other's states travel.
    """

    @staticmethod
    def forward(ctx: Any, shards: Shards, options: Options, *tensors: Any) -> Tensor:
        arrays, stages = Arrays(*tensors), []
        ctx.shards, ctx.options, ctx.call = shards, options, shards._peers.calls
        ctx.stages = _stages(shards, arrays, options)
        kept: list[Tensor] = []
        with shards._peers.transferring():
            out = arrays.v.new_empty(*arrays.q.shape[:2], *arrays.v.shape[2:])
            for stage in ctx.stages:
                parts = _of_heads((out, *tensors), stage, arrays.k.shape[2])
                stages.append(_forward(shards, options, kept, *parts))
            take_turns(stages)
        ctx.save_for_backward(*tensors, *kept)
        return out

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, grad: Tensor) -> Any:
        saved, stages = iter(ctx.saved_tensors), []
        tensors = [next(saved) for _ in _FLOATS]
        heads = Arrays(*tensors).k.shape[2]
        with ctx.shards._peers.differentiating("delta_rule", ctx.call, grad):
            gradients = [
                x.new_empty(x.shape) if is_wanted else None
                for x, is_wanted in zip(tensors, ctx.needs_input_grad[2:], strict=True)
            ]
            for stage in ctx.stages:
                targets = Arrays(*_of_heads(gradients, stage, heads))
                parts = _of_heads((grad, *tensors), stage, heads)
                stages.append(_backward(ctx.shards, ctx.options, saved, targets, *parts))
            take_turns(stages)
        return None, None, *gradients
