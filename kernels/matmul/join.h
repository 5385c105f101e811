// The blocks of a cluster may each sum a part of one tile's depth. See join.cuh.
#pragma once

#include "tile/scalars.h"

namespace treadle::matmul {

struct Join {
  /// Consumer warps of a block, how many of them run the epilogue together, and a thread's sums.
  int warps, team, sums;

  [[nodiscard]] constexpr int warp_bytes() const { return 32 * 4 * sums; }
  [[nodiscard]] constexpr int barrier_bytes() const { return 8 * warps; }
  /// What a block receives at most, where its stages were.
  [[nodiscard]] constexpr int received_bytes(int parts) const {
    return tile::ceil_div(warps / team, parts) * team * (parts - 1) * warp_bytes();
  }
};

}  // namespace treadle::matmul
