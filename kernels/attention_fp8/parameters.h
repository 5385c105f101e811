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

  /// One thread runs it, in a launch of its own.
  void clear_amax() const {
    if (output_amax != nullptr) *output_amax = 0;
    if (weights_amax != nullptr) *weights_amax = 0;
  }
};

}  // namespace treadle::attention
