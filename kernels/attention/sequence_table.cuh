// Reads a batch's lengths and offsets, and writes the table from which the main kernel takes its
// tiles. One block: a bucket sort by the cost of a tile, then a running count of tiles.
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

/// `describe(i)` gives sequence i.
template <class Description, class Describe>
__forceinline__ void write_sequence_table(const TileOrder<Description>& order, Describe describe) {
  tile::allow_next_grid();
  const SequenceTable<Description>& table = order.table;
  const int thread = tile::thread_index();
  int* const buckets = reinterpret_cast<int*>(tile::shared_memory());
  u32* const warp_sums = reinterpret_cast<u32*>(buckets + kTableThreads);

  buckets[thread] = 0;
  if (thread < kTableCounters) table.claimed_tiles[thread] = 0;
  tile::sync_block();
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
      const int bucket = cost_bucket(order.band, extent_of(entry.sequence));
      const int place = tile::atomic_add(&buckets[bucket], 1);
      if (sweep == 1) table.entries[place] = entry;
    }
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
  write_sequence_table(parameters.order, [&](int index) {
    const Sequence sequence = describe_sequence(parameters.layout, index);
    return sequence.q_length < parameters.least_tokens ? Sequence{} : sequence;
  });
}

/// Two blocks: one by queries and one by keys.
__forceinline__ void write_backward_tables(const BackwardTableParameters& parameters) {
  const int by_keys = tile::block_index();
  write_sequence_table(parameters.orders[by_keys], [&](int index) {
    return describe_pass(parameters.layout, parameters.workspace, index, by_keys == 1);
  });
}

}  // namespace treadle::attention
