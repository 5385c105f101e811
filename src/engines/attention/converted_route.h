// Rewrites a problem of low precision as conversions around passes of ordinary attention.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>
#include <vector>

#include "attention/conversion.h"
#include "graph/attention.h"
#include "treadle/plan.h"

namespace treadle::engines {

/// Tensors in the workspace have ids too.
struct Conversion {
  std::string_view role;
  graph::SequenceOperand from;
  /// Without one, the rows are only measured.
  std::optional<graph::SequenceOperand> to = {};
  bool has_key_rows = false;
  attention::Transform transform = attention::Transform::kNone;
  std::optional<graph::BlockScaleOperand> block_scales = {};
  float constant = 1;
  /// At most three, each with one element or of rank 2.
  std::vector<std::optional<graph::Operand>> factors = {};
  std::optional<graph::Operand> amax = {};
  std::optional<graph::Operand> scale = {};
  /// Set if `to` is the caller's.
  std::optional<float> padding = {};
};

/// Its steps run in the order of the members.
struct Route {
  /// As the caller gave it. Of a forward pass, only `forward` is set.
  graph::AttentionBackwardProblem given;

  /// What `PreparationParameters` writes.
  std::optional<graph::Operand> q_lengths, kv_lengths, score_descales;
  std::vector<graph::Operand> amaxes;

  std::vector<Conversion> before;
  std::vector<graph::AttentionProblem> forwards;
  std::optional<graph::AttentionBackwardProblem> backward;
  std::vector<Conversion> after;

  /// Where each tensor of the workspace starts. Their ids count on from `first_id`.
  int first_id = 0;
  std::vector<std::size_t> offsets;
  std::size_t bytes = 0;

  [[nodiscard]] bool prepares() const {
    return q_lengths || kv_lengths || score_descales || !amaxes.empty();
  }
};

/// Unless it `widens_cache`, an FP8 K and V are read where they lie.
Route route_for(const graph::AttentionProblem& problem, Device device, bool widens_cache);
Route route_for(const graph::AttentionBackwardProblem& problem, Device device);

}  // namespace treadle::engines
