// T = (I + A)^-1 for a strictly lower triangular A, by block forward substitution.
//
// Every intermediate is a part of T or of A T. The powers of A that a series would sum reach 10^17
// when the keys are alike, though T stays below 1.
#pragma once

#include "delta_rule/runs.cuh"

namespace treadle::delta_rule {

/// Of one rounded block. Where T inverts the diagonal runs of one length and C is the corners that
/// join them in pairs, T - T C T inverts the pairs.
__forceinline__ Block invert(const Block& lower) {
  const auto corners = [&](int length) {
    return masked(lower, [&](int i) { return pairs_siblings(i, length); });
  };
  Block inverse = Block::identity() - corners(1);
#pragma unroll
  for (int length = 2; length < kBlock; length *= 2) {
    const Block right = rounded(product(transposed(inverse), corners(length)));
    inverse = rounded(product(inverse, right * -1, truncated(inverse)));
  }
  return inverse;
}

/// One column of T's blocks, each transposed. Those above the diagonal are zeros.
struct InverseColumn {
  Block blocks[kChunkBlocks];
};

/// `triangle` has A's blocks below the diagonal, and T's on it.
__forceinline__ InverseColumn solve_column(const SharedBlock* triangle, int column) {
  InverseColumn solved = {};
#pragma unroll
  for (int row = 0; row < kChunkBlocks; ++row) {
    const SharedBlock& diagonal = triangle[triangle_index(row, row)];
    if (row == column) solved.blocks[row] = diagonal.load_transposed();
    if (row <= column) continue;
    Block sums = {};
#pragma unroll
    for (int inner = 0; inner < row; ++inner) {
      if (inner < column) continue;
      sums = product(solved.blocks[inner], triangle[triangle_index(row, inner)].load(), sums);
    }
    solved.blocks[row] = rounded(product(rounded(sums * -1), diagonal.load()));
  }
  return solved;
}

}  // namespace treadle::delta_rule
