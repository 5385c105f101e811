"""The indexer, and attention to chosen keys: b is for sequences, s for queries and h for heads."""

from typing import Any

from treadle.distributed._rules.notation import (
    Like,
    Result,
    Rule,
    Rules,
    alike,
    any_given,
    from_the_left,
    gradients,
)


def _selection(a: Any) -> Rule:
    is_packed = any_given(a, "q_offsets kv_offsets")
    batch = "" if is_packed else "b"
    has_one_group = a.k.ndim < a.q.ndim or a.k.shape[-2] == 1
    groups = "" if a.k.ndim < a.q.ndim else "." if has_one_group else "h"
    heads, keys, by_group = batch + "sh", batch + "." + groups, batch + "s" + groups + "."
    inputs = alike("q out", heads + ".") | alike("weights lse q_descale", heads)
    inputs |= alike("k v", keys + ".") | {"k_descale": keys, "indices": by_group}
    inputs |= from_the_left(a, "q_positions kv_lengths", "b")
    inputs["gradient"] = heads + "." if a.v else by_group
    kept = "bs" * is_packed + "s" * a.causal

    results: list[Result]
    if a.gradient:
        results = [Like("q"), Like("k"), Like("v" if a.v else "weights")]
    elif a.v:
        results = [heads + ".", heads]
    elif a.form == "top_keys":
        # The scores of some of a group's heads are a partial sum, from which nothing can be chosen.
        results, kept = [by_group] * 2, kept + "h" * has_one_group
    else:
        results = [by_group]
    return Rule(inputs, results, kept)


_SPARSE = alike("q out grad_out", "sh.") | {"lse": "sh", "sinks": "h"}
_SPARSE |= {"indices": "s.", "lengths": "s"}


def _sparse_attention_backward(a: Any) -> Rule:
    return Rule(_SPARSE, gradients("q kv sinks", (True, True, a.sinks is not None)))


RULES: Rules = {
    "treadle::selection": _selection,
    "treadle::sparse_attention": lambda a: Rule(_SPARSE, ["sh.", *["sh"] * a.statistics]),
    "treadle::sparse_attention_backward": _sparse_attention_backward,
}
