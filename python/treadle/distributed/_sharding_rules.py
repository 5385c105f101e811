"""Along which dims each operator may be cut, in the manner of einsum.

A letter names a dim that may be cut in all the tensors that have it, and a dot one that may not.
An input without the letter is replicated. A result without it is a partial sum.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle._matmul import GATED

# Stands for a result that is the same on every rank, such as one without elements.
WHOLE = None
# These are cut evenly, in multiples of so many. An uneven cut could leave a rank without heads,
# and interleaved gates must stay with their values.
GRANULES = {"h": 1, "g": 2}
_LEADING = "ABCDEFGHIJKLMNOP"


@dataclass(frozen=True)
class Like:
    """A result with the dims of an input, such as its gradient."""

    name: str


@dataclass(frozen=True)
class Rule:
    """The letters of the inputs, which match their last dims, and those of the results.

    Attributes:
        kept: Letters that may not be cut in this call.
        pinned: A list of tensors that must stay where they are.
    """

    inputs: Mapping[str, str | Sequence[str]]
    results: Sequence[str | Like | None]
    kept: str = ""
    pinned: str | None = None


def _leading(count: int) -> str:
    return _LEADING[len(_LEADING) - max(count, 0) :]


def _any_given(a: Any, names: str) -> bool:
    return any(getattr(a, name) is not None for name in names.split())


def _gradients(names: str, wanted: Sequence[bool]) -> list[Like]:
    return [Like(name) for name, is_wanted in zip(names.split(), wanted, strict=True) if is_wanted]


def _rows(tensor: Any, layout: str) -> str:
    return ".h." if tensor.ndim == 3 else "b.h." if layout == "bshd" else "bh.."


def _attention_rule(a: Any, results: Sequence[str | Like]) -> Rule:
    inputs = {name: _rows(getattr(a, name), a.layout) for name in "qkv"}
    inputs |= dict.fromkeys(("qv", "out", "grad_out"), inputs["q"])
    inputs |= dict.fromkeys(("lse", "grad_lse"), "bh.")
    inputs |= dict.fromkeys(("q_lengths", "kv_lengths", "kv_starts"), "b")
    inputs |= {"bias": "bh..", "sinks": "h", "alibi_slopes": "bh"}
    for name in ("q", "k", "v"):
        scales = getattr(a, f"{name}_descale")
        inputs[f"{name}_descale"] = inputs[name] if getattr(scales, "ndim", 0) > 2 else "bh"
    kept = "b" if _any_given(a, "q_offsets kv_offsets page_table v_page_table") else ""
    # These read the numbers of sequences and heads, which would be each rank's own.
    if a.dropout or a.simulate_nvfp4 or _any_given(a, "score_program mask_by_queries"):
        kept = "bh"
    return Rule(inputs, results, kept)


def _attention(a: Any) -> Rule:
    return _attention_rule(a, [Like("q"), "bh."[-(a.q.ndim - 1) :]])


def _attention_backward(a: Any) -> Rule:
    wanted = (True, True, True, a.bias_gradient, a.sinks_gradient)
    return _attention_rule(a, _gradients("q k v bias sinks", wanted))


def _merge_attention(a: Any) -> Rule:
    dims = a.outputs[0].ndim
    out, lse = ("bshd" if dims == 3 else a.layout)[-dims:].replace("d", "."), "bhs"[-(dims - 1) :]
    return Rule({"outputs": out, "lses": lse}, [out, lse])


def _norm_inputs(a: Any) -> dict[str, str]:
    names = "x weight bias residual mean inv_std grad_out grad_total"
    return dict.fromkeys(names.split(), _leading(a.x.ndim - 1) + ".")


def _norm(a: Any) -> Rule:
    exist = (True, a.residual is not None, a.subtract_mean, True)
    return Rule(_norm_inputs(a), [Like("x") if one else WHOLE for one in exist])


def _norm_backward(a: Any) -> Rule:
    return Rule(_norm_inputs(a), _gradients("x weight bias", a.wanted))


def _product(left: int, right: int, inner: str, columns: str) -> tuple[str, str, str]:
    """Return the letters of a, b and a @ b, given the numbers of dims of the first two."""
    batch = _leading(max(left, right) - 2)
    rows, columns = "m" * (left > 1), columns * (right > 1)
    return batch + rows + inner, batch + inner + columns, batch + rows + columns


def _arguments(a: Any) -> int:
    return 0 if a.activation is None else 2 if a.activation in GATED else 1


def _hidden(a: Any) -> str:
    """Return the letter of the columns before an activation. Each gate must stay with its value."""
    return "n" if _arguments(a) < 2 else "g" if a.interleaved else "."


def _matmul(a: Any) -> Rule:
    left, right, result = _product(a.a.ndim, a.b.ndim, "k", _hidden(a))
    # Partial sums of narrow types would saturate, or lose too much.
    is_wide = a.dtype in (None, "float16", "bfloat16", "float32", "float64", "int32")
    kept = "" if is_wide and a.bias is None and a.activation is None else "k"
    results = [result] * (1 + a.keeps * _arguments(a))
    return Rule({"a": left, "b": right, "bias": result}, results, kept)


def _activation_backward(a: Any) -> Rule:
    rows = _leading(a.kept[0].ndim - 1)
    sums = rows + _hidden(a)
    grad_out = sums if a.weights is None else rows + "."
    return Rule({"grad_out": grad_out, "weights": sums[-1] + ".", "kept": sums}, [sums])


def _gated_mlp(a: Any) -> Rule:
    x, w1, hidden = _product(a.x.ndim, a.w1.ndim, ".", _hidden(a))
    out = hidden[:-1] + "."
    inputs = {"x": x, "w1": w1, "bias1": hidden, "w2": hidden[-1] + ".", "bias2": out}
    return Rule(inputs, [out, *[hidden] * (1 + _arguments(a))], "" if a.bias2 is None else "ng")


def _grouped_matmul(a: Any) -> Rule:
    kept = "n" if _any_given(a, "a_scales b_scales") else ""
    return Rule({"b": "..n", "bias": ".n"}, [".n"], kept)


def _grouped_matmul_backward(a: Any) -> Rule:
    gradients = ("..", ".n." if a.transposes else "..n", ".n")
    results = [x for x, is_wanted in zip(gradients, a.wanted, strict=True) if is_wanted]
    return Rule({"grad_out": ".n", "b": "..n", "bias": ".n"}, results)


def _moe_saved(has_logits: bool, a: Any) -> list[str]:
    """They hold each rank's own sort of its tokens, and mean nothing on another."""
    return ["", "t", "t.", "t", *["t."] * (2 * has_logits + _arguments(a))]


