// Pointwise work that one kernel does: an expression, and where its inputs and results lie.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "codegen/expression.h"
#include "graph/operands.h"
#include "pointwise/fold.h"

namespace treadle::codegen {

using pointwise::Fold;

/// The elements of a tensor, one for each position in a region. `dims` are the region's. Strides
/// may be negative, and are 0 along an axis that is broadcast or reduced.
struct Access : graph::Operand {
  enum class Source {
    kMemory,
    /// One value, read from host memory by each execution.
    kHost,
    /// No tensor: the value is the offset at which the element would lie, as an int32 or int64.
    kPosition,
  };

  Source source = Source::kMemory;
  /// Of the first element, in elements.
  std::int64_t offset = 0;
  /// Of an output.
  Fold fold = Fold::kNone;
};

/// A region has at most so many of each, which keeps a kernel in registers and quick to compile.
inline constexpr int kMostInputs = 16;
inline constexpr int kMostOutputs = 8;
inline constexpr int kMostTerms = 256;

struct Region {
  static constexpr std::string_view kName = "pointwise region";

  std::vector<std::int64_t> dims;
  /// For each axis, whether the outputs with a fold reduce it. Empty if there are none.
  std::vector<bool> reduced;
  /// By the number of the expression's input.
  std::vector<Access> inputs;
  /// One for each result, which storing converts to the output's type.
  std::vector<Access> outputs;
  Expression expression;
};

inline std::vector<graph::OperandUse> operands_of(const Region& region) {
  std::vector<graph::OperandUse> uses;
  for (const Access& input : region.inputs) {
    if (input.source != Access::Source::kPosition) uses.push_back({"an input", &input});
  }
  for (const Access& output : region.outputs) uses.push_back({"a result", &output});
  return uses;
}

}  // namespace treadle::codegen
