"""Kimi delta attention (KDA), which has a decay for each channel of k."""

from typing import Any

from torch import Tensor

from treadle._errors import UnsupportedError
from treadle.fla import _rule


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Return the output, the final state or None, and if asked the state before each chunk.

    `safe_gate` and `disable_recompute` choose among FLA's kernels, and change nothing here.
    """
    size = _rule.chunk_size(kwargs, "KDA")
    _rule.refuse_context(cp_context)
    keywords = {
        "scale": scale,
        "offsets": cu_seqlens,
        "normalize_qk": use_qk_l2norm_in_kernel,
        "transposed_states": _rule.is_transposed(state_v_first, kwargs),
        **_rule.decay_keywords(g, use_gate_in_kernel, A_log, dt_bias, lower_bound),
        **_rule.beta_keywords(use_beta_sigmoid_in_kernel, allow_neg_eigval),
    }
    results = _rule.run(q, k, v, beta, initial_state, output_final_state, **keywords)
    if not return_intermediate_states:
        return results
    return *results, _rule.chunk_states(k, v, beta, initial_state, size, keywords)


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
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
        **_rule.decay_keywords(g, use_gate_in_kernel, A_log, dt_bias, lower_bound),
        **_rule.beta_keywords(use_beta_sigmoid_in_kernel, allow_neg_eigval),
    }
    return _rule.run(q, k, v, beta, initial_state, output_final_state, **keywords)


def fused_recurrent_kda_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_state: Tensor | None = None,
    scale: float | None = None,
    output_final_state: bool = False,
    inplace_final_state: bool = True,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> _rule.Pair:
    """A server's decode step: it updates `initial_state`, or its slots `ssm_state_indices`."""
    if num_accepted_tokens is not None or (
        ssm_state_indices is not None and ssm_state_indices.dim() != 1
    ):
        raise UnsupportedError(
            "a state for each speculated token is not served; leave out num_accepted_tokens, and "
            "give ssm_state_indices one slot for each sequence"
        )
    keywords = {
        "scale": scale,
        "offsets": cu_seqlens,
        "normalize_qk": use_qk_l2norm_in_kernel,
        "transposed_states": _rule.is_transposed(state_v_first, kwargs),
        "update_state": inplace_final_state,
        "state_slots": ssm_state_indices,
        **_rule.decay_keywords(g, use_gate_in_kernel, A_log, dt_bias, lower_bound),
        **_rule.beta_keywords(use_beta_sigmoid_in_kernel, allow_neg_eigval),
    }
    wants_state = output_final_state or inplace_final_state
    result, state = _rule.run(q, k, v, beta, initial_state, wants_state, **keywords)
    return result if out is None else out.copy_(result), state
