#pragma once

#include "graph/matmul_node.h"
#include "planner/neighbours.h"

namespace treadle::planner {

/// Makes the region that reads a product its epilogue, if it reads each element where it is made,
/// or two sets of columns side by side, as a gated unit does. Then joins what batch dims it can to
/// the rows.
void absorb(graph::MatmulProblem& problem, Neighbours& neighbours);

}  // namespace treadle::planner
