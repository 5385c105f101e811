#pragma once

#include "engines/engine.h"

namespace treadle::graph {
struct SparseAttentionProblem;
}  // namespace treadle::graph

namespace treadle::engines {

extern const AttentionEngine kSm90WideAttention;

namespace sm90 {

/// `paged` is the same problem as a decoding step: a sequence for each token, whose page table is
/// its indices. Its `lse` is any of the statistics, which all have one layout.
std::unique_ptr<Executable> build_selecting(const graph::SparseAttentionProblem& problem,
                                            const graph::AttentionProblem& paged, int device,
                                            Knobs knobs);

}  // namespace sm90

}  // namespace treadle::engines
