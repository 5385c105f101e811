#pragma once

#include <memory>
#include <span>

#include "engines/engine.h"
#include "treadle/graph.h"

namespace treadle::planner {

/// Plans a validated graph with the first of `engines` that accepts each operation.
std::shared_ptr<const Plan::State> make_plan(
    const Graph::State& graph, const PlanOptions& options,
    std::span<const engines::AttentionEngine* const> engines);

}  // namespace treadle::planner
