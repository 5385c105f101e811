#pragma once

#include "graph/matmul_node.h"
#include "planner/neighbours.h"

namespace treadle::planner {

/// Takes over the regions that only make an operand. It comes after any other absorbing.
void absorb_prologues(graph::MatmulProblem& problem, Neighbours& neighbours);

}  // namespace treadle::planner
