#pragma once

#include "engines/engine.h"
#include "graph/conv_node.h"
#include "graph/pool_node.h"

namespace treadle::engines {

using ConvEngine = Engine<graph::ConvProblem>;
using PoolEngine = Engine<graph::PoolProblem>;

extern const ConvEngine kDepthwiseConv, kSm90Conv, kSm80Conv, kCudaConv, kCpuConv;
extern const PoolEngine kCudaPool, kCpuPool;

/// Whether `sm80` beats `sm90`: on few channels or narrow groups, or by saving the prologue's pass.
bool suits_sm80(const graph::ConvProblem& problem);

std::span<const ConvEngine* const> engines_for(const graph::ConvProblem& problem);
std::span<const PoolEngine* const> engines_for(const graph::PoolProblem& problem);

}  // namespace treadle::engines
