"""Operators that work along the last dim, on each row by itself."""

from typing import Any

from treadle.distributed._rules.notation import WHOLE, Like, Rule, Rules, alike, gradients, leading


def _rows(tensor: Any) -> str:
    return leading(tensor.ndim - 1) + "."


def _norm_inputs(a: Any) -> dict[str, str]:
    return alike("x weight bias residual mean inv_std grad_out grad_total", _rows(a.x))


def _norm(a: Any) -> Rule:
    exist = (True, a.residual is not None, a.subtract_mean, True)
    return Rule(_norm_inputs(a), [Like("x") if one else WHOLE for one in exist])


def _norm_backward(a: Any) -> Rule:
    return Rule(_norm_inputs(a), gradients("x weight bias", a.wanted))


_LMSD = alike("x u mask grad_y", "t.") | alike("mean inv_std", "t")


def _lmsd(a: Any) -> Rule:
    # What is dropped follows from the number of the row.
    drops = bool(a.dropout)
    return Rule(_LMSD, ["t.", "t", "t", *["t."] * drops], "t" * drops)


def _lmsd_backward(a: Any) -> Rule:
    return Rule(_LMSD, gradients("x u bias weight", (True, True, True, a.for_weight)))


def _top_k(a: Any) -> Rule:
    rows = _rows(a.scores)
    return Rule({"scores": rows, "lengths": rows[:-1]}, [rows] * 2)


def _gated_sum(a: Any) -> Rule:
    rows = _rows(a.gates)
    count = 1 if a.gradient is None else len(a.branches) + 1
    return Rule(alike("gates branches gradient", rows), [rows] * count)


RULES: Rules = {
    "treadle::norm": _norm,
    "treadle::norm_backward": _norm_backward,
    "treadle::lmsd": _lmsd,
    "treadle::lmsd_backward": _lmsd_backward,
    "treadle::top_k": _top_k,
    "treadle::gated_sum": _gated_sum,
}
