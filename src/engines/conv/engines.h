#pragma once

#include "engines/engine.h"
#include "graph/conv_node.h"
#include "graph/pool_node.h"

namespace treadle::engines {

using ConvEngine = Engine<graph::ConvProblem>;
using PoolEngine = Engine<graph::PoolProblem>;

extern const ConvEngine kDepthwiseConv, kSm90Conv, kSm80Conv, kCudaConv, kCpuConv;
/// Ranks below `cuda` and offers nothing to time, so that it runs only when it is named.
extern const ConvEngine kSm80ConvOnHopper;
extern const PoolEngine kCudaPool, kCpuPool;

std::span<const ConvEngine* const> engines_for(const graph::ConvProblem& problem);
std::span<const PoolEngine* const> engines_for(const graph::PoolProblem& problem);

}  // namespace treadle::engines
