// Which of a thread's scores are visible under a mask plan and the band together.
//
// A plan's detail gives a query's bits for a run of keys. Lanes read different runs, and then trade
// bits by shuffles. So the pass by keys needs no transposed detail.
#pragma once

#include "attention/mask_plan.h"
#include "attention/score.cuh"
#include "tile/tile.cuh"

namespace treadle::attention {

/// A block of scores in a plan.
struct PlannedBlock {
  DetailStart detail;
  /// From `CellCursor::seen_cells`.
  u32 seen_cells;
  int first_column;
};

/// Rows are queries, or with `kByKeys` keys.
template <MaskForm kForm, int kWidth, bool kByKeys>
class CellMask {
 public:
  CellMask() = default;

  /// The whole warp calls it. By keys, the band and the visibility are the mirrored ones.
  __forceinline__ CellMask(const MaskDetail& detail, const Band& band, const Visibility visibility,
                           const ThreadRows& rows, const PlannedBlock& block) {
    const int lane = tile::lane_index();
    const auto bits_of = [&](int query, ColumnRange keys, int first_key, int cell) {
      const u32 bits = bits_between(keys.begin, keys.end, first_key);
      if (bits == 0 || (block.seen_cells >> cell & 1) == 0) return 0U;
      return bits & detail.visible(kForm, detail.row(block.detail, query), first_key);
    };
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      if constexpr (kByKeys) {
        // Each lane takes the warp's 16 keys, for two queries of the cell.
        u32 own = 0;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int query = block.first_column + kCell * word + 2 * lane + i;
          const int diagonal = query - visibility.diagonal;
          const int end = query < visibility.columns ? visibility.rows : 0;
          const ColumnRange keys = {diagonal - band.right,
                                    tile::lesser(diagonal + band.left + 1, end)};
          own |= (bits_of(query, keys, rows.token[0] & ~15, word) & 0xffff) << 16 * i;
        }
#pragma unroll
        for (int eight = 0; eight < tile::lesser(kWidth, kCell) / 8; ++eight) {
          const u32 bits = tile::shuffle(own, 4 * eight + lane % 4);
          visible_[word] |= (bits >> lane / 4 & 0x01010101) << eight;
        }
      } else {
        // Each lane of a quad takes 32 keys of the row. Rows past the length copy the last real
        // one.
        const int query = tile::lesser(rows.token[word], visibility.rows - 1);
        const ColumnRange keys = {visibility.begin(band, query),
                                  query < 0 ? 0 : visibility.end(band, query)};
        const u32 own = bits_of(query, keys, block.first_column + lane % 4 * 32, lane % 4 / 2);
#pragma unroll
        for (int run = 0; run < tile::ceil_div(kWidth, 32); ++run) {
          const u32 bits = tile::shuffle(own, lane / 4 * 4 + run);
          visible_[word] |= (bits >> lane % 4 * 2 & 0x03030303) << 2 * run;
        }
      }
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

  u32 visible_[kWords] = {};
};

}  // namespace treadle::attention
