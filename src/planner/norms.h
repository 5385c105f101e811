// Norms as reductions and pointwise work, so that whatever is around them fuses as it does
// anywhere.
#pragma once

#include "planner/steps.h"

namespace treadle::planner {

bool is_norm(const graph::Operations::Node& node);

/// `split` for a validated graph that may hold norms.
Schedule split_with_norms(const Graph::State& graph);

}  // namespace treadle::planner
