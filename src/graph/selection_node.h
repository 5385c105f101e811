// The operations of treadle/selection.h on Q and K. They differ in which roles have a tensor.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "graph/operands.h"
#include "graph/tensors.h"
#include "treadle/selection.h"

namespace treadle::graph {

struct Selection {
  enum class Form : std::uint8_t {
    kScores,
    kTopKeys,
    kScoresBackward,
    kAttention,
    kAttentionBackward,
  };
  enum Role : std::uint8_t {
    kQ,
    kK,
    kV,
    kWeights,
    kQDescale,
    kKDescale,
    /// Of keys, or for attention of blocks.
    kIndices,
    kPositions,
    kKvLengths,
    kQOffsets,
    kKvOffsets,
    /// At the scores, or at attention's output.
    kGradient,
    // Results of attention, and inputs of other forms.
    kOutput,
    kLse,
    // Results.
    kScores,
    kChosen,
    kQGradient,
    kKGradient,
    kVGradient,
    kWeightGradient,
    kRoleCount,
  };

  Form form = Form::kScores;
  bool causal = true;
  bool deterministic = false;
  std::int64_t ratio = 1;
  /// The keys in a pool or a block.
  std::int64_t block = 1;
  std::int64_t top_k = 0;
  ReservedScores reserved = {};

  [[nodiscard]] bool is_attention() const { return form >= Form::kAttention; }
};

struct SelectionNode : Selection {
  std::optional<double> scale = {};
  std::optional<std::int64_t> max_kv_length = {};
  std::array<std::optional<Tensor>, kRoleCount> tensors = {};
  /// In the order of the public struct.
  std::vector<Tensor> result = {};
};

/// Every dim is below 2^30.
struct SelectionProblem : Selection {
  static constexpr std::string_view kName = "selection of keys";

  std::array<std::optional<Operand>, kRoleCount> operands = {};
  double scale = 1;
  int batch = 0, queries = 0, heads = 0, size = 0;
  int keys = 0, groups = 0, value_size = 0;
  int sequences = 0;
  /// The most keys that a query sees.
  int most_keys = 0;
  /// Of the scores or the indices.
  int columns = 0;

  [[nodiscard]] bool has(Role role) const { return operands[role].has_value(); }
  [[nodiscard]] const Operand& operator[](Role role) const { return *operands[role]; }
  [[nodiscard]] int group_heads() const { return heads / groups; }
};

/// These add the results of a new node to `tensors`. They check the handles and nothing else.
SelectionNode add_key_scores(TensorTable& tensors, const KeyScoreInputs& inputs,
                             const KeyScoreOptions& options);
SelectionNode add_top_keys(TensorTable& tensors, const KeyScoreInputs& inputs, std::int64_t k,
                           const KeyScoreOptions& options, const ReservedScores& reserved);
SelectionNode add_key_scores_backward(TensorTable& tensors, const KeyScoreInputs& inputs,
                                      Tensor gradient, const KeyScoreOptions& options,
                                      bool deterministic);
SelectionNode add_selected_attention(TensorTable& tensors, const SelectedAttentionInputs& inputs,
                                     const SelectedAttentionOptions& options);
SelectionNode add_selected_attention_backward(TensorTable& tensors,
                                              const SelectedAttentionInputs& inputs,
                                              const SelectedAttentionResult& result,
                                              Tensor output_gradient,
                                              const SelectedAttentionOptions& options,
                                              bool deterministic);

inline std::vector<Tensor> results_of(const SelectionNode& node) { return node.result; }

SelectionProblem validate(const SelectionNode& node, TensorTable& tensors);

std::vector<OperandUse> operands_of(const SelectionProblem& problem);

}  // namespace treadle::graph
