"""`pygraph.sdpa` and `pygraph.sdpa_backward`."""

import math
from collections.abc import Callable
from typing import Any

from treadle._errors import Error, InvalidArgumentError
from treadle.cudnn import _enums
from treadle.cudnn._recorder import Recorder, Tensors
from treadle.cudnn._tensor import tensor

ScoreMod = Callable[[Any, tensor], tensor]
Entries = tuple[dict[str, Any], dict[str, Any]]

_NOT_SET = _enums.data_type.NOT_SET
_TOP_LEFT = _enums.diagonal_alignment.TOP_LEFT


def wants_stats(generate_stats: bool | None, is_inference: bool | None) -> bool:
    if (generate_stats is None) == (is_inference is None):
        raise InvalidArgumentError("give exactly one of generate_stats and is_inference")
    return bool(generate_stats) if is_inference is None else not is_inference


def band_attributes(
    causal: bool,
    causal_bottom_right: bool,
    window: int | None,
    alignment: Any,
    left: int | None,
    right: int | None,
) -> dict[str, Any]:
    """Merge the old spellings of the band with the new."""
    if causal and causal_bottom_right:
        raise Error("use_causal_mask and use_causal_mask_bottom_right are both set; set one")
    if window is not None and left is not None:
        raise Error("sliding_window_length and diagonal_band_left_bound are both given; give one")
    bottom_right = _enums.diagonal_alignment(alignment) is not _TOP_LEFT
    if causal or causal_bottom_right:
        if right is not None:
            raise Error("a causal flag and diagonal_band_right_bound are both given; give one")
        bottom_right, right = bool(causal_bottom_right), 0
    left = left if window is None else window
    return {
        "bottom_right": bottom_right,
        "left_bound": optional_count(left),
        "right_bound": optional_count(right),
    }


def optional_count(value: Any) -> int | None:
    return None if value is None else int(value)


def _is_tensor(value: object) -> bool:
    """An array of one element counts as a number."""
    return isinstance(value, tensor) or math.prod(getattr(value, "shape", ())) != 1


def scale_and_dropout(scale: float | tensor | None, dropout: tuple[Any, ...] | None) -> Entries:
    """Return the inputs and the attributes that they stand for."""
    inputs: dict[str, Any] = {}
    attributes: dict[str, Any] = {}
    if _is_tensor(scale):
        inputs["attn_scale"] = scale
    elif scale is not None:
        attributes["attn_scale"] = float(scale)
    if dropout is None:
        return inputs, attributes
    if len(dropout) == 3 and not _is_tensor(dropout[0]):
        attributes["dropout"] = float(dropout[0])
        inputs["seed"], inputs["offset"] = dropout[1:]
    elif len(dropout) in (2, 3):
        roles = ("dropout_mask", "dropout_scale", "dropout_inverse_scale")
        inputs.update(zip(roles, dropout, strict=False))
    else:
        raise InvalidArgumentError(
            f"dropout has {len(dropout)} items; give (probability, seed, offset) or (mask, scale)"
        )
    return inputs, attributes


