"""The reference's gradients by autograd, and how far from them a correct kernel may land.

The bounds follow the way that kernels compute, with M the dropout's factor on each weight:

    P = exp(S - LSE),  delta = rowsum(dO * O) - dLSE,  dS = P * (M * (dO V^T) - delta)
    dV = (M * P)^T dO,  dBias = sum of dS,  dSink = -sum of exp(sink - LSE) * delta
    dQ = C K,  dK = C^T Q,  where C = scale * dS * the slope of the soft cap

P, dS, O and the results may each be rounded to the element type. All else has the accumulator's.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.reference import (
    Arguments,
    Dense,
    accumulator_roundoff,
    densify,
    grouped_product,
    scale_of,
    smallest_step,
    softmax_lse,
    unpack,
    unpack_lse,
)
from harness.score_functions import slope_and_bound


@dataclass(frozen=True)
class Bounded:
    value: Tensor
    bound: Tensor


def differentiable(arguments: Arguments) -> list[str]:
    given = (x for x in ("q", "k", "v", "bias", "sinks") if arguments.get(x) is not None)
    return [name for name in given if arguments[name].is_floating_point()]


def sum_bound(
    terms: Bounded,
    add_up: Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor],
    count: int,
    roundings: int,
    dtype: torch.dtype,
) -> Tensor:
    """Bounds sums of `count` weighted terms, each rounded `roundings` times to `dtype`.

    `add_up(x, f)` forms the sums of x, with f applied to the weights.
    """
    magnitude = add_up(terms.value.abs(), torch.abs)
    # Roundings that are independent obey Hoeffding's inequality; those of equal terms add up.
    spread = 6 * add_up(terms.value.square(), torch.square).sqrt()
    likely = spread + add_up(terms.value, torch.positive).abs()
    from_rounding = roundings * torch.finfo(dtype).eps / 2 * magnitude.minimum(likely)
    from_adding = accumulator_roundoff(dtype) * (32 + count / 8) * magnitude
    from_terms = add_up(terms.bound, torch.abs) * (1 + roundings * torch.finfo(dtype).eps)
    return from_terms + from_rounding + from_adding


def product_bound(left: Bounded, right: Tensor, roundings: int, dtype: torch.dtype) -> Tensor:
    return sum_bound(left, lambda x, f: x @ f(right), right.shape[-2], roundings, dtype)


def reduction_bound(
    terms: Bounded, shape: torch.Size, dtype: torch.dtype, roundings: int
) -> Tensor:
    count = terms.value.numel() // max(shape.numel(), 1)
    return sum_bound(terms, lambda x, _: x.sum_to_size(shape), count, roundings, dtype)


def transposed(matrix: Bounded) -> Bounded:
    return Bounded(matrix.value.mT, matrix.bound.mT)


def dense_bounds(
    arguments: Arguments,
    dense: Dense,
    forward: tuple[Tensor, Tensor, Tensor],
    grad_out: Tensor,
    grad_lse: Tensor,
) -> list[tuple[Tensor, Tensor]]:
    """Pairs the dense tensors with the bounds of their gradients, before those are stored.

    `forward` is P, O and LSE.
    """
    dtype = arguments["q"].dtype
    roundoff, smallest = accumulator_roundoff(dtype), smallest_step(dtype)
    q, k, v = dense.q, dense.k, dense.v
    p, out, lse = forward
    live = lse.isfinite()
    dot_roundoff = (v.shape[-1] + 8) * roundoff

    # O and LSE are inputs, so their errors are known exactly.
    out_error = unpack(arguments, "out", dense.queries) - out
    lse_error = (unpack_lse(arguments["lse"], dense.queries) - lse).abs()
    per_row = (lse_error + roundoff * (8 * lse.abs() + 32)).where(live, 0)
    delta = (grad_out * out).sum(-1, keepdim=True) - grad_lse
    delta_bound = (grad_out * out_error).sum(-1, keepdim=True).abs() + dot_roundoff * (
        (grad_out * out).abs().sum(-1, keepdim=True) + grad_lse.abs()
    )

    score_errors = dense.errors.where(p != 0, 0)
    p_bound = p * (score_errors + per_row).expm1() + p.clamp(max=smallest)
    difference = dense.dropped(grad_out @ v.mT) - delta
    difference_bound = dense.dropped(dot_roundoff * grad_out.abs() @ v.abs().mT) + delta_bound
    ds = Bounded(p * difference, p_bound * difference.abs() + (p + p_bound) * difference_bound)
    ds = Bounded(ds.value, ds.bound + ds.value.abs().clamp(max=smallest))

    scale, c, slope = scale_of(arguments), ds, None
    if (softcap := arguments.get("softcap")) is not None:
        slope = 1 - torch.tanh(q @ k.mT * (scale / softcap)).square()
        slope_bound = 2 * score_errors / softcap
    elif arguments.get("score_mod") is not None:
        slope, slope_bound = slope_and_bound(arguments, q @ k.mT * scale, score_errors)
    if slope is not None:
        bound = ds.bound * (slope.abs() + slope_bound) + ds.value.abs() * slope_bound
        c = Bounded(ds.value * slope, bound + ds.value.abs().clamp(max=smallest))
    # The scale may be applied before the rounding.
    scaled = c.value * scale
    c = Bounded(scaled, c.bound * abs(scale) + scaled.abs().clamp_(max=smallest))

    weights = Bounded(dense.dropped(p), dense.dropped(p_bound))
    bounds = [
        (q, product_bound(c, k, 2, dtype)),
        (k, product_bound(transposed(c), q, 2, dtype)),
        (v, product_bound(transposed(weights), grad_out, 1, dtype)),
    ]
    if "bias" in differentiable(arguments):
        assert dense.bias is not None
        bounds.append((dense.bias, reduction_bound(ds, dense.bias.shape, dtype, 2)))
    if "sinks" in differentiable(arguments):
        share = (dense.sink - lse).exp().where(live, 0)
        error = (per_row + 8 * roundoff * dense.sink.abs()).masked_fill(share == 0, 0)
        share_bound = share * error.expm1() + share.clamp(max=2.0**-126)
        terms = Bounded(share * delta, share_bound * delta.abs() + share * delta_bound)
        sinks = arguments["sinks"]
        bound = reduction_bound(terms, torch.Size([len(sinks), 1, 1]), dtype, 0)
        bounds.append((sinks, bound.flatten()))
    return bounds


def pull_back(pairs: list[tuple[Tensor, Tensor]], inputs: list[Tensor]) -> tuple[Tensor, ...]:
    """Takes pairs of a result and its gradient. With `grad_outputs`, PyTorch would import SymPy."""
    loss = torch.stack([(result * gradient).sum() for result, gradient in pairs]).sum()
    return torch.autograd.grad(loss, inputs, retain_graph=True)


def expected_gradients(arguments: Arguments, *, tanh_error: float = 0) -> dict[str, Bounded]:
    """Returns what treadle.attention_backward(**arguments) owes, by the name of the input."""
    leaves = {x: arguments[x].detach().double().requires_grad_() for x in differentiable(arguments)}
    dense = densify(arguments | leaves, arguments["q"].dtype, tanh_error)
    p, lse = softmax_lse(dense.scores, dense.sink)
    out = grouped_product(dense.dropped(p), dense.grouped_v)
    grad_out, grad_lse = unpack(arguments, "grad_out", dense.queries), torch.zeros_like(lse)
    if arguments.get("grad_lse") is not None:
        grad_lse = unpack_lse(arguments["grad_lse"], dense.queries)
    inputs = list(leaves.values())
    values = pull_back([(out, grad_out), (lse, grad_lse)], inputs)

    with torch.no_grad():
        sinks = {"sinks": leaves.get("sinks")}
        pairs = dense_bounds(arguments | sinks, dense, (p, out, lse), grad_out, grad_lse)
    # The dense tensors are copies of the inputs' elements, so autograd sums the bounds into place.
    bounds = pull_back(pairs, inputs)

    gradients = {}
    for name, value, bound in zip(leaves, values, bounds, strict=True):
        dtype = arguments[name].dtype
        from_store = torch.finfo(dtype).eps / 2 * (value.abs() + bound) + smallest_step(dtype)
        # What no weight reaches is exactly 0.
        gradients[name] = Bounded(value, bound + from_store * (bound > 0))
    return gradients
