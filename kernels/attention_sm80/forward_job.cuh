// What a block of the sm80 forward kernel is working on, and its shared memory.
#pragma once

#include "attention/values.cuh"
#include "attention_sm80/copies.cuh"
#include "attention_sm80/forward_parameters.h"

namespace treadle::attention {

/// A tile of rows and a run of keys. It stays in shared memory, which spares the loop registers.
struct alignas(16) Job {
  /// The tile's head: at key 0, or with pages at row 0.
  const void *k, *v;
  Sequence sequence;
  Visibility visibility;
  /// `first_row` counts through the unit's rows.
  i32 first_head, first_row;
  ColumnRange keys;
  bool finished;
  DetailStart detail;
  /// Where the rows go unfinished, if other jobs have the rest of their keys.
  float* partial_rows;
};
static_assert(sizeof(Job) <= kJobBytes);

/// All but its keys.
template <WarpForwardConfig kConfig>
__forceinline__ Job job_of(const WarpForwardParameters& parameters, const Sequence& sequence,
                           i32 first_head, i32 first_row) {
  const auto head = [&](const void* data, i64 start, const tile::Divisor& sharing,
                        const CacheRows& rows) {
    return static_cast<const typename ScalarType<kConfig.score.cache>::Type*>(data) + start +
           sharing.divide(first_head) * rows.head_stride +
           (kConfig.paged ? 0 : sequence.kv_first * rows.row_stride);
  };
  return {.k = head(parameters.k_data, sequence.k_start, parameters.heads_per_k, parameters.k),
          .v = head(parameters.v_data, sequence.v_start, parameters.heads_per_v, parameters.v),
          .sequence = sequence,
          .visibility = Visibility::of(parameters.band, sequence.q_length, sequence.kv_length),
          .first_head = first_head,
          .first_row = first_row};
}

template <WarpForwardConfig kConfig>
struct WarpForwardShared {
  using Element = typename ScalarType<kConfig.score.element>::Type;
  template <int kSize>
  using Queries = RowTile<Element, kConfig.rows(), kSize>;
  template <int kSize>
  using Stage = RowTile<Element, kConfig.key_block, kSize>;

  static __forceinline__ u32 address(int offset) {
    return tile::shared_address(tile::shared_memory()) + offset;
  }
  static __forceinline__ Queries<kConfig.qk_size> q() { return {address(0)}; }
  static __forceinline__ Queries<kConfig.v_size> qv() { return {address(kConfig.q_bytes())}; }
  static __forceinline__ Stage<kConfig.qk_size> k(int stage) {
    return {address(kConfig.query_bytes() + stage * kConfig.stage_bytes())};
  }
  static __forceinline__ Stage<kConfig.v_size> v(int stage) {
    return {k(stage).address + kConfig.k_bytes()};
  }
  static __forceinline__ Stage<kConfig.part_size()> v_part(int stage, int part) {
    return Stage<kConfig.part_size()>{v(stage).address}[part];
  }
  static __forceinline__ Job& job() {
    return *reinterpret_cast<Job*>(tile::shared_memory() + kConfig.shared_bytes() - kJobBytes);
  }
};

}  // namespace treadle::attention
