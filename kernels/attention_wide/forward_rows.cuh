// Copies chunks of K and V row by row, by cp.async: for small pages, for selected rows, and for
// FP8, which is spread out for forward_widener.cuh. Three warps take four rows each in turn, and
// eight lanes 128 bytes of a row.
#pragma once

#include "attention_wide/forward_pages.cuh"
#include "attention_wide/forward_selection.cuh"
#include "attention_wide/forward_shared.cuh"
#include "tile/ptx/copy.cuh"
#include "tile/warp.cuh"

namespace treadle::attention {

template <WideConfig kConfig>
class RowCopier {
  using Shared = WideShared<kConfig>;
  using Element = typename Shared::Element;
  using Stored = typename ScalarType<kConfig.score.cache>::Type;
  static constexpr SelectionConfig kSelection = kConfig.selection;
  static constexpr int kRoundRows = 4 * Shared::kLoaderWarps;
  static constexpr int kRounds = tile::ceil_div(kWideRows, kRoundRows);

 public:
  static constexpr bool kOneLane = false;

  __forceinline__ RowCopier(const WideParameters& parameters, int warp)
      : parameters_(parameters), warp_(warp) {}

  static __forceinline__ bool gather_lanes() {
    tile::sync_warp();
    return tile::elect_one();
  }

  __forceinline__ bool expect(u32 full, int bytes) const {
    const bool chosen = gather_lanes() && warp_ == 0;
    if (chosen) {
      tile::mbarrier_arrive_expecting(full, bytes);
    } else if (!kConfig.widens()) {
      tile::mbarrier_arrive(full);
    }
    // The barrier counts the wideners. Each warp stands in for some, so that none is left behind.
    if constexpr (kConfig.widens()) {
      const int own = warp_ == 0 ? Shared::kFillers - Shared::kLoaderWarps : 1;
      if (tile::lane_index() < own) tile::mbarrier_arrive(full);
    }
    return chosen;
  }

  template <bool kValues>
  __forceinline__ void look_up(const WideWork& work, int key) {
    if constexpr (!kSelection.present) {
      pages_.look_up<kValues>(parameters_, work, key + found_row());
    } else if constexpr (kValues) {
      const int slot = key + found_row();
      index_ = slot < work.keys.end ? *index_address(parameters_, work, slot) : ~0U;
    }
  }

  /// Where the row lies that this lane finds, and a bit for each lane whose row exists.
  struct Found {
    i64 offset;
    u32 real_rows;
  };

  /// For the block that was looked up last.
  template <bool kValues>
  [[nodiscard]] __forceinline__ Found find(const WideWork& work, int key) const {
    if constexpr (kSelection.present) {
      return {};
    } else {
      return {pages_.find<kValues>(parameters_, work, key + found_row()),
              tile::ballot(key + found_row() < work.keys.end)};
    }
  }

  __forceinline__ void open(u32 /*full*/, int /*panels*/) const {}
  __forceinline__ void close(u32 full) const { tile::mbarrier_arrive_after_copies(full); }

  template <bool kValues, int kFirst, int kPanels>
  __forceinline__ void copy(const Found& found, u32 to, u32 /*full*/) const {
    constexpr int kBegin = kFirst * tile::kPanelColumns;
    constexpr int kSize = kValues ? kConfig.v_size : kConfig.qk_size;
    constexpr int kColumns = tile::lesser(kPanels * tile::kPanelColumns, kSize - kBegin);
    const auto* const data =
        static_cast<const Stored*>(kValues ? parameters_.v_data : parameters_.k_data) + kBegin;

    if constexpr (kSelection.present) {
      constexpr int kInRow = kBegin + (kValues ? 0 : kConfig.v_size);
      copy_selected<kInRow, kSelection.stored_columns(kInRow, kColumns), kColumns>(data, to);
    } else {
      for_each_round([&](int round, int finder) {
        const void* const row = tile::shuffle_pointer(data + found.offset, finder);
        copy_row<kColumns>(static_cast<const Stored*>(row), (found.real_rows >> finder & 1) != 0,
                           to, round);
      });
    }
  }

