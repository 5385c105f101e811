#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "graph/operands.h"
#include "graph/tensors.h"
#include "treadle/delta_rule.h"

namespace treadle::graph {

struct DeltaRuleNode {
  DeltaRuleInputs inputs;
  DeltaRuleOptions options;
  DeltaRuleResult result;
};

struct DeltaRuleBackwardNode {
  DeltaRuleInputs inputs;
  DeltaRuleResultGradients given;
  DeltaRuleOptions options;
  DeltaRuleGradients result;
};

/// The differentiable inputs, or their gradients, which have the same types and dims.
struct DeltaRuleOperands {
  /// (B, T, H, K), (B, T n, H, K) and (B, T n, HV, V).
  Operand q, k, v;
  /// Gates have rank 4, with a last dim of 1 if they are per head. Without `write`, `beta` is per
  /// head and plays both parts.
  Operand beta;
  std::optional<Operand> decay, write;
  /// Every state is (N or slots, HV, K, V) here. A transposed one shows in its strides.
  std::optional<Operand> initial_state;
  /// (HV) and (HV, 1 or K).
  std::optional<Operand> a_log, dt_bias;
};

enum class DecayForm { kLogarithm, kSoftplus, kBoundedSigmoid };

/// What both passes are given. Every dim is below 2^30, and only B, T and N may be 0.
struct DeltaRule : DeltaRuleOperands {
  /// Rank 1. Sequence i is tokens [begin, max(begin, end)) once both are clamped to [0, T].
  std::optional<Operand> offsets;
  float scale = 1;
  int updates = 1;
  bool normalizes_qk = false;
  DecayForm decay_form = DecayForm::kLogarithm;
  float lower_bound = 0;
  BetaActivation beta_activation = BetaActivation::kNone;
  bool is_batch_invariant = false;

  [[nodiscard]] std::int64_t sequences() const {
    return offsets ? offsets->dims[0] - 1 : q.dims[0];
  }
  [[nodiscard]] std::int64_t tokens() const { return q.dims[1]; }
  [[nodiscard]] int key_heads() const { return static_cast<int>(q.dims[2]); }
  [[nodiscard]] int value_heads() const { return static_cast<int>(v.dims[2]); }
  [[nodiscard]] int key_size() const { return static_cast<int>(q.dims[3]); }
  [[nodiscard]] int value_size() const { return static_cast<int>(v.dims[3]); }
};

struct DeltaRuleProblem : DeltaRule {
  static constexpr std::string_view kName = "delta_rule";

  /// Absent if nothing needs them. An update in place has the initial state as its final one.
  std::optional<Operand> output, final_state;
  /// Rank 1, and only in an update in place.
  std::optional<Operand> state_slots;

  [[nodiscard]] bool updates_state() const {
    return initial_state && final_state && initial_state->id == final_state->id;
  }
};

struct DeltaRuleBackwardProblem : DeltaRule {
  static constexpr std::string_view kName = "delta_rule_backward";

  Operand output_gradient;
  std::optional<Operand> final_state_gradient;
  /// One for each input, needed or not.
  DeltaRuleOperands gradients;
  /// Nothing reads the other gradients, so an engine may leave them unwritten.
  bool needs_only_state = false;
};

/// These add the results of a new node to `tensors`. They check the handles and nothing else.
DeltaRuleNode add_delta_rule(TensorTable& tensors, const DeltaRuleInputs& inputs,
                             const DeltaRuleOptions& options);
DeltaRuleBackwardNode add_delta_rule_backward(TensorTable& tensors, const DeltaRuleInputs& inputs,
                                              const DeltaRuleResultGradients& given,
                                              const DeltaRuleOptions& options);

/// A state that is updated in place is among them.
std::vector<Tensor> results_of(const DeltaRuleNode& node);
std::vector<Tensor> results_of(const DeltaRuleBackwardNode& node);

DeltaRuleProblem validate(const DeltaRuleNode& node, TensorTable& tensors);
DeltaRuleBackwardProblem validate(const DeltaRuleBackwardNode& node, TensorTable& tensors);

std::vector<OperandUse> operands_of(const DeltaRuleProblem& problem);
std::vector<OperandUse> operands_of(const DeltaRuleBackwardProblem& problem);

std::vector<const Operand*> updated_by(const DeltaRuleProblem& problem);

}  // namespace treadle::graph
