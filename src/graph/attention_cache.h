// The arguments of attention that describe a KV cache.
#pragma once

#include <vector>

#include "graph/attention.h"
#include "graph/operands.h"
#include "graph/tensors.h"

namespace treadle::graph {

std::vector<TensorUse> cache_tensors_of(const AttentionOptions& options);

/// Adds the page tables, starts and descales to a problem that has its Q, K and V.
void resolve_cache(TensorTable& tensors, const Argument& k, const Argument& v,
                   const AttentionOptions& options, AttentionProblem& problem);

void add_cache_uses(std::vector<OperandUse>& uses, const AttentionProblem& problem);

/// For the backward pass, which takes no cache.
void refuse_cache(const Argument& q, const Argument& k, const AttentionOptions& options);

}  // namespace treadle::graph