  __forceinline__ void copy_indices(const WideWork& work, int key, u32 to) const {
    const int own = 32 * warp_ + tile::lane_index();
    if (own >= kWideRows) return;
    const bool is_used = key + own < work.keys.end;
    const void* const from =
        is_used ? index_address(parameters_, work, key + own) : parameters_.v_data;
    tile::copy_async<4>(to + 4 * own, from, is_used ? 4 : 0);
  }

 private:
  /// Of this lane's row in a round.
  [[nodiscard]] __forceinline__ u32 place_of(u32 chunk, int round, u32 column) const {
    const u32 row = round * kRoundRows + 4 * warp_ + static_cast<u32>(tile::lane_index()) / 8;
    return chunk + column / tile::kPanelColumns * kWidePanelBytes + row * tile::kPanelRowBytes +
           (column / 8 ^ row) % 8 * 16;
  }

  /// The row of the block that this lane finds.
  [[nodiscard]] __forceinline__ int found_row() const {
    const int lane = tile::lane_index();
    return tile::lesser(lane / 4 * kRoundRows + 4 * warp_ + lane % 4, kWideRows - 1);
  }

  /// Calls `visit(round, the lane that finds this lane's row)`.
  template <class Visit>
  __forceinline__ void for_each_round(Visit visit) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const bool may_pass_end = (round + 1) * kRoundRows > kWideRows;
      if (may_pass_end && round * kRoundRows + 4 * warp_ >= kWideRows) break;
      visit(round, 4 * round + tile::lane_index() / 8);
    }
  }

  /// A row that is not real becomes zeros, as do the columns up to a multiple of 16.
  template <int kColumns, class Type>
  __forceinline__ void copy_row(const Type* row, bool is_real, u32 chunk, int round) const {
    constexpr int kLine = tile::kPanelRowBytes / sizeof(Type);
    const u32 own = static_cast<u32>(tile::lane_index()) % 8 * (kLine / 8);
    const u32 place = place_of(chunk, round, own);
    row += own;
#pragma unroll
    for (int column = 0; column < kColumns; column += kLine) {
      const bool is_whole = column + kLine <= kColumns;
      if (!is_whole && column + own >= tile::round_up(kColumns, 16)) continue;
      tile::copy_async_or_zeros(place + column / tile::kPanelColumns * kWidePanelBytes,
                                row + column, is_real && (is_whole || column + own < kColumns));
    }
  }

  /// `data` is column `kInRow` of row 0.
  template <int kInRow, int kStored, int kColumns>
  __forceinline__ void copy_selected(const Stored* data, u32 chunk) const {
    const SelectionParameters& selection = parameters_.selection;
    const auto row_in = [](const auto* rows, u32 index, i64 stride) {
      return rows + tile::u64{index} * static_cast<u32>(stride);
    };
    for_each_round([&](int round, int finder) {
      const u32 index = tile::shuffle(index_, finder);
      const bool is_real = index < static_cast<u32>(selection.rows);
      if constexpr (kStored > 0) {
        copy_row<kStored>(row_in(data, index, parameters_.v_cache.page_stride), is_real, chunk,
                          round);
      }
      if constexpr (kStored < kColumns) {
        const auto* const wide = static_cast<const Element*>(selection.wide_columns) +
                                 (kInRow + kStored - kSelection.narrow_columns);
        copy_row<kColumns - kStored>(row_in(wide, index, selection.wide_row_stride), is_real,
                                     chunk + kStored / tile::kPanelColumns * kWidePanelBytes,
                                     round);
      }
      if constexpr (kSelection.scale_run > 0 && kStored > 0) {
        // A panel's scale waits in the 16 bytes that its second eight columns will take.
        const u32 lane = tile::lane_index();
        const u32 first = lane % 8 * tile::kPanelColumns;
        if (first >= kStored) return;
        const float* const scales =
            row_in(selection.scales, is_real ? index : 0, selection.scale_row_stride);
        tile::copy_async<4>(
            place_of(chunk, round, first + 8),
            row_in(scales, (kInRow + first) / kSelection.scale_run, selection.scale_stride),
            is_real ? 4 : 0);
      }
    });
  }

  const WideParameters& parameters_;
  const int warp_;
  PageReader pages_;
  u32 index_ = 0;
};

}  // namespace treadle::attention
