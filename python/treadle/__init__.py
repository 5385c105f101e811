"""Attention, matmul and norm kernels for NVIDIA GPUs and the CPU, compiled on demand."""

import importlib
from types import ModuleType

from treadle import _core, _system, flash_attn, flash_attn2
from treadle._append import append_kv
from treadle._attention import Gradients, alibi_slopes, attention, attention_backward
from treadle._causal_conv import (
    b2b_causal_conv1d,
    causal_conv1d,
    causal_conv1d_update,
    fft_causal_conv1d,
)
from treadle._conv import avg_pool, conv, max_pool
from treadle._delta_rule import Transition, delta_rule, delta_rule_transition
from treadle._errors import Error, InvalidArgumentError, UnsupportedError
from treadle._hstu import hstu_attention, hstu_attention_backward
from treadle._lmsd import lmsd
from treadle._mask import MaskPlan
from treadle._matmul import gated_mlp, matmul
from treadle._merge import merge_attention
from treadle._moe import grouped_matmul, moe
from treadle._native_sparse import native_sparse_attention
from treadle._norm import layer_norm, rms_norm
from treadle._quantized import Quantized, dequantize, quantize
from treadle._selection import (
    attention_weights,
    indexer_loss,
    indexer_scores,
    indexer_top_k,
    selected_attention,
    top_k,
)
from treadle._sparse_attention import SparseStatistics, sparse_attention, sparse_attention_backward
from treadle._system import engine_calls, kernel_counts, last_engine

__all__ = [
    "Error",
    "Gradients",
    "InvalidArgumentError",
    "MaskPlan",
    "Quantized",
    "SparseStatistics",
    "Transition",
    "UnsupportedError",
    "alibi_slopes",
    "append_kv",
    "attention",
    "attention_backward",
    "attention_weights",
    "avg_pool",
    "b2b_causal_conv1d",
    "causal_conv1d",
    "causal_conv1d_update",
    "conv",
    "delta_rule",
    "delta_rule_transition",
    "dequantize",
    "engine_calls",
    "fft_causal_conv1d",
    "flash_attn",
    "flash_attn2",
    "gated_mlp",
    "grouped_matmul",
    "hstu_attention",
    "hstu_attention_backward",
    "indexer_loss",
    "indexer_scores",
    "indexer_top_k",
    "kernel_counts",
    "last_engine",
    "layer_norm",
    "lmsd",
    "matmul",
    "max_pool",
    "merge_attention",
    "moe",
    "native_sparse_attention",
    "quantize",
    "rms_norm",
    "selected_attention",
    "sparse_attention",
    "sparse_attention_backward",
    "top_k",
]
__version__ = _core.version()

_system.register_nvrtc_wheels()


def __getattr__(name: str) -> ModuleType:
    # Each imports its framework, so it waits until it is used.
    if name in ("distributed", "jax", "torch"):
        return importlib.import_module(f"treadle.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
