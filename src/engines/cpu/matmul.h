// Products of cache-sized blocks. Each element is summed in order of depth whatever tile it falls
// in, so the way a caller divides the rows never changes a result.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "engines/cpu/convert.h"
#include "engines/cpu/vector.h"

namespace treadle::engines::cpu {

/// No instruction set has wider panels, so buffers padded to this suit them all.
inline constexpr int kWidestPanelBytes = 256;

TREADLE_BEGIN_VECTOR_CODE

/// A tile of sums, one row of B and one element of A fill the registers: 32 of them, or else 16.
inline constexpr int kTileRows = 6;
#if TREADLE_VECTOR_BYTES == 64 || defined(__aarch64__)
inline constexpr int kTileVectors = 4;
#else
inline constexpr int kTileVectors = 2;
#endif
static_assert(kWidestPanelBytes % (kTileVectors * kVectorBytes) == 0);

template <class T>
inline constexpr int kPanelColumns = (kLanes<T> * kTileVectors);

/// A right-hand matrix, cut into panels of kPanelColumns columns.
template <class T>
struct Panels {
  const T* data;
  std::int64_t row_stride, panel_stride;
};

/// Whether the rows can be loaded as whole vectors of T from where they lie.
template <class T>
bool is_loadable(const Block& block) {
  return block.first_row.type == kDataType<T> && block.first_row.stride == 1 &&
         block.columns % kLanes<T> == 0 && block.row_offsets == nullptr;
}

template <class T>
const T* data_of(const Block& block) {
  return static_cast<const T*>(block.first_row.base) + block.first_row.first;
}

/// Copies a block into dense panels. `to` holds its rows, padded to whole panels.
template <class T>
Panels<T> pack(const Block& block, T* to) {
  constexpr std::int64_t kWidth = kPanelColumns<T>;
  for (std::int64_t column = 0; column < block.columns; column += kWidth) {
    Block panel = block;
    panel.first_row.first += column * block.first_row.stride;
    panel.columns = std::min(kWidth, block.columns - column);
    read(panel, to + column * block.rows, kWidth);
  }
  return {to, kWidth, kWidth * block.rows};
}

/// Copies the transpose of a block into dense panels. With the block's columns padded to whole
/// vectors, `staging` holds kLanes of its rows, and `to` holds them all, padded to whole panels.
template <class T>
Panels<T> pack_transposed(const Block& block, T* staging, T* to) {
  constexpr int kWidth = kPanelColumns<T>;
  const auto depth = tile::round_up<std::int64_t>(block.columns, kLanes<T>);
  for (std::int64_t first = 0; first < block.rows; first += kLanes<T>) {
    const std::int64_t rows = std::min<std::int64_t>(kLanes<T>, block.rows - first);
    const T* from = staging;
    std::int64_t stride = depth;
    if (rows == kLanes<T> && is_loadable<T>(block)) {
      stride = block.row_stride;
      from = data_of<T>(block) + first * stride;
    } else {
      read(block.band(first, rows), staging, depth);
      std::fill(staging + rows * depth, staging + kLanes<T> * depth, T{0});
    }
    T* panel = to + first / kWidth * kWidth * depth + first % kWidth;
    for (std::int64_t column = 0; column < depth; column += kLanes<T>) {
      Square<T> square;
#pragma GCC unroll 16
      for (int i = 0; i < kLanes<T>; ++i) square[i] = load(from + i * stride + column);
      transpose<T>(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes<T>; ++i) store(panel + (column + i) * kWidth, square[i]);
    }
  }
  return {to, kWidth, kWidth * depth};
}

/// C = scale * A B, or with `row_factors`, C = diag(row_factors) C + A B.
template <class T>
struct Product {
  const T* a;
  std::int64_t a_stride;
  Panels<T> b;
  T* c;
  std::int64_t c_stride;
  std::int64_t depth;
  T scale = 1;
  const T* row_factors = nullptr;
  /// The step along a row of A. With an `a_stride` of 1, it reads a matrix as its transpose.
  std::int64_t a_step = 1;
};

template <class T, int kRows, int kVectors>
void multiply_tile(const Product<T>& product, std::int64_t first_row, std::int64_t first_column) {
  const std::int64_t a_stride = product.a_stride;
  const T* a = product.a + first_row * a_stride;
  const T* b = product.b.data + first_column / kPanelColumns<T> * product.b.panel_stride +
               first_column % kPanelColumns<T>;
  std::array<std::array<Vector<T>, kVectors>, kRows> sums = {};
  for (std::int64_t k = 0; k < product.depth; ++k, a += product.a_step) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        sums[row][v] += a[row * a_stride] * load(b + k * product.b.row_stride + v * kLanes<T>);
      }
    }
  }

  const std::int64_t c_stride = product.c_stride;
  const T scale = product.scale;
  const T* factors = product.row_factors;
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
    T* c = product.c + (first_row + row) * c_stride + first_column;
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v, c += kLanes<T>) {
      store(c, factors == nullptr ? sums[row][v] * scale
                                  : load(c) * factors[first_row + row] + sums[row][v]);
    }
  }
}

/// Runs the tile that has exactly `rows` rows and `vectors` vectors.
template <class T, int kRows = kTileRows, int kVectors = kTileVectors>
inline void multiply_tile_of(std::int64_t rows, std::int64_t vectors, const Product<T>& product,
                             std::int64_t row, std::int64_t column) {
  if constexpr (kVectors > 1 && kRows == kTileRows) {
    if (vectors < kVectors) {
      return multiply_tile_of<T, kRows, kVectors - 1>(rows, vectors, product, row, column);
    }
  }
  if constexpr (kRows > 1) {
    if (rows < kRows) {
      return multiply_tile_of<T, kRows - 1, kVectors>(rows, vectors, product, row, column);
    }
  }
  multiply_tile<T, kRows, kVectors>(product, row, column);
}

/// Computes `rows` rows of C, between two columns that are multiples of kLanes.
template <class T>
void multiply(const Product<T>& product, std::int64_t rows, std::int64_t begin, std::int64_t end) {
  while (begin < end) {
    const std::int64_t stop = std::min(end, (begin / kPanelColumns<T> + 1) * kPanelColumns<T>);
    for (std::int64_t row = 0; row < rows; row += kTileRows) {
      multiply_tile_of<T>(rows - row, (stop - begin) / kLanes<T>, product, row, begin);
    }
    begin = stop;
  }
}

TREADLE_END_VECTOR_CODE
}  // namespace treadle::engines::cpu
