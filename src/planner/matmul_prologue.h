#pragma once

#include "graph/matmul_node.h"
#include "planner/neighbours.h"

namespace treadle::planner {

/// Takes over the region that only makes this operand, if there is one.
std::optional<codegen::Region> take_source(const graph::Operand& operand, Neighbours& neighbours);

/// Takes over the regions that only make an operand. It comes after any other absorbing.
void absorb_prologues(graph::MatmulProblem& problem, Neighbours& neighbours);

}  // namespace treadle::planner
