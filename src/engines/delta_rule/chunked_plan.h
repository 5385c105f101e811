// How a delta rule is laid over the GPU, and over its workspace.
#pragma once

#include <cstddef>
#include <cstdint>

#include "delta_rule/parameters.h"
#include "engines/delta_rule/chunked_kernels.h"
#include "treadle/plan.h"

namespace treadle::engines::chunked {

/// The parts of the workspace. Those that a plan does not need are null.
struct Workspace {
  delta_rule::Prepared prepared;
  delta_rule::Saved forward, reverse;
  delta_rule::States transitions;
  float* gate_sums;
  tile::u32* key_sums;
  std::size_t bytes;
};

struct ChunkPlan {
  Variant variant;
  /// False too for a backward pass that takes no chunk's gradients.
  bool is_backward;
  bool has_gate_sums;
  int value_heads;
  /// Value heads for each head of Q and K.
  int group;
  int sm_count;
  /// Steps in a segment.
  int span;
  /// Slots times value heads.
  std::int64_t chunks, segments;

  /// Takes the knob `segment_chunks`: the chunks in a segment, or 0 to cut nothing.
  static ChunkPlan of(const graph::DeltaRule& problem, const Variant& variant, bool is_backward,
                      int sm_count, Knobs& knobs);

  [[nodiscard]] bool is_cut() const { return span != delta_rule::kUncut; }
  [[nodiscard]] Workspace workspace_at(void* start) const;
};

}  // namespace treadle::engines::chunked
