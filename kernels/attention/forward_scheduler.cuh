// The warp that picks a block's tiles, describes them to the other warps and loads their Q.
#pragma once

#include "attention/forward_shared.cuh"
#include "attention/nvfp4.h"
#include "attention/tile_source.cuh"
#include "tile/row_window.cuh"

namespace treadle::attention {

/// Returns how many parts the tile has. A turn beyond those loses its rows.
__forceinline__ int count_parts(const TileOrder<Sequence>& order, NextTile<Sequence>& next) {
  if (next.slot < 0) return 1;
  const int parts = order.cuts.parts_of(visible_keys(order, next));
  if (order.cuts.parts.remainder(next.slot) < parts) return parts;
  next.sequence.q_length = next.sequence.output_rows = next.sequence.lse_rows = 0;
  return 1;
}

template <ForwardConfig kConfig>
__forceinline__ void describe_work(const ForwardParameters& parameters,
                                   const NextTile<Sequence>& next, int parts, Work& work) {
  const Sequence& sequence = next.sequence;
  const Band& band = parameters.order.band;
  const Visibility visibility = Visibility::of(band, sequence.q_length, sequence.kv_length);
  const i32 head = next.unit << parameters.pack_shift;
  const i32 first_token = next.reverse_rank * parameters.order.shape.tokens;
  ColumnRange keys = visible_keys(parameters.order, next);
  // An even start lets the bias be read in pairs.
  if constexpr (kConfig.score.bias != Scalar::kNone) keys.begin &= ~1;
  if constexpr (kConfig.score.rounding.any()) keys.begin &= -kNvfp4Block;
  if constexpr (kConfig.loader == Loader::kPages) {
    keys.begin -= parameters.key_step.remainder(keys.begin);
  }
  if (parts > 1) {
    keys =
        part_of(keys, parameters.order.cuts.parts.remainder(next.slot), parts, kConfig.key_block);
  }
  const i32 last_key = last_block(keys, kConfig.key_block);

  work.key_begin = keys.begin;
  work.last_key = last_key;
  work.key_end = keys.end;
  work.finished = next.finished;
  work.visibility = visibility;
  work.batch = sequence.batch;
  work.first_head = head;
  work.output_rows = sequence.output_rows;
  work.lse_rows = sequence.lse_rows;
  if constexpr (kConfig.device_lengths) work.kv_first = sequence.kv_first;
  work.k_start = sequence.k_start + head / parameters.heads_per_k * parameters.k.head_stride;
  work.v_start = sequence.v_start + head / parameters.heads_per_v * parameters.v.head_stride;
  work.output_start = sequence.output_start + head * parameters.output.head_stride;
  work.lse_start = sequence.lse_start + head * parameters.lse.head_stride;
  if (parts > 1)
    work.make_part(i64{next.slot * parameters.order.shape.tokens - first_token} *
                   (1 << parameters.pack_shift));
#pragma unroll
  for (int consumer = 0; consumer < kConfig.consumers; ++consumer) {
    const int top = first_token + ForwardShared<kConfig>::token_offset(parameters, consumer);
    const int tokens = 64 >> parameters.pack_shift;
    ColumnRange unmasked = visibility.all(band, top, tokens);
    // The consumer's unmasked steps stop only there.
    if (parts > 1) unmasked.begin = tile::greater(unmasked.begin, keys.begin);
    work.shares[consumer] = {.first_token = top,
                             .last_width = visibility.any(band, top, tokens).end - last_key,
                             .unmasked = unmasked};
  }
}

template <ForwardConfig kConfig>
__forceinline__ void schedule_tiles(const ForwardParameters& parameters) {
  using Shared = ForwardShared<kConfig>;
  if constexpr (kConfig.device_lengths && !kConfig.planned()) tile::wait_for_previous_grid();
  if constexpr (kConfig.cuts) tile::allow_next_grid();
  TileSource<kConfig.device_lengths, kConfig.cuts, kConfig.planned(), kConfig.planned()> tiles;
  typename Shared::WorkRing::Position work_at;
  typename Shared::QRing::Position q_at;
  for (;; work_at.advance(), q_at.advance()) {
    Shared::work_ring().sleep_until_empty(work_at);
    NextTile<Sequence> next =
        tiles.next(parameters.order, Shared::cluster(parameters), Shared::claim_barrier());
    const int parts = kConfig.cuts ? count_parts(parameters.order, next) : 1;
    Work& work = Shared::work(work_at.stage);
    if (tile::elect_one()) {
      describe_work<kConfig>(parameters, next, parts, work);
      tile::mbarrier_arrive(kConfig.planned() ? Shared::described(work_at.stage)
                                              : Shared::work_ring().full(work_at));
    }
    tile::sync_warp();
    if (next.finished) return;

    const i64 q_start =
        kConfig.columns(next.sequence.q_start + work.first_head * parameters.q.head_stride);
    const auto q_box = [&](int consumer) {
      return tile::row_box(parameters.q.window, q_start, work.shares[consumer].first_token,
                           next.sequence.q_length);
    };
    // A single stage frees up only a step before it is needed: too late for a trip to DRAM.
    if constexpr (kConfig.q_stages == 1 && !kConfig.q_in_registers) {
      for (int consumer = 0; consumer < kConfig.consumers; ++consumer) {
        if (!tile::elect_one()) continue;
        tile::for_each_panel(q_box(consumer), Shared::q(0, 0), [&](const auto& at, u32 /*to*/) {
          tile::tma_prefetch(parameters.q_map, at);
        });
      }
    }
    for (int consumer = 0; consumer < kConfig.consumers; ++consumer) {
      Shared::q_ring(consumer).sleep_until_empty(q_at);
      if (tile::elect_one()) {
        const u32 full = Shared::q_ring(consumer).full(q_at);
        tile::mbarrier_arrive_expecting(full, Shared::QTile::kBytes);
        tile::for_each_panel(
            q_box(consumer), Shared::q(consumer, q_at.stage),
            [&](const auto& at, u32 to) { tile::tma_load(to, parameters.q_map, at, full); });
      }
      tile::sync_warp();
    }
  }
}

}  // namespace treadle::attention
