"""`pygraph.sdpa_fp8` and `pygraph.sdpa_mxfp8`, with their backward passes."""

from typing import Any

from treadle.cudnn import _enums
from treadle.cudnn._attention import (
    Attention,
    ScoreMod,
    band_attributes,
    optional_count,
    scale_and_dropout,
    wants_stats,
)
from treadle.cudnn._tensor import tensor

_NOT_SET = _enums.data_type.NOT_SET
_TOP_LEFT = _enums.diagonal_alignment.TOP_LEFT
_AUTO = _enums.attention_implementation.AUTO
_GRADIENTS = ("dQ", "dK", "dV", "Amax_dQ", "Amax_dK", "Amax_dV")


class Float8Attention(Attention):
    def sdpa_fp8(
        self,
        q: tensor,
        k: tensor,
        v: tensor,
        descale_q: tensor,
        descale_k: tensor,
        descale_v: tensor,
        descale_s: tensor,
        scale_s: tensor,
        scale_o: tensor,
        is_inference: bool | None = None,
        attn_scale: float | tensor | None = None,
        bias: tensor | None = None,
        use_alibi_mask: bool = False,
        use_padding_mask: bool = False,
        seq_len_q: tensor | None = None,
        seq_len_kv: tensor | None = None,
        use_causal_mask: bool = False,
        use_causal_mask_bottom_right: bool = False,
        sliding_window: int | None = None,
        diagonal_alignment: Any = _TOP_LEFT,
        left_bound: int | None = None,
        right_bound: int | None = None,
        dropout: tuple[Any, ...] | None = None,
        rng_dump: tensor | None = None,
        paged_attention_k_table: tensor | None = None,
        paged_attention_v_table: tensor | None = None,
        paged_attention_max_seq_len_kv: int | None = None,
        max_total_seq_len_q: int | None = None,
        max_total_seq_len_kv: int | None = None,
        compute_data_type: Any = _NOT_SET,
        name: str = "",
        fn: ScoreMod | None = None,
        generate_stats: bool | None = None,
        score_max: tensor | None = None,
        score_sum_exp: tensor | None = None,
        sink_token: tensor | None = None,
        unfuse_fma: bool = False,
        implementation: Any = _AUTO,
        cu_seq_len_q: tensor | None = None,
        cu_seq_len_kv: tensor | None = None,
    ) -> list[Any]:
        """Return O, Stats or None in its place, Amax_S and Amax_O. `fn` is `sdpa`'s `score_mod`."""
        stats = wants_stats(generate_stats, is_inference)
        inputs, attributes = scale_and_dropout(attn_scale, dropout)
        attributes |= band_attributes(
            use_causal_mask, use_causal_mask_bottom_right, sliding_window, diagonal_alignment,
            left_bound, right_bound,
        )  # fmt: skip
        attributes.update(
            generate_stats=int(stats),
            alibi=bool(use_alibi_mask),
            padding_mask=bool(use_padding_mask),
            max_seq_len_kv=optional_count(paged_attention_max_seq_len_kv),
            max_total_q=optional_count(max_total_seq_len_q),
            max_total_kv=optional_count(max_total_seq_len_kv),
        )
        inputs.update(
            self._modified("score", fn, q, k),
            q=q, k=k, v=v, descale_q=descale_q, descale_k=descale_k, descale_v=descale_v,
            descale_s=descale_s, scale_s=scale_s, scale_o=scale_o, bias=bias, sink_token=sink_token,
            seq_len_q=seq_len_q, seq_len_kv=seq_len_kv,
            cu_seq_len_q=cu_seq_len_q, cu_seq_len_kv=cu_seq_len_kv,
            k_table=paged_attention_k_table, v_table=paged_attention_v_table,
        )  # fmt: skip
        declared = {"rng_dump": rng_dump, "score_max": score_max, "score_sum_exp": score_sum_exp}
        results = ("O", "Stats" if stats else None, "Amax_S", "Amax_O")
        return self._add("sdpa_fp8", name, compute_data_type, inputs, results, attributes, declared)

    def sdpa_mxfp8(
        self,
        q: tensor,
        k: tensor,
        v: tensor,
        descale_q: tensor,
        descale_k: tensor,
        descale_v: tensor,
        attn_scale: float | tensor | None = None,
        use_causal_mask: bool = False,
        use_causal_mask_bottom_right: bool = False,
        diagonal_alignment: Any = _TOP_LEFT,
        diagonal_band_left_bound: int | None = None,
        diagonal_band_right_bound: int | None = None,
        compute_data_type: Any = _NOT_SET,
        name: str = "",
        generate_stats: bool | None = None,
        sink_token: tensor | None = None,
        unfuse_fma: bool = False,
        implementation: Any = _AUTO,
        use_padding_mask: bool = False,
        seq_len_q: tensor | None = None,
        seq_len_kv: tensor | None = None,
        cu_seq_len_q: tensor | None = None,
        cu_seq_len_kv: tensor | None = None,
    ) -> list[Any]:
        """Return O, Stats or None in its place, and Amax_O. V's blocks run along the sequence."""
        inputs, attributes = scale_and_dropout(attn_scale, None)
        attributes |= band_attributes(
            use_causal_mask, use_causal_mask_bottom_right, None, diagonal_alignment,
            diagonal_band_left_bound, diagonal_band_right_bound,
        )  # fmt: skip
        attributes.update(
            generate_stats=int(bool(generate_stats)), padding_mask=bool(use_padding_mask)
        )
        inputs.update(
            q=q, k=k, v=v, descale_q=descale_q, descale_k=descale_k, descale_v=descale_v,
            sink_token=sink_token, seq_len_q=seq_len_q, seq_len_kv=seq_len_kv,
            cu_seq_len_q=cu_seq_len_q, cu_seq_len_kv=cu_seq_len_kv,
        )  # fmt: skip
        results = ("O", "Stats" if generate_stats else None, "Amax_O")
        return self._add("sdpa_mxfp8", name, compute_data_type, inputs, results, attributes)

    def sdpa_fp8_backward(
        self,
        q: tensor,
        k: tensor,
        v: tensor,
        o: tensor,
        dO: tensor,
        stats: tensor,
        descale_q: tensor,
        descale_k: tensor,
        descale_v: tensor,
        descale_o: tensor,
        descale_dO: tensor,
        descale_s: tensor,
        descale_dP: tensor,
        scale_s: tensor,
        scale_dQ: tensor,
        scale_dK: tensor,
        scale_dV: tensor,
        scale_dP: tensor,
        *options: Any,
        **named_options: Any,
    ) -> list[Any]:
        """Return dQ, dK, dV, Amax_dQ, Amax_dK, Amax_dV and Amax_dP.

        The options are `attn_scale`, `use_padding_mask`, `seq_len_q`, `seq_len_kv`,
        `use_causal_mask`, `use_causal_mask_bottom_right`, `diagonal_alignment`, `left_bound`,
        `right_bound`, `use_deterministic_algorithm`, `dropout`, `compute_data_type`, `name`,
        `sink_token` and `dSink_token`.
        """
        tensors = {
            "q": q, "k": k, "v": v, "o": o, "dO": dO, "stats": stats, "descale_q": descale_q,
            "descale_k": descale_k, "descale_v": descale_v, "descale_o": descale_o,
            "descale_dO": descale_dO, "descale_s": descale_s, "descale_dP": descale_dP,
            "scale_s": scale_s, "scale_dQ": scale_dQ, "scale_dK": scale_dK, "scale_dV": scale_dV,
            "scale_dP": scale_dP,
        }  # fmt: skip
        results = (*_GRADIENTS, "Amax_dP")
        return self._add_backward("sdpa_fp8_backward", tensors, results, *options, **named_options)

    def sdpa_mxfp8_backward(
        self,
        q: tensor,
        q_T: tensor,
        k: tensor,
        k_T: tensor,
        v: tensor,
        o_f16: tensor,
        dO_f16: tensor,
        dO: tensor,
        dO_T: tensor,
        stats: tensor,
        descale_q: tensor,
        descale_q_T: tensor,
        descale_k: tensor,
        descale_k_T: tensor,
        descale_v: tensor,
        descale_dO: tensor,
        descale_dO_T: tensor,
        *options: Any,
        **named_options: Any,
    ) -> list[Any]:
        """Return dQ, dK, dV and the amax of each. The options are those of `sdpa_fp8_backward`.

        The products are in 16 bits, so the transposed copies and the FP8 dO are not read.
        """
        tensors = {
            "q": q, "q_T": q_T, "k": k, "k_T": k_T, "v": v, "o": o_f16, "dO": dO_f16, "dO_fp8": dO,
            "dO_T": dO_T, "stats": stats, "descale_q": descale_q, "descale_q_T": descale_q_T,
            "descale_k": descale_k, "descale_k_T": descale_k_T, "descale_v": descale_v,
            "descale_dO": descale_dO, "descale_dO_T": descale_dO_T,
        }  # fmt: skip
        return self._add_backward(
            "sdpa_mxfp8_backward", tensors, _GRADIENTS, *options, **named_options
        )

    def _add_backward(
        self,
        operation: str,
        tensors: dict[str, tensor],
        results: tuple[str, ...],
        /,
        attn_scale: float | tensor | None = None,
        use_padding_mask: bool = False,
        seq_len_q: tensor | None = None,
        seq_len_kv: tensor | None = None,
        use_causal_mask: bool = False,
        use_causal_mask_bottom_right: bool = False,
        diagonal_alignment: Any = _TOP_LEFT,
        left_bound: int | None = None,
        right_bound: int | None = None,
        use_deterministic_algorithm: bool = False,
        dropout: tuple[Any, ...] | None = None,
        compute_data_type: Any = _NOT_SET,
        name: str = "",
        sink_token: tensor | None = None,
        dSink_token: tensor | None = None,
    ) -> list[Any]:
        inputs, attributes = scale_and_dropout(attn_scale, dropout)
        attributes |= band_attributes(
            use_causal_mask, use_causal_mask_bottom_right, None, diagonal_alignment, left_bound,
            right_bound,
        )  # fmt: skip
        attributes.update(
            padding_mask=bool(use_padding_mask), deterministic=bool(use_deterministic_algorithm)
        )
        inputs.update(tensors, sink_token=sink_token, seq_len_q=seq_len_q, seq_len_kv=seq_len_kv)
        declared = {"dSink_token": dSink_token}
        return self._add(operation, name, compute_data_type, inputs, results, attributes, declared)
