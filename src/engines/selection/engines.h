// The engines that score keys, choose among them and attend to chosen blocks.
#pragma once

#include "engines/engine.h"
#include "graph/selection_node.h"
#include "runtime/kernel.h"

namespace treadle::engines {

using SelectionEngine = Engine<graph::SelectionProblem>;

extern const SelectionEngine kCpuSelection;

/// What the "sm90" engine compiles, but for the kernel of a top-k.
std::vector<runtime::KernelRequest> sm90_requests(const graph::SelectionProblem& problem);

std::span<const SelectionEngine* const> engines_for(const graph::SelectionProblem& problem);

}  // namespace treadle::engines
