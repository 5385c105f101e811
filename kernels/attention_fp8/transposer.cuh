// The warpgroup that transposes each block of V where it lies, since FP8's wgmma cannot.
//
// A panel of 128 keys by 128 columns is 8 x 8 squares of 16 bytes a side. A warp reads a square and
// its mirror image with one instruction and writes them back swapped, so it waits for no other.
// Within a square, the order that costs nothing is also the one that the consumers want:
//
//   keys      0 1 8 9 2 3 10 11 ..., as a thread's scores lie
//   columns   0 2 4 ... 1 3 5 ..., which gives each thread four neighbouring columns of O
#pragma once

#include "attention/forward_shared.cuh"
#include "tile/ptx/mma.cuh"

namespace treadle::attention {

/// A stage is ready once its V is transposed and its K has arrived. Consumers release it to the
/// rings of K and V.
template <ForwardConfig kConfig>
__forceinline__ auto ready_ring() {
  using Shared = ForwardShared<kConfig>;
  return typename Shared::KvRing{Shared::address(Shared::kAt.ready_ring)};
}

/// Where in a panel this lane's row of each pair of squares is. The first 16 lanes name one square,
/// and the others its mirror image. Those on the diagonal go two at a time as well.
struct SquareRows {
  __forceinline__ explicit SquareRows(u32 warp) {
    const u32 lane = tile::lane_index();
#pragma unroll
    for (u32 apart = 0; apart < 8; ++apart) {
      const u32 to_second = apart == 0 ? 1 : apart;
      const u32 below = (to_second & -to_second) - 1;
      const u32 down = ((warp & below) | (warp & ~below) << 1) ^ lane / 16 * to_second;
      offsets[apart] =
          (16 * down + lane % 16) * tile::kPanelRowBytes + 16 * (down ^ apart ^ lane % 8);
      tile::make_opaque(offsets[apart]);
    }
  }

  /// By the bits in which a square's row and column differ.
  u32 offsets[8];
};

__forceinline__ void transpose_two_squares(u32 address, bool on_diagonal) {
  u32 read[4];
  tile::load_matrices_transposed(read, address);
  u32 written[4];
#pragma unroll
  for (int to = 0; to < 4; to += 2) {
    const int from = on_diagonal ? to : 2 - to;
    written[to] = tile::pick_bytes(read[from], read[from + 1], 0x6420);
    written[to + 1] = tile::pick_bytes(read[from], read[from + 1], 0x7531);
  }
  tile::store_matrices(address, written);
}

/// `warp` counts within the warpgroup.
template <ForwardConfig kConfig>
__forceinline__ void transpose_values(int warp) {
  using Shared = ForwardShared<kConfig>;
  static_assert(kConfig.key_block == kFloat8KeyBlock);
  const SquareRows rows(warp);
  const auto arrive = [](u32 barrier) {
    tile::sync_warp();
    if (tile::elect_one()) tile::mbarrier_arrive(barrier);
  };

  // The ring starts with a blank stage.
  typename Shared::KvRing::Position at;
  Shared::v_ring().wait_full(at);
  Shared::k_ring().wait_full(at);
  arrive(ready_ring<kConfig>().full(at));
  at.advance();
  for (typename Shared::WorkRing::Position work_at;; work_at.advance()) {
    Shared::work_ring().wait_full(work_at);
    const Work& work = Shared::work(work_at.stage);
    if (tile::shuffle(work.finished, 0) != 0) return;
    int keys_left = tile::shuffle(work.last_key - work.key_begin, 0);
    arrive(Shared::work_ring().empty(work_at));
#pragma unroll 1
    for (; keys_left >= 0; keys_left -= kFloat8KeyBlock, at.advance()) {
      Shared::v_ring().wait_full(at);
#pragma unroll 1
      for (int panel = 0; panel < Shared::VTile::kPanels; ++panel) {
        const u32 start = Shared::v()[at.stage].panel(panel);
#pragma unroll
        for (int i = 0; i < 8; ++i) transpose_two_squares(start + rows.offsets[i], i == 0);
      }
      tile::fence_async_shared();
      Shared::k_ring().wait_full(at);
      arrive(ready_ring<kConfig>().full(at));
    }
  }
}

}  // namespace treadle::attention
