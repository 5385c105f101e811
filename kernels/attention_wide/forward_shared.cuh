// The shared memory of the forward kernel for wide heads, through which its roles talk.
#pragma once

#include "attention/values.cuh"
#include "attention_wide/forward_parameters.h"
#include "tile/pipeline.cuh"
#include "tile/tile.cuh"

namespace treadle::attention {

/// A tile and a run of its keys, as the scheduler describes them to the other warps.
struct alignas(16) WideWork {
  /// At least 1, except in the work that follows the last.
  i32 blocks;
  ColumnRange keys;
  /// The keys that every row sees.
  ColumnRange unmasked;
  Visibility visibility;
  i32 batch, first_head, first_token, kv_first;
  /// Tokens from these on are not written.
  i32 output_end, lse_end;
  /// If not 0, this many unfinished rows go to `partials`, and nothing else is written.
  i32 partial_rows;
  float* partials;
  /// Elements to row 0 of the tile's first head.
  i64 q_start, q_tail_start, k_start, v_start, output_start, lse_start;
};
static_assert(sizeof(WideWork) <= kWideWorkBytes);

/// Who waits for a chunk. Each has its own barriers, since it sees only some of a slot's uses.
enum class Reader : int { kScores, kFirstValues, kSecondValues, kWideners };

template <WideConfig kConfig>
struct WideShared {
  using Element = typename ScalarType<kConfig.score.element>::Type;
  template <int kColumns>
  using Tile = tile::SharedTile<Element, kWideRows, kColumns>;
  using Panel = Tile<tile::kPanelColumns>;
  using SlotRing = tile::Ring<kConfig.slots>;
  using WeightRing = tile::Ring<kWideWeightStages>;
  using WeightPanel = tile::RingPosition<kConfig.weight_panels()>;
  using WorkRing = tile::Ring<kWideWorkStages>;
  static constexpr WideSharedLayout kAt = shared_layout(kConfig);
  static constexpr int kLoaderWarps = kConfig.loader == Loader::kRows ? 3 : 1;
  static constexpr int kValueWarps = 4 * kConfig.value_chunks();
  /// The arrivals that tell of a chunk's copies, and those that make it ready to multiply.
  static constexpr int kCopiers = kConfig.loader == Loader::kRows ? 32 * kLoaderWarps : 1;
  static constexpr int kFillers = kConfig.widens() ? kValueWarps : kCopiers;
  static constexpr bool kHasRestingQueries = kConfig.resting_panels() > 0 || kConfig.has_tail();

  static __forceinline__ u32 address(int offset) {
    return tile::shared_address(tile::shared_memory()) + offset;
  }

  static __forceinline__ Panel slot(int stage) {
    return Panel{address(kAt.slots)}[stage * kConfig.slot_panels()];
  }
  /// The panels that are not held in registers, and then the tail.
  static __forceinline__ Panel resting_queries() { return {address(kAt.queries)}; }
  /// Also a block's tail, until its scores are done.
  static __forceinline__ Panel weights(int stage) { return Panel{address(kAt.weights)}[stage]; }
  /// What a thread's two rows of O are to be multiplied by. `warp` counts within its warpgroup.
  static __forceinline__ tile::Floats<2>& factors(int stage, int warp) {
    const int pair = stage * (kWideRows / 2) + warp * 8 + tile::fragment_row(0);
    return tile::shared_object<tile::Floats<2>>(address(kAt.factors) + 8 * pair);
  }
  /// Sparse attention's, for the block whose last chunk is in this slot.
  static __forceinline__ u32 indices(int stage) {
    return address(kAt.indices) + stage * kWideRows * 4;
  }
  static __forceinline__ WideWork& work(int stage) {
    return tile::shared_object<WideWork>(address(kAt.work) + stage * kWideWorkBytes);
  }

