// Copies chunks of K and V row by row, by cp.async: for small pages, for selected rows, and for
// FP8, which is then widened in place. Three warps take four rows each in turn, and eight lanes 128
// bytes of a row.
#pragma once

#include "attention/cache_copy.cuh"
#include "attention_wide/forward_selection.cuh"
#include "attention_wide/forward_shared.cuh"

namespace treadle::attention {

template <WideConfig kConfig>
class RowCopier {
  using Shared = WideShared<kConfig>;
  using Element = typename Shared::Element;
  using Stored = typename ScalarType<kConfig.score.cache>::Type;
  static constexpr SelectionConfig kSelection = kConfig.selection;
  static constexpr bool kWidens = is_float8(kConfig.score.cache);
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
    } else {
      tile::mbarrier_arrive(full);
    }
    return chosen;
  }

  template <bool kValues>
  __forceinline__ void look_up(const WideWork& work, int key) {
    if constexpr (!kSelection.present) {
      const CacheRows& cache = kValues ? parameters_.v_cache : parameters_.k_cache;
      if (cache.paged()) entries_[kValues] = cache.entry(work.batch, own_row(work, key));
    } else if constexpr (kValues) {
      index_ = selected_row(parameters_, work, key + found_row());
    }
  }

  template <bool kValues, int kFirst, int kPanels, class Wait>
  __forceinline__ void copy(const WideWork& work, int key, u32 to, u32 full, Wait wait_for_place) {
    constexpr int kBegin = kFirst * tile::kPanelColumns;
    constexpr int kSize = kValues ? kConfig.v_size : kConfig.qk_size;
    constexpr int kColumns = tile::lesser(kPanels * tile::kPanelColumns, kSize - kBegin);
    // The rest are a selection's 16-bit columns.
    constexpr int kInRow = kBegin + (kValues ? 0 : kConfig.v_size);
    constexpr int kStored = kSelection.narrow_columns == 0
                                ? kColumns
                                : tile::clamp(kSelection.narrow_columns - kInRow, 0, kColumns);
    const auto* const data =
        static_cast<const Stored*>(kValues ? parameters_.v_data : parameters_.k_data) + kBegin;

    if constexpr (kSelection.present) {
      wait_for_place();
      copy_selected<kInRow, kStored, kColumns>(data, to);
    } else {
      const Stored* const found = data + find_row<kValues>(work, key);
      const u32 real_rows = tile::ballot(key + found_row() < work.keys.end);
      wait_for_place();
      for_each_round([&](int round, int finder) {
        copy_row<kColumns>(static_cast<const Stored*>(tile::shuffle_pointer(found, finder)),
                           (real_rows >> finder & 1) != 0, to, round);
      });
    }
    if constexpr (kWidens && kStored > 0) {
      // The chunk before this one is widened while this one is on its way.
      tile::copy_commit();
      tile::copy_wait<1>();
      widen_landed();
      landing_ = {to, full, kStored};
    } else {
      tile::mbarrier_arrive_after_copies(full);
    }
  }

  __forceinline__ void flush() {
    if constexpr (kWidens) {
      tile::copy_wait<0>();
      widen_landed();
      landing_ = {};
    }
  }

 private:
  /// The first of a lane's 16 bytes in each 128.
  template <class Type>
  static __forceinline__ u32 own_column() {
    return static_cast<u32>(tile::lane_index()) % 8 * (16 / sizeof(Type));
  }

  /// Where those go.
  template <class Type>
  [[nodiscard]] __forceinline__ u32 place_of(u32 chunk, int round) const {
    const u32 row = round * kRoundRows + 4 * warp_ + static_cast<u32>(tile::lane_index()) / 8;
    const u32 column = own_column<Type>();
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

  /// Keys past the end stand for the last one, so that the table is read only where it is in use.
  [[nodiscard]] __forceinline__ int own_row(const WideWork& work, int key) const {
    return tile::greater(work.kv_first + tile::lesser(key + found_row(), work.keys.end - 1), 0);
  }

  template <bool kValues>
  [[nodiscard]] __forceinline__ i64 find_row(const WideWork& work, int key) const {
    const CacheRows& cache = kValues ? parameters_.v_cache : parameters_.k_cache;
    const int row = own_row(work, key);
    return (kValues ? work.v_start : work.k_start) +
           (cache.paged() ? cache.paged_offset(entries_[kValues], row) : row * cache.row_stride);
  }

  /// A row that is not real becomes zeros, as do the columns up to a multiple of 16.
  template <int kColumns, class Type>
  __forceinline__ void copy_row(const Type* row, bool is_real, u32 chunk, int round) const {
    constexpr int kLine = tile::kPanelRowBytes / sizeof(Type);
    const u32 place = place_of<Type>(chunk, round);
    const u32 own = own_column<Type>();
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
        // Each lane's scale waits in the 16 bytes that its second eight columns will take.
        const float* const scales =
            row_in(selection.scales, is_real ? index : 0, selection.scale_row_stride);
#pragma unroll
        for (int first = 0; first < kStored; first += tile::kPanelRowBytes) {
          const u32 column = first + own_column<Stored>();
          if (first + tile::kPanelRowBytes > kStored && column >= kStored) continue;
          tile::copy_async<4>(
              (place_of<Stored>(chunk, round) ^ 16) + first / tile::kPanelColumns * kWidePanelBytes,
              row_in(scales, (kInRow + column) / kSelection.scale_run, selection.scale_stride),
              is_real ? 4 : 0);
        }
      }
    });
  }

  /// Each lane widens what it copied itself.
  __forceinline__ void widen_landed() const {
    if (landing_.columns == 0) return;
#pragma unroll 1
    for (int round = 0; round * kRoundRows + 4 * warp_ < kWideRows; ++round) {
#pragma unroll
      for (int panel = 0; panel < kConfig.slot_panels(); panel += 2) {
        if (panel * tile::kPanelColumns + own_column<Stored>() >= landing_.columns) continue;
        const u32 place = place_of<Stored>(landing_.chunk, round) + panel * kWidePanelBytes;
        if constexpr (kSelection.scale_run > 0) {
          widen_chunk<Stored, Element, true>(place, tile::shared_object<float>(place ^ 16));
        } else {
          widen_chunk<Stored, Element>(place);
        }
      }
    }
    tile::fence_async_shared();
    tile::mbarrier_arrive(landing_.full);
  }

  const WideParameters& parameters_;
  const int warp_;
  i64 entries_[2] = {};
  u32 index_ = 0;
  struct {
    u32 chunk, full, columns;
  } landing_ = {};
};

}  // namespace treadle::attention
