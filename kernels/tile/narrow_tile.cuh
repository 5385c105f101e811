// A tile in shared memory of at most 32 columns, for ldmatrix. A SharedTile would be half empty.
#pragma once

#include "tile/tile.cuh"

namespace treadle::tile {

/// Rows of 64 bytes with the 64-byte swizzle. The members are those of SharedTile.
template <int kRows>
struct NarrowTile {
  static_assert(kRows % 8 == 0, "the swizzle repeats every 8 rows");
  static constexpr int kPanels = 1;
  static constexpr int kRowBytes = kPanelRowBytes / 2;
  static constexpr int kBytes = kRows * kRowBytes;

  u32 address;

  [[nodiscard]] __forceinline__ u32 panel(int /*index*/) const { return address; }

  [[nodiscard]] __forceinline__ u32 chunk(int row, int column) const {
    return address + row * kRowBytes + (column / 8 ^ row / 2 % 4) * 16;
  }

  static __forceinline__ u32 right_of(u32 from, int columns) { return from ^ columns * 2; }

  [[nodiscard]] __forceinline__ u32 matrix_row(int first_row) const {
    const int lane = lane_index();
    return chunk(first_row + lane % 16, lane / 16 * 8);
  }
};

}  // namespace treadle::tile
