#pragma once

#include "engines/engine.h"
#include "graph/causal_conv_node.h"

namespace treadle::engines {

using CausalConvEngine = Engine<graph::CausalConvProblem>;

extern const CausalConvEngine kCpuCausalConv;

std::span<const CausalConvEngine* const> engines_for(const graph::CausalConvProblem& problem);

}  // namespace treadle::engines
