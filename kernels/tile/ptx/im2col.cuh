// TMA's im2col mode, for the maps of runtime/pixel_map.h.
#pragma once

#include "tile/scalars.h"
#include "tile/tensor_map.h"

namespace treadle::tile {

// clang-format off
#define TREADLE_IM2COL(dims, coordinates, taps, multicast, mask)                                   \
  asm volatile("cp.async.bulk.tensor." dims ".shared::cluster.global.im2col"                       \
               ".mbarrier::complete_tx::bytes" multicast " [%0], [%1, {" coordinates "}], [%2], {" \
               taps "}" mask ";" ::"r"(destination), "l"(&map), "r"(barrier), "h"(kBlocks),        \
               "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3 % (kRank + 2)]),                       \
               "r"(at[4 % (kRank + 2)]), "h"(static_cast<u16>(offsets[0])),                        \
               "h"(static_cast<u16>(offsets[1 % kRank])),                                          \
               "h"(static_cast<u16>(offsets[2 % kRank])) : "memory")
#define TREADLE_IM2COL_OF_RANK(rank, ...)                                                          \
  if constexpr (kRank == rank && kBlocks == 0) TREADLE_IM2COL(__VA_ARGS__, "", "");                \
  if constexpr (kRank == rank && kBlocks != 0)                                                     \
    TREADLE_IM2COL(__VA_ARGS__, ".multicast::cluster", ", %3")
// clang-format on

/// Loads the pixel at `offsets` in each of a box of windows, and counts its bytes on `barrier`.
/// `at` is the first channel, where the first window starts, and its image. Unless `kBlocks` is 0,
/// it goes to each block of the cluster whose bit is set.
template <u16 kBlocks, int kRank>
__forceinline__ void tma_load_pixels(u32 destination, const TensorMap& map,
                                     const int (&at)[kRank + 2], const int (&offsets)[kRank],
                                     u32 barrier) {
  TREADLE_IM2COL_OF_RANK(1, "3d", "%4, %5, %6", "%9");
  TREADLE_IM2COL_OF_RANK(2, "4d", "%4, %5, %6, %7", "%9, %10");
  TREADLE_IM2COL_OF_RANK(3, "5d", "%4, %5, %6, %7, %8", "%9, %10, %11");
}

#undef TREADLE_IM2COL_OF_RANK
#undef TREADLE_IM2COL

}  // namespace treadle::tile
