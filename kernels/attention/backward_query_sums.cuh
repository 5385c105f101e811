// dQ from within the pass by keys, which saves computing the scores and dP a second time.
//
// Both consumers leave each step's dS in shared memory. Each then multiplies all of it by both
// their tiles of K, for one half of the block's dQ, and TMA adds that to fp32 sums in global
// memory. The order of those additions varies from run to run.
//
// The turns order all of this, with no barrier of its own. When consumer 1 has its turn, both
// halves of the previous step's dS are written; when consumer 0 has, only those of the step before
// that. So they lag by one step and by two, two buffers are enough, and a tile ends with two more
// turns.
#pragma once

#include "attention/backward_shared.cuh"
#include "tile/row_window.cuh"

namespace treadle::attention {

template <BackwardConfig kConfig>
class QuerySummer {
  static constexpr bool kByQueries = kConfig.splits_by_queries();
  static constexpr int kRowColumns = tile::round_up(kConfig.qk_size, QuerySums::kPanelColumns);
  static constexpr int kColumns = tile::lesser(kRowColumns, 64);
  using Shared = BackwardShared<kConfig>;
  using Element = typename Shared::Element;
  using Gradients = tile::SharedTile<Element, 64, kConfig.block>;
  using Panel = tile::SharedTile<Element, 64, 64>;
  /// 16 rows of one panel of the sums, in 16-bit units.
  using Staging = tile::SharedTile<Element, 16, 64>;

 public:
  using Sums = tile::Accumulator<kColumns>;

  __forceinline__ explicit QuerySummer(int warp) : consumer_(warp / 4), warp_(warp % 4) {}

  /// Issues the product for the step by which this consumer lags; at a tile's start, on leftovers.
  __forceinline__ void issue(Sums& sums, int held_stage) const {
    static_assert(kConfig.consumers == 2 && kConfig.block == (kByQueries ? 128 : 64));
    tile::wgmma_fence();
#pragma unroll
    for (int source = 0; source < 2; ++source) {
      const Panel gradients = {
          buffer(buffer_ ^ consumer_, source).panel(kByQueries ? consumer_ : 0)};
      const Panel keys = {Shared::held_qk(source, held_stage).panel(kByQueries ? 0 : consumer_)};
      tile::multiply_along_rows(sums, gradients, keys, source > 0);
    }
    tile::wgmma_commit();
  }

  /// Once the product is done, and before the turn is passed.
  __forceinline__ void stage(Sums& sums) const {
    tile::pin(sums);
    // The rows that this warp overwrites are read by the whole warpgroup's product.
    if constexpr (kByQueries) tile::named_barrier_sync(kFirstBarrier + consumer_, 128);
    wait_for_additions();
    const int quad_lane = tile::lane_index() % 4;
    const u32 own = staging(0).chunk(tile::fragment_row(0), quad_lane / 2 * 32) + quad_lane % 2 * 8;
    const u32 panel_bytes = staging(1).address - staging(0).address;
#pragma unroll
    for (int i = 0; i < Sums::kCount; i += 2) {
      const u32 address = Staging::right_of(own, i / 4 % 4 * 8) + i / 16 * panel_bytes +
                          Sums::half(i) * 8 * tile::kPanelRowBytes;
      tile::shared_object<tile::Floats<2>>(address) = {{sums.values[i], sums.values[i + 1]}};
    }
  }

  /// Adds what was staged to the sums, and notes the step now under way: a negative `head` for
  /// none.
  __forceinline__ void send(const BackwardParameters& parameters, const BackwardWork& work,
                            int column, int head) {
    const Step step = consumer_ == 0 ? steps_[1] : steps_[0];
    steps_[1] = steps_[0];
    steps_[0] = {column, head};
    tile::fence_async_shared();
    tile::sync_warp();
    if (step.head < 0 || !tile::elect_one()) return;
    const i64 first_row = work.statistics_start + step.head * parameters.statistics.rows;
    const tile::RowBox box = tile::row_box(
        {2 * kRowColumns, 16}, first_row * 2 * kRowColumns,
        step.column + 16 * warp_ + (kByQueries ? 64 * consumer_ : 0), work.column_end);
#pragma unroll
    for (int panel = 0; panel < kColumns / QuerySums::kPanelColumns; ++panel) {
      const int first = QuerySums::kPanelColumns * panel + (kByQueries ? 0 : 64 * consumer_);
      tile::tma_store_add(parameters.query_sums_map, {first, 0, box.row, box.fine, box.coarse},
                          staging(panel).address);
    }
    tile::tma_store_commit();
  }

  /// Leaves this step's dS for both consumers.
  __forceinline__ void keep(const tile::RegisterTile<Element, kConfig.block>& gradients) const {
    if constexpr (kByQueries) wait_for_additions();
    tile::store(buffer(buffer_, consumer_), 16 * warp_, gradients);
    tile::fence_async_shared();
  }

  __forceinline__ void advance() { buffer_ ^= 1; }

  /// Shared memory must outlive the additions that read it.
  static __forceinline__ void wait_for_additions() {
    tile::tma_store_wait_read<0>();
    tile::sync_warp();
  }

 private:
  /// After those of the turns.
  static constexpr int kFirstBarrier = 4;

  struct Step {
    int column, head;
  };

  static __forceinline__ Gradients buffer(int index, int consumer) {
    return Gradients{Shared::address(Shared::kAt.score_gradients)}[2 * index + consumer];
  }

  /// Blocks of 128 leave no room for staging, but this warp's rows of dS are free until `keep`.
  [[nodiscard]] __forceinline__ Staging staging(int panel) const {
    if constexpr (kByQueries) return Staging{buffer(buffer_, consumer_).panel(panel)}[warp_];
    return Staging{Shared::address(Shared::kAt.query_sums)}[2 * (4 * consumer_ + warp_) + panel];
  }

  int consumer_, warp_;
  int buffer_ = 0;
  /// The previous step, and the one before.
  Step steps_[2] = {{0, -1}, {0, -1}};
};

}  // namespace treadle::attention
