// Which of a thread's scores are visible under a mask plan and the band together.
//
// A warp waits for this between its products and its softmax, so all its loads go out at once.
#pragma once

#include "attention/mask.cuh"
#include "attention/mask_plan.h"
#include "attention/score.cuh"
#include "tile/tile.cuh"

namespace treadle::attention {

/// A block of scores in a plan. By keys, the band and the visibility are the mirrored ones.
struct PlannedBlock {
  const MaskDetail& detail;
  const Band& band;
  Visibility visibility;
  /// What all the consumer's rows see of the band.
  ColumnRange unmasked;
  DetailStart start;
  /// From `CellCursor::seen_cells`.
  u32 seen_cells;
  int first_column;

  /// What the band and the map leave to a row. Queries past the length copy the last real one.
  template <bool kByKeys>
  [[nodiscard]] __forceinline__ ColumnRange allowed(int token) const {
    const int row = tile::lesser(token, visibility.rows - 1);
    const int end = kByKeys && row != token ? 0 : visibility.end(band, row);
    return {tile::greater(visibility.begin(band, row), first_column + (seen_cells & 1 ? 0 : kCell)),
            tile::lesser(end, first_column + (seen_cells & 2 ? 2 * kCell : kCell))};
  }

  [[nodiscard]] __forceinline__ const i32* row_of(int query) const {
    return detail.row(start, tile::greater(query, 0));
  }
  [[nodiscard]] __forceinline__ const i32* last_real_row_of(int query) const {
    return row_of(tile::lesser(query, visibility.rows - 1));
  }
};

/// By queries, with intervals. In either pass, with no detail.
template <int kWidth, bool kIntervals, bool kByKeys>
struct IntervalMask : RunMask<kWidth> {
  /// Adds to what is visible, from interval `first` on.
  __forceinline__ void find(const PlannedBlock& block, const ThreadRows& rows, int first = 0) {
    const ColumnRange allowed[2] = {block.allowed<kByKeys>(rows.token[0]),
                                    block.allowed<kByKeys>(rows.token[1])};
    const auto add = [&](int half, ColumnRange keys) {
      this->add_to_row(half, tile::greater(keys.begin, allowed[half].begin) - block.first_column,
                       tile::clamp(keys.end, 0, allowed[half].end) - block.first_column);
    };
    if constexpr (kIntervals) {
      const i32* const ends[2] = {block.last_real_row_of(rows.token[0]),
                                  block.last_real_row_of(rows.token[1])};
#pragma unroll 1
      for (int i = first; i < block.detail.intervals(); ++i) {
#pragma unroll
        for (int half = 0; half < 2; ++half) add(half, block.detail.interval(ends[half], i));
      }
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) add(half, allowed[half]);
    }
  }
};

/// By queries with bits, or by keys with either detail. The bits stay near where they were read.
template <int kWidth, MaskForm kForm, bool kByKeys>
class BitMask {
 public:
  /// The whole warp calls it.
  __forceinline__ void find(const PlannedBlock& block, const ThreadRows& rows) {
    if constexpr (kByKeys) {
      find_by_keys(block, rows.token[0] & ~15);
    } else {
      find_by_queries(block, rows);
    }
  }

  /// Replaces each hidden score with `hidden`.
  template <int kColumns>
  __forceinline__ void apply(tile::Accumulator<kColumns>& scores, float hidden) const {
    // In the order of the bits, since one instruction moves several into predicates.
#pragma unroll
    for (int i = 0; i < 32 * kWords; ++i) {
      const int word = i / 32;
      const int bit = i % 32;
      const int eight = kByKeys ? 8 * word + bit % 8 : bit % 8 / 2 * 4 + bit / 8;
      if (8 * eight >= kWidth) continue;
      float& score = scores.values[kByKeys ? scores.index(bit / 8 % 2, 2 * eight + bit / 16)
                                           : scores.index(word, 2 * eight + bit % 2)];
      // Read first, so that the compiler starts from a select and not from a branch.
      const float kept = score;
      score = (visible_[word] & 1U << bit) == 0 ? hidden : kept;
    }
  }

