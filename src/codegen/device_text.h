// Writes an expression as device code.
#pragma once

#include <string>
#include <vector>

#include "codegen/expression.h"

namespace treadle::codegen {

enum class Accuracy {
  /// Within a few last bits.
  kFull,
  /// For scores that end as bfloat16 weights: in float32, tanh has 11 bits, and exp, log,
  /// sqrt, sin, cos and division have about 21 and flush subnormals to 0.
  kApproximate,
};

/// The name of the type in device code that includes pointwise/functions.cuh.
std::string device_type(DataType type);

/// Defines `struct <name>`, for source that includes pointwise/functions.cuh. Its function
/// `static void apply(read, write)` takes input i from `read(pointwise::Slot<i>{})` and passes
/// result i to `write(pointwise::Slot<i>{}, value)`, both in the type that they are held in.
/// The terms marked `exact` have full accuracy in any case.
std::string device_function(const Expression& expression, const std::string& name,
                            Accuracy accuracy = Accuracy::kFull,
                            const std::vector<bool>& exact = {});

}  // namespace treadle::codegen
