"""Attention over a sequence that is spread over ranks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import treadle
from treadle._errors import InvalidArgumentError
from treadle.distributed._arguments import describe, eager, require_tensors, wide_zeros
from treadle.distributed._peers import Facts, Transfer
from treadle.distributed._pipeline import pipeline
from treadle.distributed._ring import Ring
from treadle.distributed._ring_plan import RingPlan
from treadle.distributed._shards import Shards, require_shards
from treadle.distributed._team import Team
from treadle.torch._operators import autocast

# More would hide more of the all-to-all, but in smaller kernels.
_MOST_STAGES = 4
# NCCL takes an SM for each block, and so many fill a link between nodes. An H100 then keeps 128,
# among which the usual powers of two divide evenly.
SM_MARGIN = 4
# Of each stage: q, k, v, the output and the LSE.
_SAVED = 5


@eager
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    shards: Shards,
    head_parallel: int = 1,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] = (None, None),
    softcap: float | None = None,
    sinks: Tensor | None = None,
    deterministic: bool = False,
    sm_margin: int | None = None,
) -> Tensor:
    """Compute `treadle.attention` within each document of `shards`, for this rank's tokens.

    Every rank of the group calls it, and later its backward pass. The options are those of
    `treadle.attention`. The gradient of `sinks` is this rank's part of a sum.

    Args:
        q: (B, this rank's tokens, Hq, Dqk), or the same without B. Several documents need B = 1.
        k: Like q, with Hk heads.
        v: Like k, with Hv heads and Dv columns.
        shards: How the tokens are spread.
        head_parallel: So many consecutive ranks share out the heads by all-to-all, and such teams
            form a ring. 1 is a ring alone, and the group's size is all-to-all alone. It divides
            that size and Hq, and divides Hk and Hv or is a multiple of them.
        sm_margin: The SMs that kernels leave to NCCL while transfers run beside them. By default 4
            if the ring brings this rank at least half as many keys as it holds, and otherwise 0.

    Raises:
        InvalidArgumentError: An argument is wrong on some rank, or the ranks disagree.
        UnsupportedError: No engine serves the request.
        Error: A rank has died, or did not call within the group's timeout.
    """
    require_shards(shards)
    q, k, v = autocast(q), autocast(k), autocast(v)
    options: dict[str, Any] = {"scale": scale, "softcap": softcap, "deterministic": deterministic}

    def check() -> Facts:
        tensors = {"q": q, "k": k, "v": v}
        require_tensors(tensors, {"sinks": sinks})
        _check_shapes(tensors, shards, head_parallel)
        facts = {**shards._facts(tensors, q.dim() - 3), "sinks": describe(sinks)}
        # A call without tokens finds what Treadle would refuse, while the group is still in step.
        with torch.no_grad():
            nothing = (_with_batch(x)[:, :0] for x in (q, k, v))
            treadle.attention(
                *nothing,
                causal=causal,
                window=window,
                sinks=sinks,
                sm_margin=0 if sm_margin is None else sm_margin,
                **options,
            )
        mask = {"causal": bool(causal), "window": tuple(window)}
        return {**facts, **mask, **options, "head_parallel": head_parallel}

    peers = shards._peers
    peers.agree("attention", q, check)
    with peers.transferring():
        team = shards._kept(
            ("team", head_parallel), lambda: Team(peers, shards._layout, head_parallel)
        )
        seen = (window[0], 0 if causal else window[1])
        members = range(team.member, peers.size, head_parallel)
        plan = shards._kept(
            ("ring", head_parallel, seen, q.device),
            lambda: RingPlan(team.layout, team.number, members, seen, q.device),
        )
    stages = _stages((q, k, v), head_parallel) if head_parallel > 1 else 1
    if sm_margin is None:
        # Fewer keys travel in less time than a margin can cost.
        received = sum(step.received for step in plan.steps)
        sm_margin = SM_MARGIN if 2 * received >= team.layout.counts[team.number] else 0
    options["sm_margin"] = sm_margin if plan.steps or stages > 1 else 0
    ring, inputs = Ring(peers, plan, options), (*map(_with_batch, (q, k, v)), sinks)
    if head_parallel == 1:
        out = _RingAttention.apply(ring, *inputs)
    else:
        out = _TeamAttention.apply(ring, team, stages, *inputs)
    return out if q.dim() == 4 else out.squeeze(0)


def _with_batch(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 4 else tensor[None]


def _check_shapes(tensors: dict[str, Tensor], shards: Shards, team: Any) -> None:
    ranks, dims = shards._peers.size, tensors["q"].dim()
    if type(team) is not int or team < 1 or ranks % team:
        raise InvalidArgumentError(
            f"head_parallel is {team!r}, but must be an integer that divides the {ranks} ranks"
        )
    for name, x in tensors.items():
        if x.dim() != dims or dims not in (3, 4):
            raise InvalidArgumentError(
                f"{name} has shape {tuple(x.shape)}, but q, k and v must all be (batch, tokens, "
                "heads, size), or all (tokens, heads, size)"
            )
        if x.dtype.itemsize == 1:
            raise InvalidArgumentError(f"{name} is {x.dtype}, but must have 16 bits or more")
        if len(shards._lengths) > 1 and len(_with_batch(x)) != 1:
            raise InvalidArgumentError(
                f"{name} has a batch of {len(x)}, but must have 1, as shards has several documents"
            )
        heads = x.shape[-2]
        if heads % team and (name == "q" or team % heads):
            raise InvalidArgumentError(
                f"head_parallel is {team}, but must divide the {heads} heads of {name}"
                + ("" if name == "q" else ", or be a multiple of them")
            )


def _stages(tensors: Sequence[Tensor], team: int) -> int:
    """Stages share no head of k or v, which would travel once for each."""
    own = math.gcd(*(max(x.shape[-2] // team, 1) for x in tensors))
    return max(count for count in range(1, _MOST_STAGES + 1) if own % count == 0)


class _RingAttention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, ring: Ring, q: Tensor, k: Tensor, v: Tensor, sinks: Any) -> Tensor:
        ctx.ring, ctx.call = ring, ring.peers.calls
        with ring.peers.transferring():
            out, lse = ring.forward(q, k, v, sinks)
        ctx.save_for_backward(sinks, q, k, v, out, lse)
        return out

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, grad: Tensor) -> Any:
        # First, since under a checkpoint this runs the forward pass again.
        sinks, *saved = ctx.saved_tensors
        with ctx.ring.peers.differentiating("attention", ctx.call, grad):
            return None, *ctx.ring.backward(saved, sinks, grad.contiguous())


class _TeamAttention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, ring: Ring, team: Team, stages: int, *tensors: Any) -> Tensor:
        q, k, v, sinks = tensors
        ctx.ring, ctx.team, ctx.stages, ctx.call = ring, team, stages, ring.peers.calls
        ctx.shapes = q.shape, k.shape, v.shape
        saved: list[Tensor] = []

        def work(stage: int, received: list[Tensor]) -> Transfer:
            own_q, own_k, own_v = inputs = team.finish_spreading(received)
            results = ring.forward(own_q, own_k, own_v, _own_sinks(sinks, team, stage, stages))
            if any(ctx.needs_input_grad):
                saved.extend((*inputs, *results))
            return team.start_returning(results[:1])

        with ring.peers.transferring():
            out = q.new_empty(*q.shape[:3], v.shape[3])
            pipeline(
                stages,
                lambda stage: team.start_spreading((q, k, v), stage, stages),
                work,
                lambda stage, received: team.finish_returning(received, [out], stage, stages),
            )
        ctx.save_for_backward(sinks, *saved)
        return out

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, grad: Tensor) -> Any:
        sinks, *saved = ctx.saved_tensors
        team: Team = ctx.team
        stages = ctx.stages
        grad_sinks = None if sinks is None else torch.zeros_like(sinks)

        def work(stage: int, received: list[Tensor]) -> Transfer:
            *gradients, of_sinks = ctx.ring.backward(
                saved[stage * _SAVED : (stage + 1) * _SAVED],
                _own_sinks(sinks, team, stage, stages),
                *team.finish_spreading(received),
            )
            if sinks is not None:
                _own_sinks(grad_sinks, team, stage, stages).copy_(of_sinks)
            return team.start_returning(gradients)

        with ctx.ring.peers.differentiating("attention", ctx.call, grad):
            results = [grad.new_empty(shape) for shape in ctx.shapes]
            results = [wide_zeros(x) if team.shares_heads(x) else x for x in results]
            pipeline(
                stages,
                lambda stage: team.start_spreading([grad], stage, stages),
                work,
                lambda stage, received: team.finish_returning(received, results, stage, stages),
            )
        return None, None, None, *(x.to(grad.dtype) for x in results), grad_sinks


def _own_sinks(sinks: Any, team: Team, stage: int, stages: int) -> Any:
    return None if sinks is None else sinks[team.heads(len(sinks), team.member, stage, stages)]
