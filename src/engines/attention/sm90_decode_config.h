// Chooses how the decode kernels are built and laid over the GPU.
#pragma once

#include <array>

#include "attention/decode_parameters.h"
#include "engines/attention/sm90_score_function.h"
#include "graph/attention.h"
#include "runtime/device.h"
#include "runtime/kernel.h"
#include "treadle/plan.h"

namespace treadle::engines::sm90 {

struct DecodeLayout {
  attention::DecodeConfig config;
  /// In a block.
  int teams;
  int blocks_per_sm;
  /// Query heads in a unit. They read the same K and the same V.
  int group;
  /// For the sm80 engine: the GPU to build for. Rows are then copied by cp.async.
  const runtime::DeviceFacts* portable = nullptr;

  // The defaults below suit wide heads, whose parts are large and whose products bound them.
  /// In percent of the blocks: so many are about as fast as all.
  int least_use = 75;
  /// The fewest keys that are worth a block.
  int least_keys = 128;
  /// The keys that a block runs in the time of a cut and its merge.
  int whole_keys = 128;
  /// The warps in a block of the merge kernel, and the items of four columns for each thread.
  int merge_warps = 16;
  int merge_items = 2;
};

/// The most queries that a sequence may have for the decode kernel to take it.
int most_decode_tokens(const graph::AttentionProblem& problem);

/// The queries that a tile is sized for. In a batch that may hold prefills too, it is a guess.
std::int64_t expected_tokens(const graph::AttentionProblem& problem);

/// All but the tiles.
attention::DecodeConfig decode_features(const graph::AttentionProblem& problem);

/// Takes the knobs that it knows.
DecodeLayout choose_decode_layout(const graph::AttentionProblem& problem, int sm_count,
                                  Knobs& knobs, const runtime::DeviceFacts* portable = nullptr);

attention::DecodeShares choose_decode_shares(const graph::AttentionProblem& problem,
                                             const DecodeLayout& layout, int sm_count,
                                             Knobs& knobs);

std::string text_of(const attention::PieceConfig& config);
std::string text_of(const attention::DecodeConfig& config);

/// The main kernel, and the one that merges.
std::array<runtime::KernelRequest, 2> decode_kernels(const DecodeLayout& layout,
                                                     const ScoreFunction& function = {});

}  // namespace treadle::engines::sm90
