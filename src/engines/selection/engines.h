// The engines that score keys, choose among them and attend to chosen blocks.
#pragma once

#include "engines/engine.h"
#include "graph/selection_node.h"
#include "runtime/kernel.h"

namespace treadle::engines {

using SelectionEngine = Engine<graph::SelectionProblem>;

extern const SelectionEngine kCpuSelection;

struct SelectionTarget {
  /// The engine is sm80, and not sm90.
  bool portable = false;
  int capability = 90;
  /// The most that a block can have.
  int shared_bytes = 227 * 1024;
};

/// What a GPU engine compiles, but for the kernel of a top-k.
std::vector<runtime::KernelRequest> selection_requests(const graph::SelectionProblem& problem,
                                                       const SelectionTarget& target = {});

std::span<const SelectionEngine* const> engines_for(const graph::SelectionProblem& problem);

}  // namespace treadle::engines
