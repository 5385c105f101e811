// Which of a thread's scores are visible, where each of its two rows sees one run of columns.
#pragma once

#include "attention/band.h"
#include "attention/score.cuh"
#include "tile/tile.cuh"

namespace treadle::attention {

/// One bit for each score, since one instruction moves several bits into predicates.
template <int kWidth>
class RunMask {
 public:
  /// Row `half` sees the columns from `begin` up to `end`.
  __forceinline__ void set_row(int half, int begin, int end) {
    const int first = own_columns_before(begin);
    const int last = own_columns_before(end);
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      visible_[half][word] = low_bits(last - 32 * word) & ~low_bits(first - 32 * word);
      tile::pin(visible_[half][word]);
    }
  }

  /// The same, beside what the row sees already.
  __forceinline__ void add_to_row(int half, int begin, int end) {
    RunMask run;
    run.set_row(half, begin, end);
#pragma unroll
    for (int word = 0; word < kWords; ++word) visible_[half][word] |= run.visible_[half][word];
  }

  /// The band, for a block that starts at `first_column`. Rows past the length copy the last real
  /// one, whose bias they read, unless they are to see nothing.
  template <bool kHidePadding>
  static __forceinline__ RunMask of_band(const Band& band, const Visibility visibility,
                                         const ThreadRows& rows, int first_column) {
    RunMask mask;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = tile::lesser(rows.token[half], visibility.rows - 1);
      const int end = kHidePadding && row != rows.token[half] ? 0 : visibility.end(band, row);
      mask.set_row(half, visibility.begin(band, row) - first_column, end - first_column);
    }
    return mask;
  }

  /// Replaces each hidden score with `hidden`.
  template <int kColumns>
  __forceinline__ void apply(tile::Accumulator<kColumns>& scores, float hidden) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int own = 0; own < kWidth / 4; ++own) {
        float& score = scores.values[scores.index(half, own)];
        // Read first, so that the compiler starts from a select and not from a branch.
        const float kept = score;
        score = (visible_[half][own / 32] & 1U << own % 32) == 0 ? hidden : kept;
      }
    }
  }

 private:
  static constexpr int kWords = tile::ceil_div(kWidth / 4, 32);

  static __forceinline__ int own_columns_before(int column) {
    const int from_own = tile::greater(column - tile::fragment_column(), 0);
    return 2 * (from_own >> 3) + tile::lesser(from_own & 7, 2);
  }

  static __forceinline__ tile::u32 low_bits(int count) {
    return static_cast<tile::u32>((tile::u64{1} << tile::clamp(count, 0, 32)) - 1);
  }

  tile::u32 visible_[2][kWords];
};

}  // namespace treadle::attention
