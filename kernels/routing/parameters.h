// What the kernels around a grouped matmul are given. Shared by the host and the device.
#pragma once

#include "attention/sequence.h"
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
  /// Only for long rows.
  attention::IndexArray lengths;
};

inline constexpr int kRadixDigits = 256;

struct LongTopKConfig {
  int threads;
  /// The candidates that shared memory holds.
  int capacity;

  [[nodiscard]] constexpr int shared_bytes() const {
    return 8 * capacity + 16 * kRadixDigits + 512;
  }
};

inline constexpr int kSortThreads = 512;

/// A bucket is an expert, and one more holds the dropped choices.
struct SortConfig {
  int experts;
  /// Every tensor is contiguous.
  bool is_compact;

  /// Words in a row of counts.
  [[nodiscard]] constexpr int pitch() const { return tile::round_up(experts + 1, 4); }
  /// Those of a block that take choices. Shared memory holds a row of counts for each, two more,
  /// and the words of a scan; every GPU since Ampere has 96 KiB of it.
  [[nodiscard]] constexpr int warps() const {
    return tile::lesser(((24 << 10) - kSortThreads / 32) / pitch() - 2, kSortThreads / 32);
  }
  [[nodiscard]] constexpr int shared_bytes() const {
    return 4 * ((warps() + 2) * pitch() + kSortThreads / 32);
  }
};

struct SortParameters {
  Matrix experts, scores, offsets, tokens, rows, sorted_scores;
  /// A row for each block, with its count of each bucket. Null if there is one block.
  u32* counts;
  /// The launch that writes `counts`, and nothing else.
  bool only_counts;
  tile::Divisor k;
  i32 choices;
  /// Each warp's run, a multiple of 32.
  i32 warp_choices;
};

/// A unit is the columns of one access. A block takes a slab, which is 2^`lane_bits` units of a
/// row, in as many rows as that leaves it threads for.
struct Slabs {
  i32 units, lane_bits, count;
};

inline constexpr int kCombineThreads = 128;

struct CombineConfig {
  /// Of a unit.
  int columns;
  int k;
  /// A token's indices and scores are adjacent, and the rows of X are less than 4 GiB apart.
  bool is_compact;

  /// A thread loads so many rows of so many tokens at once.
  [[nodiscard]] constexpr int slots() const {
    return k == 0 ? 1 : tile::ceil_div(k, tile::ceil_div(k, 8));
  }
  [[nodiscard]] constexpr int tokens() const { return tile::ceil_div(4, slots()); }
};

struct CombineParameters {
  Matrix x, rows, scores, result;
  i32 x_rows, tokens;
  Slabs slabs;
  tile::Divisor slab_count;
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
