// Finds a lane's row of K or V, through the page table if there is one.
#pragma once

#include "attention_wide/forward_shared.cuh"
#include "tile/integers.h"

namespace treadle::attention {

class PageReader {
 public:
  /// Starts the read of the table, and does not wait for it.
  template <bool kValues>
  __forceinline__ void look_up(const WideParameters& parameters, const WideWork& work, int key) {
    const CacheRows& cache = kValues ? parameters.v_cache : parameters.k_cache;
    if (!cache.paged()) return;
    const i64 at = work.batch * cache.table_batch_stride +
                   cache.page_size.divide(row_of(work, key)) * cache.table.stride;
    entries_[kValues] = tile::Integers{cache.table.data, 1, cache.table.wide}.words(at, true);
  }

  /// In elements, for the key that was looked up last.
  template <bool kValues>
  [[nodiscard]] __forceinline__ i64 find(const WideParameters& parameters, const WideWork& work,
                                         int key) const {
    const CacheRows& cache = kValues ? parameters.v_cache : parameters.k_cache;
    const int row = row_of(work, key);
    const tile::Integers::Words& words = entries_[kValues];
    const i64 entry = cache.table.wide ? static_cast<i64>(tile::u64{words.high} << 32 | words.low)
                                       : static_cast<i32>(words.low);
    return (kValues ? work.v_start : work.k_start) +
           (cache.paged() ? cache.paged_offset(entry, row) : row * cache.row_stride);
  }

 private:
  /// Keys past the end stand for the last one, so that the table is read only where it is in use.
  static __forceinline__ int row_of(const WideWork& work, int key) {
    return tile::greater(work.kv_first + tile::lesser(key, work.keys.end - 1), 0);
  }

  tile::Integers::Words entries_[2] = {};
};

}  // namespace treadle::attention
