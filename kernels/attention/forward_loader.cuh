// The two warps that stream K and V. One lane sends whole blocks, and each lane a box of a page.
// FP8 is copied by rows, and widened in place.
//
// A consumer's step uses the keys of one block and the values of the block before, so V's ring
// starts with a blank stage and K's ends with one. Both rings are then always at the same position.
#pragma once

#include "attention/cache_copy.cuh"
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
  __forceinline__ explicit Stream(const ForwardParameters& parameters) : parameters_(parameters) {}

  template <class Tile>
  __forceinline__ void run(Tile stages) {
    if (kOneLane && !tile::elect_one()) return;
    if constexpr (kConfig.loader != Loader::kRows) tile::prefetch_tensor_map(map());
    if constexpr (kValues) pass_blank_stage();
    for (typename Shared::WorkRing::Position work_at;; work_at.advance()) {
      Shared::work_ring().wait_full(work_at);
      const Work& work = Shared::work(work_at.stage);
      if (work.finished) break;
      const int key_begin = work.key_begin;
      // A plan's reader may still be writing it.
      const int last_key = kConfig.planned() ? 0 : work.last_key;
      const int claim_key = tile::lesser(last_key, key_begin + kClaimLead * kBlock);
      move_to(work);
      arrive(Shared::work_ring().empty(work_at));

      if constexpr (kConfig.planned()) {
        load_planned(stages);
      } else {
#pragma unroll 1
        for (int key = last_key; key >= key_begin; key -= kBlock, at_.advance()) {
          if (kConfig.device_lengths && !kValues && key == claim_key)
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
    key_end_ = work.key_end;
    // Its rows are then columns, all of which exist.
    if (kValues && kConfig.all_float8() && parameters_.values_transposed) key_end_ = kUnbounded;
    if constexpr (kOneLane) start_ = kConfig.columns(start_);
    if constexpr (kOneLane && kConfig.device_lengths) start_ += work.kv_first * window().row_stride;
    if constexpr (!kOneLane) batch_ = work.batch;
    if constexpr (kConfig.loader == Loader::kRows) first_row_ = work.kv_first;
  }

  /// Keys past the end stand for the last one, so that the table is read only where it is in use.
  [[nodiscard]] __forceinline__ int row_of(int key) const {
    return tile::greater(first_row_ + tile::lesser(key, key_end_ - 1), 0);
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
  __forceinline__ void load(Tile stage, int key) const {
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
  __forceinline__ void load_rows(Tile stage, int key) const {
    using Stored = typename ScalarType<kConfig.score.cache>::Type;
    constexpr int kPerChunk = 16 / sizeof(Stored);
    constexpr int kChunks = (kValues ? kConfig.v_size : kConfig.qk_size) / kPerChunk;
    constexpr int kPaddedChunks = kValues ? kChunks : kConfig.qk_depth() / kPerChunk;
    const auto* const data =
        static_cast<const Stored*>(kValues ? parameters_.v_data : parameters_.k_data);
    constexpr int kRun = 16;
    RowFinder<true> row = finder();
    row.look_up(row_of(key + tile::lane_index() % kRun));
    ring().wait_empty(at_);
#pragma unroll 1
    for (int first = 0; first < kBlock; first += kRun) {
      const Stored* const own_row = data + row.found();
      row.look_up(row_of(key + first + kRun + tile::lane_index() % kRun));
      copy_rows<kRun, kChunks, kPaddedChunks>(
          own_row, key_end_ - key - first, [&](int r, int chunk) {
            return stage.chunk(r, chunk * kPerChunk) + first * tile::kPanelRowBytes;
          });
    }
    tile::copy_commit();
    tile::copy_wait<0>();
    if constexpr (is_float8(kConfig.score.cache)) {
      tile::sync_warp();
      widen_in_place<Stored, kChunks>(stage);
    }
    tile::fence_async_shared();
    arrive(ring().full(at_));
  }

  const ForwardParameters& parameters_;
  typename Shared::KvRing::Position at_;
  i64 start_ = 0;
  int key_end_ = 0;
  int batch_ = 0;
  int first_row_ = 0;
  typename Shared::template Cursor<!kOneLane> cursor_;
};

}  // namespace treadle::attention
