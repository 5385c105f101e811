// What the host passes to the backward kernels for wide heads.
#pragma once

#include "attention_wide/backward_schedule.h"

namespace treadle::attention::wide_backward {

struct PlanParameters {
  BackwardLayout layout;
  WorkspaceRows workspace;
  Schedule schedule;
  /// The most strips and key tiles that one head can have in all. Only offsets that overlap give
  /// more, and those sequences are left out.
  u32 most_strips, most_key_tiles;
};

/// A tensor that is loaded through a map of tile/row_window.h.
struct Input {
  tile::TensorMap map;
  TensorRows rows;
  /// Query heads to each of its heads.
  u32 heads_per_head;

  [[nodiscard]] i64 head_offset(u32 query_head) const {
    return query_head / heads_per_head * rows.head_stride;
  }
};

/// The last coordinate but one of the workspace's map. Before it come the key, the query and the
/// panel of 64 keys.
enum Matrix : int { kScoreGradients, kWeights };

struct ScoresParameters {
  Input q, k, v, output_gradient;
  tile::TensorMap matrices;
  Schedule schedule;
  i32 round;
  ScoreParameters score;
  Statistics statistics;
  BiasSums bias_sums;
};

struct GradientsParameters {
  Input q, k, output_gradient;
  tile::TensorMap matrices;
  Schedule schedule;
  i32 round;
  Gradient q_gradient, k_gradient, v_gradient;
  i64 key_rows;
  /// For dQ and dK, and for dV.
  float scale, v_scale;
  /// The sums of dK and dV that the round before left, and those for the next. Each piece of each
  /// tile lies as its threads hold it.
  const float* carried_in;
  float* carried_out;
};

}  // namespace treadle::attention::wide_backward
