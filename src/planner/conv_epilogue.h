#pragma once

#include "graph/conv_node.h"
#include "planner/neighbours.h"

namespace treadle::planner {

/// Makes the region that reads a convolution or its data gradient the epilogue, if it reads each
/// element where it is made.
void absorb(graph::ConvProblem& problem, Neighbours& neighbours);

}  // namespace treadle::planner
