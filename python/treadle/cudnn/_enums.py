"""cuDNN Frontend's enumerations, with the numbers of cudnn_frontend/enums.h."""

import enum
from typing import Any


class _Numbered(enum.Enum):
    """Converts to an integer without being one, so that no member is false or equals a number."""

    def __int__(self) -> int:
        return int(self._value_)

    __index__ = __int__

    def __getattr__(self, name: str) -> Any:
        # Python 3.11 does not let one member reach another.
        if name.startswith("_") or name not in type(self).__members__:
            raise AttributeError(name)
        return type(self)[name]


def _numbered(name: str, members: str) -> Any:
    create: Any = _Numbered
    return create(name, members, start=0, module="treadle.cudnn")


data_type = _numbered(
    "data_type",
    "NOT_SET FLOAT DOUBLE HALF INT8 INT32 INT8x4 UINT8 UINT8x4 INT8x32 BFLOAT16 INT64 BOOLEAN "
    "BYTE_BOOLEAN FP8_E4M3 FP8_E5M2 FAST_FLOAT_FOR_FP8 FP8_E8M0 FP8_E5M3 FP4_E2M1 INT4 "
    "COMPLEX_FP32 COMPLEX_FP64",
)
tensor_reordering = _numbered("tensor_reordering", "NONE INT8x32 F16x16 F8_128x4")
scalar_type = _numbered("scalar_type", "RUNTIME_PARAM COMPILE_TIME_CONST")

heur_mode = _numbered("heur_mode", "A B FALLBACK OPENSOURCE")
build_plan_policy = _numbered("build_plan_policy", "HEURISTICS_CHOICE ALL")
numerical_note = _numbered(
    "numerical_note",
    "NOT_SET TENSOR_CORE DOWN_CONVERT_INPUTS REDUCED_PRECISION_REDUCTION FFT NONDETERMINISTIC "
    "WINOGRAD WINOGRAD_TILE_4x4 WINOGRAD_TILE_6x6 WINOGRAD_TILE_13x13 STRICT_NAN_PROP",
)
behavior_note = _numbered(
    "behavior_note",
    "NOT_SET RUNTIME_COMPILATION REQUIRES_FILTER_INT8x32_REORDER REQUIRES_BIAS_INT8x32_REORDER "
    "SUPPORTS_CUDA_GRAPH_NATIVE_API CUBLASLT_DEPENDENCY",
)
knob_type = _numbered(
    "knob_type",
    "NOT_SET SWIZZLE TILE_SIZE EDGE MULTIPLY SPLIT_K_BUF TILEK STAGES REDUCTION_MODE SPLIT_K_SLC "
    "IDX_MODE SPECFILT KERNEL_CFG WORKSPACE TILE_CGA_M TILE_CGA_N BLOCK_SIZE OCCUPANCY "
    "ARRAY_SIZE_PER_THREAD SPLIT_COLS TILE_ROWS TILE_COLS LOAD_SIZE CTA_COUNT STREAM_K SPLIT_P_SLC "
    "TILE_M TILE_N WARP_SPEC_CFG SWAP_AB INPUT_TMA_ENABLE OUTPUT_TMA_ENABLE TILE_CGA",
)

diagonal_alignment = _numbered("diagonal_alignment", "TOP_LEFT BOTTOM_RIGHT")
attention_implementation = _numbered("attention_implementation", "AUTO COMPOSITE UNIFIED")
norm_forward_phase = _numbered("norm_forward_phase", "NOT_SET INFERENCE TRAINING")
reduction_mode = _numbered(
    "reduction_mode", "NOT_SET ADD MUL MIN MAX AMAX AVG NORM1 NORM2 MUL_NO_ZEROS"
)
reshape_mode = _numbered("reshape_mode", "NOT_SET VIEW_ONLY LOGICAL")
convolution_mode = _numbered("convolution_mode", "NOT_SET CONVOLUTION CROSS_CORRELATION")
moe_grouped_matmul_mode = _numbered("moe_grouped_matmul_mode", "NOT_SET NONE GATHER SCATTER")
