"""The delta rule without decay."""

from typing import Any

from torch import Tensor

from treadle.fla import _rule


def chunk_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> _rule.Pair:
    """Return the output, and the final state or None."""
    _rule.chunk_size(kwargs, "GDN")
    return _rule.run(
        q, k, v, beta, initial_state, output_final_state, scale=scale, offsets=cu_seqlens,
        normalize_qk=use_qk_l2norm_in_kernel, transposed_states=_rule.is_transposed(False, kwargs),
    )  # fmt: skip


def fused_recurrent_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> _rule.Pair:
    """Like `chunk_delta_rule`. By default beta is 1."""
    return _rule.run(
        q, k, v, beta, initial_state, output_final_state, scale=scale, offsets=cu_seqlens,
        normalize_qk=use_qk_l2norm_in_kernel,
    )  # fmt: skip
