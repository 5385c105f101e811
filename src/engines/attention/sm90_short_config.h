// Which problems the kernels for short sequences serve, and how they are compiled and launched.
#pragma once

#include "attention_short/parameters.h"
#include "engines/engine.h"
#include "runtime/device.h"
#include "runtime/kernel.h"

namespace treadle::engines::sm90 {

struct ShortPlan {
  attention::ShortConfig config;
  /// The pass, and then the table's if a tensor is ragged, and last that for dBias's sums.
  std::vector<runtime::KernelRequest> kernels = {};
  bool has_table = false;
  int warps = 1;
  /// Whether the lengths allow it, and whether it is then the faster.
  bool fits = false, gains = false;
};

/// Nothing if the kernel lacks one of the problem's features. Removes the knobs that it applies.
std::optional<ShortPlan> plan_short(const graph::AttentionProblem& problem,
                                    const runtime::DeviceFacts& facts, Knobs& knobs);
std::optional<ShortPlan> plan_short(const graph::AttentionBackwardProblem& problem,
                                    const runtime::DeviceFacts& facts, Knobs& knobs);

}  // namespace treadle::engines::sm90
