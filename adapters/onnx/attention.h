// One call of Attention, checked and with its tensors as (batch, heads, rows, size).
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "call.h"

namespace treadle::onnx {

/// The operator's inputs and then its outputs, in ONNX's order.
enum AttentionPort {
  kQuery,
  kKey,
  kValue,
  kMask,
  kPastKey,
  kPastValue,
  kLengths,
  kOutput,
  kPresentKey,
  kPresentValue,
  kScores,
  kAttentionPorts
};

/// The step after which the scores are an output.
enum class ScoreStage : std::int64_t { kScaled, kCapped, kMasked, kWeights };

struct AttentionProblem {
  /// Unset for an input that is left out, and for an output that is not wanted or is empty.
  std::array<std::optional<TensorSpec>, kAttentionPorts> specs;
  /// Rows of the past, and of the past and K together.
  std::int64_t past = 0, total = 0;
  /// The keys that the mask reaches. The others are hidden.
  std::int64_t reached = 0;
  double scale = 1;
  std::optional<double> softcap;
  /// Visible keys on each side of the diagonal; causal attention has none on the right.
  std::optional<std::int64_t> left, right;
  bool needs_float64 = false;
  ScoreStage stage = ScoreStage::kScaled;
};

void describe_attention(Recipe& recipe, const AttentionProblem& problem, Device device);

}  // namespace treadle::onnx
