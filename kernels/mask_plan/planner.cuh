// A warp fills in a word, or where there are many, each thread does.
#pragma once

#include "mask_plan/planner.h"
#include "rowwise/units.cuh"

namespace treadle::mask_plan {

__forceinline__ void fill_map(const PlannerParameters& parameters) {
  if (parameters.by_threads) {
    const i64 index = i64{tile::block_index()} * rowwise::kBlockThreads + tile::thread_index();
    if (index >= parameters.words) return;
    const Place at = parameters.place_of(static_cast<i32>(index));
    *at.result = parameters.look(at, {0, 1}).word();
    return;
  }
  const int lane = tile::thread_index() % rowwise::kWarpThreads;
  rowwise::for_each_task(parameters.words, [&](i64 index) {
    const Place at = parameters.place_of(static_cast<i32>(index));
    Finding found = parameters.look(at, {lane, rowwise::kWarpThreads});
#pragma unroll
    for (int step = 1; step < rowwise::kWarpThreads; step *= 2) {
      found.join({tile::shuffle_xor(found.listed, step), tile::shuffle_xor(found.any, step),
                  tile::shuffle_xor(found.all, step)});
    }
    if (lane == 0) *at.result = found.word();
  });
}

}  // namespace treadle::mask_plan
