#pragma once

#include <optional>

#include "treadle/tensor.h"

namespace treadle {

/// Options of the product of A (..., M, K) and B (..., K, N), whose leading dims broadcast.
struct MatmulOptions {
  /// The result is rounded to this type even if it is never stored. Unset, it is the type of the
  /// sums: float64 if an operand is, int32 if both are integers, and otherwise float32.
  std::optional<DataType> type = {};
  /// Lets an engine round float32 operands to TF32, which has 10 bits of mantissa, for speed.
  bool allow_tf32 = false;
};

}  // namespace treadle
