// The recurrence from chunk to chunk, forward or in reverse, with the state on the chip in fp32.
// A block has up to 128 value columns of one head, over one segment of a sequence.
//
//   warp 0       loads each chunk's tiles by TMA, and stores O    scan_loader.cuh
//   warpgroups   64 value columns each                            scan_consumer.cuh
//
// There is one ring. A stage is full once its tiles have landed and each lane of the loader has
// copied its part of the factors. It is empty once each consumer warp has written O over its V.
//
// Registers: 40 + 2 x 232. Shared memory: config.h.
#pragma once

#include "delta_rule/scan_consumer.cuh"
#include "delta_rule/scan_loader.cuh"

namespace treadle::delta_rule {

template <class Element, Config kConfig, Scan kScan>
__forceinline__ void scan(const ScanParameters& parameters) {
  constexpr int kConsumerRegisters = 232;
  const ScanWork work = ScanWork::of(parameters, is_reverse(kScan));
  if (!work.exists) return;

  const int warp = tile::warp_index();
  if (warp == 0 && tile::elect_one()) {
    ScanStage<Element, kConfig, kScan>::ring().initialise(4 * parameters.consumers, 1 + 32);
    tile::fence_mbarrier_init();
  }
  tile::sync_block();

  if (warp < 4) {
    tile::shrink_registers<tile::spare_registers(kScanConsumers, kConsumerRegisters)>();
    if (warp == 0) ScanLoader<Element, kConfig, kScan>{parameters, work}.run();
  } else {
    tile::grow_registers<kConsumerRegisters>();
    if (warp - 4 < 4 * parameters.consumers) {
      ScanConsumer<Element, kConfig, kScan>(parameters, work, warp - 4).run();
    }
  }
}

}  // namespace treadle::delta_rule