  static __forceinline__ SlotRing slot_ring() { return {address(kAt.slot_ring)}; }
  static __forceinline__ u32 slot_full(Reader reader, int stage) {
    if (reader == Reader::kScores) return slot_ring().full({stage});
    return address(kAt.slot_barriers) + 8 * (3 * stage + static_cast<int>(reader) - 1);
  }
  static __forceinline__ tile::Ring<1> query_ring() { return {address(kAt.query_ring)}; }
  static __forceinline__ WeightRing weight_ring() { return {address(kAt.weight_ring)}; }
  /// Lets a value warpgroup multiply a stage of weights.
  static __forceinline__ u32 turn(int group, int stage) {
    return address(kAt.turns) + 16 * stage + 8 * group;
  }
  static __forceinline__ WorkRing work_ring() { return {address(kAt.work_ring)}; }
  static __forceinline__ u32 claim() { return address(kAt.claim); }
  static __forceinline__ u32 claim_wanted() { return address(kAt.claim_barriers); }
  static __forceinline__ u32 claim_arrived() { return address(kAt.claim_barriers) + 8; }

  static __forceinline__ bool claims(const WideParameters& parameters) {
    return kConfig.walk == Walk::kTable ||
           (kConfig.walk == Walk::kInTurn && parameters.order.table.claimed_tiles != nullptr);
  }
  static __forceinline__ int cluster(const WideParameters& parameters) {
    return kConfig.loader == Loader::kRows ? 1 : parameters.cluster;
  }
  static __forceinline__ int cluster_rank(const WideParameters& parameters) {
    return tile::block_index() & (cluster(parameters) - 1);
  }

  /// One arrival for the warp.
  static __forceinline__ void arrive(u32 barrier) {
    if (tile::lane_index() == 0) tile::mbarrier_arrive(barrier);
  }
  static __forceinline__ void arrive_in_cluster(const WideParameters& parameters, u32 barrier) {
    if constexpr (kConfig.loader == Loader::kRows) {
      arrive(barrier);
    } else if (const int lane = tile::lane_index(); lane < parameters.cluster) {
      tile::mbarrier_arrive_at(barrier, lane);
    }
  }

  /// One warp calls it.
  static __forceinline__ void initialise(const WideParameters& parameters) {
    if (!tile::elect_one()) return;
    slot_ring().initialise(4 * cluster(parameters), kFillers);
    for (int stage = 0; stage < kConfig.slots; ++stage) {
      if constexpr (!kConfig.latent) {
        tile::mbarrier_init(slot_full(Reader::kFirstValues, stage), kFillers);
        tile::mbarrier_init(slot_full(Reader::kSecondValues, stage), kFillers);
      }
      if (kConfig.widens()) tile::mbarrier_init(slot_full(Reader::kWideners, stage), kCopiers);
    }
    query_ring().initialise(4);
    weight_ring().initialise(kValueWarps, 4);
    WeightRing{address(kAt.turns)}.initialise(4, 4);
    work_ring().initialise(kLoaderWarps + 4 + kValueWarps);
    tile::mbarrier_init(claim_wanted(), cluster(parameters));
    tile::mbarrier_init(claim_arrived(), 1);
    tile::fence_mbarrier_init();
  }
};

/// A reader's place among the slots.
template <WideConfig kConfig>
class SlotCursor {
 public:
  [[nodiscard]] __forceinline__ int stage() const { return stage_; }

  template <int kCount = 1>
  __forceinline__ void advance() {
    stage_ += kCount % kConfig.slots;
    if (stage_ >= kConfig.slots) stage_ -= kConfig.slots;
  }

  __forceinline__ void wait(Reader reader) {
    tile::mbarrier_wait(WideShared<kConfig>::slot_full(reader, stage_), parities_ >> stage_ & 1);
    parities_ ^= 1U << stage_;
  }

 private:
  int stage_ = 0;
  u32 parities_ = 0;
};

/// What cp.async wrote is not of the proxy that wgmma reads by.
template <WideConfig kConfig>
__forceinline__ void acquire_rows() {
  // What was widened has been fenced.
  constexpr bool kAllWidened = kConfig.widens() && kConfig.selection.narrow_columns == 0;
  if constexpr (kConfig.loader == Loader::kRows && !kAllWidened) tile::fence_async_shared();
}

}  // namespace treadle::attention