def _moe(a: Any) -> Rule:
    tokens = ("t" + "." * (a.x.ndim - 1)) if a.x.ndim > 1 else "."
    saved = [x or WHOLE for x in _moe_saved(a.logits is not None, a)] if a.keeps else []
    return Rule(dict.fromkeys(("x", "logits", "experts", "scores"), tokens), [tokens, *saved])


def _moe_backward(a: Any) -> Rule:
    tokens = ("t" + "." * (a.x.ndim - 1)) if a.x.ndim > 1 else "."
    saved = _moe_saved(len(a.saved) > 4 + _arguments(a), a)
    inputs = {**dict.fromkeys(("grad_out", "x", "routing"), tokens), "saved": saved}
    return Rule(inputs, _gradients("x w1 w2 bias1 bias2 routing", a.wanted), pinned="saved")


def _delta_rule_inputs(a: Any) -> dict[str, str]:
    inputs = dict.fromkeys(("initial_state", "grad_final_state"), "bh..")
    for name in ("q", "k", "v", "beta", "decay", "write", "grad_out"):
        inputs[name] = "b.h."[: getattr(getattr(a, name, None), "ndim", 0)]
    return inputs | {"a_log": "h", "dt_bias": "h."[: getattr(a.dt_bias, "ndim", 0)]}


