// Multiplies one block. Each step of the depth is converted and packed, then added to the sums.
#pragma once

#include "engines/cpu/matmul.h"
#include "engines/matmul/cpu_block.h"

namespace treadle::engines::cpu {

static_assert(kBlockDepth * 255 * 255 < 1 << 24,
              "A float must hold a step's sum of 8-bit products");

inline Block transposed(Block block) {
  std::swap(block.rows, block.columns);
  std::swap(block.row_stride, block.first_row.stride);
  return block;
}

inline bool lies_by_columns(const Block& block) {
  return block.columns == 1 || (block.rows > 1 && block.row_stride < block.first_row.stride);
}

/// Wraps, as all integer arithmetic does.
inline void add_to_integers(const float* step, bool is_first, const Block& to) {
  for (std::int64_t row = 0; row < to.rows; ++row, step += kBlockColumns) {
    auto* sums = static_cast<std::uint32_t*>(to.first_row.base) + to.band(row, 1).first_row.first;
    for (std::int64_t column = 0; column < to.columns; ++column) {
      std::uint32_t& sum = sums[column * to.first_row.stride];
      sum = (is_first ? 0 : sum) + static_cast<std::int32_t>(step[column]);
    }
  }
}

TREADLE_BEGIN_VECTOR_CODE

template <class T>
void multiply_block_of(const BlockProduct& block, T* scratch) {
  using At = BlockScratch;
  const bool is_integer = block.sum_type == DataType::kInt32;
  std::fill_n(scratch + At::kOnes, block.c.rows, T{1});
  for (std::int64_t first = 0; first < block.b.rows; first += kBlockDepth) {
    const std::int64_t depth = std::min(kBlockDepth, block.b.rows - first);
    const Block a = transposed(transposed(block.a).band(first, depth));
    const Block b = block.b.band(first, depth);
    const bool a_by_columns = lies_by_columns(a);
    read(a_by_columns ? transposed(a) : a, scratch + At::kA,
         a_by_columns ? kBlockRows : kBlockDepth);
    const Product<T> product = {
        .a = scratch + At::kA,
        .a_stride = a_by_columns ? 1 : kBlockDepth,
        .b = lies_by_columns(b)
                 ? pack_transposed(transposed(b), scratch + At::kStaging, scratch + At::kB)
                 : pack(b, scratch + At::kB),
        .c = scratch + At::kC,
        .c_stride = kBlockColumns,
        .depth = depth,
        .row_factors = first == 0 || is_integer ? nullptr : scratch + At::kOnes,
        .a_step = a_by_columns ? kBlockRows : 1};
    multiply(product, a.rows, 0, tile::round_up<std::int64_t>(b.columns, kLanes<T>));
    if constexpr (std::is_same_v<T, float>) {
      if (is_integer) add_to_integers(product.c, first == 0, block.c);
    }
  }
  for (std::int64_t row = 0; !is_integer && row < block.c.rows; ++row) {
    write(scratch + At::kC + row * kBlockColumns, block.c.columns, block.c.band(row, 1).first_row);
  }
}

inline void multiply_block(const BlockProduct& block, void* scratch) {
  if (block.sum_type == DataType::kFloat64) {
    multiply_block_of(block, static_cast<double*>(scratch));
  } else {
    multiply_block_of(block, static_cast<float*>(scratch));
  }
}

TREADLE_END_VECTOR_CODE
}  // namespace treadle::engines::cpu
