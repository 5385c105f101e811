"""Score functions for `Case`, and what the reference makes of one: it calls it on real tensors."""

from collections.abc import Callable
from math import inf
from typing import Any

import torch
from torch import Tensor

from harness.memory import placed

ScoreMod = Callable[..., Any]
# No value within these functions is much larger than this, or than its argument or its result.
INNER_MAGNITUDE = 32


def score_function(name: str, shape: tuple[int, ...], random: torch.Generator) -> dict[str, Any]:
    """Returns the options for scores of a shape (B, Hq, Sq, Skv)."""
    batch, heads, sq, skv = shape
    slopes = placed(torch.rand(heads, generator=random) / 8)
    caps = placed(2 + 9 * torch.rand(batch, heads, generator=random), gaps=True)
    documents = placed(torch.randint(3, (batch, max(sq, skv) + 5), generator=random))
    table = placed(torch.randn(2, heads, sq, skv, generator=random).half(), gaps=True)

    def mixed(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        cap = caps[b, h]
        near = cap * torch.tanh(s / cap) - slopes[h] * (i - j).abs() + table[1, h, i, j]
        return torch.where((documents[b, i] == documents[b, j]) | (j % 7 == 0), near, -inf)

    functions: dict[str, ScoreMod] = {
        "cap": lambda s, b, h, i, j: 5 * torch.tanh(s / 5),
        "negative_cap": lambda s, b, h, i, j: torch.where(j > i + 40, -inf, (s * 0.4).tanh() * -3),
        "mask": lambda s, b, h, i, j: s.masked_fill(((i - j) // 3) % 4 == 1, -inf),
        "lowest": lambda s, b, h, i, j: torch.where(j <= i + b, s, -1e30),
        "alibi": lambda s, b, h, i, j: s - torch.exp2(-1.0 - h) * (j - i).abs(),
        "wave": lambda s, b, h, i, j: torch.sin(s) * 2 + s**2 / 8,
        # Not finite right of the top left diagonal, and nor is its slope.
        "root": lambda s, b, h, i, j: s / torch.sqrt(i - j + 1.0),
        "mixed": mixed,
    }
    gradients: dict[str, tuple[str, ScoreMod]] = {
        "straight_through": ("cap", lambda g, s, b, h, i, j: g),
        "clipped": ("wave", lambda g, s, b, h, i, j: g.clamp(-0.02, 0.03) * s.cos() * (j % 3)),
    }
    name, gradient = gradients.get(name, (name, None))
    return {"score_mod": functions[name], "score_mod_gradient": gradient}


def _positions(scores: Tensor) -> list[Tensor]:
    ranges = [torch.arange(size, device=scores.device) for size in scores.shape]
    return [each.view(-1, *[1] * (3 - axis)) for axis, each in enumerate(ranges)]


def _derivative(function: Callable[[Tensor], Tensor], at: Tensor) -> Tensor:
    with torch.enable_grad():
        leaf = at.detach().requires_grad_()
        (slope,) = torch.autograd.grad(function(leaf).sum(), leaf)
    return slope.nan_to_num(0, 0, 0)


def _tanh_error(arguments: dict[str, Any], tanh_error: float) -> float:
    return tanh_error if "tanh" in arguments["score_mod"].__code__.co_names else 0


def _slope(arguments: dict[str, Any], scores: Tensor) -> Tensor:
    """Returns the most that the gradient function multiplies by."""
    positions = _positions(scores)
    if (gradient := arguments.get("score_mod_gradient")) is not None:
        return _derivative(lambda g: gradient(g, scores, *positions), torch.zeros_like(scores))
    return _derivative(lambda s: arguments["score_mod"](s, *positions), scores)


def modified(
    arguments: dict[str, Any], scores: Tensor, errors: Tensor, roundoff: float, tanh_error: float
) -> tuple[Tensor, Tensor]:
    """Returns the new scores, which autograd follows as the kernels should, and their errors."""
    old, positions = scores.detach(), _positions(scores)
    new = arguments["score_mod"](old, *positions)
    slope = _derivative(lambda s: arguments["score_mod"](s, *positions), old)
    size = torch.maximum(old.abs(), new.abs()).nan_to_num(0, 0, 0)
    errors = errors * (1 + slope.abs()) + 16 * roundoff * (size + INNER_MAGNITUDE)
    errors = errors + _tanh_error(arguments, tanh_error) * size

    def pull(grad: Tensor) -> Tensor:
        gradient = arguments.get("score_mod_gradient")
        pulled = grad * slope if gradient is None else gradient(grad, old, *positions)
        return pulled.where(grad != 0, 0)

    change = scores - old
    if change.requires_grad:
        change.register_hook(pull)
    return new + change, errors


def slope_and_bound(
    arguments: dict[str, Any], scores: Tensor, errors: Tensor
) -> tuple[Tensor, ...]:
    """Returns the gradient function's slope, and its error where the scores have `errors`."""
    slope = _slope(arguments, scores)
    return slope, (_slope(arguments, scores + errors) - slope).abs() + errors * (1 + slope.abs())