class Attention(Recorder):
    def _modified(self, role: str, function: ScoreMod | None, q: tensor, k: tensor) -> Tensors:
        """Let `function` record its operations on a placeholder, and return both ends."""
        if function is None:
            return {}
        before = self._add_one("placeholder", "", None, {"q": q, "k": k}, role)
        after = function(self, before)
        if not isinstance(after, tensor):
            raise InvalidArgumentError(
                f"the function that modifies the {role} returned {after!r}, but must return a "
                "graph tensor"
            )
        return {role: before, f"modified_{role}": after}

    def sdpa(
        self,
        q: tensor,
        k: tensor,
        v: tensor,
        is_inference: bool | None = None,
        attn_scale: float | tensor | None = None,
        bias: tensor | None = None,
        block_mask: tensor | None = None,
        use_alibi_mask: bool = False,
        use_padding_mask: bool = False,
        seq_len_q: tensor | None = None,
        seq_len_kv: tensor | None = None,
        use_causal_mask: bool = False,
        use_causal_mask_bottom_right: bool = False,
        sliding_window_length: int | None = None,
        diagonal_alignment: Any = _TOP_LEFT,
        diagonal_band_left_bound: int | None = None,
        diagonal_band_right_bound: int | None = None,
        dropout: tuple[Any, ...] | None = None,
        rng_dump: tensor | None = None,
        paged_attention_k_table: tensor | None = None,
        paged_attention_v_table: tensor | None = None,
        paged_attention_max_seq_len_kv: int | None = None,
        max_total_seq_len_q: int | None = None,
        max_total_seq_len_kv: int | None = None,
        compute_data_type: Any = _NOT_SET,
        name: str = "",
        score_mod: ScoreMod | None = None,
        generate_stats: bool | None = None,
        implementation: Any = _enums.attention_implementation.AUTO,
        score_max: tensor | None = None,
        score_sum_exp: tensor | None = None,
        sink_token: tensor | None = None,
        unfuse_fma: bool = False,
        cu_seq_len_q: tensor | None = None,
        cu_seq_len_kv: tensor | None = None,
    ) -> list[Any]:
        """Return O and Stats, or None in its place. Without `attn_scale` the scale is 1.

        `implementation` and `unfuse_fma` choose between cuDNN's kernels for one computation, so
        they change nothing here.
        """
        stats = wants_stats(generate_stats, is_inference)
        inputs, attributes = scale_and_dropout(attn_scale, dropout)
        attributes |= band_attributes(
            use_causal_mask, use_causal_mask_bottom_right, sliding_window_length,
            diagonal_alignment, diagonal_band_left_bound, diagonal_band_right_bound,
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
            self._modified("score", score_mod, q, k),
            q=q, k=k, v=v, bias=bias, block_mask=block_mask, sink_token=sink_token,
            seq_len_q=seq_len_q, seq_len_kv=seq_len_kv,
            cu_seq_len_q=cu_seq_len_q, cu_seq_len_kv=cu_seq_len_kv,
            k_table=paged_attention_k_table, v_table=paged_attention_v_table,
        )  # fmt: skip
        declared = {"rng_dump": rng_dump, "score_max": score_max, "score_sum_exp": score_sum_exp}
        results = ("O", "Stats" if stats else None)
        return self._add("sdpa", name, compute_data_type, inputs, results, attributes, declared)

    def sdpa_backward(
        self,
        q: tensor,
        k: tensor,
        v: tensor,
        o: tensor,
        dO: tensor,
        stats: tensor,
        attn_scale: float | tensor | None = None,
        bias: tensor | None = None,
        dBias: tensor | None = None,
        use_alibi_mask: bool = False,
        use_padding_mask: bool = False,
        seq_len_q: tensor | None = None,
        seq_len_kv: tensor | None = None,
        max_total_seq_len_q: int | None = None,
        max_total_seq_len_kv: int | None = None,
        use_causal_mask: bool = False,
        use_causal_mask_bottom_right: bool = False,
        sliding_window_length: int | None = None,
        diagonal_alignment: Any = _TOP_LEFT,
        diagonal_band_left_bound: int | None = None,
        diagonal_band_right_bound: int | None = None,
        dropout: tuple[Any, ...] | None = None,
        rng_dump: tensor | None = None,
        use_deterministic_algorithm: bool = False,
        compute_data_type: Any = _NOT_SET,
        name: str = "",
        score_mod: ScoreMod | None = None,
        score_mod_bprop: ScoreMod | None = None,
        sink_token: tensor | None = None,
        dSink_token: tensor | None = None,
    ) -> list[Any]:
        """Return dQ, dK and dV. `score_mod` is not differentiated: that is `score_mod_bprop`."""
        inputs, attributes = scale_and_dropout(attn_scale, dropout)
        attributes |= band_attributes(
            use_causal_mask, use_causal_mask_bottom_right, sliding_window_length,
            diagonal_alignment, diagonal_band_left_bound, diagonal_band_right_bound,
        )  # fmt: skip
        attributes.update(
            alibi=bool(use_alibi_mask),
            padding_mask=bool(use_padding_mask),
            deterministic=bool(use_deterministic_algorithm),
            max_total_q=optional_count(max_total_seq_len_q),
            max_total_kv=optional_count(max_total_seq_len_kv),
        )
        inputs.update(self._modified("score", score_mod, q, k))
        inputs.update(
            self._modified("score_gradient", score_mod_bprop, q, k),
            q=q, k=k, v=v, o=o, dO=dO, stats=stats, bias=bias, sink_token=sink_token,
            seq_len_q=seq_len_q, seq_len_kv=seq_len_kv,
        )  # fmt: skip
        declared = {"rng_dump": rng_dump, "dBias": dBias, "dSink_token": dSink_token}
        results = ("dQ", "dK", "dV")
        return self._add(
            "sdpa_backward", name, compute_data_type, inputs, results, attributes, declared
        )

    scaled_dot_product_flash_attention = sdpa
    scaled_dot_product_flash_attention_backward = sdpa_backward
