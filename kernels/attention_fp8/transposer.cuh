// The warps that transpose each block of V where it lies, since FP8's wgmma cannot.
#pragma once

#include "attention/forward_shared.cuh"
#include "attention_fp8/squares.cuh"

namespace treadle::attention {

/// A stage is ready once its V is transposed and its K has arrived. Consumers release it to the
/// rings of K and V.
template <ForwardConfig kConfig>
__forceinline__ auto ready_ring() {
  using Shared = ForwardShared<kConfig>;
  return typename Shared::KvRing{Shared::address(Shared::kAt.ready_ring)};
}

/// `warp` counts from the first of them.
template <ForwardConfig kConfig>
__forceinline__ void transpose_values(const ForwardParameters& parameters, int warp) {
  using Shared = ForwardShared<kConfig>;
  static_assert(kConfig.key_block == kFloat8KeyBlock);
  const Squares<4 / kConfig.transposers()> squares(warp);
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
      if (!parameters.values_transposed) {
#pragma unroll 1
        for (int panel = 0; panel < Shared::VTile::kPanels; ++panel) {
          squares.transpose(Shared::v()[at.stage].panel(panel));
        }
        tile::fence_async_shared();
      }
      Shared::k_ring().wait_full(at);
      arrive(ready_ring<kConfig>().full(at));
    }
  }
}

}  // namespace treadle::attention
