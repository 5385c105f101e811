// DeepSeek's sparse attention, in both directions.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "graph/operands.h"
#include "graph/tensors.h"
#include "treadle/sparse_attention.h"

namespace treadle::graph {

struct SparseAttentionNode {
  SparseAttentionInputs inputs;
  SparseAttentionOptions options;
  /// If set, the node has `gradients` and no `result`.
  std::optional<SparseAttentionBackwardInputs> backward;
  SparseAttentionResult result = {};
  SparseAttentionGradients gradients = {};
};

/// A validated node. Every dim is below 2^30, and there is at least one head and one column.
struct SparseAttentionProblem {
  static constexpr std::string_view kName = "sparse attention";

  struct Gradients {
    Operand output, q, kv;
    std::optional<Operand> sinks = {};
  };

  Operand q, kv, indices;
  /// These two have rank 1.
  std::optional<Operand> lengths, sinks;
  std::optional<Operand> kv_scales, kv_tail;
  /// In a backward pass `output` and `lse` are inputs. A statistic that nothing needs is absent.
  Operand output;
  std::optional<Operand> lse, row_max, indexer_lse;
  /// Set in a backward pass.
  std::optional<Gradients> gradients;
  double scale = 1;
  /// At most `slots()`.
  std::int64_t indexer_topk = 0;

  [[nodiscard]] std::int64_t tokens() const { return q.dims[0]; }
  [[nodiscard]] std::int64_t heads() const { return q.dims[1]; }
  [[nodiscard]] std::int64_t qk_size() const { return q.dims[2]; }
  [[nodiscard]] std::int64_t v_size() const { return output.dims[2]; }
  [[nodiscard]] std::int64_t keys() const { return kv.dims[0]; }
  [[nodiscard]] std::int64_t slots() const { return indices.dims[1]; }
};

/// Adds the node's results to `tensors`. Checks the handles and nothing else.
SparseAttentionNode add_sparse_attention(
    TensorTable& tensors, const SparseAttentionInputs& inputs,
    const SparseAttentionOptions& options,
    const std::optional<SparseAttentionBackwardInputs>& backward = {});

std::vector<Tensor> results_of(const SparseAttentionNode& node);

SparseAttentionProblem validate(const SparseAttentionNode& node, TensorTable& tensors);

std::vector<OperandUse> operands_of(const SparseAttentionProblem& problem);

}  // namespace treadle::graph
