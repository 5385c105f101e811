// Attention forward on Hopper for heads above 256: one persistent block for each SM, on tiles of 64
// queries and blocks of 64 keys. O is half the register file, so two warpgroups share its columns.
//
//   warp 0            picks the work, loads the queries that rest in memory   forward_scheduler.cuh
//   warp 1 (to 3)     fills the slots with held queries, K and V              forward_loader.cuh
//   warpgroup 1       Q K^T and the softmax, with most of Q in registers      forward_scores.cuh
//   warpgroups 2, 3   P V, for half of O's columns each                       forward_values.cuh
//                     and the widening of FP8                                 forward_widener.cuh
//
// The tensor cores run Q K^T of one block and then P V of the block before, under which the softmax
// is taken. Turns keep that order, since products that are issued together share the cores.
//
//   ring      filled by   emptied by
//   work      scheduler   every other warp
//   queries   scheduler   the scores' warps, after a tile's last product
//   slots     loader      the four warps that read the slot last, in each block of the cluster
//   weights   scores      the value warps
//
// Registers and shared memory: forward_config.h.
#pragma once

#include "attention/decode_prefetch.cuh"
#include "attention_wide/forward_boxes.cuh"
#include "attention_wide/forward_loader.cuh"
#include "attention_wide/forward_rows.cuh"
#include "attention_wide/forward_scheduler.cuh"
#include "attention_wide/forward_scores.cuh"
#include "attention_wide/forward_values.cuh"

namespace treadle::attention {

template <WideConfig kConfig>
__forceinline__ void run_values(const WideParameters& parameters, int warp) {
  constexpr int kFirst = kConfig.value_columns(0);
  constexpr int kSecond = kConfig.value_columns(1);
  if (kFirst == kSecond || warp < 4) {
    WideValues<kConfig, kFirst>(parameters, warp).run();
  } else if constexpr (kSecond > 0) {
    WideValues<kConfig, kSecond>(parameters, warp).run();
  }
}

template <WideConfig kConfig>
__forceinline__ void forward_wide(const WideParameters& parameters) {
  using Shared = WideShared<kConfig>;
  static_assert(kConfig.score_registers() >= 128);
  static_assert(kConfig.delayed <= kConfig.value_chunks());

  if constexpr (kConfig.walk == Walk::kPieces) {
    prefetch_lengths<kConfig.pieces>(parameters.pieces.layout);
    prefetch_pages<kConfig.pieces>(parameters.pieces);
  }
  const int warp = tile::warp_index();
  if (warp == kWideThreads / 32 - 1) Shared::initialise(parameters);
  if (warp == kWideThreads / 32 - 2 && tile::elect_one()) {
    tile::prefetch_tensor_map(parameters.q_map);
    if constexpr (kConfig.loader != Loader::kRows) {
      if constexpr (kConfig.qk_size > 0) tile::prefetch_tensor_map(parameters.k_map);
      tile::prefetch_tensor_map(parameters.v_map);
    }
  }
  if (Shared::cluster(parameters) > 1) {
    tile::sync_cluster();
  } else {
    tile::sync_block();
  }
  if constexpr (kConfig.walk != Walk::kFixed) tile::wait_for_previous_grid();
  // In this order, so that the merge kernel may read the lengths before its own wait.
  if constexpr (kConfig.walk == Walk::kPieces) tile::allow_next_grid();

  if (warp < 4) {
    tile::shrink_registers<kConfig.producer_registers>();
    if (warp == 0) {
      WideScheduler<kConfig>(parameters).run();
    } else if constexpr (kConfig.loader == Loader::kRows) {
      WideLoader<kConfig, RowCopier<kConfig>>(parameters, warp - 1).run();
    } else if (warp == 1) {
      WideLoader<kConfig, BoxCopier<kConfig>>(parameters, 0).run();
    }
  } else if (warp < 8) {
    tile::grow_registers<kConfig.score_registers()>();
    WideScores<kConfig>(parameters, warp - 4).run();
  } else {
    if constexpr (kConfig.value_registers() < 128) {
      tile::shrink_registers<kConfig.value_registers()>();
    } else {
      tile::grow_registers<kConfig.value_registers()>();
    }
    run_values<kConfig>(parameters, warp - 8);
  }
}

}  // namespace treadle::attention
