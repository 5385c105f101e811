"""The gated delta net (GDN), which has one decay for each head."""

from typing import Any

from torch import Tensor

from treadle._errors import UnsupportedError
from treadle.fla import _rule


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **kwargs: Any,
) -> _rule.Pair:
    """Return the output, and the final state or None. `cu_seqlens_cpu` is never needed."""
    _rule.chunk_size(kwargs, "GDN")
    _rule.refuse_context(cp_context)
    keywords = {
        "scale": scale,
        "offsets": cu_seqlens,
        "normalize_qk": use_qk_l2norm_in_kernel,
        "transposed_states": _rule.is_transposed(state_v_first, kwargs),
        **_rule.decay_keywords(g, use_gate_in_kernel, A_log, dt_bias),
        **_rule.beta_keywords(use_beta_sigmoid_in_kernel, allow_neg_eigval),
    }
    return _rule.run(q, k, v, beta, initial_state, output_final_state, **keywords)


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> _rule.Pair:
    """Like `chunk_gated_delta_rule`. `gk` is a further decay for each channel of k."""
    if gv is not None:
        raise UnsupportedError("gv, a decay for each channel of v, is not served; use g or gk")
    if gk is not None:
        if use_gate_in_kernel:
            raise UnsupportedError("gk is not served with use_gate_in_kernel; activate g first")
        g = gk if g is None else gk.float() + g[..., None]
    keywords = {
        "scale": scale,
        "offsets": cu_seqlens,
        "normalize_qk": use_qk_l2norm_in_kernel,
        "transposed_states": _rule.is_transposed(state_v_first, kwargs),
        **_rule.decay_keywords(g, use_gate_in_kernel, A_log, dt_bias),
        **_rule.beta_keywords(use_beta_sigmoid_in_kernel, allow_neg_eigval),
    }
    return _rule.run(q, k, v, beta, initial_state, output_final_state, **keywords)


chunk_gdn = chunk_gated_delta_rule
fused_recurrent_gdn = fused_recurrent_gated_delta_rule
