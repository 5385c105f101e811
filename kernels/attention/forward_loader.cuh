// The warps that stream K and V. One lane sends whole blocks, and each lane a box of a page. Rows
// and FP8 are gathered, unless the block is in the dense copy.
//
// A consumer's step uses the keys of one block and the values of the block before, so V's ring
// starts with a blank stage and K's ends with one. Both rings are then always at the same position.
#pragma once

#include "attention/cache_copy.cuh"
#include "attention/forward_gather.cuh"
#include "attention/forward_shared.cuh"
#include "attention/tile_source.cuh"
#include "tile/row_window.cuh"

namespace treadle::attention {

template <ForwardConfig kConfig, bool kValues>
class Stream {
  using Shared = ForwardShared<kConfig>;
  static constexpr int kBlock = kConfig.key_block;
  static constexpr bool kOneLane = kConfig.loader == Loader::kBlocks;

 public:
  /// `member` counts the warps that share the stream.
  __forceinline__ explicit Stream(const ForwardParameters& parameters, int member = 0)
      : parameters_(parameters), member_(member), gather_(parameters, member) {}

  template <class Tile>
  __forceinline__ void run(Tile stages) {
    if (kOneLane && !tile::elect_one()) return;
    if constexpr (kConfig.loader != Loader::kRows) tile::prefetch_tensor_map(map());
    if constexpr (kValues) pass_blank_stage();
    for (typename Shared::WorkRing::Position work_at;; work_at.advance()) {
      Shared::work_ring().wait_full(work_at);
      const Work& work = Shared::work(work_at.stage);
      if (uniform(work.finished)) break;
      const int key_begin = uniform(work.key_begin);
      // A plan's reader may still be writing it.
      const int last_key = kConfig.planned() ? 0 : uniform(work.last_key);
      const int claim_key = parameters_.order.table.count == 0
                                ? -1
                                : tile::lesser(last_key, key_begin + kClaimLead * kBlock);
      move_to(work);
      arrive(Shared::work_ring().empty(work_at));

      if constexpr (kConfig.planned()) {
        load_planned(stages);
      } else {
#pragma unroll 1
        for (int key = last_key; key >= key_begin; key -= kBlock, at_.advance()) {
          if (kConfig.device_lengths && !kValues && member_ == 0 && key == claim_key)
            arrive(Shared::claim_barrier());
          load(stages[at_.stage], key);
        }
      }
    }
    if constexpr (!kValues) pass_blank_stage();
    if (Shared::cluster(parameters_) > 1) ring().drain(at_);
  }

 private:
  static __forceinline__ auto ring() { return kValues ? Shared::v_ring() : Shared::k_ring(); }
  [[nodiscard]] __forceinline__ const tile::TensorMap& map() const {
    return kValues ? parameters_.v_map : parameters_.k_map;
  }
  [[nodiscard]] __forceinline__ const tile::RowWindow& window() const {
    return kValues ? parameters_.v.window : parameters_.k.window;
  }
  [[nodiscard]] __forceinline__ RowFinder<true> finder() const {
    return {kValues ? parameters_.v_cache : parameters_.k_cache, start_, batch_};
  }

  /// The shuffle lets the gather keep a tile's values in uniform registers.
  static __forceinline__ int uniform(int value) {
    return kConfig.loader == Loader::kRows ? tile::shuffle(value, 0) : value;
  }

  /// True in one lane, once all have come this far.
  static __forceinline__ bool gather_lanes() {
    if constexpr (!kOneLane) tile::sync_warp();
    return kOneLane || tile::elect_one();
  }
  static __forceinline__ void arrive(u32 barrier) {
    if (gather_lanes()) tile::mbarrier_arrive(barrier);
  }

  __forceinline__ void pass_blank_stage() {
    ring().wait_empty(at_);
    arrive(ring().full(at_));
    at_.advance();
  }

  __forceinline__ void move_to(const Work& work) {
    start_ = kValues ? work.v_start : work.k_start;
    key_end_ = uniform(work.key_end);
    // Its rows are then columns, all of which exist.
    if (kValues && kConfig.all_float8() && parameters_.values_transposed) key_end_ = kUnbounded;
    if constexpr (kOneLane) start_ = kConfig.columns(start_);
    if constexpr (kOneLane && kConfig.device_lengths) start_ += work.kv_first * window().row_stride;
    if constexpr (!kOneLane) batch_ = work.batch;
    if constexpr (kConfig.loader == Loader::kRows) gather_.move_to(work);
    if constexpr (kConfig.may_copy()) move_in_copy(work);
  }

