#pragma once

#include "engines/attention/sm90_decode_config.h"
#include "engines/engine.h"

namespace treadle::engines {

extern const AttentionEngine kSm90Decode;

namespace sm90 {

/// With only the band and the sharing of heads.
attention::DecodeParameters head_parameters(const graph::AttentionProblem& problem);
/// Adds what an execution gives, except the tensor maps.
attention::DecodeParameters with_tensors(const attention::DecodeParameters& fixed,
                                         const graph::AttentionProblem& problem,
                                         const Execution& execution);

/// How a batch's keys are cut into pieces, and what merging the parts of a tile takes.
class KeySplit {
 public:
  KeySplit(const graph::AttentionProblem& problem, const DecodeLayout& layout,
           const attention::DecodeShares& shares);

  /// Of the merge kernel. The kernel that makes the parts has as many blocks.
  [[nodiscard]] const runtime::LaunchShape& shape() const { return shape_; }
  [[nodiscard]] bool needs_merge() const { return workspace_bytes_ > 0 || parameters_.pads; }
  [[nodiscard]] std::size_t workspace_bytes() const { return workspace_bytes_; }
  /// All but the tensor maps.
  [[nodiscard]] attention::DecodeParameters parameters(const graph::AttentionProblem& problem,
                                                       const Execution& execution) const;

 private:
  attention::DecodeParameters parameters_;
  runtime::LaunchShape shape_;
  std::size_t workspace_bytes_ = 0;
};

/// Declines a batch too large for the decode kernel's 32-bit counts.
std::optional<std::string> decline_decode_count(const graph::AttentionProblem& problem);

/// Declines a problem that is not a few queries against a cache.
std::optional<std::string> decline_as_decode(const graph::AttentionProblem& problem);

/// Whether the batch may be a serving engine's. Training is spared the two launches.
bool may_hold_decodes(const graph::AttentionProblem& problem);

/// Runs both, if there is a `decode`.
std::unique_ptr<Executable> beside_decode(std::unique_ptr<Executable> prefill,
                                          std::unique_ptr<Executable> decode);

/// Runs the sequences with at most `most_decode_tokens` queries. Takes the knobs that it knows.
std::unique_ptr<Executable> build_decode(const graph::AttentionProblem& problem, int device,
                                         Knobs& knobs,
                                         const runtime::DeviceFacts* portable = nullptr);

}  // namespace sm90
}  // namespace treadle::engines
