#pragma once

#include "graph/matmul_node.h"
#include "planner/neighbours.h"

namespace treadle::planner {

/// The region that only makes this operand, and that its reader can take over; else null.
const codegen::Region* source_of(const graph::Operand& operand, const Neighbours& neighbours);

/// Takes over the regions that only make an operand. It comes after any other absorbing.
void absorb_prologues(graph::MatmulProblem& problem, Neighbours& neighbours);

}  // namespace treadle::planner
