// The shared memory of the sm90 forward kernel, through which its roles talk.
#pragma once

#include "attention/cell_walk.cuh"
#include "attention/forward_parameters.h"
#include "attention/values.cuh"
#include "tile/pipeline.cuh"
#include "tile/tile.cuh"

namespace treadle::attention {

/// One consumer's part of a tile.
struct alignas(16) Share {
  i32 first_token;
  /// Keys of the last block that any of its rows sees.
  i32 last_width;
  /// The keys that all of its rows see. The end is negative if it has no rows.
  ColumnRange unmasked;
};

/// One tile, as the scheduler describes it to the other warps.
struct alignas(16) Work {
  /// Blocks of keys are visited from `last_key` down to `key_begin`. There is always one. Under a
  /// plan the others come through the ring of cells.
  i32 key_begin, last_key, key_end;
  /// Set in the work that follows the last tile. It has no rows, and lets the pipeline run out.
  i32 finished;
  Visibility visibility;
  i32 batch, first_head, output_rows, lse_rows, kv_first;
  /// Elements to row 0 of the tile's first head.
  i64 k_start, v_start, output_start, lse_start;
  Share shares[3];

  /// A part of a cut tile writes no O or LSE, so their fields are free to say where it writes.
  __forceinline__ void make_part(i64 row) {
    output_rows = 0;
    lse_rows = -1;
    lse_start = row;
  }
  [[nodiscard]] __forceinline__ bool is_part() const { return lse_rows < 0; }
  /// Where the row of token 0 would lie among those of all slots.
  [[nodiscard]] __forceinline__ i64 part_row() const { return lse_start; }
};
static_assert(sizeof(Work) <= kWorkBytes);

template <ForwardConfig kConfig>
struct ForwardShared {
  using Element = typename ScalarType<kConfig.score.element>::Type;
  using Weight = typename ScalarType<kConfig.weight()>::Type;
  using QTile = tile::SharedTile<Element, 64, kConfig.qk_depth()>;
  using KTile = tile::SharedTile<Element, kConfig.key_block, kConfig.qk_depth()>;
  using VTile = tile::SharedTile<Weight, kConfig.key_block, kConfig.columns(kConfig.v_size)>;
  /// One for each consumer warp.
  using OutputTile = tile::SharedTile<Element, 16, tile::round_up(kConfig.v_size, 16)>;
  using QRing = tile::Ring<kConfig.q_stages>;
  using KvRing = tile::Ring<kConfig.kv_stages>;
  using WorkRing = tile::Ring<kWorkStages>;
  template <bool kWholeWarp>
  using Cursor = CellCursor<kConfig.key_block, kConfig.consumers, kWholeWarp>;
  static constexpr ForwardSharedLayout kAt = shared_layout(kConfig);

  static __forceinline__ u32 address(int offset) {
    return tile::shared_address(tile::shared_memory()) + offset;
  }

  static __forceinline__ QTile q(int consumer, int stage) {
    return QTile{address(kAt.q)}[consumer * kConfig.q_stages + stage];
  }
  static __forceinline__ KTile k() { return {address(kAt.k)}; }
  static __forceinline__ VTile v() { return {address(kAt.v)}; }
  static __forceinline__ OutputTile output() { return {address(kAt.output)}; }
  /// Stage `kWorkStages` is blank. It stands for the tile before the first.
  static __forceinline__ Work& work(int stage) {
    return *reinterpret_cast<Work*>(tile::shared_memory() + kAt.work + stage * kWorkBytes);
  }

  static __forceinline__ QRing q_ring(int consumer) {
    return QRing{address(kAt.q_rings)}[consumer];
  }
  static __forceinline__ KvRing k_ring() { return {address(kAt.k_ring)}; }
  static __forceinline__ KvRing v_ring() { return {address(kAt.v_ring)}; }
  static __forceinline__ WorkRing work_ring() { return {address(kAt.work_ring)}; }
  static __forceinline__ u32 claim_barrier() { return address(kAt.claim_barrier); }
  static __forceinline__ CellRing<kConfig.consumers> cell_ring() {
    return {{address(kAt.cell_ring)}};
  }

  /// See forward_plan_reader.cuh. `token` counts from the tile's first.
  static __forceinline__ ColumnRange& first_range(int stage, int token) {
    struct alignas(8) Slot {
      ColumnRange keys;
    };
    auto* const slots = reinterpret_cast<Slot*>(tile::shared_memory() + kAt.first_ranges);
    return slots[stage * 64 * kConfig.consumers + token].keys;
  }
  /// Under a plan, the reader waits for the first in place of the work ring's `full`, and the
  /// consumers for the second.
  static __forceinline__ u32 described(int stage) {
    return address(kAt.plan_barriers + 16 * stage);
  }
  static __forceinline__ u32 plan_read(int stage) { return described(stage) + 8; }

  static __forceinline__ int cluster(const ForwardParameters& parameters) {
    return kConfig.multicast ? parameters.cluster : 1;
  }
  static __forceinline__ int cluster_rank(const ForwardParameters& parameters) {
    return tile::block_index() & (cluster(parameters) - 1);
  }

  /// The first of a consumer's 64 rows, as a count of tokens into the tile. The blocks of a cluster
  /// interleave, so that under a causal mask they have nearly the same work.
  static __forceinline__ int token_offset(const ForwardParameters& parameters, int consumer) {
    return 64 * (consumer * cluster(parameters) + cluster_rank(parameters)) >>
           parameters.pack_shift;
  }

  static __forceinline__ void initialise(const ForwardParameters& parameters) {
    constexpr int kConsumerWarps = 4 * kConfig.consumers;
    for (int consumer = 0; consumer < kConfig.consumers; ++consumer) q_ring(consumer).initialise(4);
    k_ring().initialise(kConsumerWarps * cluster(parameters), kConfig.key_warps());
    v_ring().initialise(kConsumerWarps * cluster(parameters));
    work_ring().initialise(kConsumerWarps + kConfig.key_warps() + 1 + kConfig.transposers());
    if constexpr (kConfig.planned()) {
      cell_ring().initialise(kConsumerWarps + 2);
      for (int stage = 0; stage < kWorkStages; ++stage) {
        tile::mbarrier_init(described(stage), 1);
        tile::mbarrier_init(plan_read(stage), 1);
      }
    }
    tile::mbarrier_init(claim_barrier(), 1);
    tile::fence_mbarrier_init();
    work(kWorkStages) = {};
  }
};

}  // namespace treadle::attention