  __forceinline__ void move_in_copy(const Work& work) {
    if (parameters_.copy.sequences == nullptr) return;
    const CopiedKeys copied = parameters_.copy.sequences[work.batch];
    const int head =
        work.first_head / (kValues ? parameters_.heads_per_v : parameters_.heads_per_k);
    copy_origin_ = uniform(head * parameters_.copy.rows + copied.origin);
    copy_end_ = uniform(work.key_begin >= copied.keys.begin ? copied.keys.end : 0);
  }

  /// Keys past the end stand for the last one, so that the table is read only where it is in use.
  [[nodiscard]] __forceinline__ int row_of(int key) const {
    return tile::greater(tile::lesser(key, key_end_ - 1), 0);
  }

  template <class Tile>
  __forceinline__ void load_planned(Tile stages) {
#pragma unroll 1
    for (int key = cursor_.start(Shared::cell_ring()); key >= 0;
         key = cursor_.next(Shared::cell_ring(), key), at_.advance()) {
      if (!kValues && cursor_.nears_end(key, kClaimLead)) arrive(Shared::claim_barrier());
      load(stages[at_.stage], key);
    }
  }

  template <class Tile>
  __forceinline__ void load(Tile stage, int key) {
    if constexpr (kConfig.loader == Loader::kBlocks) {
      load_block(stage, key);
    } else if constexpr (kConfig.loader == Loader::kPages) {
      load_pages(stage, key);
    } else {
      load_rows(stage, key);
    }
  }

  template <class Tile>
  __forceinline__ void load_block(Tile stage, int key) const {
    // In a cluster each block fetches its share of the rows for both.
    const int first = Shared::cluster_rank(parameters_) * window().box_rows;
    const tile::RowBox box = tile::row_box(window(), start_, key + first, key_end_);
    const u32 full = ring().full(at_);
    ring().wait_empty(at_);
    tile::mbarrier_arrive_expecting(full, Tile::kBytes);
    tile::for_each_panel(box, stage, [&](const auto& coordinates, u32 to) {
      if (Shared::cluster(parameters_) > 1) {
        tile::tma_multicast(to + first * tile::kPanelRowBytes, map(), coordinates, full, 0b11);
      } else {
        tile::tma_load(to, map(), coordinates, full);
      }
    });
  }

  template <class Tile>
  __forceinline__ void load_pages(Tile stage, int key) const {
    const int first = tile::lane_index() * window().box_rows;
    RowFinder<true> row = finder();
    row.look_up(row_of(key + tile::lesser(first, kBlock - 1)));
    const tile::RowBox box =
        tile::row_box(window(), kConfig.columns(row.found()), 0, key_end_ - key - first);
    const u32 full = ring().full(at_);
    ring().wait_empty(at_);
    if (gather_lanes()) tile::mbarrier_arrive_expecting(full, Tile::kBytes);
    tile::sync_warp();
    if (first < kBlock) {
      tile::for_each_panel(box, stage, [&](const auto& coordinates, u32 to) {
        tile::tma_load(to + first * tile::kPanelRowBytes, map(), coordinates, full);
      });
    }
  }

  template <class Tile>
  __forceinline__ void load_rows(Tile stage, int key) {
    if (kConfig.may_copy() && key < copy_end_ &&
        tile::lesser(key + kBlock, key_end_) <= copy_end_) {
      load_copied(stage, key);
    } else {
      gather_.load(stage, key, key_end_, [this] { ring().wait_empty(at_); });
      arrive(ring().full(at_));
    }
  }

  template <class Tile>
  __forceinline__ void load_copied(Tile stage, int key) const {
    constexpr i64 kSize = kValues ? kConfig.v_size : kConfig.qk_size;
    const tile::RowBox box = tile::row_box({kSize, kBlock}, copy_origin_ * kSize, key, key_end_);
    const u32 full = ring().full(at_);
    ring().wait_empty(at_);
    if (!gather_lanes()) return;
    if (member_ > 0) return tile::mbarrier_arrive(full);
    tile::mbarrier_arrive_expecting(full, Tile::kBytes);
    tile::for_each_panel(box, stage, [&](const auto& coordinates, u32 to) {
      tile::tma_load(to, map(), coordinates, full);
    });
  }

  const ForwardParameters& parameters_;
  const int member_;
  typename Shared::KvRing::Position at_;
  i64 start_ = 0;
  int key_end_ = 0;
  int batch_ = 0;
  RowGather<kConfig, kValues> gather_;
  /// The copy's row for key 0 of the tile's head, and the end of the tile's keys that it has.
  int copy_origin_ = 0;
  int copy_end_ = 0;
  typename Shared::template Cursor<!kOneLane> cursor_;
};

}  // namespace treadle::attention
