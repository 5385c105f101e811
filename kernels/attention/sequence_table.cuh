// Reads a batch's lengths and offsets, and writes the table from which the main kernel takes its
// tiles. One block: a bucket sort by the cost of a tile, then a running count of tiles.
#pragma once

#include "attention/tile_order.h"
#include "tile/ptx/math.cuh"
#include "tile/ptx/thread.cuh"

namespace treadle::attention {

/// The sum of `value` over this thread and those before it. `total` gets the whole block's.
__forceinline__ u32 block_running_sum(u32 value, u32* warp_sums, u32& total) {
  const int lane = tile::thread_index() % 32;
  const int warp = tile::thread_index() / 32;
  for (int step = 1; step < 32; step *= 2) {
    const u32 before = tile::shuffle(value, tile::greater(lane - step, 0));
    if (lane >= step) value += before;
  }
  if (lane == 31) warp_sums[warp] = value;
  tile::sync_block();
  total = 0;
  for (int other = 0; other < kTableThreads / 32; ++other) {
    if (other < warp) value += warp_sums[other];
    total += warp_sums[other];
  }
  tile::sync_block();
  return value;
}

/// Eight buckets to an octave of visible keys, the most first.
__forceinline__ int cost_bucket(const Band& band, const Sequence& sequence) {
  const u32 window = static_cast<u32>(band.left) + band.right;
  const u32 keys = tile::lesser<u32>(sequence.q_length > 0 ? sequence.kv_length : 0, window) + 8;
  const int zeros = tile::count_leading_zeros(keys);
  return 8 * zeros + 7 - static_cast<int>((keys >> (28 - zeros)) % 8);
}

__forceinline__ void write_sequence_table(const TableParameters& parameters) {
  tile::allow_next_grid();
  const SequenceTable& table = parameters.table;
  const int thread = tile::thread_index();
  int* const buckets = reinterpret_cast<int*>(tile::shared_memory());
  u32* const warp_sums = reinterpret_cast<u32*>(buckets + kTableThreads);

  buckets[thread] = 0;
  if (thread == 0) *table.claimed_tiles = 0;
  tile::sync_block();
  for (int i = thread; i < table.count; i += kTableThreads) {
    const Sequence sequence = describe_sequence(parameters.layout, i);
    tile::atomic_add(&buckets[cost_bucket(parameters.band, sequence)], 1);
  }
  tile::sync_block();

  u32 total = 0;
  const u32 size = buckets[thread];
  buckets[thread] = static_cast<int>(block_running_sum(size, warp_sums, total) - size);
  tile::sync_block();
  for (int i = thread; i < table.count; i += kTableThreads) {
    const Sequence sequence = describe_sequence(parameters.layout, i);
    const int slot = tile::atomic_add(&buckets[cost_bucket(parameters.band, sequence)], 1);
    table.entries[slot].sequence = sequence;
    table.entries[slot].grid = tile_grid(parameters.shape, sequence, 1);
  }
  tile::sync_block();

  u32 tiles_before = 0;
  for (int i = thread; i - thread < table.count; i += kTableThreads) {
    const bool real = i < table.count;
    const u32 tiles = real ? table.entries[i].grid.units * table.entries[i].grid.q_tiles : 0;
    const u32 end = tiles_before + block_running_sum(tiles, warp_sums, total);
    if (real) table.entries[i].tile_end = end;
    tiles_before += total;
  }
}

}  // namespace treadle::attention
