// What the CPU attention engine hands to its vector code.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "attention/sequence.h"
#include "graph/attention.h"

namespace treadle::engines::cpu {

/// Keys are taken in blocks that start at multiples of this, whichever task a row is in.
inline constexpr int kBlockKeys = 128;
/// The rows of a task share the cost of packing each block.
inline constexpr int kMostTaskRows = 256;
/// Rows whose scores exist at once. They stay in the L1 cache, and follow a diagonal closely.
inline constexpr int kStripRows = 24;

/// Where a worker's buffers lie in its scratch memory, in elements. Each is aligned for any vector.
struct AttentionScratch {
  std::int64_t q_stride, output_stride;
  std::int64_t q, output, keys, values, staging, scores;
};

/// Some rows of one sequence. The `group` query heads from `first_head` on share their keys and
/// values, so they are computed together: row r is query r / group of head first_head + r % group.
struct AttentionTask {
  const graph::AttentionProblem& problem;
  std::span<void* const> addresses;
  attention::Sequence sequence;
  int first_head, group;
  std::int64_t first_row;
  int rows;
  const AttentionScratch& layout;
  std::byte* scratch;
};

void attend_baseline(const AttentionTask& task);
/// These two exist on x86-64 only.
void attend_avx2(const AttentionTask& task);
void attend_avx512(const AttentionTask& task);

}  // namespace treadle::engines::cpu
