"""DeepSeek sparse attention, as cuDNN Frontend spells it. `DSA` is this module."""

import sys

from treadle.cudnn.deepseek_sparse_attention._attention import (
    SparseAttentionBackward,
    SparseAttentionForward,
    sparse_attention_backward_wrapper,
    sparse_attention_forward_wrapper,
)
from treadle.cudnn.deepseek_sparse_attention._classes import (
    DenseAttnScoreRecompute,
    DenseIndexerBackward,
    DenseIndexerScoreRecompute,
    IndexerBackward,
    IndexerForward,
    IndexerTopK,
    SparseAttnScoreRecompute,
    SparseIndexerScoreRecompute,
)
from treadle.cudnn.deepseek_sparse_attention._indexer import (
    compactify_wrapper,
    indexer_forward_top_k_wrapper,
    indexer_forward_wrapper,
    indexer_top_k_wrapper,
    local_to_global_wrapper,
)
from treadle.cudnn.deepseek_sparse_attention._training import (
    dense_attn_score_recompute_wrapper,
    dense_indexer_backward_wrapper,
    dense_indexer_score_recompute_wrapper,
    indexer_backward_wrapper,
    sparse_attn_score_recompute_wrapper,
    sparse_indexer_score_recompute_wrapper,
)

__all__ = [
    "DSA",
    "DenseAttnScoreRecompute",
    "DenseIndexerBackward",
    "DenseIndexerScoreRecompute",
    "IndexerBackward",
    "IndexerForward",
    "IndexerTopK",
    "SparseAttentionBackward",
    "SparseAttentionForward",
    "SparseAttnScoreRecompute",
    "SparseIndexerScoreRecompute",
    "compactify_wrapper",
    "dense_attn_score_recompute_wrapper",
    "dense_indexer_backward_wrapper",
    "dense_indexer_score_recompute_wrapper",
    "indexer_backward_wrapper",
    "indexer_forward_top_k_wrapper",
    "indexer_forward_wrapper",
    "indexer_top_k_wrapper",
    "local_to_global_wrapper",
    "sparse_attention_backward_wrapper",
    "sparse_attention_forward_wrapper",
    "sparse_attn_score_recompute_wrapper",
    "sparse_indexer_score_recompute_wrapper",
]

DSA = sys.modules[__name__]