def _delta_rule(a: Any) -> Rule:
    results = [x if y else WHOLE for x, y in zip(("b.h.", "bh.."), a.wanted, strict=True)]
    return Rule(_delta_rule_inputs(a), results, "" if a.offsets is None else "b")


def _delta_rule_backward(a: Any) -> Rule:
    results = _gradients("q k v beta decay write initial_state a_log dt_bias", a.wanted)
    return Rule(_delta_rule_inputs(a), results, "" if a.offsets is None else "b")


def _causal_conv_rule(a: Any, results: Sequence[str | Like | None]) -> Rule:
    inputs = dict.fromkeys(("x", "state", "grad_out", "grad_state"), "bd.")
    inputs |= {"weight": "d.", "mixer": "d.", "bias": "d", "sequence_ids": "b."}
    # The one row of such a mixer would pass for a broadcast.
    is_one_triple = a.form == "b2b" and a.x.shape[1] == 3
    return Rule(inputs, results, "b" * (a.offsets is not None) + "d" * is_one_triple)


def _causal_conv(a: Any) -> Rule:
    return _causal_conv_rule(a, ["bd.", "bd." if a.wants_state else WHOLE])


def _causal_conv_backward(a: Any) -> Rule:
    return _causal_conv_rule(a, _gradients("x weight bias mixer state", a.wanted))


def _images(tensor: Any, channels: str = ".") -> str:
    return "b" + channels + "." * int(tensor.ndim - 2)


def _conv(a: Any) -> Rule:
    return Rule(dict.fromkeys(("x", "residual"), _images(a.x)), [_images(a.x)] * (1 + a.keeps))


def _conv_gradient(a: Any) -> Rule:
    images = _images(a.grad_out)
    if a.is_of_weight:
        return Rule({"grad_out": images, "other": images}, ["." * len(images)])
    return Rule({"grad_out": images}, [images])


def _pool(a: Any) -> Rule:
    return Rule(dict.fromkeys(("x", "grad_out"), _images(a.x, "c")), [Like("x")])


def _top_k(a: Any) -> Rule:
    rows = _leading(a.scores.ndim - 1)
    return Rule({"scores": rows + ".", "lengths": rows}, [rows + "."] * 2)


_SPARSE = {**dict.fromkeys(("q", "out", "grad_out"), "th."), "lse": "th", "sinks": "h"}
_SPARSE |= {"indices": "t.", "lengths": "t"}


def _sparse_attention(a: Any) -> Rule:
    return Rule(_SPARSE, ["th.", *["th"] * a.statistics])


def _sparse_attention_backward(a: Any) -> Rule:
    return Rule(_SPARSE, _gradients("q kv sinks", (True, True, a.sinks is not None)))


# Each takes the operator's arguments as attributes.
RULES: dict[str, Callable[[Any], Rule]] = {
    "attention": _attention,
    "attention_backward": _attention_backward,
    "hstu_attention": lambda a: _attention_rule(a, [Like("q")]),
    "hstu_attention_backward": lambda a: _attention_rule(a, [Like(name) for name in "qkv"]),
    "merge_attention": _merge_attention,
    "norm": _norm,
    "norm_backward": _norm_backward,
    "matmul": _matmul,
    "activation_backward": _activation_backward,
    "gated_mlp": _gated_mlp,
    "grouped_matmul": _grouped_matmul,
    "grouped_matmul_backward": _grouped_matmul_backward,
    "moe": _moe,
    "moe_backward": _moe_backward,
    "delta_rule": _delta_rule,
    "delta_rule_backward": _delta_rule_backward,
    "causal_conv": _causal_conv,
    "causal_conv_backward": _causal_conv_backward,
    "conv": _conv,
    "conv_gradient": _conv_gradient,
    "pool": _pool,
    "top_k": _top_k,
    "sparse_attention": _sparse_attention,
    "sparse_attention_backward": _sparse_attention_backward,
}
