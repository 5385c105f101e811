"""A mixture of experts that are spread over ranks."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import treadle
from treadle import _core
from treadle._errors import InvalidArgumentError
from treadle._matmul import mlp_constants
from treadle._quantized import Quantized, arrays_of
from treadle.distributed._arguments import describe, eager, require_tensors
from treadle.distributed._peers import Facts, Transfer, peers_of
from treadle.distributed._pipeline import pipeline
from treadle.distributed._routes import Routes
from treadle.torch._grouped_matmul import check_arrays, lies_by_columns
from treadle.torch._operators import autocast
from treadle.torch._wanted import with_gaps

# More would hide more of the all-to-all, but in smaller kernels.
_MOST_STAGES = 4


@eager
def moe(
    x: Tensor,
    w1: Tensor | Quantized,
    w2: Tensor | Quantized,
    *,
    group: Any = None,
    logits: Tensor | None = None,
    top_k: int | None = None,
    experts: Tensor | None = None,
    scores: Tensor | None = None,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    activation: str = "swiglu",
    constants: Mapping[str, float] | None = None,
    interleaved: bool = False,
) -> Tensor:
    """Compute `treadle.moe` for this rank's tokens, with the experts of all the group's ranks.

    The weights and biases are those of this rank's experts, and get their whole gradients. The
    routing numbers all experts in the order of the ranks. A rank may have any number of tokens and
    of experts, or none. The forward pass waits for the device once, to learn how many rows travel.
    It raises as `attention` does.

    Args:
        group: A process group. By default all ranks.
    """
    peers = peers_of(group)
    x, w1, w2 = autocast(x), autocast(w1), autocast(w2)
    weights = w1, w2, bias1, bias2
    routing = {"logits": logits, "experts": experts, "scores": scores}

    def options() -> tuple[Any, ...]:
        return activation, mlp_constants(activation, constants, interleaved), interleaved

    def check() -> Facts:
        named = dict(zip(("w1", "w2", "bias1", "bias2"), weights, strict=True))
        values = {name: arrays_of(w)[0] for name, w in named.items()}
        require_tensors({"x": x, "w1": values["w1"], "w2": values["w2"]}, values | routing)
        check_arrays({"x": x, "w1": w1, "w2": w2}, {"bias1": bias1, "bias2": bias2, **routing})
        _check_routing(x, routing, top_k)
        _check_layer(x, weights, options())
        rows = {name: None if y is None else _rows(y) for name, y in {"x": x, **routing}.items()}
        return {
            **{name: describe(y, 0) for name, y in (rows | named).items()},
            "top_k": top_k,
            "the activation": options(),
            "the weights' kind": (isinstance(w1, Quantized), isinstance(w2, Quantized)),
        }

    held = peers.agree("moe", x, check, next(iter(getattr(w1, "shape", ())), 0))
    if logits is not None and logits.shape[-1] != sum(held):
        raise InvalidArgumentError(
            f"logits has {logits.shape[-1]} columns, but the ranks hold {held} experts"
        )
    # A Quantized cannot be sliced by expert.
    is_whole = isinstance(w1, Quantized) or isinstance(w2, Quantized)
    stages = 1 if is_whole else min(max(*held, 1), _MOST_STAGES)
    with peers.transferring():
        if logits is not None:
            values, experts = treadle.top_k(logits, top_k or 0)
            scores = values.softmax(-1, dtype=torch.promote_types(values.dtype, torch.float32))
        routes = Routes(peers, _rows(experts), held, stages)
        inputs = (_rows(x), _rows(scores), *weights)
    # Outside the block, since a checkpoint stops its recomputation by raising as this returns.
    out = _Experts.apply(routes, options(), torch.is_grad_enabled(), *inputs)
    return out.view(*x.shape[:-1], out.shape[1])


def _rows(tensor: Any) -> Tensor:
    return tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


def _check_routing(x: Tensor, routing: Mapping[str, Any], top_k: Any) -> None:
    logits, experts, scores = routing.values()
    given = [one is not None for one in (logits, top_k, experts, scores)]
    if given not in ([True, True, False, False], [False, False, True, True]):
        raise InvalidArgumentError(
            "the routing must be given either as logits and top_k, or as experts and scores"
        )
    if x.dim() == 0:
        raise InvalidArgumentError("x has shape (), but must be (..., D)")
    columns = (experts if logits is None else logits).shape[-1:]
    for name, tensor in routing.items():
        if tensor is None:
            continue
        if tensor.shape != (*x.shape[:-1], *columns) or tensor.numel() == 0 < x.numel():
            raise InvalidArgumentError(
                f"{name} has shape {tuple(tensor.shape)}, but must be that of x, {tuple(x.shape)}, "
                f"with {'k' if logits is None else 'all the experts'} for its last dim"
            )
        is_index = tensor.dtype in (torch.int32, torch.int64)
        if not (is_index if name == "experts" else tensor.is_floating_point()):
            expected = "int32 or int64" if name == "experts" else "of a float type"
            raise InvalidArgumentError(f"{name} is {tensor.dtype}, but must be {expected}")
    if logits is not None and (type(top_k) is not int or not 1 <= top_k <= columns[0]):
        raise InvalidArgumentError(f"top_k is {top_k!r}, but must be from 1 to {columns[0]}")


def _check_layer(x: Tensor, weights: Sequence[Any], options: tuple[Any, ...]) -> None:
    """A call without tokens finds what Treadle would refuse, while the group is still in step."""
    if any(w is not None and tuple(w.shape[:1]) != (0,) for w in weights):
        nothing = _rows(x.detach())[:0]
        routing = nothing.new_empty((0, 1), dtype=torch.int32), nothing.new_empty((0, 1))
        with torch.no_grad():
            _core.moe(nothing, *weights, None, *routing, None, *options, False, None)


def _of_stage(weights: Sequence[Any], routes: Routes, stage: int) -> list[Any]:
    return [w if w is None or routes.stages == 1 else w[routes.own_experts[stage]] for w in weights]


class _Experts(torch.autograd.Function):  # type: ignore[misc]
    """An expert's rank treats each row that it gets as a token with one choice."""

    @staticmethod
    def forward(ctx: Any, routes: Routes, options: Any, records: bool, *tensors: Any) -> Tensor:
        x, scores, *weights = tensors
        keeps, columns = records and any(ctx.needs_input_grad), weights[1].shape[2]
        ctx.routes, ctx.options, ctx.call = routes, options, routes.peers.calls
        saved: list[list[Tensor]] = []

        def work(stage: int, received: list[Tensor]) -> Transfer:
            (rows, *routing), own = received, _of_stage(weights, routes, stage)
            out, kept = rows.new_empty(0, columns), []
            if len(rows):
                out, *kept = _core.moe(rows, *own, None, *routing, None, *options, keeps, None)
            saved.append([rows, routing[1], *kept] if keeps else [])
            return routes.send_back(stage, [out])

        def store(stage: int, received: list[Tensor]) -> None:
            results[routes.rows(stage)] = received[0]

        with routes.peers.transferring():
            results = routes.new_rows(x, columns)
            pipeline(routes.stages, lambda stage: routes.send(stage, x, scores), work, store)
        if keeps:
            ctx.bounds = [0, *accumulate(map(len, saved), initial=len(weights))]
            ctx.save_for_backward(*weights, *(tensor for part in saved for tensor in part))
        return routes.by_token(results)

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, grad: Tensor) -> Any:
        routes: Routes = ctx.routes
        everything = ctx.saved_tensors
        weights, *saved = (everything[start:stop] for start, stop in pairwise(ctx.bounds))
        for_x, for_scores, *for_weights = ctx.needs_input_grad[3:]
        wanted = [for_x, *for_weights, for_scores]
        transposed = [lies_by_columns(w) for w in weights[:2]]
        grad_weights = [
            torch.empty_like(w) if y else None for w, y in zip(weights, for_weights, strict=True)
        ]

        def work(stage: int, received: list[Tensor]) -> Transfer | None:
            rows, scores, *kept = saved[stage]
            found: list[Any] = [rows, 0, 0, 0, 0, scores]
            if len(rows):
                inputs = (*received, rows, *_of_stage(weights, routes, stage), scores, kept)
                gradients = _core.moe_backward(*inputs, *ctx.options, wanted, transposed)
                found = list(with_gaps(gradients, wanted))
                for number, flag in enumerate(transposed, 1):
                    if flag and wanted[number]:
                        found[number] = found[number].mT
            returned = [
                y for y, is_wanted in ((found[0], for_x), (found[5], for_scores)) if is_wanted
            ]
            transfer = routes.send_back(stage, returned) if returned else None
            for total, part in zip(grad_weights, found[1:5], strict=True):
                if total is not None:
                    total[routes.own_experts[stage]] = part
            return transfer

        def store(stage: int, received: list[Tensor]) -> None:
            for total, part in zip(results, received, strict=True):
                total[routes.rows(stage)] = part

        with routes.peers.differentiating("moe", ctx.call, grad):
            likes = zip(saved[0], (for_x, for_scores), strict=False)
            results = [routes.new_rows(y, y.shape[1]) for y, is_wanted in likes if is_wanted]
            pipeline(routes.stages, lambda stage: routes.send(stage, grad), work, store)
        grad_x = routes.by_token(results[0]) if for_x else None
        grad_scores = routes.by_choice(results[-1]) if for_scores else None
        return None, None, None, grad_x, grad_scores, *grad_weights
