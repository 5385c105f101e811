#pragma once

#include <span>

#include "engines/engine.h"
#include "graph/all_gather_node.h"
#include "runtime/kernel.h"

namespace treadle::engines {

runtime::KernelSource all_gather_source(int capability);

std::span<const Engine<graph::AllGatherProblem>* const> engines_for(
    const graph::AllGatherProblem& problem);

}  // namespace treadle::engines
