// What the kernels around a grouped matmul are given. Shared by the host and the device.
#pragma once

#include "matmul/group_table.h"
#include "tile/scalars.h"

namespace treadle::routing {

using tile::i32;
using tile::i64;
using tile::u32;

/// A vector is a matrix of one column.
struct Matrix {
  void* data;
  i64 row_stride, column_stride;

  template <class T>
  [[nodiscard]] T& at(i64 row, i64 column = 0) const {
    return static_cast<T*>(data)[row * row_stride + column * column_stride];
  }
};

inline constexpr int kTopKThreads = 128;
/// Logits that a lane keeps in registers. It reads any others again for each choice.
inline constexpr int kMostHeldLogits = 32;

struct TopKParameters {
  Matrix logits, experts, scores;
  i32 tokens, expert_count, k;
};

inline constexpr int kSortThreads = 512;
/// Every GPU since Ampere has this much.
inline constexpr int kSortSharedBytes = 96 << 10;

/// A bucket is an expert, and one more holds the dropped choices.
struct SortParameters {
  Matrix experts, scores, offsets, tokens, rows, sorted_scores;
  /// A row for each block, with its count of each bucket. Null if there is one block.
  u32* counts;
  /// The launch that writes `counts`, and nothing else.
  bool only_counts;
  tile::Divisor k;
  i32 choices, expert_count;
  /// Words in a row of counts, a multiple of 4; and the bits in a bucket's number.
  i32 pitch, bucket_bits;
  /// So many warps of a block each take a run of choices, whose length is a multiple of 32.
  i32 warps, warp_choices;
};

/// Shared memory holds a row of counts for each warp, two more, and the words of a scan.
constexpr i32 most_sorting_warps(i32 pitch) {
  constexpr int kWarps = kSortThreads / 32;
  return tile::lesser((kSortSharedBytes / 4 - kWarps) / pitch - 2, kWarps);
}

/// A unit is the columns of one access. A block takes a slab, which is 2^`lane_bits` units of a
/// row, in as many rows as that leaves it threads for.
struct Slabs {
  i32 units, lane_bits, count;
};

inline constexpr int kCombineThreads = 128;

struct CombineParameters {
  Matrix x, rows, scores, result;
  i32 x_rows, tokens, k;
  Slabs slabs;
  i64 tasks;
};

inline constexpr int kReduceThreads = 256;
inline constexpr int kMostUnitColumns = 8;
inline constexpr int kReduceSharedBytes = kReduceThreads * kMostUnitColumns * 4;

/// Rows are cut at every multiple of `chunk_rows` and at every bound. The piece in chunk c and
/// group g has the slot c + g, which no other has.
struct GroupedReduceParameters {
  Matrix x, weights, result;
  matmul::RowIndices gather;
  /// One run for each group.
  matmul::GroupTable* table;
  /// For each slot, the totals of its columns, or one for each slab of X.
  float* parts;
  /// The launch that joins the parts.
  bool joins;
  i32 groups, chunk_rows;
  /// Of a slot in `parts`.
  i32 pitch;
  /// Of the matrix that this launch reads.
  Slabs slabs;
  i64 tasks;
};

}  // namespace treadle::routing
