"""Translates the arguments that FLA's delta rules share."""

import warnings
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from treadle._delta_rule import Transition, delta_rule, delta_rule_transition
from treadle._dtensors import beside, is_dtensor, whole
from treadle._errors import InvalidArgumentError, UnsupportedError

Keywords = dict[str, Any]
Pair = tuple[Tensor, Tensor | None]

# FLA's chunk sizes, and how it words them.
_CHUNK_SIZES = {
    "GDN": ((16, 32, 64), "16, 32, or 64"),
    "KDA": ((32, 64), "either 32 or 64"),
    "GDN-2": ((64,), "64"),
}


def chunk_size(kwargs: Mapping[str, Any], variant: str) -> int:
    """It only spaces the intermediate states, since Treadle chooses its own chunks."""
    size, (sizes, wording) = kwargs.get("chunk_size", 64), _CHUNK_SIZES[variant]
    if size not in sizes:
        raise InvalidArgumentError(f"`chunk_size` must be {wording} for {variant}, but is {size}")
    return int(size)


def is_transposed(state_v_first: bool, kwargs: Mapping[str, Any]) -> bool:
    """Read the options that older releases of FLA had."""
    if kwargs.get("head_first"):
        raise InvalidArgumentError("head_first is set, but the tensors must be (B, T, H, ...)")
    if "transpose_state_layout" not in kwargs:
        return state_v_first
    advice = "transpose_state_layout is the old name of state_v_first; give that alone"
    if state_v_first:
        raise InvalidArgumentError(advice)
    warnings.warn(advice, DeprecationWarning, stacklevel=3)
    return bool(kwargs["transpose_state_layout"])


def refuse_context(cp_context: object) -> None:
    if cp_context is not None:
        raise UnsupportedError(
            "cp_context is not served; compose the ranks' treadle.delta_rule_transition instead"
        )


def beta_keywords(use_sigmoid: bool, allow_neg_eigval: bool) -> Keywords:
    if allow_neg_eigval and not use_sigmoid:
        raise InvalidArgumentError("allow_neg_eigval needs use_beta_sigmoid_in_kernel")
    doubled = "doubled_sigmoid" if allow_neg_eigval else "sigmoid"
    return {"beta_activation": doubled if use_sigmoid else "none"}


def decay_keywords(
    g: Tensor | None,
    use_gate: bool = False,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
) -> Keywords:
    if not use_gate:
        return {"decay": g}
    if g is None or (a_log is None and lower_bound is None):
        raise InvalidArgumentError("use_gate_in_kernel needs g, and A_log or a lower_bound")
    if dt_bias is not None and dt_bias.numel() == g.shape[2:].numel():
        dt_bias = dt_bias.reshape(g.shape[2:])
    return {
        "decay": g,
        "decay_activation": "softplus" if lower_bound is None else "sigmoid",
        "a_log": None if a_log is None else a_log.reshape(-1),
        "dt_bias": dt_bias,
        "lower_bound": lower_bound,
    }


def _in_one_type(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return (q, k, v) if q.dtype == k.dtype == v.dtype else (q.float(), k.float(), v.float())


def run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    **keywords: Any,
) -> Pair:
    """Call `treadle.delta_rule` with its own `keywords`."""
    if beta is None:
        beta = v.new_ones(()).expand(v.shape[:3])
    elif beta.dim() == 4 and keywords.get("write") is None:
        raise UnsupportedError("beta has a value for each channel; it must be (B, T, HV)")
    if initial_state is not None and not keywords.get("update_state"):
        initial_state = initial_state.float()
    results = delta_rule(
        *_in_one_type(q, k, v),
        beta,
        initial_state=initial_state,
        return_state=output_final_state,
        **keywords,
    )
    out, state = results if output_final_state else (results, None)
    return out.to(v.dtype), state


def chunk_states(
    k: Tensor, v: Tensor, beta: Tensor, initial_state: Tensor | None, size: int, keywords: Keywords
) -> Tensor:
    """Return the state before each chunk, (B, chunks, HV, K, V). The host reads the offsets."""
    if is_dtensor(k):
        plain = {name: whole(x) for name, x in keywords.items()}
        return beside(
            k, chunk_states(whole(k), whole(v), whole(beta), whole(initial_state), size, plain)
        )
    batch, tokens = k.shape[0], k.shape[1] // keywords.get("updates_per_token", 1)
    offsets, transposed = keywords["offsets"], keywords["transposed_states"]
    bounds = [i * tokens for i in range(batch + 1)]
    if offsets is not None:
        bounds = offsets.clamp(0, tokens).tolist()
    starts = [range(first, end, size) for first, end in pairwise(bounds)]
    packed = {name: x for name, x in keywords.items() if name not in ("scale", "transposed_states")}
    packed |= {
        x: packed[x].flatten(0, 1)[None] for x in ("decay", "write") if packed.get(x) is not None
    }
    packed["offsets"] = torch.tensor([*(x for run in starts for x in run), bounds[-1]]).to(k.device)
    rows = (x.flatten(0, 1)[None] for x in (*_in_one_type(k, k, v)[1:], beta))
    with torch.no_grad():
        matrices, added = delta_rule_transition(*rows, **packed)

    states, chunk = torch.empty_like(added), 0
    for index, sequence in enumerate(starts):
        state = added.new_zeros(added.shape[1:])
        if initial_state is not None:
            state = (initial_state.mT if transposed else initial_state)[index].detach().float()
        for _ in sequence:
            states[chunk] = state
            state, chunk = Transition(matrices[chunk], added[chunk]).apply(state), chunk + 1
    oriented: Tensor = (states.mT if transposed else states).unflatten(
        0, (batch, chunk // max(batch, 1))
    )
    return oriented.to(k.dtype).contiguous()
