// Gradients of K and V that many blocks add to: cleared, added to, and rounded.
#pragma once

#include "selection/rows.cuh"

namespace treadle::selection {

/// The worth of 1 in fixed point, such that no total overflows. NaN or infinite with the bound.
__forceinline__ float unit_of(const Sums& sums) {
  const float bound = tile::float_from_bits(*sums.bound);
  return tile::maximum_or_nan(bound * (static_cast<float>(sums.queries) * 0x1p-60F), 0x1p-120F);
}

/// Adds one of the thread's two rows.
template <bool kIsFixedPoint, int kColumns>
__forceinline__ void add_row(const Sums& sums, i32 batch, i32 key, i32 group,
                             const tile::Accumulator<kColumns>& from, int half) {
  const i64 first =
      ((i64{batch} * sums.keys + key) * sums.groups + group) * kColumns + 2 * held_column();
  float per_unit = 1;
  if constexpr (kIsFixedPoint) per_unit = 1 / unit_of(sums);
#pragma unroll
  for (int column = 0; column < kColumns; column += 16) {
    tile::Floats<4> four;
#pragma unroll
    for (int i = 0; i < 4; ++i) four.values[i] = from.values[from.index(half, column / 4 + i)];
    if constexpr (kIsFixedPoint) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        tile::atomic_accumulate(static_cast<u64*>(sums.data) + first + column + i,
                                static_cast<u64>(static_cast<i64>(four.values[i] * per_unit)));
      }
    } else {
      tile::atomic_accumulate(static_cast<float*>(sums.data) + first + column, four);
    }
  }
}

__forceinline__ void clear(const ClearParameters& p) {
  tile::wait_for_previous_grid();
  tile::allow_next_grid();
  if (grid_thread() < p.units) static_cast<tile::Floats<4>*>(p.data)[grid_thread()] = {};
}

/// A thread rounds eight columns.
template <class Element, int kColumns, bool kIsFixedPoint>
__forceinline__ void finish(const FinishParameters& p) {
  tile::wait_for_previous_grid();
  tile::allow_next_grid();
  const Sums& sums = p.sums;
  if (grid_thread() >= p.rows * (kColumns / 8)) return;
  const auto row = static_cast<i32>(grid_thread() / (kColumns / 8));
  const auto column = static_cast<int>(grid_thread() % (kColumns / 8) * 8);
  const i64 first = i64{row} * kColumns + column / 16 * 16 + column % 16 / 4;
  float values[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const i64 place = first + i / 2 * 4 + i % 2;
    if constexpr (kIsFixedPoint) {
      values[i] = static_cast<float>(static_cast<const i64*>(sums.data)[place]) * unit_of(sums);
    } else {
      values[i] = static_cast<const float*>(sums.data)[place];
    }
    values[i] *= p.scale;
  }
  Pack<Element, 8>::at(p.result.data,
                       p.result.offset(row / sums.groups / sums.keys, row / sums.groups % sums.keys,
                                       row % sums.groups, column)) = Pack<Element, 8>::of(values);
}

}  // namespace treadle::selection
