#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "graph/attention.h"
#include "graph/operands.h"
#include "graph/tensors.h"
#include "treadle/append.h"

namespace treadle::graph {

/// An append as the caller described it.
struct AppendNode {
  AppendInputs inputs;
  AppendOptions options;
  AppendResult result;
};

/// The rows of one tensor on their way to another.
struct Transfer {
  SequenceOperand from, to;
  /// float32 of rank 2, (B or 1, H or 1). Only where `to` is FP8.
  std::optional<Operand> descale = {};
  /// (B) for the first row or (B, rows) for each. Present exactly if the rows are rotated.
  std::optional<Operand> positions = {};
};

struct RotaryOperands {
  /// Rank 2, not empty.
  Operand cos, sin;
  bool interleaved = false;
};

/// A validated append. Every dim of a transfer is below 2^30, as is the capacity.
struct AppendProblem {
  static constexpr std::string_view kName = "append";

  Transfer k, v;
  std::optional<Transfer> q;
  /// Rank 1.
  Operand kv_lengths;
  std::optional<Operand> new_lengths;
  /// The rows that the caches hold for one sequence.
  std::int64_t capacity = 0;
  std::optional<RotaryOperands> rotary;
};

/// Adds the results of a new node to `tensors`. Checks the handles and nothing else.
AppendNode add_append(TensorTable& tensors, const AppendInputs& inputs,
                      const AppendOptions& options);

/// The caches are among them.
std::vector<Tensor> results_of(const AppendNode& node);

AppendProblem validate(const AppendNode& node, TensorTable& tensors);

std::vector<OperandUse> operands_of(const AppendProblem& problem);

/// The inputs that it writes in place.
std::vector<const Operand*> updated_by(const AppendProblem& problem);

}  // namespace treadle::graph
