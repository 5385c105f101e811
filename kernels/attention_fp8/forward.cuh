// FP8 attention forward on Hopper. Its tiles and loads are those of attention/forward_sm90.cuh.
//
//   warpgroup 0      picks tiles and loads Q, K and V      attention/forward_{scheduler,loader}.cuh
//   warpgroup 1      transposes V                          transposer.cuh
//   warpgroups 2, 3  64 rows of the tile each              consumer.cuh
//
// Registers: 2 x 24 + 2 x 232.
#pragma once

#include "attention/forward_loader.cuh"
#include "attention/forward_scheduler.cuh"
#include "attention_fp8/consumer.cuh"

namespace treadle::attention {

template <ForwardConfig kConfig>
__forceinline__ void forward_float8(const ForwardParameters& parameters) {
  using Shared = ForwardShared<kConfig>;
  static_assert(kConfig.all_float8() && kConfig.consumers == 2);
  static_assert(kConfig.loader != Loader::kRows && !kConfig.multicast, "too few registers");

  const int warp = tile::warp_index();
  if (warp == 0 && tile::elect_one()) {
    tile::prefetch_tensor_map(parameters.q_map);
    ready_ring<kConfig>().initialise(1, 4);
    Shared::initialise(parameters);
  }
  tile::sync_block();

  if (warp < 8) {
    tile::shrink_registers<24>();
    if (warp == 0) {
      schedule_tiles<kConfig>(parameters);
    } else if (warp == 1) {
      Stream<kConfig, false>{parameters}.run(Shared::k());
    } else if (warp == 2) {
      Stream<kConfig, true>{parameters}.run(Shared::v());
    } else if (warp >= 4) {
      transpose_values<kConfig>(warp - 4);
    }
  } else {
    tile::grow_registers<232>();
    Float8Consumer<kConfig>(parameters, warp - 8).run();
  }
}

}  // namespace treadle::attention
