// Matmul on Hopper: one persistent block for each SM.
//
//   one thread   loads the stages of both operands, running on into the next tile   loader.cuh
//   warpgroups   multiply one or two blocks of 64 rows each, then write them        epilogue.cuh
//
// A stage is filled by the TMA of both blocks of a cluster, and emptied by each consumer warp of
// both. Registers: 2 x 255, 40 + 2 x 232, or 32 + 3 x 160. Shared memory: config.h.
#pragma once

#include "matmul/epilogue.cuh"
#include "matmul/loader.cuh"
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

template <Config kConfig, int kBatchDims>
__forceinline__ void produce(const Parameters& p) {
  using Shared = Stages<kConfig>;
  typename Shared::Position at;
  for_each_tile<kConfig, kBatchDims>(p, [&](const Tile<kBatchDims>& own) {
    const SideLoader<kConfig.left(), kConfig.left_reads_once> left(
        p.left_map, p.left, own.start_in(p.left), own.row, p.rows);
    const SideLoader<kConfig.right(), kConfig.right_reads_once> right(
        p.right_map, p.right, own.start_in(p.right), own.column, p.columns);
#pragma unroll 1
    for (i32 depth = own.depth_begin; depth < own.depth_end; depth += kDepth, at.advance()) {
      const u32 full = Shared::ring().full(at);
      Shared::ring().wait_empty(at);
      tile::mbarrier_arrive_expecting(full, kConfig.stage_bytes());
      left.load(Shared::left(at), depth, own.depth_end, full);
      right.load(Shared::right(at), depth, own.depth_end, full);
    }
  });
  if constexpr (kConfig.cluster() > 1) Shared::ring().drain(at);
}

/// The operand of one of a stage's four steps, for `kLines` rows or columns of the tile.
template <bool kAlongDepth, int kLines>
__forceinline__ tile::u64 descriptor_of(u32 address, int step) {
  if constexpr (kAlongDepth) {
    return tile::SharedTile<tile::Float16, kLines, kDepth>{address}.descriptor_along_columns(step);
  } else {
    return tile::SharedTile<tile::Float16, kDepth, kLines>{address}.descriptor_along_rows(step);
  }
}

template <Config kConfig, class Sums>
__forceinline__ void multiply_stage(Sums& sums, u32 left, u32 right, bool accumulate) {
  using Element = typename Half<kConfig.is_bfloat16>::Type;
  tile::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kDepth / 16; ++step) {
#pragma unroll
    for (int block = 0; block < kConfig.row_blocks; ++block) {
      const u32 rows = left + block * kConfig.left().slab_bytes();
      tile::Wgmma<kConfig.columns>::template from_shared<Element, !kConfig.left_along_depth,
                                                         !kConfig.right_along_depth>(
          sums[block].values, descriptor_of<kConfig.left_along_depth, 64>(rows, step),
          descriptor_of<kConfig.right_along_depth, kConfig.columns>(right, step),
          accumulate || step > 0);
    }
  }
  tile::wgmma_commit();
}

template <Config kConfig, class Program>
__forceinline__ void consume(const Parameters& p, const pointwise::Operand* operands, int warp) {
  using Shared = Stages<kConfig>;
  using Writer = Epilogue<kConfig, Program>;
  Writer epilogue(p, operands, warp);
  const u32 own_rows = warp / 4 * tile::tile_bytes(64, kDepth);
  typename Shared::Position at;
  for_each_tile<kConfig, Writer::kBatchDims>(p, [&](const auto& own) {
    // The sums come from nowhere and the loop always runs. Else the compiler may copy them at its
    // end, while they are in flight, and ptxas then gives wrong results.
    typename Writer::Sums sums;
    typename Shared::Position previous;
    i32 depth = own.depth_begin;
#pragma unroll 1
    do {
      Shared::ring().wait_full(at);
      multiply_stage<kConfig>(sums, Shared::left(at) + own_rows, Shared::right(at),
                              depth > own.depth_begin);
      tile::wgmma_wait<1>();
      if (depth > own.depth_begin) Shared::release(previous);
      previous = at;
      at.advance();
      depth += kDepth;
    } while (depth < own.depth_end);
    tile::wgmma_wait<0>();
#pragma unroll
    for (auto& block : sums) tile::pin(block);
    Shared::release(previous);
    epilogue.write(own, sums);
  });
  epilogue.finish();
}

template <Config kConfig, class Program, int kOperands>
__forceinline__ void multiply_tiles(const Launch<kOperands>& parameters) {
  constexpr int kRegisters = kConfig.consumers == 3 ? 160 : 232;
  const int warp = tile::warp_index();
  if (warp == 0 && tile::elect_one()) {
    tile::prefetch_tensor_map(parameters.left_map);
    tile::prefetch_tensor_map(parameters.right_map);
    if constexpr (kConfig.staged_slot >= 0) tile::prefetch_tensor_map(parameters.output_map);
    Stages<kConfig>::ring().initialise(4 * kConfig.consumers * kConfig.cluster());
    tile::fence_mbarrier_init();
  }
  if constexpr (kConfig.cluster() > 1) {
    tile::sync_cluster();
  } else {
    tile::sync_block();
  }
  tile::wait_for_previous_grid();
  tile::allow_next_grid();

  if (warp < 4) {
    if constexpr (kConfig.consumers > 1)
      tile::shrink_registers<tile::spare_registers(kConfig.consumers, kRegisters)>();
    if (warp == 0 && tile::elect_one()) {
      produce<kConfig, Epilogue<kConfig, Program>::kBatchDims>(parameters);
    }
  } else {
    if constexpr (kConfig.consumers > 1) tile::grow_registers<kRegisters>();
    consume<kConfig, Program>(parameters, parameters.operands, warp - 4);
  }
}

}  // namespace treadle::matmul
