"""Products. The letters are m or t for rows, k for the depth and n for columns."""

from typing import Any

from treadle._matmul import GATED
from treadle.distributed._rules.notation import (
    Pieces,
    Repeated,
    Result,
    Rule,
    Rules,
    alike,
    gradients,
    leading,
)
from treadle.distributed._rules.quantized import matrix, with_matrices


def _product(left: int, right: int, inner: str) -> tuple[str, str, str]:
    """Return the letters of a, b and a @ b, given the numbers of dims of the first two."""
    batch = leading(max(left, right) - 2)
    rows, columns = "m" * (left > 1), "n" * (right > 1)
    return batch + rows + inner, batch + inner + columns, batch + rows + columns


def _arguments(a: Any) -> int:
    return 0 if a.activation is None else 2 if a.activation in GATED else 1


def _gates(a: Any, columns: int) -> Pieces:
    """Each gate among the columns before an activation must stay with its value."""
    return [("n", columns // 2 if a.interleaved else 1)] if _arguments(a) == 2 else []


def _kept_depth(a: Any) -> str:
    # Partial sums of narrow types would saturate or lose too much, and integers would be rounded.
    is_wide = a.dtype in (None, "float16", "bfloat16", "float32", "float64")
    return "" if is_wide and a.bias is None else "k"


def _matmul(a: Any) -> Rule:
    left, right, result = _product(a.a.ndim, a.b.ndim, "k")
    inputs = {"a": left, "b": right, "bias": result}
    results = [result] * (1 + a.keeps * _arguments(a))
    kept = "k" if a.activation else _kept_depth(a)
    return with_matrices(a, Rule(inputs, results, kept, _gates(a, matrix(a, "b").shape[-1])), "ab")


def _activation_backward(a: Any) -> Rule:
    rows = leading(a.kept[0].ndim - 1)
    inputs = {"grad_out": rows + ("." if a.weights else "n"), "weights": "n.", "kept": rows + "n"}
    return Rule(inputs, [rows + "n"], pieces=_gates(a, 2 * a.kept[0].shape[-1]))


def _gated_mlp(a: Any) -> Rule:
    x, w1, hidden = _product(a.x.ndim, a.w1.ndim, ".")
    out = hidden[:-1] + "."
    inputs = {"x": x, "w1": w1, "bias1": hidden, "w2": "n.", "bias2": out}
    results = [out, *[hidden] * (1 + _arguments(a))]
    return Rule(inputs, results, "n" if a.bias2 else "", _gates(a, a.w1.shape[-1]))


_GROUPED = {"a": ".k", "b": ".kn"} | alike("bias grad_out", ".n")


def _grouped_matmul_backward(a: Any) -> Rule:
    found: tuple[Result, ...] = (".k", ".nk" if a.transposes else ".kn", Repeated(".n"))
    return Rule(_GROUPED, [x for x, is_wanted in zip(found, a.wanted, strict=True) if is_wanted])


def _moe_inputs(a: Any) -> dict[str, str]:
    tokens = "t".ljust(a.x.ndim, ".") if a.x.ndim > 1 else "."
    inputs = alike("x grad_out logits experts scores routing", tokens)
    return inputs | {"w1": "..n", "bias1": ".n", "w2": ".n."}


def _moe_saved(a: Any, has_logits: bool) -> list[str]:
    """They hold each rank's own sort of its tokens."""
    return ["", "t", "t.", "t", *["t."] * (2 * has_logits), *["tn"] * _arguments(a)]


def _moe(a: Any) -> Rule:
    inputs = _moe_inputs(a)
    results: list[Result] = [inputs["x"]]
    if a.keeps:
        results += map(Repeated, _moe_saved(a, a.logits is not None))
    rule = Rule(inputs, results, "n" if a.bias2 else "", _gates(a, matrix(a, "w1").shape[-1]))
    return with_matrices(a, rule, ("w1", "w2"))


def _moe_backward(a: Any) -> Rule:
    inputs = {**_moe_inputs(a), "saved": _moe_saved(a, len(a.saved) > 4 + _arguments(a))}
    found: list[Result] = list(gradients("x w1 w2 bias1 bias2 routing", [True] * 6))
    found[1:3] = ".n." if a.transposed[0] else "..n", "..n" if a.transposed[1] else ".n."
    results = [x for x, is_wanted in zip(found, a.wanted, strict=True) if is_wanted]
    return Rule(inputs, results, "n" if a.bias2 else "", _gates(a, a.w1.shape[-1]), "saved")


RULES: Rules = {
    "treadle::matmul": _matmul,
    "treadle::quantized_matmul": _matmul,
    "treadle::activation_backward": _activation_backward,
    "treadle::gated_mlp": _gated_mlp,
    "treadle::grouped_matmul": lambda a: with_matrices(
        a, Rule(_GROUPED, [".n"], _kept_depth(a)), "ab"
    ),
    "treadle::grouped_matmul_backward": _grouped_matmul_backward,
    "treadle::moe": _moe,
    "treadle::moe_backward": _moe_backward,
    "cudnn::moe_grouped_matmul": lambda _: Rule({"token": "..k", "weight": ".kn"}, ["..n"]),
}
