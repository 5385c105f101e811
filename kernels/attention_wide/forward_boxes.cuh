// Copies chunks of K and V by TMA. One lane sends whole blocks, and each lane a box of a page.
#pragma once

#include "attention/cache_copy.cuh"
#include "attention_wide/forward_shared.cuh"

namespace treadle::attention {

template <WideConfig kConfig>
class BoxCopier {
  using Shared = WideShared<kConfig>;

 public:
  static constexpr bool kOneLane = kConfig.loader == Loader::kBlocks;

  __forceinline__ BoxCopier(const WideParameters& parameters, int /*warp*/)
      : parameters_(parameters) {}

  /// True in one lane, once all have come this far.
  static __forceinline__ bool gather_lanes() {
    if constexpr (!kOneLane) tile::sync_warp();
    return kOneLane || tile::elect_one();
  }

  /// True in the thread that is to send the queries, for which `full` then expects `bytes`.
  __forceinline__ bool expect(u32 full, int bytes) const {
    const bool chosen = gather_lanes();
    if (chosen) tile::mbarrier_arrive_expecting(full, bytes);
    return chosen;
  }

  /// Starts the read of the page table for the block at `key`.
  template <bool kValues>
  __forceinline__ void look_up(const WideWork& work, int key) {
    if constexpr (!kOneLane) {
      const CacheRows& cache = kValues ? parameters_.v_cache : parameters_.k_cache;
      if (cache.paged()) entries_[kValues] = cache.entry(work.batch, own_row(work, key));
    }
  }

  /// In a cluster the blocks take the panels in turn, and each fetches for both.
  template <bool kValues, int kFirst, int kPanels, class Wait>
  __forceinline__ void copy(const WideWork& work, int key, u32 to, u32 full,
                            Wait wait_for_place) const {
    const tile::TensorMap& map = kValues ? parameters_.v_map : parameters_.k_map;
    const tile::RowBox box = box_of<kValues>(work, key);
    wait_for_place();
    expect(full, kPanels * kWidePanelBytes);
    if constexpr (!kOneLane) tile::sync_warp();
    if (first_row() >= kWideRows) return;
    to += first_row() * tile::kPanelRowBytes;
    const auto for_each_panel = [&](int first, int step, auto send) {
#pragma unroll 1
      for (int panel = first; panel < kPanels; panel += step) {
        const int at[5] = {(kFirst + panel) * tile::kPanelColumns, 0, box.row, box.fine,
                           box.coarse};
        send(to + panel * kWidePanelBytes, at);
      }
    };
    if (parameters_.cluster > 1) {
      for_each_panel((Shared::cluster_rank(parameters_) + kFirst) % 2, 2,
                     [&](u32 panel, auto& at) { tile::tma_multicast(panel, map, at, full, 0b11); });
    } else if (kConfig.walk == Walk::kPieces && parameters_.reads_once) {
      for_each_panel(0, 1, [&](u32 panel, auto& at) { tile::tma_load_once(panel, map, at, full); });
    } else {
      for_each_panel(0, 1, [&](u32 panel, auto& at) { tile::tma_load(panel, map, at, full); });
    }
  }

  __forceinline__ void flush() const {}

 private:
  template <bool kValues>
  [[nodiscard]] __forceinline__ tile::RowBox box_of(const WideWork& work, int key) const {
    const tile::RowWindow& window = (kValues ? parameters_.v : parameters_.k).window;
    const i64 start = kValues ? work.v_start : work.k_start;
    if constexpr (kOneLane) {
      return tile::row_box(window, start + work.kv_first * window.row_stride, key, work.keys.end);
    } else {
      const CacheRows& cache = kValues ? parameters_.v_cache : parameters_.k_cache;
      const int row = own_row(work, key);
      const i64 offset =
          cache.paged() ? cache.paged_offset(entries_[kValues], row) : row * cache.row_stride;
      return tile::row_box(window, start + offset, 0, work.keys.end - key - first_row());
    }
  }

  [[nodiscard]] __forceinline__ int first_row() const {
    return kOneLane ? 0 : tile::lane_index() * parameters_.v.window.box_rows;
  }

  /// Keys past the end stand for the last one, so that the table is read only where it is in use.
  [[nodiscard]] __forceinline__ int own_row(const WideWork& work, int key) const {
    const int own = key + tile::lesser(first_row(), kWideRows - 1);
    return tile::greater(tile::lesser(own, work.keys.end - 1), 0);
  }

  const WideParameters& parameters_;
  i64 entries_[2] = {};
};

}  // namespace treadle::attention