 private:
  /// One for each cell, or else for each of the thread's rows.
  static constexpr int kWords = kByKeys ? tile::ceil_div(kWidth, kCell) : 2;

  __forceinline__ void find_by_queries(const PlannedBlock& block, const ThreadRows& rows) {
    constexpr int kRuns = tile::ceil_div(kWidth, 32);
    constexpr u32 kBothCells = kWidth > kCell ? 3 : 1;
    const int first = block.first_column;
    const auto gather = [&](int half, auto bits_from) {
      u32 own = 0;
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        own |= (bits_from(first + 32 * run) >> tile::fragment_column() & 0x03030303) << 2 * run;
      }
      visible_[half] &= own;
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const i32* const row = block.last_real_row_of(rows.token[half]);
      visible_[half] = ~0U;
      gather(half, [&](int key) { return block.detail.bits(row, key); });
    }
    if (first >= block.unmasked.begin && first + kWidth <= block.unmasked.end &&
        (block.seen_cells & kBothCells) == kBothCells) {
      return;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const ColumnRange keys = block.allowed<false>(rows.token[half]);
      gather(half, [&](int key) { return bits_between(keys.begin, keys.end, key); });
    }
  }

  /// Each lane reads the warp's 16 keys for two queries of each cell, and shuffles hand them round.
  /// So the detail needs no transposed copy.
  __forceinline__ void find_by_keys(const PlannedBlock& block, int first_key) {
    const int lane = tile::lane_index();
    const auto query = [&](int i) { return block.first_column + i / 2 * kCell + 2 * lane + i % 2; };
    const i32* rows[2 * kWords];
    u32 bits[2 * kWords] = {};
#pragma unroll
    for (int i = 0; i < 2 * kWords; ++i) {
      rows[i] = block.row_of(query(i));
      if constexpr (kForm == MaskForm::kBits) bits[i] = block.detail.bits(rows[i], first_key);
    }
#pragma unroll 1
    for (int n = 0; kForm == MaskForm::kIntervals && n < block.detail.intervals(); ++n) {
#pragma unroll
      for (int i = 0; i < 2 * kWords; ++i) {
        const ColumnRange keys = block.detail.interval(rows[i], n);
        bits[i] |= bits_between(keys.begin, keys.end, first_key);
      }
    }
    if (block.first_column < block.unmasked.begin ||
        block.first_column + kWidth > block.unmasked.end) {
#pragma unroll
      for (int i = 0; i < 2 * kWords; ++i) {
        const int diagonal = query(i) - block.visibility.diagonal;
        const int end = query(i) < block.visibility.columns ? block.visibility.rows : 0;
        bits[i] &= bits_between(diagonal - block.band.right,
                                tile::lesser(diagonal + block.band.left + 1, end), first_key);
      }
    }
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const u32 pair = (bits[2 * word] & 0xffff) | bits[2 * word + 1] << 16;
#pragma unroll
      for (int eight = 0; eight < tile::lesser(kWidth, kCell) / 8; ++eight) {
        const u32 theirs = tile::shuffle(pair, 4 * eight + lane % 4);
        visible_[word] |= (theirs >> lane / 4 & 0x01010101) << eight;
      }
      if ((block.seen_cells >> word & 1) == 0) visible_[word] = 0;
    }
  }

  u32 visible_[kWords];
};

/// A mask that hides everything, until `find` is called.
template <MaskForm kForm, int kWidth, bool kByKeys>
__forceinline__ auto blank_cell_mask() {
  if constexpr (kForm == MaskForm::kCells || (kForm == MaskForm::kIntervals && !kByKeys)) {
    return IntervalMask<kWidth, kForm == MaskForm::kIntervals, kByKeys>{};
  } else {
    return BitMask<kWidth, kForm, kByKeys>{};
  }
}

}  // namespace treadle::attention
