#pragma once

namespace treadle::emulator {

struct Cell {
  int row;
  int column;
};

/// Where value `i` of a lane lies in its warp's 16 rows. The layout serves the accumulator, and
/// also A when its registers are read as a list of 16-bit elements.
constexpr Cell fragment_cell(int lane, int i) {
  return {lane / 4 + i / 2 % 2 * 8, i / 4 * 8 + lane % 4 * 2 + i % 2};
}

}  // namespace treadle::emulator
