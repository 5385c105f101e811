// Chooses how the forward kernel for wide heads is built.
#pragma once

#include "attention_wide/forward_config.h"
#include "engines/attention/sm90_decode_config.h"
#include "engines/attention/sm90_score_function.h"
#include "graph/attention.h"
#include "runtime/kernel.h"
#include "treadle/plan.h"

namespace treadle::graph {
struct SparseAttentionProblem;
}  // namespace treadle::graph

namespace treadle::engines::sm90 {

inline constexpr int kWidestKeys = 576;
inline constexpr int kWidestValues = 512;

/// Whether the keys are shared out among the blocks, and the parts of a tile merged.
bool splits_keys(const graph::AttentionProblem& problem);

/// Whether V would be the first columns of K if the two, and their tables, had one address.
bool values_may_lie_in_keys(const graph::AttentionProblem& problem);

/// The heads that share a tile, and the merge kernel's blocks.
DecodeLayout wide_decode_layout(const graph::AttentionProblem& problem);

/// Where the cache is too small to fill the GPU, gives each block fewer heads: their queries and
/// partial rows weigh more than its keys.
void narrow_units(DecodeLayout& layout, const graph::AttentionProblem& problem, int sm_count);

/// All but the tiles. `in_keys` says that V is the first columns of K.
attention::WideConfig wide_features(const graph::AttentionProblem& problem, bool in_keys);

/// The same for sparse attention, where `paged` is as in `build_selecting`.
attention::WideConfig selecting_features(const graph::SparseAttentionProblem& problem,
                                         const graph::AttentionProblem& paged, int sm_count);

/// Completes `config`. Takes the knobs that it knows.
void choose_wide_tiles(attention::WideConfig& config, Knobs& knobs);

runtime::KernelRequest wide_kernel(const attention::WideConfig& config,
                                   const ScoreFunction& function = {});

}  // namespace treadle::engines::sm90
