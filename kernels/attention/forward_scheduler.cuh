// The warp that picks a block's tiles, describes them to the other warps and loads their Q.
#pragma once

#include "attention/forward_shared.cuh"
#include "tile/row_window.cuh"

namespace treadle::attention {

struct NextTile {
  Sequence sequence;
  TilePlace place;
  bool finished;
};

/// Where all lengths are equal, a fixed assignment balances, and needs no counter to reset.
class FixedTiles {
 public:
  __forceinline__ NextTile next(const ForwardParameters& parameters, int cluster, u32 /*claim*/) {
    const TileGrid& grid = parameters.grid;
    const u32 index = snake_index(round_++, tile::block_index() >> (cluster - 1),
                                  tile::block_count() >> (cluster - 1));
    if (index >= grid.units * grid.q_tiles) return {.finished = true};
    const TilePlace place = place_tile(grid, index, true);
    const i32 batch = static_cast<i32>(static_cast<u32>(place.unit) / parameters.shape.units);
    return {.sequence = {.q_start = batch * parameters.q.batch_stride,
                         .k_start = batch * parameters.k.batch_stride,
                         .v_start = batch * parameters.v.batch_stride,
                         .output_start = batch * parameters.output.batch_stride,
                         .lse_start = batch * parameters.lse.batch_stride,
                         .batch = batch,
                         .q_length = parameters.q_length,
                         .kv_length = parameters.kv_length,
                         .output_rows = parameters.q_length,
                         .lse_rows = parameters.lse_data != nullptr ? parameters.q_length : 0},
            .place = {place.unit - batch * parameters.shape.units, place.q_tile}};
  }

 private:
  u32 round_ = 0;
};

/// Otherwise a block claims the table's next tile when the K loader nears the end of its last.
class ClaimedTiles {
 public:
  __forceinline__ NextTile next(const ForwardParameters& parameters, int /*cluster*/, u32 claim) {
    const SequenceTable& table = parameters.table;
    const int lane = tile::lane_index();
    u32 index = tile::block_index();
    if (round_ == 0) {
      tile::wait_for_previous_grid();
    } else {
      tile::mbarrier_wait(claim, (round_ - 1) % 2);
      if (lane == 0) index = tile::block_count() + tile::atomic_add(table.claimed_tiles, 1);
      index = tile::shuffle(index, 0);
    }
    ++round_;

    // Claims only grow, so the search goes on from the last entry, 32 at a time.
    for (int passed = 32; passed == 32; entry_ += passed) {
      const int i = entry_ + lane;
      passed =
          tile::count_set_bits(tile::ballot(i < table.count && table.entries[i].tile_end <= index));
    }
    if (entry_ == table.count) return {.finished = true};
    const TableEntry& entry = table.entries[entry_];
    const u32 tiles = entry.grid.units * entry.grid.q_tiles;
    // Only nonsense offsets, whose tiles overflow the count, can put the index outside the entry.
    const u32 within = index - (entry.tile_end - tiles);
    if (within >= tiles) return {.finished = true};
    return {.sequence = entry.sequence, .place = place_tile(entry.grid, within, false)};
  }

 private:
  u32 round_ = 0;
  int entry_ = 0;
};

/// Fills in all but the shares.
template <int kKeyBlock>
__forceinline__ void describe_work(const ForwardParameters& parameters, const NextTile& next,
                                   Work& work) {
  const Sequence& sequence = next.sequence;
  const Visibility visibility = Visibility::of(parameters.band, sequence);
  const i32 head = next.place.unit << parameters.pack_shift;
  const i32 first_token = next.place.q_tile * parameters.shape.tokens;
  i32 begin = 0;
  i32 end = 0;
  if (first_token < sequence.q_length) {
    const i32 end_token = tile::lesser(first_token + parameters.shape.tokens, sequence.q_length);
    // An even start lets the bias be read in pairs.
    begin =
        visibility.begin(parameters.band, first_token) & (parameters.score.bias.paired ? ~1 : ~0);
    end = visibility.end(parameters.band, end_token - 1);
  }
  work.key_begin = begin;
  work.last_key = begin + tile::greater(end - begin - 1, 0) / kKeyBlock * kKeyBlock;
  work.key_end = end;
  work.finished = next.finished;
  work.visibility = visibility;
  work.batch = sequence.batch;
  work.first_head = head;
  work.output_rows = sequence.output_rows;
  work.lse_rows = sequence.lse_rows;
  work.k_start = sequence.k_start + head / parameters.heads_per_k * parameters.k.head_stride;
  work.v_start = sequence.v_start + head / parameters.heads_per_v * parameters.v.head_stride;
  work.output_start = sequence.output_start + head * parameters.output.head_stride;
  work.lse_start = sequence.lse_start + head * parameters.lse.head_stride;
}

__forceinline__ Share describe_share(const ForwardParameters& parameters, const Work& work,
                                     int top) {
  const Visibility& visibility = work.visibility;
  const int bottom = tile::lesser(top + (64 >> parameters.pack_shift), visibility.q_length) - 1;
  if (top > bottom) return {.first_token = top, .unmasked_end = -1};
  return {.first_token = top,
          .last_width = visibility.end(parameters.band, bottom) - work.last_key,
          .unmasked_begin = visibility.begin(parameters.band, bottom),
          .unmasked_end = visibility.end(parameters.band, top)};
}

template <ForwardConfig kConfig, class Tiles>
__forceinline__ void schedule_tiles(const ForwardParameters& parameters, Tiles tiles) {
  using Shared = ForwardShared<kConfig>;
  typename Shared::WorkRing::Position work_at;
  typename Shared::QRing::Position q_at;
  for (;; work_at.advance(), q_at.advance()) {
    Shared::work_ring().wait_empty(work_at);
    const NextTile next =
        tiles.next(parameters, Shared::cluster(parameters), Shared::claim_barrier());
    Work& work = Shared::work(work_at.stage);
    if (tile::elect_one()) {
      describe_work<kConfig.key_block>(parameters, next, work);
#pragma unroll
      for (int consumer = 0; consumer < kConfig.consumers; ++consumer) {
        const int top = next.place.q_tile * parameters.shape.tokens +
                        Shared::token_offset(parameters, consumer);
        work.shares[consumer] = describe_share(parameters, work, top);
      }
      tile::mbarrier_arrive(Shared::work_ring().full(work_at));
    }
    tile::sync_warp();
    if (next.finished) return;

    const i64 q_start = next.sequence.q_start + work.first_head * parameters.q.head_stride;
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
      Shared::q_ring(consumer).wait_empty(q_at);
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
