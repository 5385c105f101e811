// The operation that makes a mask plan, and a plan as an option of attention.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "graph/attention.h"
#include "graph/operands.h"
#include "graph/tensors.h"
#include "treadle/mask.h"

namespace treadle::graph {

struct MaskNode {
  MaskDescription mask;
  MaskPlan result;
};

struct MaskProblem {
  static constexpr std::string_view kName = "mask plan";

  struct Tokens {
    std::int64_t extent = 0;
    /// Rank 1. With them, `total` is the tokens of all sequences.
    std::optional<Operand> offsets;
    std::int64_t total = 0;
  };

  Tokens queries, keys;
  std::int64_t sequences = 1;
  /// Rank 4, the counts too.
  std::optional<Operand> blocks, block_counts, block_bits;
  std::int64_t query_block = 0, key_block = 0;
  /// Its maps are the results.
  MaskOperands plan;
};

/// Adds the results of a new node to `tensors`. Checks the handles and nothing else.
MaskNode add_mask_plan(TensorTable& tensors, const MaskDescription& mask);

std::vector<Tensor> results_of(const MaskNode& node);

MaskProblem validate(const MaskNode& node, TensorTable& tensors);

std::vector<OperandUse> operands_of(const MaskProblem& problem);

/// For attention, whose other arguments are in `problem` already.
void add_uses(std::vector<TensorUse>& uses, const MaskPlan& plan);
MaskOperands resolve_mask(TensorTable& tensors, const MaskPlan& plan,
                          const AttentionProblem& problem);
/// For the backward pass, after that.
void resolve_map_by_keys(TensorTable& tensors, const MaskPlan& plan, AttentionProblem& problem);
void add_uses(std::vector<OperandUse>& uses, const MaskOperands& plan);

}  // namespace treadle::graph
