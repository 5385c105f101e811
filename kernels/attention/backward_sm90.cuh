// One pass of attention backward on Hopper: one persistent block for each SM.
//
//   warp 0       picks tiles, publishes them, loads the held tensors   backward_scheduler.cuh
//   warps 1, 2   stream the other two tensors, one thread each         backward_loader.cuh
//   warp 3       by keys, streams LSE and delta                        backward_loader.cuh
//   warpgroups   64 rows of the tile each                              backward_consumer.cuh
//
// Every gradient is summed in the registers of one warpgroup, in a fixed order. That recomputes the
// scores and dP in each pass, but needs no atomics and no fp32 copy of dQ. For long rows, where it
// pays and the order may vary, the pass by keys computes dQ too: backward_query_sums.cuh.
//
//   ring      filled by                      emptied by
//   work      scheduler                      each loader; each consumer warp, once it has written
//   held      scheduler's TMA                the four warps of the consumer that owns the ring
//   qk        loader's TMA, and warp 3       each consumer warp
//   v         loader's TMA                   each consumer warp
//   cells     scheduler, under a plan        each loader; each consumer warp: cell_walk.cuh
//
// Registers: 40 + 2 x 232, 24 + 2 x 240, 32 + 3 x 160 or twice 32 + 224.
// Shared memory: backward_config.h.
#pragma once

#include "attention/backward_consumer.cuh"
#include "attention/backward_loader.cuh"
#include "attention/backward_scheduler.cuh"
#include "attention/backward_shared.cuh"

namespace treadle::attention {

template <BackwardConfig kConfig>
__forceinline__ void backward_sm90(const BackwardParameters& parameters) {
  using Shared = BackwardShared<kConfig>;
  constexpr int kEachOfTwo = kConfig.tile_registers() > 200 ? 240 : 232;
  constexpr int kConsumerRegisters =
      kConfig.consumers == 2 ? kEachOfTwo : (kConfig.consumers == 3 ? 160 : 224);
  constexpr int kProducerRegisters =
      tile::spare_registers(kConfig.consumers, kConsumerRegisters, kConfig.blocks_per_sm());
  static_assert(kProducerRegisters >= 24 && kConfig.block % 16 == 0);
  static_assert(!kConfig.planned() || kConfig.device_lengths);

  const int warp = tile::warp_index();
  if (warp == 0 && tile::elect_one()) Shared::initialise();
  tile::sync_block();

  if (warp < 4) {
    tile::shrink_registers<kProducerRegisters>();
    if (warp == 0) {
      BackwardScheduler<kConfig>::run(parameters);
    } else if (warp == 1) {
      if (tile::elect_one()) stream_tensor<kConfig, false>(parameters, Shared::streamed_qk());
    } else if (warp == 2) {
      if (tile::elect_one()) stream_tensor<kConfig, true>(parameters, Shared::streamed_v());
    } else if constexpr (kConfig.streams_statistics()) {
      stream_statistics<kConfig>(parameters);
    }
  } else {
    tile::grow_registers<kConsumerRegisters>();
    if constexpr (!kConfig.split_roles) {
      BackwardConsumer<kConfig, true, kConfig.by_keys>(parameters, warp - 4).run();
    } else if (warp < 8) {
      BackwardConsumer<kConfig, false, true>(parameters, warp - 4).run();
    } else {
      BackwardConsumer<kConfig, true, false>(parameters, warp - 4).run();
    }
  }
}

}  // namespace treadle::attention
