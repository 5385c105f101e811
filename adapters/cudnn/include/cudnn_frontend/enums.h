// cuDNN Frontend's enumerations. Their numbers are stored in serialised graphs and by callers that
// pin plans, so new members go at the end.
#pragma once

#include <cstddef>

namespace cudnn_frontend {

// clang-format off
enum class DataType_t {
  NOT_SET, FLOAT, DOUBLE, HALF, INT8, INT32, INT8x4, UINT8, UINT8x4, INT8x32, BFLOAT16, INT64,
  BOOLEAN, BYTE_BOOLEAN, FP8_E4M3, FP8_E5M2, FAST_FLOAT_FOR_FP8, FP8_E8M0, FP8_E5M3, FP4_E2M1, INT4,
  COMPLEX_FP32, COMPLEX_FP64,
};
enum class TensorReordering_t { NONE, INT8x32, F16x16, F8_128x4 };

enum class HeurMode_t { A, B, FALLBACK, OPENSOURCE };
enum class BuildPlanPolicy_t { HEURISTICS_CHOICE, ALL };
enum class NumericalNote_t {
  NOT_SET, TENSOR_CORE, DOWN_CONVERT_INPUTS, REDUCED_PRECISION_REDUCTION, FFT, NONDETERMINISTIC,
  WINOGRAD, WINOGRAD_TILE_4x4, WINOGRAD_TILE_6x6, WINOGRAD_TILE_13x13, STRICT_NAN_PROP,
};
enum class BehaviorNote_t {
  NOT_SET, RUNTIME_COMPILATION, REQUIRES_FILTER_INT8x32_REORDER, REQUIRES_BIAS_INT8x32_REORDER,
  SUPPORTS_CUDA_GRAPH_NATIVE_API, CUBLASLT_DEPENDENCY,
};
enum class KnobType_t {
  NOT_SET, SWIZZLE, TILE_SIZE, EDGE, MULTIPLY, SPLIT_K_BUF, TILEK, STAGES, REDUCTION_MODE,
  SPLIT_K_SLC, IDX_MODE, SPECFILT, KERNEL_CFG, WORKSPACE, TILE_CGA_M, TILE_CGA_N, BLOCK_SIZE,
  OCCUPANCY, ARRAY_SIZE_PER_THREAD, SPLIT_COLS, TILE_ROWS, TILE_COLS, LOAD_SIZE, CTA_COUNT,
  STREAM_K, SPLIT_P_SLC, TILE_M, TILE_N, WARP_SPEC_CFG, SWAP_AB, INPUT_TMA_ENABLE,
  OUTPUT_TMA_ENABLE, TILE_CGA,
};

enum class DiagonalAlignment_t { TOP_LEFT, BOTTOM_RIGHT };
enum class AttentionImplementation_t { AUTO, COMPOSITE, UNIFIED };
enum class NormFwdPhase_t { NOT_SET, INFERENCE, TRAINING };
enum class ReductionMode_t { NOT_SET, ADD, MUL, MIN, MAX, AMAX, AVG, NORM1, NORM2, MUL_NO_ZEROS };
enum class RngDistribution_t { NOT_SET, BERNOULLI, UNIFORM, NORMAL };
enum class ReshapeMode_t { NOT_SET, VIEW_ONLY, LOGICAL };
enum class ResampleMode_t { NOT_SET, AVGPOOL_EXCLUDE_PADDING, AVGPOOL_INCLUDE_PADDING, BILINEAR, NEAREST, MAXPOOL };
enum class PaddingMode_t { NOT_SET, EDGE_VAL_PAD, NEG_INF_PAD, ZERO_PAD };
enum class ConvolutionMode_t { NOT_SET, CONVOLUTION, CROSS_CORRELATION };
enum class MoeGroupedMatmulMode_t { NOT_SET, NONE, GATHER, SCATTER };

/// X(enumerator, the operation's name in Python and in serialised graphs).
#define TREADLE_CUDNN_POINTWISE_MODES(X)                                                           \
  X(NOT_SET, pointwise) X(ADD, add) X(MUL, mul) X(SQRT, sqrt) X(MAX, max) X(MIN, min)              \
  X(RELU_FWD, relu) X(TANH_FWD, tanh) X(SIGMOID_FWD, sigmoid) X(ELU_FWD, elu) X(GELU_FWD, gelu)    \
  X(SOFTPLUS_FWD, softplus) X(SWISH_FWD, swish) X(RELU_BWD, relu_backward)                         \
  X(TANH_BWD, tanh_backward) X(SIGMOID_BWD, sigmoid_backward) X(ELU_BWD, elu_backward)             \
  X(GELU_BWD, gelu_backward) X(SOFTPLUS_BWD, softplus_backward) X(SWISH_BWD, swish_backward)       \
  X(ERF, erf) X(IDENTITY, identity) X(GELU_APPROX_TANH_BWD, gelu_approx_tanh_backward)             \
  X(GELU_APPROX_TANH_FWD, gelu_approx_tanh) X(GEN_INDEX, gen_index)                                \
  X(BINARY_SELECT, binary_select) X(EXP, exp) X(LOG, log) X(NEG, neg) X(MOD, mod) X(POW, pow)      \
  X(ABS, abs) X(CEIL, ceil) X(COS, cos) X(FLOOR, floor) X(RSQRT, rsqrt) X(SIN, sin)                \
  X(LOGICAL_NOT, logical_not) X(TAN, tan) X(SUB, sub) X(ADD_SQUARE, add_square) X(DIV, div)        \
  X(CMP_EQ, cmp_eq) X(CMP_NEQ, cmp_neq) X(CMP_GT, cmp_gt) X(CMP_GE, cmp_ge) X(CMP_LT, cmp_lt)      \
  X(CMP_LE, cmp_le) X(LOGICAL_AND, logical_and) X(LOGICAL_OR, logical_or) X(RECIPROCAL, reciprocal)

#define TREADLE_CUDNN_ENUMERATOR(enumerator, name) enumerator,
enum class PointwiseMode_t { TREADLE_CUDNN_POINTWISE_MODES(TREADLE_CUDNN_ENUMERATOR) };
#undef TREADLE_CUDNN_ENUMERATOR

enum class error_code_t {
  OK, ATTRIBUTE_NOT_SET, SHAPE_DEDUCTION_FAILED, INVALID_TENSOR_NAME, INVALID_VARIANT_PACK,
  GRAPH_NOT_SUPPORTED, GRAPH_EXECUTION_PLAN_CREATION_FAILED, GRAPH_EXECUTION_FAILED,
  HEURISTIC_QUERY_FAILED, UNSUPPORTED_GRAPH_FORMAT, CUDA_API_FAILED, CUDNN_BACKEND_API_FAILED,
  INVALID_CUDA_DEVICE, HANDLE_ERROR, INVALID_VALUE, NVRTC_COMPILATION_FAILED,
};

namespace detail {

/// 0 for NOT_SET.
constexpr std::size_t get_element_size_in_bits(DataType_t type) {
  using T = DataType_t;
  switch (type) {
    case T::NOT_SET: return 0;
    case T::BOOLEAN: return 1;
    case T::FP4_E2M1: case T::INT4: return 4;
    case T::HALF: case T::BFLOAT16: return 16;
    case T::FLOAT: case T::INT32: case T::INT8x4: case T::UINT8x4: return 32;
    case T::DOUBLE: case T::INT64: case T::COMPLEX_FP32: return 64;
    case T::COMPLEX_FP64: return 128;
    case T::INT8x32: return 256;
    default: return 8;
  }
}

}  // namespace detail
// clang-format on

}  // namespace cudnn_frontend
