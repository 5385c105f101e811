// The ring of stages between the producer and the consumers.
#pragma once

#include "matmul/tiles.cuh"
#include "tile/pipeline.cuh"
#include "tile/ptx/tma.cuh"

namespace treadle::matmul {

template <Config kConfig>
struct Stages {
  using Ring = tile::Ring<kConfig.stages>;
  using Position = typename Ring::Position;

  static __forceinline__ u32 base() { return tile::shared_address(tile::shared_memory()); }
  static __forceinline__ Ring ring() { return {base() + kConfig.ring_at()}; }
  static __forceinline__ u32 left(Position at) { return base() + at.stage * kConfig.stage_bytes(); }
  static __forceinline__ u32 right(Position at) { return left(at) + kConfig.left().bytes(); }
  static __forceinline__ u32 left_scales(Position at) {
    return base() + kConfig.scales_at() + at.stage * kConfig.scale_bytes();
  }
  static __forceinline__ u32 right_scales(Position at) {
    return left_scales(at) + 4 * kConfig.left().scales();
  }

  static __forceinline__ void initialise() {
    ring().initialise(4 * kConfig.consumers_of_tile() * kConfig.fillers(),
                      kConfig.has_copiers() ? 1 + kCopiers : 1);
  }

  static __forceinline__ void acquire(Position at) {
    ring().wait_full(at);
    // The copiers' writes are not of the proxy that wgmma reads by.
    if (kConfig.left_is_gathered || kConfig.right_is_gathered) tile::fence_async_shared();
  }

  static __forceinline__ void release(Position at) {
    const int lane = tile::thread_index() % 32;
    if constexpr (kConfig.cluster() == 1) {
      if (lane == 0) tile::mbarrier_arrive(ring().empty(at));
    } else {
      const int rank = kConfig.share == Share::kBoth ? lane ^ cluster_rank<kConfig>() : lane;
      if (lane < kConfig.fillers()) tile::mbarrier_arrive_at(ring().empty(at), rank);
    }
  }

  static __forceinline__ void pass_over(Position& at, int stages) {
#pragma unroll 1
    for (; stages > 0; --stages, at.advance()) {
      ring().wait_full(at);
      tile::sync_warp();
      release(at);
    }
  }
};

}  // namespace treadle::matmul
