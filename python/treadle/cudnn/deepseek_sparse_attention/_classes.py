"""The class forms of the indexer's wrappers."""

from types import MappingProxyType as Frozen
from typing import Any

import torch

from treadle.cudnn._operation import Operation, samples
from treadle.cudnn.deepseek_sparse_attention import _indexer, _training

_PACKING = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k q_causal_offsets current_stream"
_GRADIENTS = "index_q weights index_k d_index_q d_weights d_index_k"


class IndexerForward(Operation):
    _function = _indexer.indexer_forward_wrapper
    _constructor = samples("q k w out") + (
        "ratio qhead_per_kv_head m_block_size n_block_size q_stage kv_stage sm_scale"
    )
    _execute = "q k w out current_stream"
    _results = Frozen({"out": "scores"})


class IndexerTopK(Operation):
    _function = _indexer.indexer_top_k_wrapper
    _constructor = samples("input_values seq_lens") + "top_k next_n return_val num_copy_bits"
    _execute = "input_values seq_lens current_stream"


class SparseIndexerScoreRecompute(Operation):
    _function = _training.sparse_indexer_score_recompute_wrapper
    _constructor = samples("q_indexer k_indexer weights topk_indices out topk_length") + (
        "qhead_per_kv_head topk_indices_global"
    )
    _execute = "q_indexer k_indexer weights topk_indices out topk_length current_stream"
    _results = Frozen({"out": "predict"})


class SparseAttnScoreRecompute(Operation):
    _function = _training.sparse_attn_score_recompute_wrapper
    _constructor = samples("q_attn k_attn lse topk_indices out") + (
        "softmax_scale sample_topk_length qhead_per_kv_head topk_indices_global"
    )
    _execute = "q_attn k_attn lse topk_indices out topk_length softmax_scale current_stream"
    _results = Frozen({"out": "target"})


class _Dense(Operation):
    def _stand_ins(self) -> dict[str, Any]:
        """Packed samples come without their offsets, so they are taken as one sequence."""
        if not self._options.get("is_thd"):
            return {}
        q, k = (self._samples[x if x in self._samples else f"index_{x}"] for x in "qk")
        bounds = [torch.tensor([0, len(x)], device=x.device) for x in (q, k)]
        return {"cu_seqlens_q": bounds[0], "cu_seqlens_k": bounds[1], "max_seqlen_k": 1}


class DenseIndexerScoreRecompute(_Dense):
    _function = _training.dense_indexer_score_recompute_wrapper
    _constructor = samples("q k weights out denom_out") + "qhead_per_kv_head sm_scale ratio is_thd"
    _execute = f"q k weights out denom_out sm_scale ratio {_PACKING}"
    _results = Frozen({"out": "out", "denom_out": "denom"})


class DenseAttnScoreRecompute(_Dense):
    _function = _training.dense_attn_score_recompute_wrapper
    _constructor = samples("q k lse out denom_out") + "softmax_scale qhead_per_kv_head ratio is_thd"
    _execute = f"q k lse out denom_out softmax_scale ratio {_PACKING}"
    _results = DenseIndexerScoreRecompute._results


class _Backward(_Dense):
    _results = Frozen({name: name for name in _GRADIENTS.split()[3:]})

    def _stand_ins(self) -> dict[str, Any]:
        return {**super()._stand_ins(), "grad_loss": self._samples["index_score"].new_ones(())}


class IndexerBackward(_Backward):
    _function = _training.indexer_backward_wrapper
    _constructor = samples(f"{_GRADIENTS} attn_score index_score topk_indices") + (
        "sm_scale block_I topk_indices_global backend"
    )
    _execute = (
        f"{_GRADIENTS} attn_score index_score topk_indices grad_loss loss_coeff current_stream"
    )


class DenseIndexerBackward(_Backward):
    _function = _training.dense_indexer_backward_wrapper
    _constructor = samples(f"{_GRADIENTS} attn_score attn_l1norm index_score index_lse") + (
        "sm_scale block_I ratio is_thd batch max_seqlen_q max_seqlen_k has_q_causal_offsets"
    )
    _execute = (
        f"{_GRADIENTS} attn_score attn_l1norm index_score index_lse grad_loss loss_coeff "
        "cu_seqlens_q cu_seqlens_k q_causal_offsets current_stream"
    )
