"""The gated delta product (GDP), which makes several updates for each token."""

from torch import Tensor

from treadle.fla import _rule


def chunk_gated_delta_product(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    num_householder: int,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
) -> _rule.Pair:
    """Return the output, and the final state or None. `g` may be None, for no decay."""
    return _rule.run(
        q, k, v, beta, initial_state, output_final_state, scale=scale, offsets=cu_seqlens,
        normalize_qk=use_qk_l2norm_in_kernel, decay=g, updates_per_token=num_householder,
    )  # fmt: skip
