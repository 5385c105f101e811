// What the FP8 forward kernel needs beyond the configuration and parameters of the 16-bit one.
#pragma once

#include "attention/score_parameters.h"

namespace treadle::attention {

/// One panel of keys, so that V can be transposed where it lies.
inline constexpr int kFloat8KeyBlock = 128;

struct Float8Config {
  /// What P and O are rounded to.
  Scalar weight, output;
  bool output_amax;
};

/// Each pointer may be null.
struct Float8Parameters {
  Descale q_descale;
  const float *weight_scale, *weight_descale, *output_scale;
  float *output_amax, *weights_amax;
};

inline constexpr int kPrepareThreads = 128;
inline constexpr int kPrepareSharedBytes = kFloat8KeyBlock * kFloat8KeyBlock;

struct PrepareParameters {
  /// These are set to 0, unless they are null.
  float *output_amax, *weights_amax;
  /// With a null `copy`, one block runs, and V is left alone.
  const char* v;
  /// (B, Hv, key_blocks x 128, panels x 128), without gaps.
  char* copy;
  i64 batch_stride, head_stride, row_stride;
  i32 heads, keys, key_blocks, panels;
};

}  // namespace treadle::attention
