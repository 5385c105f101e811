// Single elements and units of a matrix, as floats.
#pragma once

#include "pointwise/pack.cuh"
#include "routing/parameters.h"
#include "tile/ptx/thread.cuh"

namespace treadle::routing {

using pointwise::Pack;

/// In place of the type of a tensor that is left out.
struct Absent {};

template <class T>
inline constexpr bool kIsGiven = !tile::kSameType<T, Absent>;

/// A unit of more than one column needs a column stride of 1.
template <class Stored, int kWidth = 1>
__forceinline__ Pack<Stored, kWidth>& unit_at(const Matrix& matrix, i64 row, i64 unit = 0) {
  const i64 step = kWidth > 1 ? kWidth : matrix.column_stride;
  return Pack<Stored, kWidth>::at(matrix.data, row * matrix.row_stride + unit * step);
}

template <class Stored>
__forceinline__ float value_at(const Matrix& matrix, i64 row, i64 column = 0) {
  return unit_at<Stored>(matrix, row, column).value(0);
}

__forceinline__ void follow_previous_grid() {
  tile::wait_for_previous_grid();
  tile::allow_next_grid();
}

}  // namespace treadle::routing
