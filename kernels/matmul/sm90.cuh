// Matmul on Hopper: one persistent block for each SM.
//
//   one thread   loads the stages of both operands, running on into the next tile   loader.cuh
//   warpgroups   multiply one or two blocks of 64 rows each                         products.cuh
//                and write them                                                     epilogue.cuh
//
// A stage is filled by the TMA of both blocks of a cluster, and emptied by each consumer warp of
// both. Registers: 2 x 255, 40 + 2 x 232, or 32 + 3 x 160. Shared memory: config.h.
#pragma once

#include "matmul/epilogue.cuh"
#include "matmul/loader.cuh"
#include "matmul/products.cuh"

namespace treadle::matmul {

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

template <Config kConfig, class Program>
__forceinline__ void consume(const Parameters& p, const pointwise::Operand* operands, int warp) {
  using Shared = Stages<kConfig>;
  using Writer = Epilogue<kConfig, Program>;
  Writer epilogue(p, operands, warp);
  const u32 own_rows = warp / 4 * tile::tile_bytes(64, kDepth);
  typename Shared::Position at;
  for_each_tile<kConfig, Writer::kBatchDims>(p, [&](const auto& own) {
    typename Writer::Sums sums;
    const int stages = tile::ceil_div<u32>(own.depth_end - own.depth_begin, kDepth);
    if constexpr (kConfig.is_float8()) {
      sum_float8<kConfig>(sums, own_rows, stages, at);
    } else {
      sum_halves<kConfig>(sums, own_rows, stages, at);
    }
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
