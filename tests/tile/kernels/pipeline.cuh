// A warp-specialised C = A B^T, in which the emulator's tests also plant faults. A block computes
// 128 x 64 of C: one producer thread streams `count` steps of 64 columns through two stages, and
// two consumer warpgroups take 64 rows each. Maps 0 and 1 are A and B; C has `width` rows.
#include "tile/pipeline.cuh"
#include "tile/ptx/tma.cuh"
#include "tile/tile.cuh"

using namespace treadle::tile;

constexpr int kStages = 2;
constexpr int kConsumerWarps = 8;
constexpr int kTilesPerStage = 3;
using Tile = SharedTile<BFloat16, 64, 64>;

__forceinline__ void produce(const Parameters& p, Tile tiles, Ring<kStages> ring) {
  RingPosition<kStages> at;
  for (int step = 0; step < p.count; ++step, at.advance()) {
    const Tile stage = tiles[kTilesPerStage * at.stage];
    const int row = 128 * block_index();
    ring.wait_empty(at);
    mbarrier_arrive_expecting(ring.full(at), kTilesPerStage * Tile::kBytes);
    tma_load(stage[0].address, p.maps[0], {64 * step, row, 0, 0, 0}, ring.full(at));
    tma_load(stage[1].address, p.maps[0], {64 * step, row + 64, 0, 0, 0}, ring.full(at));
    tma_load(stage[2].address, p.maps[1], {64 * step, 0, 0, 0, 0}, ring.full(at));
  }
}

__forceinline__ void consume(const Parameters& p, Tile tiles, Ring<kStages> ring, int warp) {
  Accumulator<64> sum = {};
  RingPosition<kStages> at;
  const auto release = [&] {
    if (elect_one()) mbarrier_arrive(ring.empty(at));
  };
  for (int step = 0; step < p.count; ++step, at.advance()) {
    const Tile a = tiles[kTilesPerStage * at.stage + warp / 4];
    const Tile b = tiles[kTilesPerStage * at.stage + 2];
    ring.wait_full(at);
    pin(sum);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      Wgmma<64>::from_shared<BFloat16, false, false>(sum.values, a.descriptor_along_columns(k),
                                                     b.descriptor_along_columns(k), true);
    }
    wgmma_commit();
    wgmma_wait<0>();
    release();
    pin(sum);
  }

#pragma unroll
  for (int i = 0; i < sum.kCount; ++i) {
    const int row = 128 * block_index() + 16 * warp + fragment_row(sum.half(i));
    const int column = fragment_column() + sum.column(i);
    if (row < p.width) static_cast<float*>(p.outputs[0])[row * 64 + column] = sum.values[i];
  }
}

extern "C" __global__ void __launch_bounds__(384, 1) test(const __grid_constant__ Parameters p) {
  const Tile tiles = {shared_address(shared_memory())};
  const Ring<kStages> ring = {tiles[kTilesPerStage * kStages].address};
  if (thread_index() == 0) {
    ring.initialise(kConsumerWarps);
    fence_mbarrier_init();
  }
  sync_block();

  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<40>();
    if (warp == 0 && elect_one()) produce(p, tiles, ring);
  } else {
    grow_registers<232>();
    consume(p, tiles, ring, warp - 4);
  }
}
