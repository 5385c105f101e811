"""cuDNN Frontend's graph API, served by Treadle. `install()` gives it the name `cudnn`."""

import importlib
from typing import Any

from treadle._errors import UnsupportedError
from treadle.cudnn import datatypes
from treadle.cudnn._enums import (
    attention_implementation,
    behavior_note,
    build_plan_policy,
    convolution_mode,
    data_type,
    diagonal_alignment,
    heur_mode,
    knob_type,
    moe_grouped_matmul_mode,
    norm_forward_phase,
    numerical_note,
    reduction_mode,
    reshape_mode,
    scalar_type,
    tensor_reordering,
)
from treadle.cudnn._handle import Handle, create_handle, destroy_handle, get_stream, set_stream
from treadle.cudnn._helpers import (
    create_device_properties,
    create_kernel_cache,
    graph,
    graph_cache,
    jit,
)
from treadle.cudnn._install import install
from treadle.cudnn._nvfp4 import nvfp4_attention_qat_backward
from treadle.cudnn._pygraph import get_last_error_string, knob, pygraph
from treadle.cudnn._tensor import tensor
from treadle.cudnn.wrapper import Graph

__all__ = [
    "Graph",
    "Handle",
    "Tensor",
    "attention_implementation",
    "backend_version",
    "backend_version_string",
    "behavior_note",
    "build_plan_policy",
    "convolution_mode",
    "create_device_properties",
    "create_handle",
    "create_kernel_cache",
    "cudnnGraphNotSupportedError",
    "data_type",
    "datatypes",
    "destroy_handle",
    "diagonal_alignment",
    "get_last_error_string",
    "get_stream",
    "graph",
    "graph_cache",
    "handle",
    "heur_mode",
    "install",
    "jit",
    "knob",
    "knob_type",
    "moe_grouped_matmul_mode",
    "norm_forward_phase",
    "numerical_note",
    "nvfp4_attention_qat_backward",
    "pygraph",
    "reduction_mode",
    "reshape_mode",
    "scalar_type",
    "set_stream",
    "tensor",
    "tensor_reordering",
]
# The releases of cuDNN Frontend and cuDNN whose features callers may assume.
__version__ = "1.29.0"
_BACKEND = (9, 26, 0)
_NAMESPACES = {"DSA": "deepseek_sparse_attention", "NSA": "native_sparse_attention"}

_LATE_MODULES = (
    "block_sparse_attention",
    "experimental",
    "fla",
    "flex_attention",
    "hstu",
    "hstu_attention",
    "linear_attention",
    "ops",
    "sdpa",
    "torch",
    "yarn",
)
# By the module that has them.
_LATE_NAMES = {
    "block_sparse_attention": (
        "BSA",
        "block_sparse_attention_backward",
        "block_sparse_attention_forward",
    ),
    "flex_attention": (
        "FlexAttentionBwd",
        "FlexAttentionFwd",
        "create_mask_plan",
        "flex_attn_func",
    ),
    "hstu.hstu_attention": ("hstu_attention_backward", "hstu_attention_forward"),
    "hstu.hstu_lmsd": ("HSTULMSDBwd", "HSTULMSDFwd", "hstu_lmsd_backward", "hstu_lmsd_forward"),
}

cudnnGraphNotSupportedError = UnsupportedError
Tensor = tensor
handle = Handle


def backend_version() -> int:
    major, minor, patch = _BACKEND
    return major * 10000 + minor * 100 + patch


def backend_version_string() -> str:
    return ".".join(map(str, _BACKEND))


def __getattr__(name: str) -> Any:
    # These import PyTorch, so they wait until they are used.
    if name == "sdpa_torch":
        return importlib.import_module("treadle.cudnn.sdpa.fwd.torch_op").sdpa
    if name in _NAMESPACES:
        return importlib.import_module(f"treadle.cudnn.{_NAMESPACES[name]}")
    if name in _LATE_MODULES:
        return importlib.import_module(f"treadle.cudnn.{name}")
    for module, names in _LATE_NAMES.items():
        if name in names:
            return getattr(importlib.import_module(f"treadle.cudnn.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
