// A tile of 16-bit elements lies in shared memory as panels of 64 columns, each with the 128-byte
// swizzle. One TMA box fills one panel; the last panel may be partly unused.
#pragma once

#include "tile/scalars.h"

namespace treadle::tile {

inline constexpr int kPanelColumns = 64;
inline constexpr int kPanelRowBytes = 128;

constexpr int panel_count(int columns) { return ceil_div(columns, kPanelColumns); }
constexpr int tile_bytes(int rows, int columns) {
  return panel_count(columns) * rows * kPanelRowBytes;
}

}  // namespace treadle::tile
