"""GDN-2, whose decay, erase gate `b` and write gate `w` are all for each channel."""

from typing import Any

from torch import Tensor

from treadle.fla import _rule


def chunk_gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Return what `chunk_kda` does."""
    size = _rule.chunk_size(kwargs, "GDN-2")
    keywords = {
        "scale": scale,
        "offsets": cu_seqlens,
        "normalize_qk": use_qk_l2norm_in_kernel,
        "transposed_states": _rule.is_transposed(state_v_first, kwargs),
        "write": w,
        **_rule.decay_keywords(g, use_gate_in_kernel, A_log, dt_bias, lower_bound),
    }
    results = _rule.run(q, k, v, b, initial_state, output_final_state, **keywords)
    if not return_intermediate_states:
        return results
    return *results, _rule.chunk_states(k, v, b, initial_state, size, keywords)


def fused_recurrent_gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> _rule.Pair:
    """Return the output, and the final state or None."""
    keywords = {
        "scale": scale,
        "offsets": cu_seqlens,
        "normalize_qk": use_qk_l2norm_in_kernel,
        "transposed_states": _rule.is_transposed(state_v_first, kwargs),
        "write": w,
        **_rule.decay_keywords(g, use_gate_in_kernel, A_log, dt_bias, lower_bound),
    }
    return _rule.run(q, k, v, b, initial_state, output_final_state, **keywords)
