#pragma once

#include "planner/steps.h"

namespace treadle::planner {

/// Makes one step of the regions of each norm, and of those that go on with its rows, as far as an
/// engine of the device accepts. The others stay as they are.
void chain_regions(const Graph::State& graph, std::vector<Step>& steps, Device device);

}  // namespace treadle::planner
