// Writes a finished tile's gradients, straight from registers.
#pragma once

#include "attention/backward_shared.cuh"
#include "attention/bias_sums.cuh"
#include "attention/score.cuh"

namespace treadle::attention {

/// `start` and `written_rows` place the tile in the gradient itself; parts have only real rows.
template <class Element, BackwardConfig kConfig, int kColumns>
__forceinline__ void write_gradient(const Gradient& gradient, const BackwardWork& work, i64 start,
                                    int written_rows, int pack_shift, const ThreadRows& rows,
                                    const tile::Accumulator<kColumns>& sums, float scale) {
  // The shuffle shows the compiler that the warp does not diverge.
  const bool is_part = kConfig.cuts ? tile::shuffle(work.is_part, 0) != 0
                                    : kConfig.by_keys && gradient.parts != nullptr;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = rows.token[half];
    if (!is_part) {
      Element* const row = static_cast<Element*>(gradient.data) + start +
                           gradient.rows.offset(rows.head[half], token);
      tile::store_scaled_row(row, sums, half, {scale, scale}, token < written_rows);
    } else if (token < work.visibility.rows) {
      const i64 row =
          work.part_row + (kConfig.by_keys ? token : (i64{token} << pack_shift) + rows.head[half]);
      tile::store_float_row(gradient.parts + row * kColumns, sums, half, scale);
    }
  }
}

}  // namespace treadle::attention
