#pragma once

#include <functional>

#include "planner/steps.h"

namespace treadle::planner {

using ChainFilter = std::function<bool(const codegen::RowChain&)>;

/// Makes one step of the regions of each norm, and of those that go on with its rows, as far as the
/// chain is served. The others stay as they are.
void chain_regions(const Graph::State& graph, std::vector<Step>& steps,
                   const ChainFilter& is_served);

}  // namespace treadle::planner
