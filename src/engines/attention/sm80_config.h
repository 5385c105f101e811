// Which sm80 forward kernel serves a problem on a GPU.
#pragma once

#include <optional>

#include "attention_sm80/forward_config.h"
#include "engines/attention/sm90_decode_config.h"
#include "runtime/device.h"

namespace treadle::engines::sm80 {

/// Whether the kernel of attention/decode.cuh can have these heads.
bool suits_decode_kernel(const graph::AttentionProblem& problem);

/// Nothing if no tiles fit the GPU's shared memory.
std::optional<attention::WarpForwardConfig> choose_forward(const graph::AttentionProblem& problem,
                                                           const runtime::DeviceFacts& facts);

/// Applies and removes the knobs it knows. Throws InvalidArgument if no such kernel can be built.
void apply_forward_knobs(attention::WarpForwardConfig& config, const runtime::DeviceFacts& facts,
                         Knobs& knobs);

/// How the decode kernel's scheduler and merge kernel see a configuration that splits keys.
sm90::DecodeLayout pieces_of(const graph::AttentionProblem& problem,
                             const attention::WarpForwardConfig& config,
                             const runtime::DeviceFacts& facts);

runtime::KernelRequest forward_kernel(const graph::AttentionProblem& problem,
                                      const attention::WarpForwardConfig& config,
                                      const runtime::DeviceFacts& facts);

}  // namespace treadle::engines::sm80
