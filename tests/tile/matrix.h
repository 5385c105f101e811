// Matrices of small integers, whose products are exact in every format, and their layouts.
#pragma once

#include <bit>
#include <random>
#include <vector>

#include "tile/scalars.h"

namespace treadle::tile {

/// For integers of at most 8 significant bits.
inline u16 bits_of(float integer, bool bfloat16) {
  const auto bits = std::bit_cast<u32>(integer);
  if (bfloat16 || integer == 0) return static_cast<u16>(bits >> 16);
  return static_cast<u16>((bits >> 16 & 0x8000) | (((bits & 0x7fffffff) >> 13) - (112 << 10)));
}

struct Matrix {
  Matrix(int rows, int columns) : rows(rows), columns(columns), values(rows * columns) {}

  /// Integers from -`limit` to `limit`.
  static Matrix random(int rows, int columns, int limit, unsigned seed) {
    Matrix matrix(rows, columns);
    std::mt19937 generator(seed);
    for (float& value : matrix.values) {
      value = static_cast<float>(static_cast<int>(generator() % (2 * limit + 1)) - limit);
    }
    return matrix;
  }

  float& operator()(int row, int column) { return values[row * columns + column]; }
  float operator()(int row, int column) const { return values[row * columns + column]; }

  [[nodiscard]] Matrix transposed() const {
    Matrix result(columns, rows);
    for (int i = 0; i < rows * columns; ++i) result(i % columns, i / columns) = values[i];
    return result;
  }

  [[nodiscard]] std::vector<u16> bits(bool bfloat16 = true) const {
    std::vector<u16> result;
    result.reserve(values.size());
    for (const float value : values) result.push_back(bits_of(value, bfloat16));
    return result;
  }

  int rows;
  int columns;
  std::vector<float> values;
};

inline Matrix operator*(const Matrix& a, const Matrix& b) {
  Matrix product(a.rows, b.columns);
  for (int row = 0; row < a.rows; ++row) {
    for (int k = 0; k < a.columns; ++k) {
      for (int column = 0; column < b.columns; ++column) {
        product(row, column) += a(row, k) * b(k, column);
      }
    }
  }
  return product;
}

/// One row for each thread, holding its registers' elements in order. Each warp has 16 rows of
/// `matrix`. This is the layout of the accumulator, and of A, in both wgmma and mma.sync.
inline Matrix fragments_of(const Matrix& matrix) {
  Matrix fragments(2 * matrix.rows, matrix.columns / 2);
  for (int row = 0; row < matrix.rows; ++row) {
    for (int column = 0; column < matrix.columns; ++column) {
      const int thread = row / 16 * 32 + row % 8 * 4 + column % 8 / 2;
      fragments(thread, column / 8 * 4 + row % 16 / 8 * 2 + column % 2) = matrix(row, column);
    }
  }
  return fragments;
}

/// Where a 16-bit element lies in a panel whose rows are as wide as its swizzle, in elements.
inline int swizzled_index(int row, int column, int row_bytes) {
  const int flip = row % 8 / (128 / row_bytes);
  return row * row_bytes / 2 + (column / 8 ^ flip) * 8 + column % 8;
}

}  // namespace treadle::tile
