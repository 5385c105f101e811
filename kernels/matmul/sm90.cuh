// Matmul on Hopper: one persistent block for each SM.
//
//   one thread   loads the stages of both operands, running on into the next tile   loader.cuh
//                or a convolution's windows in place of one                  window_loader.cuh
//   one thread   hands out the tiles of groups                                      schedule.cuh
//   two warps    copy gathered rows and scales to the stages                        copier.cuh
//   warpgroups   multiply one or two blocks of 64 rows each                         products.cuh
//                join them with the cluster's other parts of the depth              join.cuh
//                and write them                                                     epilogue.cuh
//
// A stage is filled by the TMA of each block that shares an operand, and emptied by every consumer
// warp of those. Registers: 2 x 255, 40 + 2 x 232, or 32 + 3 x 160. Shared memory: config.h.
#pragma once

#include "matmul/copier.cuh"
#include "matmul/epilogue.cuh"
#include "matmul/join.cuh"
#include "matmul/loader.cuh"
#include "matmul/products.cuh"
#include "matmul/schedule.cuh"
#include "matmul/window_loader.cuh"

namespace treadle::matmul {

template <Config kConfig>
using Parts = Joiner<kConfig.join(), kConfig.join_at()>;

/// Calls `fill(depth)` for each stage of a tile, once it is empty.
template <Config kConfig, class Tile, class Position, class Fill>
__forceinline__ void for_each_stage(const Tile& own, Position& at, Fill fill) {
  i32 depth = own.depth_begin;
#pragma unroll 1
  do {
    Stages<kConfig>::ring().wait_empty(at);
    fill(depth);
    at.advance();
  } while ((depth += kDepth) < own.depth_end);
}

template <Config kConfig, int kBatchDims>
__forceinline__ void load(const Parameters& p) {
  using Shared = Stages<kConfig>;
  typename Shared::Position at;
  for_each_tile<kConfig, kBatchDims, false>(p, [&](const Tile<kBatchDims>& own) {
    const SideLoader<kConfig, true> left(p, own);
    const SideLoader<kConfig, false> right(p, own);
    const int bytes = left.bytes() + right.bytes();
    for_each_stage<kConfig>(own, at, [&](i32 depth) {
      const u32 full = Shared::ring().full(at);
      tile::mbarrier_arrive_expecting(full, bytes);
      left.load(Shared::left(at), depth, own.depth_end, full);
      right.load(Shared::right(at), depth, own.depth_end, full);
    });
  });
  if constexpr (kConfig.cluster() > 1) Shared::ring().drain(at);
}

template <Config kConfig, int kBatchDims>
__forceinline__ void load_windows(const Parameters& p) {
  using Shared = Stages<kConfig>;
  typename Shared::Position at;
  for_each_tile<kConfig, kBatchDims, false>(p, [&](const Tile<kBatchDims>& own) {
    WindowLoader<kConfig, kBatchDims> loader(p, own);
    for_each_stage<kConfig>(own, at, [&](i32 depth) {
      const u32 full = Shared::ring().full(at);
      tile::mbarrier_arrive_expecting(full, kConfig.stage_bytes());
      loader.load(Shared::left(at), Shared::right(at), depth, full);
    });
  });
  if constexpr (kConfig.cluster() > 1) Shared::ring().drain(at);
}

template <Config kConfig, int kBatchDims>
__forceinline__ void copy(const Parameters& p) {
  using Shared = Stages<kConfig>;
  typename Shared::Position at;
  for_each_tile<kConfig, kBatchDims>(p, [&](const Tile<kBatchDims>& own) {
    SideCopier<kConfig.left(), kConfig.cuts_chunks> left(p.left, own, own.row, own.row_end);
    SideCopier<kConfig.right(), kConfig.cuts_chunks> right(p.right, own, own.column,
                                                           own.column_end);
    for_each_stage<kConfig>(own, at, [&](i32 depth) {
      left.copy_rows(Shared::left(at), depth, own.depth_end);
      right.copy_rows(Shared::right(at), depth, own.depth_end);
      left.copy_scales(Shared::left_scales(at), depth);
      right.copy_scales(Shared::right_scales(at), depth);
      tile::mbarrier_arrive_after_copies(Shared::ring().full(at));
    });
  });
  tile::copy_commit();
  tile::copy_wait<0>();
}

template <Config kConfig, class Program>
__forceinline__ void consume(const Parameters& p, const pointwise::Operand* operands, int warp) {
  using Shared = Stages<kConfig>;
  using Writer = Epilogue<kConfig, Program>;
  Writer epilogue(p, operands, warp);
  const int group = warp / 4;
  const int first_row = kConfig.takes_turns ? 0 : 64 * group;
  const tile::Turns<2> turns = {group};
  if constexpr (kConfig.takes_turns) turns.open();
  bool has_turn = group == 0;
  typename Shared::Position at;
  for_each_tile<kConfig, Writer::kBatchDims>(p, [&](const auto& own) {
    if constexpr (kConfig.takes_turns) {
      has_turn = !has_turn;
      if (has_turn) return at.advance(own.stages());
    } else if constexpr (kConfig.grouping == Grouping::kRows) {
      // A group's last tile is half empty on average. The other consumers go faster without this.
      if (own.row + first_row >= own.row_end) return Shared::pass_over(at, own.stages());
    }
    epilogue.prefetch(own);
    if constexpr (kConfig.takes_turns) turns.wait();
    Sums<kConfig> sums;
    const u32 own_rows = first_row * tile::kPanelRowBytes;
    if constexpr (kConfig.is_float8()) {
      sum_float8<kConfig>(sums, own_rows, own.stages(), at);
    } else {
      sum_in_place<kConfig>(sums, own_rows, own.stages(), at, [&] {
        if constexpr (kConfig.takes_turns) turns.pass();
      });
    }
    if constexpr (kConfig.is_joined) {
      if (!Parts<kConfig>::join(p.parts, warp, &sums[0][0])) return;
    }
    epilogue.write(own, sums);
  });
  if (kConfig.takes_turns && has_turn) turns.wait();
  epilogue.finish();
}

template <Config kConfig, class Program, int kOperands, class Base>
__forceinline__ void multiply_tiles(const Launch<kOperands, Base>& parameters) {
  constexpr int kRegisters = kConfig.consumers == 3 ? 160 : 232;
  constexpr int kBatchDims = Epilogue<kConfig, Program>::kBatchDims;
  constexpr bool kIsGrouped = kConfig.grouping != Grouping::kNone;
  const int warp = tile::warp_index();
  if (warp == 0 && tile::elect_one()) {
#pragma unroll
    for (int i = 0; i < (kConfig.is_plain() ? 2 : 1); ++i) {
      if constexpr (!kConfig.left_is_gathered) tile::prefetch_tensor_map(parameters.left.maps[i]);
      if constexpr (!kConfig.right_is_gathered) tile::prefetch_tensor_map(parameters.right.maps[i]);
    }
#pragma unroll
    for (int i = 0; i < (kConfig.scatters ? 0 : kConfig.staged); ++i) {
      tile::prefetch_tensor_map(parameters.output_maps[i]);
    }
    Stages<kConfig>::initialise();
    if constexpr (kIsGrouped) Tickets<kConfig>::initialise();
    if constexpr (kConfig.is_joined) Parts<kConfig>::initialise();
    tile::fence_mbarrier_init();
  }
  if constexpr (kConfig.cluster() > 1) {
    tile::meet_cluster();
  } else {
    tile::sync_block();
  }
  tile::wait_for_previous_grid();
  tile::allow_next_grid();

  // In this order ptxas puts the loader's code first, where it is fetched with the kernel's start.
  if (warp >= 4) {
    if constexpr (kConfig.consumers > 1) tile::grow_registers<kRegisters>();
    consume<kConfig, Program>(parameters, parameters.operands, warp - 4);
  } else {
    if constexpr (kConfig.consumers > 1)
      tile::shrink_registers<tile::spare_registers(kConfig.consumers, kRegisters)>();
    if (warp == 0) {
      if constexpr (kConfig.windows == Windows::kNone) {
        if (tile::elect_one()) load<kConfig, kBatchDims>(parameters);
      } else {
        if (tile::elect_one()) load_windows<kConfig, kBatchDims>(parameters);
      }
    } else if (warp == 1) {
      if constexpr (kIsGrouped) {
        if (cluster_rank<kConfig>() == 0 && tile::elect_one())
          Tickets<kConfig>().hand_out(parameters);
      }
    } else if constexpr (kConfig.has_copiers()) {
      copy<kConfig, kBatchDims>(parameters);
    }
    if constexpr (kConfig.is_joined) Parts<kConfig>::stand_by();
  }
}

}  // namespace treadle::matmul
