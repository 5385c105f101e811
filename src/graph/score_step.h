#pragma once

#include <vector>

#include "treadle/pointwise.h"

namespace treadle::graph {

/// One value of a score function.
struct ScoreStep {
  enum class Kind { kScore, kGradient, kPosition, kCall, kConstant, kTensor, kHostScalar };

  Kind kind;
  /// The axis of a position, or which of the program's tensors or host scalars it is.
  int number = 0;
  double constant = 0;
  Pointwise operation = Pointwise::kIdentity;
  /// Their type is also that of a position or a constant.
  PointwiseOptions options = {};
  /// Of a call: earlier steps, or in a graph's table the ids of tensors.
  std::vector<int> arguments = {};
};

}  // namespace treadle::graph
