// The kernels of the backward pass for wide heads, and how a problem is cut into rounds for them.
#pragma once

#include <cstddef>
#include <vector>

#include "attention_wide/backward_schedule.h"
#include "engines/attention/sm90_backward_plan.h"
#include "engines/attention/sm90_score_function.h"
#include "runtime/kernel.h"

namespace treadle::engines::sm90 {

attention::wide_backward::Config wide_backward_config(
    const graph::AttentionBackwardProblem& problem, const ScoreFunction& function = {});

/// Those that write the schedule, the scores and the gradients. No length enters them.
std::vector<runtime::KernelRequest> wide_backward_kernels(
    const attention::wide_backward::Config& config, const ScoreFunction& function = {});

/// Upper bounds, for any lengths that the tensors can hold.
struct WideBackwardExtent {
  /// Of one head, over the batch.
  std::int64_t strips, key_tiles;
  /// Of one strip, and in all.
  std::int64_t widest, blocks;
};
WideBackwardExtent wide_backward_extent(const graph::AttentionBackwardProblem& problem);

struct WideBackwardPlan {
  /// For the kernels of backward_rows.cuh, whose part of the workspace comes first.
  BackwardPlan rows;
  /// Without its addresses.
  attention::wide_backward::Schedule schedule = {};
  WideBackwardExtent extent = {};
  /// Blocks of P and dS that the workspace holds.
  std::int64_t capacity = 0;
  unsigned scores_blocks = 0;
  unsigned gradients_blocks = 0;

  /// Offsets into the workspace.
  struct {
    std::size_t entries, strip_starts, boundaries, matrices, carried[2], end;
  } at = {};
};

/// Applies and removes the knobs it knows.
WideBackwardPlan plan_wide_backward(const graph::AttentionBackwardProblem& problem,
                                    const runtime::DeviceFacts& facts, Knobs& knobs);

}  // namespace treadle::engines::sm90
