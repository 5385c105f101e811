// Attention forward on Hopper: one persistent block for each SM.
//
//   warp 0       picks tiles, publishes them in the work ring, loads Q   forward_scheduler.cuh
//   warps 1, 2   stream K and V                                          forward_loader.cuh
//   warp 3       reads the mask plan, if there is one                    forward_plan_reader.cuh
//                or else takes half of a K that is widened to bfloat16   forward_gather.cuh
//   warpgroups   64 rows of the tile each                                forward_consumer.cuh
//
// A consumer's step issues Q K^T of one block of keys and P V of the block before, and takes the
// softmax while the tensor cores work. Steps run on from tile to tile: a tile's last P V is issued
// with the next tile's first Q K^T, so the pipeline drains only at the end of the kernel.
//
//   ring   filled by         emptied by
//   work   scheduler         each loader; each consumer warp, once it has written O
//   Q      scheduler's TMA   the four warps of the consumer that owns the ring
//   K, V   its loaders       each consumer warp of the cluster
//   cells  plan's reader     both loaders; each consumer warp. Only under a plan: cell_walk.cuh
//
// Registers: 24, 40 or 56 + 2 x 240, 232 or 224; 32 + 3 x 160; or twice 40 + 216.
// Shared memory: forward_config.h.
#pragma once

#include "attention/forward_consumer.cuh"
#include "attention/forward_loader.cuh"
#include "attention/forward_plan_reader.cuh"
#include "attention/forward_scheduler.cuh"
#include "attention/forward_shared.cuh"

namespace treadle::attention {

template <ForwardConfig kConfig>
__forceinline__ void forward_sm90(const ForwardParameters& parameters) {
  using Shared = ForwardShared<kConfig>;
  constexpr bool kWide =
      kConfig.v_size > 192 && !kConfig.multicast && kConfig.score.plain() && !kConfig.planned();
  constexpr int kEachOfTwo =
      kConfig.loader == Loader::kRows ? (kConfig.planned() ? 224 : 232) : (kWide ? 240 : 232);
  constexpr int kConsumerRegisters =
      kConfig.consumers == 2 ? kEachOfTwo : (kConfig.consumers == 3 ? 160 : 216);
  constexpr int kProducerRegisters =
      tile::spare_registers(kConfig.consumers, kConsumerRegisters, kConfig.blocks_per_sm());
  static_assert(kProducerRegisters >= 24);
  static_assert(kConfig.key_block % 16 == 0 && kConfig.width_step % 16 == 0);
  static_assert(!(kConfig.multicast && kConfig.device_lengths), "a cluster cannot share a claim");
  static_assert(!kConfig.planned() || kConfig.device_lengths);

  const int warp = tile::warp_index();
  if (warp == 0 && tile::elect_one()) {
    tile::prefetch_tensor_map(parameters.q_map);
    Shared::initialise(parameters);
  }
  if (Shared::cluster(parameters) > 1) {
    tile::sync_cluster();
  } else {
    tile::sync_block();
  }

  if (warp < 4) {
    tile::shrink_registers<kProducerRegisters>();
    if (warp == 0) {
      schedule_tiles<kConfig>(parameters);
    } else if (warp == 1 || (kConfig.key_warps() == 2 && warp == 3)) {
      Stream<kConfig, false>{parameters, kConfig.key_warps() == 2 ? warp / 2 : 0}.run(Shared::k());
    } else if (warp == 2) {
      Stream<kConfig, true>{parameters}.run(Shared::v());
    } else if constexpr (kConfig.planned()) {
      PlanReader<kConfig>::run(parameters);
    }
  } else {
    tile::grow_registers<kConsumerRegisters>();
    Consumer<kConfig>(parameters, warp - 4).run();
  }
}

}  // namespace treadle::attention
