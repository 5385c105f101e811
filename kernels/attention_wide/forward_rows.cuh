// Copies chunks of K and V row by row, by cp.async: for small pages, and for FP8, which is then
// widened in place. Three warps take four rows each in turn, and eight lanes 128 bytes of a row.
#pragma once

#include "attention/cache_copy.cuh"
#include "attention_wide/forward_shared.cuh"

namespace treadle::attention {

template <WideConfig kConfig>
class RowCopier {
  using Shared = WideShared<kConfig>;
  using Element = typename Shared::Element;
  using Stored = typename ScalarType<kConfig.score.cache>::Type;
  static constexpr bool kWidens = is_float8(kConfig.score.cache);
  /// Columns in a lane's 16 bytes, and in eight lanes'.
  static constexpr int kLaneColumns = 16 / sizeof(Stored);
  static constexpr int kLineColumns = 8 * kLaneColumns;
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
    const CacheRows& cache = kValues ? parameters_.v_cache : parameters_.k_cache;
    if (cache.paged()) entries_[kValues] = cache.entry(work.batch, own_row(work, key));
  }

  template <bool kValues, int kFirst, int kPanels, class Wait>
  __forceinline__ void copy(const WideWork& work, int key, u32 to, u32 full, Wait wait_for_place) {
    constexpr int kBegin = kFirst * tile::kPanelColumns;
    constexpr int kReal = (kValues ? kConfig.v_size : kConfig.qk_size) - kBegin;
    constexpr int kColumns = tile::lesser(kPanels * tile::kPanelColumns, tile::round_up(kReal, 16));
    const Stored* const found = find_row<kValues>(work, key);
    const u32 real_rows = tile::ballot(key + found_row() < work.keys.end);
    const int lane = tile::lane_index();
    const int own_column = lane % 8 * kLaneColumns;
    wait_for_place();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (is_past_block(round)) break;
      const int finder = 4 * round + lane / 8;
      const Stored* const from =
          static_cast<const Stored*>(tile::shuffle_pointer(found, finder)) + kBegin + own_column;
      const bool is_real = (real_rows >> finder & 1) != 0;
      const u32 place = place_of(to, round);
#pragma unroll
      for (int column = 0; column < kColumns; column += kLineColumns) {
        const bool is_whole = column + kLineColumns <= tile::lesser(kColumns, kReal);
        if (!is_whole && column + own_column >= kColumns) continue;
        tile::copy_async_or_zeros(place + column / tile::kPanelColumns * kWidePanelBytes,
                                  from + column,
                                  is_real && (is_whole || column + own_column < kReal));
      }
    }
    if constexpr (kWidens) {
      // The chunk before this one is widened while this one is on its way.
      tile::copy_commit();
      tile::copy_wait<1>();
      widen_landed();
      landing_ = {to, full, kColumns};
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
  template <bool kValues>
  [[nodiscard]] __forceinline__ const Stored* find_row(const WideWork& work, int key) const {
    const CacheRows& cache = kValues ? parameters_.v_cache : parameters_.k_cache;
    const int row = own_row(work, key);
    return static_cast<const Stored*>(kValues ? parameters_.v_data : parameters_.k_data) +
           (kValues ? work.v_start : work.k_start) +
           (cache.paged() ? cache.paged_offset(entries_[kValues], row) : row * cache.row_stride);
  }

  /// The row of the block whose address this lane finds.
  [[nodiscard]] __forceinline__ int found_row() const {
    const int lane = tile::lane_index();
    return tile::lesser(lane / 4 * kRoundRows + 4 * warp_ + lane % 4, kWideRows - 1);
  }

  /// Keys past the end stand for the last one, so that the table is read only where it is in use.
  [[nodiscard]] __forceinline__ int own_row(const WideWork& work, int key) const {
    return tile::greater(work.kv_first + tile::lesser(key + found_row(), work.keys.end - 1), 0);
  }

  [[nodiscard]] __forceinline__ bool is_past_block(int round) const {
    return (round + 1) * kRoundRows > kWideRows && round * kRoundRows + 4 * warp_ >= kWideRows;
  }

  /// Where this lane's first 16 bytes of a round go.
  [[nodiscard]] __forceinline__ u32 place_of(u32 chunk, int round) const {
    const u32 lane = tile::lane_index();
    return typename Shared::Panel{chunk}.chunk(round * kRoundRows + 4 * warp_ + lane / 8,
                                               lane % 8 * kLaneColumns);
  }

  /// Each lane widens what it copied itself.
  __forceinline__ void widen_landed() const {
    if (landing_.columns == 0) return;
    const int own_column = tile::lane_index() % 8 * kLaneColumns;
#pragma unroll 2
    for (int round = 0; round < kRounds; ++round) {
      if (round * kRoundRows + 4 * warp_ >= kWideRows) break;
      const u32 place = place_of(landing_.chunk, round);
#pragma unroll
      for (int panel = 0; panel < kConfig.slot_panels(); panel += 2) {
        if (panel * tile::kPanelColumns + own_column < landing_.columns) {
          widen_chunk<Stored, Element>(place + panel * kWidePanelBytes);
        }
      }
    }
    tile::fence_async_shared();
    tile::mbarrier_arrive(landing_.full);
  }

  const WideParameters& parameters_;
  const int warp_;
  i64 entries_[2] = {};
  struct {
    u32 chunk, full;
    int columns;
  } landing_ = {};
};

}  // namespace treadle::attention
