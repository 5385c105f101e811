// Which sm80 backward kernels serve a problem. No length enters the choice.
#pragma once

#include <vector>

#include "attention_sm80/backward_config.h"
#include "engines/attention/sm90_backward_config.h"
#include "runtime/device.h"

namespace treadle::engines::sm80 {

using BackwardConfig = attention::sm80_backward::Config;

/// The shared memory of the smallest tiles.
int least_backward_bytes(const graph::AttentionBackwardProblem& problem);

/// The pass by keys and, unless that sums dQ too, the pass by queries. Applies and removes the
/// knobs it knows.
std::vector<BackwardConfig> choose_backward_passes(const graph::AttentionBackwardProblem& problem,
                                                   const runtime::DeviceFacts& facts, Knobs& knobs);

int blocks_per_sm(const BackwardConfig& config, const runtime::DeviceFacts& facts);

runtime::KernelRequest backward_kernel(const BackwardConfig& config, int capability,
                                       const sm90::ScoreFunction& function = {});

sm90::HelperTarget helper_target(const BackwardConfig& by_keys, int capability);

}  // namespace treadle::engines::sm80
