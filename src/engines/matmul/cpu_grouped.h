#pragma once

#include <memory>

#include "engines/engine.h"
#include "engines/matmul/cpu_block.h"
#include "graph/matmul_node.h"

namespace treadle::engines::cpu {

/// Runs a problem that has groups, with its epilogue.
std::unique_ptr<Executable> grouped_matmul(const graph::MatmulProblem& problem, int threads,
                                           BlockKernel kernel, int vector_bytes);

}  // namespace treadle::engines::cpu
