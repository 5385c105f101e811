// What the CPU attention engine hands to its vector code.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "attention/backward_sequence.h"
#include "attention/cache_rows.h"
#include "attention/dropout.h"
#include "attention/mask_plan.h"
#include "attention/sequence.h"
#include "engines/attention/cpu_score_function.h"
#include "engines/cpu/convert.h"
#include "graph/attention.h"

namespace treadle::engines::cpu {

/// Keys are taken in blocks that start at multiples of this, whichever task a row is in.
inline constexpr int kBlockKeys = 128;
/// The forward pass takes a softmax over each run of this many keys, and folds those in order. So
/// the segments can go to one thread or to many, and give the same bits.
inline constexpr int kSegmentKeys = 4 * kBlockKeys;
/// The rows of a task share the cost of packing each block.
inline constexpr int kMostTaskRows = 256;
/// Rows whose scores exist at once. They stay in the L1 cache, and follow a diagonal closely.
inline constexpr int kStripRows = 24;

struct Range {
  std::int64_t begin = 0, end = 0;

  [[nodiscard]] bool empty() const { return begin >= end; }
  [[nodiscard]] std::int64_t size() const { return end - begin; }
  [[nodiscard]] Range within(Range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
};

/// A part of the score function, and where its memory lies in each worker's scratch, in bytes.
struct PlacedEvaluator {
  ScoreEvaluator evaluator;
  std::int64_t offset;
};

/// What all tasks of one execution share.
struct AttentionCall {
  const graph::AttentionProblem& problem;
  std::span<void* const> addresses;
  /// Set only if the problem has dropout.
  attention::DropoutParameters dropout;
  attention::CacheRows k_rows, v_rows;
  /// Empty, or the score function, and in the backward pass its gradient too.
  std::span<const PlacedEvaluator> score_function = {};
  attention::MaskForm mask_form = attention::MaskForm::kNone;
  attention::PlannedMask mask = {};

  /// Each task starts with this.
  void prepare_score_function(std::byte* scratch) const {
    for (const auto& part : score_function)
      part.evaluator.prepare(addresses, scratch + part.offset);
  }

  /// From element `first` on, along the last dim.
  [[nodiscard]] Elements elements(const graph::Operand& operand, std::int64_t first) const {
    return {addresses[operand.id], operand.type, first, operand.strides.back()};
  }
};

/// Where a worker's buffers lie in its scratch memory, in elements. Each is aligned for any vector.
struct AttentionScratch {
  std::int64_t q_stride;
  /// The state of a row's softmax is its output so far, and ends with its peak and its sum.
  std::int64_t state_stride;
  std::int64_t q, total, segment, keys, values, staging, scores;
};

/// Some rows of one sequence. The `group` query heads from `first_head` on share their keys and
/// values, so they are computed together: row r is query r / group of head first_head + r % group.
struct AttentionTask {
  const AttentionCall& call;
  attention::Sequence sequence;
  int first_head, group;
  std::int64_t first_row;
  int rows;
  const AttentionScratch& layout;
  std::byte* scratch;
  /// Set if other tasks compute the segments: their states, for the rows that have a query.
  std::byte* segments = nullptr;
  /// Set if the task is one of those, and only computes this segment.
  std::optional<int> only_segment = {};
};

/// The backward pass sums over the rows of a strip, so longer strips load and store dK and dV less.
/// Strips start at multiples of this, whichever task they are in.
inline constexpr int kBackwardStripRows = 48;
/// Rows that are loaded together, and share the cost of packing each block.
inline constexpr int kChunkRows = 5 * kBackwardStripRows;
/// Scores are also read down their columns, where a power of two would use few sets of the cache.
inline constexpr int kScoreStride = kBlockKeys + 16;

/// Like AttentionScratch. Rows as wide as Q's are `qk_stride` apart, and as V's, `v_stride`.
struct BackwardScratch {
  std::int64_t qk_stride, v_stride;
  std::int64_t q, output_gradient, output, zeros;
  std::int64_t keys, transposed_keys, transposed_values, staging;
  std::int64_t weights, score_gradients;
  std::int64_t q_gradient, k_gradient, v_gradient, bias_gradient;
};

/// The elements of some gradients that one task computes in full.
struct BackwardTask {
  enum class Part {
    /// dQ, dK and dV of whole heads.
    kQKV,
    /// dQ of some rows, numbered as in AttentionTask.
    kQ,
    /// dK and dV of some keys.
    kKV,
    /// A tile of dBias. The ranges are its indices, so 0 where the bias is broadcast.
    kBias,
    /// dSinks of one head.
    kSinks,
  };

  const AttentionCall& call;
  const graph::AttentionBackwardProblem& problem;
  const attention::BackwardLayout& batch;
  const BackwardScratch& layout;

  std::byte* scratch = nullptr;
  /// How many adjacent query heads are computed together.
  int group = 1;
  Part part = Part::kQKV;
  int sequence = 0;
  /// Query heads. No key head or value head is shared with the heads outside.
  Range heads = {};
  Range rows = {}, keys = {};
};

/// The vector code for one instruction set.
struct AttentionKernels {
  void (*attend)(const AttentionTask& task);
  void (*differentiate)(const BackwardTask& task);
};

extern const AttentionKernels kBaselineAttention;
/// These two exist on x86-64 only.
extern const AttentionKernels kAvx2Attention;
extern const AttentionKernels kAvx512Attention;

}  // namespace treadle::engines::cpu
