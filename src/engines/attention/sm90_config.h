// Which forward kernel serves a problem. No length enters the choice, so none causes a compile.
#pragma once

#include "attention/forward_config.h"
#include "graph/attention.h"
#include "runtime/kernel.h"
#include "treadle/plan.h"

namespace treadle::engines::sm90 {

inline constexpr int kSharedBytes = 227 * 1024;

attention::Scalar scalar_of(DataType type);

/// Log2 of the query heads that share a tile, because they read the same K and V.
int pack_shift(const graph::AttentionProblem& problem);

/// Applies and removes the knobs it knows. Throws InvalidArgument if no such kernel can be built.
attention::ForwardConfig choose_config(const graph::AttentionProblem& problem, Knobs& knobs);

runtime::KernelSource forward_source(const attention::ForwardConfig& config);
const runtime::KernelSource& sequence_table_source();

}  // namespace treadle::engines::sm90
