// Copies chunks of K and V by TMA. One lane sends whole blocks, and each lane a box of a page.
#pragma once

#include "attention_wide/forward_pages.cuh"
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
    if constexpr (!kOneLane) pages_.look_up<kValues>(parameters_, work, own_key(key));
  }

  __forceinline__ void open(u32 full, int panels) const {
    expect(full, panels * kWidePanelBytes);
    if constexpr (!kOneLane) tile::sync_warp();
  }
  __forceinline__ void close(u32 /*full*/) const {}

  /// In a cluster the blocks take the panels in turn, and each fetches for both.
  template <bool kValues, int kFirst, int kPanels>
  __forceinline__ void copy(const tile::RowBox& box, u32 to, u32 full) const {
    const tile::TensorMap& map = kValues ? parameters_.v_map : parameters_.k_map;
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

  /// For the block that was looked up last.
  template <bool kValues>
  [[nodiscard]] __forceinline__ tile::RowBox find(const WideWork& work, int key) const {
    const tile::RowWindow& window = (kValues ? parameters_.v : parameters_.k).window;
    if constexpr (kOneLane) {
      const i64 start = (kValues ? work.v_start : work.k_start) + work.kv_first * window.row_stride;
      return tile::row_box(window, start, key, work.keys.end);
    } else {
      return tile::row_box(window, pages_.find<kValues>(parameters_, work, own_key(key)), 0,
                           work.keys.end - own_key(key));
    }
  }

 private:
  [[nodiscard]] __forceinline__ int first_row() const {
    return kOneLane ? 0 : tile::lane_index() * parameters_.v.window.box_rows;
  }

  [[nodiscard]] __forceinline__ int own_key(int block_key) const {
    return block_key + tile::lesser(first_row(), kWideRows - 1);
  }

  const WideParameters& parameters_;
  PageReader pages_;
};

}  // namespace treadle::attention
