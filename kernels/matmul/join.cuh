// Adds up the parts of a tile within a cluster, which saves a second kernel.
//
// A block has one part of one tile. Once the whole cluster is done with its stages, the teams of
// warps are dealt out to the blocks. Each warp sends its sums to its twin in that block, which has
// a barrier for them. They are added in the order of the parts, whichever block does it.
#pragma once

#include "matmul/join.h"
#include "tile/ptx/mbarrier.cuh"
#include "tile/tile.cuh"

namespace treadle::matmul {

template <Join kJoin, int kBarriersAt>
class Joiner {
  using u32 = tile::u32;
  static constexpr int kChunkBytes = 32 * 16;

  template <class Sum>
  struct alignas(16) Four {
    Sum values[4];
  };

 public:
  static __forceinline__ void initialise() {
#pragma unroll
    for (int warp = 0; warp < kJoin.warps; ++warp) tile::mbarrier_init(barrier(warp), 1);
  }

  /// For the warps that have no sums, once their work is done.
  static __forceinline__ void stand_by() {
    tile::sync_warp();
    tile::meet_cluster();
  }

  /// Whether this warp has the totals now. `warp` counts through the consumers' warps.
  template <class Sum>
  static __forceinline__ bool join(const tile::Divisor& parts, int warp, Sum* sums) {
    const int rank = parts.remainder(tile::block_index());
    const int owner = parts.remainder(warp / kJoin.team);
    const int others = parts.value - 1;
    const int place = parts.divide(warp / kJoin.team) * kJoin.team + warp % kJoin.team;
    const u32 first = base() + place * others * kJoin.warp_bytes() + 16 * tile::lane_index();
    if (rank == owner && tile::elect_one())
      tile::mbarrier_arrive_expecting(barrier(warp), others * kJoin.warp_bytes());
    stand_by();

    if (rank != owner) {
      const u32 to = first + (rank - (rank > owner ? 1 : 0)) * kJoin.warp_bytes();
#pragma unroll
      for (int i = 0; i < kJoin.sums; i += 4) {
        tile::i32 words[4];
#pragma unroll
        for (int k = 0; k < 4; ++k) words[k] = __builtin_bit_cast(tile::i32, sums[i + k]);
        tile::store_at(owner, to + i / 4 * kChunkBytes, words, barrier(warp));
      }
      return false;
    }

    tile::mbarrier_wait(barrier(warp), 0);
    const auto received = [first](int other, int i) -> Four<Sum>& {
      return tile::shared_object<Four<Sum>>(first + other * kJoin.warp_bytes() +
                                            i / 4 * kChunkBytes);
    };
    // The parts before this block's are added up first.
#pragma unroll 1
    for (int other = 1; other < rank; ++other) {
#pragma unroll 4
      for (int i = 0; i < kJoin.sums; i += 4) {
        Four<Sum> total = received(other - 1, i);
        const Four<Sum> next = received(other, i);
#pragma unroll
        for (int k = 0; k < 4; ++k) total.values[k] += next.values[k];
        received(other, i) = total;
      }
    }
#pragma unroll 1
    for (int other = tile::greater(rank - 1, 0); other < others; ++other) {
#pragma unroll
      for (int i = 0; i < kJoin.sums; i += 4) {
        const Four<Sum> next = received(other, i);
#pragma unroll
        for (int k = 0; k < 4; ++k) sums[i + k] += next.values[k];
      }
    }
    return true;
  }

 private:
  static __forceinline__ u32 base() { return tile::shared_address(tile::shared_memory()); }
  static __forceinline__ u32 barrier(int warp) { return base() + kBarriersAt + 8 * warp; }
};

}  // namespace treadle::matmul
