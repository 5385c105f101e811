// Lets a matmul take over the dequantisation of its operands, and the quantisation of a result.
#pragma once

#include "graph/matmul_node.h"
#include "planner/neighbours.h"

namespace treadle::planner {

/// For each operand that only the matmul reads, and whose values have at most 8 bits. Scales that
/// do not change along the depth go into the epilogue. `whole_b` is B before it was cut into views.
void absorb_scales(graph::MatmulProblem& problem, const graph::Operand& whole_b,
                   Neighbours& neighbours);

/// For the first output that is quantised in blocks within its rows, and in one pass.
void absorb_quantization(graph::MatmulProblem& problem, Neighbours& neighbours);

/// Whether what the two above add lets the last batch dim become part of the rows.
bool can_fold_scales(const graph::MatmulProblem& problem);
/// Before the operands are folded.
void fold_scales(graph::MatmulProblem& problem);

}  // namespace treadle::planner
