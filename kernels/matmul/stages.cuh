// The ring of stages between the producer and the consumers.
#pragma once

#include "matmul/parameters.h"
#include "tile/pipeline.cuh"

namespace treadle::matmul {

template <Config kConfig>
struct Stages {
  using Ring = tile::Ring<kConfig.stages>;
  using Position = typename Ring::Position;

  static __forceinline__ u32 base() { return tile::shared_address(tile::shared_memory()); }
  static __forceinline__ Ring ring() { return {base() + kConfig.ring_at()}; }
  static __forceinline__ u32 left(Position at) { return base() + at.stage * kConfig.stage_bytes(); }
  static __forceinline__ u32 right(Position at) { return left(at) + kConfig.left().bytes(); }

  static __forceinline__ void release(Position at) {
    const int lane = tile::thread_index() % 32;
    if constexpr (kConfig.cluster() == 1) {
      if (lane == 0) tile::mbarrier_arrive(ring().empty(at));
    } else {
      if (lane < 2) tile::mbarrier_arrive_at(ring().empty(at), lane);
    }
  }
};

}  // namespace treadle::matmul
