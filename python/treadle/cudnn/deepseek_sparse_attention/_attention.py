"""The wrappers of sparse attention itself, and their class forms."""

from types import MappingProxyType as Frozen
from typing import Any

from torch import Tensor

import treadle
from treadle.cudnn._operation import Operation, on_stream, samples
from treadle.cudnn.api_base import TupleDict


def sparse_attention_forward_wrapper(
    q: Tensor,
    kv: Tensor,
    topk_idxs: Tensor,
    *,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    softmax_scale: float | None = None,
    indexer_topk: int = 0,
    stream: Any = None,
) -> TupleDict:
    """Return `out`, `max_logits`, `lse` and `lse_indexer`, which is None without `indexer_topk`."""
    with on_stream(q, stream):
        out, statistics = treadle.sparse_attention(
            q,
            kv,
            topk_idxs,
            lengths=topk_length,
            sinks=attn_sink,
            scale=softmax_scale,
            indexer_topk=indexer_topk,
            return_statistics=True,
        )
    lse, row_max, indexer_lse = statistics
    return TupleDict(out=out, max_logits=row_max, lse=lse, lse_indexer=indexer_lse)


def sparse_attention_backward_wrapper(
    q: Tensor,
    kv: Tensor,
    out: Tensor,
    dout: Tensor,
    lse: Tensor,
    attn_sink: Tensor | None,
    topk_idxs: Tensor,
    softmax_scale: float | None = None,
    topk_length: Tensor | None = None,
    dq: Tensor | None = None,
    dkv: Tensor | None = None,
    block_tile: int = 64,
    deterministic: bool = False,
    stream: Any = None,
    workspace: Tensor | None = None,
) -> TupleDict:
    """Return `dq`, `dkv` and `d_sink`, which are the same in every run.

    `block_tile`, `deterministic` and `workspace` change nothing.
    """
    with on_stream(q, stream):
        dq, dkv, d_sink = treadle.sparse_attention_backward(
            q,
            kv,
            topk_idxs,
            out,
            lse,
            dout,
            lengths=topk_length,
            sinks=attn_sink,
            scale=softmax_scale,
            grad_q=dq,
            grad_kv=dkv,
        )
    return TupleDict(dq=dq, dkv=dkv, d_sink=d_sink)


class SparseAttentionForward(Operation):
    _function = sparse_attention_forward_wrapper
    _constructor = samples("q kv topk_idxs attn_sink topk_length") + "softmax_scale indexer_topk"
    _execute = (
        "q kv topk_idxs attn_sink topk_length softmax_scale out max_logits lse lse_indexer "
        "current_stream"
    )
    _results = Frozen({name: name for name in ("out", "max_logits", "lse", "lse_indexer")})


class SparseAttentionBackward(Operation):
    _function = sparse_attention_backward_wrapper
    _constructor = samples("q kv out dout lse attn_sink topk_idxs dq dkv topk_length") + (
        "softmax_scale block_tile deterministic"
    )
    _execute = (
        "q kv out dout lse attn_sink topk_idxs dq dkv topk_length softmax_scale current_stream "
        "workspace"
    )
    _results = Frozen({"dq": "dq", "dkv": "dkv"})
    _defaults = Frozen({"attn_sink": None})

    def scratch_workspace_bytes(self) -> int:
        """Return 0, since the workspace comes from PyTorch's allocator."""
        return 0
