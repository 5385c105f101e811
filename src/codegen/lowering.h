// The public operations in terms of the primitive ones.
#pragma once

#include <span>

#include "codegen/expression.h"
#include "codegen/region.h"
#include "treadle/pointwise.h"

namespace treadle::codegen {

/// Adds an operation that passed `graph::check_pointwise` to the expression of its arguments.
Value lower(Pointwise operation, std::span<const Value> arguments, const PointwiseOptions& options);

struct LoweredReduction {
  /// What each element contributes.
  Value term;
  Fold fold;
};

/// `argument` must be held in the type of the running total.
LoweredReduction lower(Reduction mode, Value argument);

}  // namespace treadle::codegen
