// Reads a batch's lengths and offsets, and writes the table from which the main kernel takes its
// tiles. One block: a bucket sort by the cost of a tile, then a running count of tiles.
// A few sequences are sorted by one warp.
#pragma once

#include "attention/backward_parameters.h"
#include "attention/forward_parameters.h"
#include "attention/tile_order.h"
#include "tile/warp.cuh"

namespace treadle::attention {

/// Eight buckets to an octave of visible keys, the most first.
__forceinline__ int cost_bucket(const Band& band, const TileExtent& extent) {
  const u32 window = static_cast<u32>(band.left) + band.right;
  const u32 keys = tile::lesser<u32>(extent.rows > 0 ? extent.columns : 0, window) + 8;
  const int zeros = tile::count_leading_zeros(keys);
  return 8 * zeros + 7 - static_cast<int>((keys >> (28 - zeros)) % 8);
}

/// For up to 32 sequences, whose entries the first warp's lanes have.
template <class Description>
__forceinline__ void write_short_table(const TileOrder<Description>& order,
                                       TableEntry<Description> entry) {
  const int lane = tile::lane_index();
  const int key = 32 * cost_bucket(order.band, extent_of(entry.sequence)) + lane;
  const int tiles = static_cast<int>(order.shape.units * entry.tiles_per_unit);
  int place = -1;
#pragma unroll 4
  for (int other = 0; other < order.table.count; ++other) {
    const bool counts = tile::shuffle(key, other) <= key;
    const auto its_tiles = static_cast<u32>(tile::shuffle(tiles, other));
    place += counts;
    entry.tile_end += counts ? its_tiles : 0;
  }
  if (lane < order.table.count) order.table.entries[place] = entry;
}

/// A description's loads wait for each other. So warps that have none to make each bring the start
/// of one array into L1, and leave what they read where nothing looks.
template <class... Arrays>
__forceinline__ void read_ahead(int batch, const Arrays&... arrays) {
  IndexArray own = {};
  int warp = 0;
  ((own = ++warp == tile::warp_index() ? arrays : own), ...);
  if (own.data == nullptr || tile::lane_index() >= batch) return;
  reinterpret_cast<int*>(tile::shared_memory())[tile::thread_index()] =
      static_cast<int>(own.at(tile::lane_index()));
}

template <class... Arrays>
__forceinline__ void read_ahead(const BatchLayout& layout, const Arrays&... others) {
  read_ahead(layout.batch, layout.q.offsets, layout.k.offsets, layout.v.offsets,
             layout.output.offsets, layout.lse.offsets, layout.q_lengths, layout.kv_lengths,
             layout.kv_starts, others...);
}

/// `describe(i)` gives sequence i.
template <class Description, class Describe, class ReadAhead>
__forceinline__ void write_sequence_table(const TileOrder<Description>& order, Describe describe,
                                          ReadAhead read_ahead) {
  tile::allow_next_grid();
  const SequenceTable<Description>& table = order.table;
  const int thread = tile::thread_index();
  int* const buckets = reinterpret_cast<int*>(tile::shared_memory());
  u32* const warp_sums = reinterpret_cast<u32*>(buckets + kTableThreads);

  const bool is_short = table.count <= 32;
  if (is_short && thread >= 32) return read_ahead();

  if (thread < kTableCounters) table.claimed_tiles[thread] = 0;
  if (!is_short) {
    buckets[thread] = 0;
    tile::sync_block();
  }
  // The first sweep counts each bucket, and the second fills it. They share their code, since
  // fetching that takes longer than running it.
  TableEntry<Description> entry = {};
#pragma unroll 1
  for (int sweep = 0; sweep < 2; ++sweep) {
#pragma unroll 1
    for (int i = thread; i < table.count; i += kTableThreads) {
      if (sweep == 0 || table.count > kTableThreads) {
        entry.sequence = describe(i);
        entry.divide(order.shape);
      }
      if (is_short) break;
      const int bucket = cost_bucket(order.band, extent_of(entry.sequence));
      const int place = tile::atomic_add(&buckets[bucket], 1);
      if (sweep == 1) table.entries[place] = entry;
    }
    if (is_short) return write_short_table(order, entry);
    tile::sync_block();
    if (sweep == 1) break;
    const u32 size = buckets[thread];
    buckets[thread] =
        static_cast<int>(tile::block_running_sum<kTableThreads>(size, warp_sums).own - size);
    tile::sync_block();
  }

  u32 tiles_before = 0;
#pragma unroll 1
  for (int i = thread; i - thread < table.count; i += kTableThreads) {
    const bool real = i < table.count;
    const u32 tiles = real ? order.shape.units * table.entries[i].tiles_per_unit : 0;
    const tile::Scanned counted = tile::block_running_sum<kTableThreads>(tiles, warp_sums);
    if (real) table.entries[i].tile_end = tiles_before + counted.own;
    tiles_before += counted.total;
  }
}

__forceinline__ void write_forward_table(const ForwardTableParameters& parameters) {
  write_sequence_table(
      parameters.order,
      [&](int index) {
        const Sequence sequence = describe_sequence(parameters.layout, index);
        return sequence.q_length < parameters.least_tokens ? Sequence{} : sequence;
      },
      [&] { read_ahead(parameters.layout); });
}

/// Two blocks: one by queries and one by keys.
__forceinline__ void write_backward_tables(const BackwardTableParameters& parameters) {
  const int by_keys = tile::block_index();
  const BackwardLayout& layout = parameters.layout;
  write_sequence_table(
      parameters.orders[by_keys],
      [&](int index) { return describe_pass(layout, parameters.workspace, index, by_keys == 1); },
      [&] {
        read_ahead(layout.forward, layout.output_gradient.offsets, layout.lse_gradient.offsets,
                   layout.q_gradient.offsets, layout.k_gradient.offsets, layout.v_gradient.offsets);
      });
}

}  // namespace treadle::attention
