// Writes a finished tile's gradients, straight from registers.
#pragma once

#include "attention/backward_shared.cuh"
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

/// Adds a block of dS to the sums of dBias.
template <int kBlock>
__forceinline__ void add_to_bias_sums(const BiasSums& sums, const BackwardWork& work,
                                      const ThreadRows& rows, int first_key,
                                      const tile::Accumulator<kBlock>& gradients) {
  const int own_key = first_key + tile::fragment_column();
  const auto for_each_term = [&](auto add) {
#pragma unroll
    for (int i = 0; i < gradients.kCount; ++i) {
      const int half = gradients.half(i);
      const int key = own_key + gradients.column(i);
      if (rows.token[half] >= work.visibility.rows || key >= work.visibility.columns) continue;
      add(work.batch * sums.batch_stride + (work.first_head + rows.head[half]) * sums.head_stride +
              rows.token[half] * sums.row_stride + key * sums.column_stride,
          gradients.values[i]);
    }
  };
  if (sums.mode == BiasSums::Mode::kFloat) {
    for_each_term([&](i64 at, float term) {
      tile::atomic_accumulate(static_cast<float*>(sums.data) + at, term);
    });
  } else if (sums.mode == BiasSums::Mode::kFindLargest) {
    u32 largest = 0;
    for_each_term([&](i64 /*at*/, float term) {
      largest = tile::greater(largest, tile::bits_of(tile::absolute(term)));
    });
    if (largest > *sums.largest) tile::atomic_maximum(sums.largest, largest);
  } else {
    const float units = tile::float_from_bits((127 - sums.unit_exponent()) << 23);
    for_each_term([&](i64 at, float term) {
      tile::atomic_accumulate(static_cast<u64*>(sums.data) + at, static_cast<i64>(term * units));
    });
  }
}

}  // namespace treadle::attention
