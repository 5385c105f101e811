#pragma once

#include "engines/engine.h"
#include "graph/sparse_attention_node.h"

namespace treadle::engines {

using SparseAttentionEngine = Engine<graph::SparseAttentionProblem>;

extern const SparseAttentionEngine kCpuSparseAttention;
extern const SparseAttentionEngine kSm90SparseForward;
extern const SparseAttentionEngine kSm90SparseBackward;
extern const SparseAttentionEngine kSm80SparseForward;
extern const SparseAttentionEngine kSm80SparseBackward;

std::span<const SparseAttentionEngine* const> engines_for(
    const graph::SparseAttentionProblem& problem);

}  // namespace treadle::engines
