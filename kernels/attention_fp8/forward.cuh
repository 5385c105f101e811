// FP8 attention forward on Hopper. Its tiles and loads are those of attention/forward_sm90.cuh.
//
//   warps 0 to 2        pick tiles and load Q, K and V   attention/forward_{scheduler,loader}.cuh
//   warp 3, or 4 to 7   transpose V                      transposer.cuh
//   warpgroups          64 rows of the tile each         consumer.cuh
//
// Registers: 32 + 3 x 160, or 2 x 24 + 2 x 232.
#pragma once

#include "attention/forward_loader.cuh"
#include "attention/forward_scheduler.cuh"
#include "attention_fp8/consumer.cuh"

namespace treadle::attention {

template <ForwardConfig kConfig>
__forceinline__ void forward_float8(const ForwardParameters& parameters) {
  using Shared = ForwardShared<kConfig>;
  static_assert(kConfig.all_float8());
  static_assert(kConfig.loader != Loader::kRows && !kConfig.multicast, "too few registers");
  constexpr int kProducerWarps = kConfig.threads() / 32 - 4 * kConfig.consumers;
  constexpr int kFirstTransposer = kProducerWarps - kConfig.transposers();

  const int warp = tile::warp_index();
  if (warp == 0 && tile::elect_one()) {
    tile::prefetch_tensor_map(parameters.q_map);
    ready_ring<kConfig>().initialise(1, kConfig.transposers());
    Shared::initialise(parameters);
  }
  tile::sync_block();

  if (warp < kProducerWarps) {
    tile::shrink_registers<kConfig.consumers == 2 ? 24 : 32>();
    if (warp == 0) {
      schedule_tiles<kConfig>(parameters);
    } else if (warp == 1) {
      Stream<kConfig, false>{parameters}.run(Shared::k());
    } else if (warp == 2) {
      Stream<kConfig, true>{parameters}.run(Shared::v());
    } else if (warp >= kFirstTransposer) {
      transpose_values<kConfig>(parameters,
                                kConfig.transposers() == 1 ? 0 : warp - kFirstTransposer);
    }
  } else {
    tile::grow_registers<kConfig.consumers == 2 ? 232 : 160>();
    Float8Consumer<kConfig>(parameters, warp - kProducerWarps).run();
  }
}

}  // namespace treadle::attention
