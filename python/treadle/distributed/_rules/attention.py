"""Softmax attention and HSTU's, their masks and caches, and linear attention.

The letters are b for sequences, s for queries and h for heads.
"""

from collections.abc import Sequence
from typing import Any

from treadle._score_function import positions_read
from treadle.distributed._rules.notation import (
    WHOLE,
    Like,
    Repeated,
    Result,
    Rule,
    Rules,
    alike,
    any_given,
    from_the_left,
    gradients,
    unequal,
)


def _rows(tensor: Any, layout: str, rows: str = ".", batch: str = "b") -> str:
    if tensor.ndim == 3:
        return rows + "h."
    return batch + (rows + "h." if layout == "bshd" else "h" + rows + ".")


def _kept_in_attention(a: Any) -> str:
    """Return the letters whose positions matter, which would be each rank's own."""
    if a.dropout or a.simulate_nvfp4 or a.score_arrays:
        return "bhs"
    kept = "bs" if any_given(a, "q_offsets kv_offsets") else ""
    if a.score_program is not None:
        kept += "".join("bhs."[axis] for axis in positions_read(a.score_program))
    positional = "window_left window_right alibi_slopes q_lengths mask_by_queries"
    has_block_scales = a.q_descale is not None and a.q_descale.ndim > 2
    return kept + "s" * (a.causal or has_block_scales or any_given(a, positional))


def _attention_rule(a: Any, results: Sequence[Result]) -> Rule:
    inputs = alike("q qv out grad_out", _rows(a.q, a.layout, "s"))
    for name, tables in (("k", "page_table"), ("v", "page_table v_page_table")):
        inputs[name] = _rows(getattr(a, name), a.layout, batch="." if any_given(a, tables) else "b")
    for name in "qkv":
        scales = getattr(a, f"{name}_descale")
        inputs[f"{name}_descale"] = inputs[name] if scales and scales.ndim > 2 else "bh"
    inputs |= alike("lse grad_lse", "bhs") | {"bias": "bhs.", "sinks": "h", "alibi_slopes": "bh"}
    inputs |= alike("mask_by_queries mask_by_keys mask_intervals mask_bits", "bh..")
    inputs |= from_the_left(a, "q_lengths kv_lengths kv_starts page_table v_page_table", "b")
    return Rule(inputs, results, _kept_in_attention(a))


def _attention(a: Any) -> Rule:
    return _attention_rule(a, [Like("q"), "bhs"[-(a.q.ndim - 1) :]])


def _attention_backward(a: Any) -> Rule:
    wanted = (True, True, True, a.bias_gradient, a.sinks_gradient)
    return _attention_rule(a, gradients("q k v bias sinks", wanted))


def _merge_attention(a: Any) -> Rule:
    out, lse = _rows(a.outputs[0], a.layout, "s"), "bhs"[-(a.outputs[0].ndim - 1) :]
    return Rule({"outputs": out, "lses": lse}, [out, lse])


def _plan_mask(a: Any) -> Rule:
    maps = ["bh.." if offsets is None else "h.." for offsets in (a.q_offsets, a.kv_offsets)]
    inputs = alike("intervals bits blocks", "bh..") | {"counts": "bh."}
    return Rule(inputs, maps, "b" * any_given(a, "q_offsets kv_offsets"))


def _append_kv(a: Any) -> Rule:
    tensors = {name: getattr(a, name) for name in ("k", "v", "k_cache", "v_cache", "q")}
    inputs = {name: _rows(x, a.layout) for name, x in tensors.items() if x}
    inputs |= from_the_left(a, "kv_lengths positions q_positions", "b")
    inputs |= alike("k_descale v_descale", "bh")
    # Every replica of a pool needs the rows of all sequences.
    kept = "b" * any_given(a, "kv_offsets q_offsets page_table v_page_table")
    kept += unequal(a, inputs, "k_cache", "k") + unequal(a, inputs, "v_cache", "v")
    return Rule(inputs, [Repeated("b"), Repeated(Like("q")) if a.q else WHOLE], kept)


def _delta_rule_rule(a: Any, results: Sequence[Result], updates: bool = False) -> Rule:
    inputs = from_the_left(a, "q k v beta decay write grad_out", "b.h")
    inputs |= from_the_left(a, "a_log dt_bias", "h")
    inputs |= alike("initial_state grad_final_state", "bh..")
    kept = "b" * any_given(a, "offsets state_slots")
    return Rule(
        inputs, results, kept + (unequal(a, inputs, "initial_state", "v") if updates else "")
    )


def _delta_rule(a: Any) -> Rule:
    pairs = zip(("b.h.", "bh.."), a.wanted, strict=True)
    return _delta_rule_rule(a, [letters if is_wanted else WHOLE for letters, is_wanted in pairs])


def _delta_rule_backward(a: Any) -> Rule:
    names = "q k v beta decay write initial_state a_log dt_bias"
    return _delta_rule_rule(a, gradients(names, a.wanted))


RULES: Rules = {
    "treadle::attention": _attention,
    "treadle::attention_backward": _attention_backward,
    "treadle::hstu_attention": lambda a: _attention_rule(a, [Like("q")]),
    "treadle::hstu_attention_backward": lambda a: _attention_rule(a, [Like(x) for x in "qkv"]),
    "treadle::merge_attention": _merge_attention,
    "treadle::plan_mask": _plan_mask,
    "treadle::append_kv": _append_kv,
    "treadle::delta_rule": _delta_rule,
    "treadle::delta_rule_update": lambda a: _delta_rule_rule(a, ["b.h."], updates=True),
    "treadle::delta_rule_backward": _delta_rule_backward,
}
