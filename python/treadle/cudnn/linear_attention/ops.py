"""The delta rules on packed tokens: q is (T, H, K), and states are (N, HO, V, K).

HO, the heads of the gates and of the output, is the larger of q's and v's. The summaries, which
context parallelism composes, take the same keywords and are not differentiable.
"""

from typing import Any

from torch import Tensor

from treadle.cudnn.linear_attention._call import Call, Options, Pair, Results

__all__ = [
    "gated_delta_net",
    "gated_delta_net_summary",
    "gated_delta_net_summary_bwd",
    "gated_delta_net_v2",
    "gated_delta_net_v2_summary",
    "gated_delta_net_v2_summary_bwd",
    "gated_delta_product",
    "gated_delta_product_summary",
    "gated_delta_product_summary_bwd",
    "kimi_delta_attention",
    "kimi_delta_attention_summary",
    "kimi_delta_attention_summary_bwd",
]


def gated_delta_net(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    batch_invariant: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    gate_domain: str = "log",
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    checkpoint_every_n_tokens: int = 0,
    plan_name: str | None = None,
) -> Results:
    """GDN. Return the output and the final state, which is empty unless it is asked for.

    `checkpoint_every_n_tokens` adds a third result: the states before tokens 0, n, 2 n and so on of
    each sequence. It is slow, and reads `cu_seqlens` on the host.
    """
    options = Options(
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel, batch_invariant=batch_invariant,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel, allow_neg_eigval=allow_neg_eigval,
        safe_gate=safe_gate, gate_domain=gate_domain, a_log=a_log, dt_bias=dt_bias,
        checkpoint_every_n_tokens=checkpoint_every_n_tokens, plan_name=plan_name,
    )  # fmt: skip
    call = Call(k, g, beta, cu_seqlens, options)
    return call.run(q, v, scale, initial_state, output_final_state)


def kimi_delta_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    batch_invariant: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    gate_lower_bound: float | None = None,
    gate_domain: str = "log",
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    checkpoint_every_n_tokens: int = 0,
    plan_name: str | None = None,
) -> Results:
    """KDA: `gated_delta_net` with g of (T, HO, K)."""
    options = Options(
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel, batch_invariant=batch_invariant,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel, allow_neg_eigval=allow_neg_eigval,
        safe_gate=safe_gate, gate_lower_bound=gate_lower_bound, gate_domain=gate_domain,
        a_log=a_log, dt_bias=dt_bias, checkpoint_every_n_tokens=checkpoint_every_n_tokens,
        plan_name=plan_name,
    )  # fmt: skip
    call = Call(k, g, beta, cu_seqlens, options)
    return call.run(q, v, scale, initial_state, output_final_state)


def gated_delta_net_v2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    w: Tensor,
    cu_seqlens: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    batch_invariant: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    beta_guard: bool = False,
    safe_gate: bool = False,
    gate_domain: str = "log",
    gate_lower_bound: float | None = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    checkpoint_every_n_tokens: int = 0,
    plan_name: str | None = None,
) -> Results:
    """GDN-2: `kimi_delta_attention` with beta of (T, HO, K), and a write gate of (T, HO, V)."""
    options = Options(
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel, batch_invariant=batch_invariant,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel, allow_neg_eigval=allow_neg_eigval,
        beta_guard=beta_guard, safe_gate=safe_gate, gate_domain=gate_domain,
        gate_lower_bound=gate_lower_bound, a_log=a_log, dt_bias=dt_bias,
        checkpoint_every_n_tokens=checkpoint_every_n_tokens, plan_name=plan_name,
    )  # fmt: skip
    call = Call(k, g, beta, cu_seqlens, options, w=w)
    return call.run(q, v, scale, initial_state, output_final_state)


def gated_delta_product(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor,
    num_householder: int,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    batch_invariant: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    gate_domain: str = "log",
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    checkpoint_every_n_tokens: int = 0,
    plan_name: str | None = None,
) -> Results:
    """GDP: `gated_delta_net` with `num_householder` rows of k, v and beta for each token."""
    options = Options(
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel, batch_invariant=batch_invariant,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel, allow_neg_eigval=allow_neg_eigval,
        safe_gate=safe_gate, gate_domain=gate_domain, a_log=a_log, dt_bias=dt_bias,
        checkpoint_every_n_tokens=checkpoint_every_n_tokens, plan_name=plan_name,
    )  # fmt: skip
    call = Call(k, g, beta, cu_seqlens, options, updates=num_householder)
    return call.run(q, v, scale, initial_state, output_final_state)


def gated_delta_net_summary(
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor,
    *,
    initial_state: Tensor | None = None,
    **options: Any,
) -> Pair:
    """Return each sequence's final state, and the M for which it is `initial @ M + from_zero`."""
    return Call(k, g, beta, cu_seqlens, Options(**options)).summary(v, initial_state)


def gated_delta_net_summary_bwd(
    q: Tensor,
    k: Tensor,
    g: Tensor,
    beta: Tensor,
    dO: Tensor,
    cu_seqlens: Tensor,
    *,
    scale: float | None = None,
    d_final_state: Tensor | None = None,
    output_transition: bool = False,
    **options: Any,
) -> Tensor | Pair:
    """Return the gradient at the initial state, and with `output_transition` M's transpose too."""
    call = Call(k, g, beta, cu_seqlens, Options(**options))
    return call.summary_backward(q, dO, scale, d_final_state, output_transition)


def gated_delta_net_v2_summary(
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    w: Tensor,
    cu_seqlens: Tensor,
    *,
    initial_state: Tensor | None = None,
    **options: Any,
) -> Pair:
    """Return each sequence's final state, and the M for which it is `initial @ M + from_zero`."""
    return Call(k, g, beta, cu_seqlens, Options(**options), w=w).summary(v, initial_state)


def gated_delta_product_summary(
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor,
    num_householder: int,
    *,
    initial_state: Tensor | None = None,
    **options: Any,
) -> Pair:
    """Return each sequence's final state, and the M for which it is `initial @ M + from_zero`."""
    return Call(k, g, beta, cu_seqlens, Options(**options), updates=num_householder).summary(
        v, initial_state
    )


def gated_delta_product_summary_bwd(
    q: Tensor,
    k: Tensor,
    g: Tensor,
    beta: Tensor,
    dO: Tensor,
    cu_seqlens: Tensor,
    num_householder: int,
    *,
    scale: float | None = None,
    d_final_state: Tensor | None = None,
    output_transition: bool = False,
    **options: Any,
) -> Tensor | Pair:
    """Return the gradient at the initial state, and with `output_transition` M's transpose too."""
    call = Call(k, g, beta, cu_seqlens, Options(**options), updates=num_householder)
    return call.summary_backward(q, dO, scale, d_final_state, output_transition)


# The shapes of g and beta tell the variants apart.
kimi_delta_attention_summary = gated_delta_net_summary
kimi_delta_attention_summary_bwd = gated_delta_net_v2_summary_bwd = gated_delta_net_summary_bwd
