// Transposes a panel of V in shared memory.
//
// A panel of 128 keys by 128 columns is 8 x 8 squares of 16 bytes a side. A warp reads a square and
// its mirror image with one instruction and writes them back swapped, so it waits for no other.
// Within a square, the order that costs nothing is also the one that the consumers want:
//
//   keys      0 1 8 9 2 3 10 11 ..., as a thread's scores lie
//   columns   0 2 4 ... 1 3 5 ..., which gives each thread four neighbouring columns of O
#pragma once

#include "tile/ptx/mma.cuh"
#include "tile/tile.cuh"

namespace treadle::attention {

using tile::u32;

/// The row and column of each square in a `quarter` of the pairs. Within a pair they differ in the
/// bits of `apart`. Squares on the diagonal go two at a time as well.
constexpr u32 row_of_square(u32 quarter, u32 apart, bool second) {
  const u32 to_second = apart == 0 ? 1 : apart;
  const u32 below = (to_second & -to_second) - 1;
  return ((quarter & below) | (quarter & ~below) << 1) ^ (second ? to_second : 0);
}

/// A warp's share of each panel: `kQuarters` from `quarter`.
template <int kQuarters>
class Squares {
 public:
  __forceinline__ explicit Squares(u32 quarter) {
    // The first 16 lanes name the rows of one square, and the others those of its mirror image.
    const u32 lane = tile::lane_index();
#pragma unroll
    for (u32 apart = 0; apart < 8; ++apart) {
      offsets_[apart] = row_of_square(quarter, apart, lane >= 16) * kDownTheDiagonal ^
                        lane % 16 * tile::kPanelRowBytes ^ 16 * (apart ^ lane % 8);
      tile::make_opaque(offsets_[apart]);
    }
  }

  __forceinline__ void transpose(u32 panel) const {
    // A warp with more to do has the registers to read ahead.
    constexpr int kTogether = kQuarters == 1 ? 1 : 2;
#pragma unroll 1
    for (u32 quarter = 0; quarter < kQuarters; ++quarter) {
#pragma unroll
      for (u32 first = 0; first < 8; first += kTogether) {
        u32 addresses[kTogether];
        u32 read[kTogether][4];
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          addresses[i] = panel + (offsets_[first + i] ^
                                  row_of_square(quarter, first + i, false) * kDownTheDiagonal);
          tile::load_matrices_transposed(read[i], addresses[i]);
        }
#pragma unroll
        for (int i = 0; i < kTogether; ++i) write(addresses[i], read[i], first + i == 0);
        // Otherwise ptxas works out more addresses ahead than there are registers.
        if constexpr (kTogether > 1) tile::sync_warp();
      }
    }
  }

 private:
  static constexpr u32 kDownTheDiagonal = 16 * tile::kPanelRowBytes + 16;

  static __forceinline__ void write(u32 address, const u32 (&read)[4], bool on_diagonal) {
    u32 written[4];
#pragma unroll
    for (int to = 0; to < 4; to += 2) {
      const int from = on_diagonal ? to : 2 - to;
      written[to] = tile::pick_bytes(read[from], read[from + 1], 0x6420);
      written[to + 1] = tile::pick_bytes(read[from], read[from + 1], 0x7531);
    }
    tile::store_matrices(address, written);
  }

  /// By `apart`.
  u32 offsets_[8];
};

}  // namespace treadle::attention
