// Brings the lengths and the page table into L2 together, where reading them would take two trips
// to memory. Keys are not guessed at: they would hold up the reads that are needed.
#pragma once

#include "attention/decode_parameters.h"
#include "tile/ptx/copy.cuh"
#include "tile/tile.cuh"

namespace treadle::attention {

__forceinline__ void prefetch_entry(const IndexArray& array, i64 at) {
  tile::prefetch(static_cast<const char*>(array.data) + at * (array.wide ? 8 : 4));
}

/// A thread has a sector of each array.
template <DecodeConfig kConfig>
__forceinline__ void prefetch_lengths(const BatchLayout& layout) {
  const i32 own = 8 * tile::thread_index();
  if (own >= layout.batch) return;
  const auto prefetch = [own](const IndexArray& array) {
    prefetch_entry(array, own * array.stride);
  };
  if (kConfig.search.kv_lengths) prefetch(layout.kv_lengths);
  if (kConfig.search.q_lengths) prefetch(layout.q_lengths);
  if constexpr (kConfig.search.ragged) {
    if (layout.q.ragged()) prefetch(layout.q.offsets);
    if (layout.output.ragged()) prefetch(layout.output.offsets);
  }
}

/// The workers take the sequences in turn, and go on through K's page table.
template <DecodeConfig kConfig>
__forceinline__ void prefetch_pages(const DecodeParameters& parameters) {
  const CacheRows& rows = parameters.k;
  if (!kConfig.paged || !rows.paged()) return;
  const i32 batch = parameters.shares.batch.remainder(tile::block_index());
  const i32 turn = parameters.shares.batch.divide(tile::block_index());
  const i32 page = 8 * (32 * turn + tile::thread_index());
  if (tile::thread_index() < 32 && page <= rows.page_size.divide(parameters.layout.kv_extent)) {
    prefetch_entry(rows.table, batch * rows.table_batch_stride + page * rows.table.stride);
  }
}

}  // namespace treadle::attention
