"""Convolutions and pooling. The letters are b for the batch and c for channels."""

from collections.abc import Sequence
from typing import Any

from treadle.distributed._rules.notation import (
    WHOLE,
    Like,
    Pieces,
    Result,
    Rule,
    Rules,
    alike,
    gradients,
    unequal,
)


def _causal_conv_rule(a: Any, results: Sequence[Result]) -> Rule:
    inputs = alike("x state grad_out grad_state", "bc.") | alike("weight mixer", "c.")
    inputs |= {"bias": "c", "sequence_ids": "b."}
    triples = [("c", a.x.shape[1] // 3)] if a.form == "b2b" else []
    return Rule(inputs, results, "b" * (a.offsets is not None), triples)


def _causal_conv(a: Any) -> Rule:
    return _causal_conv_rule(a, ["bc.", "bc." if a.wants_state else WHOLE])


def _causal_conv_backward(a: Any) -> Rule:
    return _causal_conv_rule(a, gradients("x weight bias mixer state", a.wanted))


def _causal_conv_update(a: Any) -> Rule:
    inputs = {"x": "bc", "state": "bc.", "weight": "c.", "bias": "c"}
    return Rule(inputs, ["bc"], "b" * (a.slots is not None) + unequal(a, inputs, "state", "x"))


def _conv_letters(x: Sequence[int], weight: Sequence[int]) -> tuple[list[str], Pieces]:
    """Return those of x, the weight and the result, given two shapes. Groups stay whole."""
    groups = x[1] // max(weight[1], 1) if len(weight) > 1 else 1
    letters = [first.ljust(len(x), ".") for first in ("bc" if groups > 1 else "b", "c", "bc")]
    is_depthwise = groups == x[1] == weight[0]
    return letters, [] if groups == 1 or is_depthwise else [("c", groups)]


def _conv(a: Any) -> Rule:
    (x, weight, out), pieces = _conv_letters(a.x.shape, a.weight.shape)
    inputs = {"x": x, "weight": weight, "bias": "c", "residual": out}
    return Rule(inputs, [out] * (1 + a.keeps), pieces=pieces)


def _conv_gradient(a: Any) -> Rule:
    shapes = (a.other.shape, a.shape) if a.is_of_weight else (a.shape, a.other.shape)
    (x, weight, out), pieces = _conv_letters(*shapes)
    other, result = (x, weight) if a.is_of_weight else (weight, x)
    return Rule({"grad_out": out, "other": other}, [result], pieces=pieces)


RULES: Rules = {
    "treadle::causal_conv": _causal_conv,
    "treadle::causal_conv_backward": _causal_conv_backward,
    "treadle::causal_conv_update": _causal_conv_update,
    "treadle::conv": _conv,
    "treadle::conv_gradient": _conv_gradient,
    "treadle::pool": lambda a: Rule(alike("x grad_out", "bc".ljust(a.x.ndim, ".")), [Like("x")]),
}
