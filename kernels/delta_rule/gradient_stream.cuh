// The gradients of gradients.cuh by wgmma, where every gate is per head and K and V are at most
// 128. A block stays on its SM. It takes chunks of heads of Q and K, and their value heads in turn.
//
//   warps 0 to 2   fill one ring each, by cp.async          gradient_stream_loader.cuh
//   warp 3         finishes the gates' gradients            gradient_stream_gates.cuh
//   warpgroups     64 channels of dQ and dK each            gradient_stream_consumer.cuh
//
// A chunk of head size 128 moves 215 KB, which takes longer than its products. So each ring is
// released as soon as its tiles are used, and some copy is always under way.
//
// A ring of tiles is full once each lane of its loader has arrived, and empty once each consumer
// warp has. That of rows also waits for the note of its work. The consumer warps fill the ring of
// notes, and warp 3 empties it.
//
// Registers: 56 + 2 x 224. Shared memory: config.h.
#pragma once

#include "delta_rule/gradient_stream_consumer.cuh"
#include "delta_rule/gradient_stream_gates.cuh"
#include "delta_rule/gradient_stream_loader.cuh"

namespace treadle::delta_rule {

template <class Element, Config kConfig>
__forceinline__ void gradient_stream(const GradientParameters& parameters) {
  static_assert(streams_gradients(kConfig));
  constexpr int kConsumerRegisters = 224;
  const int warp = tile::warp_index();
  if (warp == 0 && tile::elect_one()) {
    StreamRings::rows().initialise(kStreamWarps, 32 + 1);
    StreamRings::states().initialise(kStreamWarps, 32);
    StreamRings::gradients().initialise(kStreamWarps, 32);
    StreamRings::notes().initialise(1, kStreamWarps);
    tile::fence_mbarrier_init();
  }
  tile::sync_block();

  if (warp >= 4) {
    tile::grow_registers<kConsumerRegisters>();
    StreamConsumer<Element, kConfig>(parameters).run();
    return;
  }
  tile::shrink_registers<tile::spare_registers(kStreamSides, kConsumerRegisters)>();
  const StreamLoader<Element, kConfig> loader = {parameters};
  if (warp == 0) loader.load_rows();
  if (warp == 1) loader.load_states();
  if (warp == 2) loader.load_gradients();
  if (warp == 3) StreamGates<kConfig>{parameters}.run();
}

}  // namespace treadle::delta_rule
