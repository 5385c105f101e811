// A warp gathers its rows of each block of K or V by cp.async, and widens FP8 in place.
//
// It has a step's time for a block, and issues an instruction only every four cycles or so. So a
// row's place is 32 bits, which one shuffle and one multiplication turn into an address; rows past
// the end are copied like the others and cleared afterwards; and the table is read a block ahead.
#pragma once

#include "attention/cache_copy.cuh"
#include "attention/forward_shared.cuh"

namespace treadle::attention {

template <ForwardConfig kConfig, bool kValues>
class RowGather {
  using Stored = typename ScalarType<kConfig.score.cache>::Type;
  using Element = typename ScalarType<kValues ? kConfig.weight() : kConfig.score.element>::Type;
  static constexpr int kBlock = kConfig.key_block;
  static constexpr int kRows = kBlock / (kValues ? 1 : kConfig.key_warps());
  /// Lane l finds rows l, l + 32 and so on.
  static constexpr int kFound = tile::ceil_div(kRows, 32);
  static constexpr int kSize = kValues ? kConfig.v_size : kConfig.qk_size;
  static constexpr int kChunks = kSize * sizeof(Stored) / 16;
  /// Those that copy a row together.
  static constexpr int kLanes = kChunks > 4 ? 8 : 4;
  static constexpr int kNone = -kUnbounded;

 public:
  /// `member` counts the warps that share the block.
  __forceinline__ RowGather(const ForwardParameters& parameters, int member)
      : parameters_(parameters), first_(member * kRows) {}

  __forceinline__ void move_to(const Work& work) {
    start_ = tile::shuffle_pointer(
        static_cast<const Stored*>(kValues ? parameters_.v_data : parameters_.k_data) +
            (kValues ? work.v_start : work.k_start),
        0);
    batch_ = tile::shuffle(work.batch, 0);
    first_row_ = tile::shuffle(work.kv_first, 0);
    found_key_ = kNone;
  }

  /// Fills the stage once `wait_for_room` returns.
  template <class Tile, class Wait>
  __forceinline__ void load(Tile stage, int key, int key_end, Wait wait_for_room) {
    const Tile own = {stage.address + first_ * tile::kPanelRowBytes};
    const int real_rows = key_end - key - first_;
    if (key < key_end) {
      if (key != found_key_) find(look_up(key, key_end), key, key_end);
      const Pages next = look_up(key - kBlock, key_end);
      wait_for_room();
      copy(own);
      tile::copy_commit();
      // The branch keeps the wait for the table behind the copies.
      if (key > 0) find(next, key - kBlock, key_end);
      tile::copy_wait<0>();
      tile::sync_warp();
      if constexpr (kConfig.widens()) widen(own);
    } else {
      wait_for_room();
    }
    if (real_rows < kRows) clear(own, tile::greater(real_rows, 0));
    tile::fence_async_shared();
  }

 private:
  struct Pages {
    i32 of[kFound];
  };

  [[nodiscard]] __forceinline__ const CacheRows& cache() const {
    return kValues ? parameters_.v_cache : parameters_.k_cache;
  }
  [[nodiscard]] __forceinline__ const RowSteps& steps() const {
    return kValues ? parameters_.v_steps : parameters_.k_steps;
  }

  /// Keys past the end stand for the last one, so that the table is read only where it is in use.
  [[nodiscard]] __forceinline__ int row_of(int key, int key_end) const {
    return first_row_ + tile::clamp(key, 0, key_end - 1);
  }

  /// Nothing here may depend on an entry of 32 bits, or the warp would wait for it.
  [[nodiscard]] __forceinline__ Pages look_up(int key, int key_end) const {
    const CacheRows& rows = cache();
    Pages pages = {};
    if (!rows.paged()) return pages;
    const int own = key + first_ + tile::lane_index();
    const auto read = [&](const auto* table, auto narrow) {
      table += batch_ * rows.table_batch_stride;
#pragma unroll
      for (int i = 0; i < kFound; ++i) {
        const u32 page = rows.page_size.divide(row_of(own + 32 * i, key_end));
        pages.of[i] = narrow(table[page * rows.table.stride]);
      }
    };
    if (rows.table.wide) {
      read(static_cast<const i64*>(rows.table.data),
           [&](i64 entry) { return static_cast<i32>(tile::clamp<i64>(entry, 0, rows.last_page)); });
    } else {
      read(static_cast<const i32*>(rows.table.data), [](i32 entry) { return entry; });
    }
    return pages;
  }

  /// Without pages the divisor is 0, and leaves the row as its remainder.
  __forceinline__ void find(const Pages& pages, int key, int key_end) {
    const int own = key + first_ + tile::lane_index();
#pragma unroll
    for (int i = 0; i < kFound; ++i) {
      const u32 page = tile::clamp(pages.of[i], 0, cache().last_page);
      const u32 slot = cache().page_size.remainder(row_of(own + 32 * i, key_end));
      places_[i] = page * steps().page + slot * steps().row;
    }
    found_key_ = key;
  }

  /// A chunk of FP8 lies in one of the two that it will fill. Which one changes from panel to
  /// panel, so that the lanes of a row write to different banks.
  static __forceinline__ int column_of(int chunk) {
    return kConfig.widens() ? 16 * chunk + chunk / 4 % 2 * 8 : 8 * chunk;
  }

  template <class Tile>
  __forceinline__ void copy(Tile own) const {
    constexpr int kAtOnce = 32 / kLanes;
    constexpr int kPadded = kValues || kConfig.widens() ? kChunks : kConfig.qk_depth() / 8;
    const u32 lane = tile::lane_index();
    const int chunk = lane % kLanes;
    // Through a shuffle, or the compiler would add the start apart to every row.
    const auto* const from = static_cast<const char*>(
        tile::shuffle_pointer(static_cast<const char*>(start_) + 16 * chunk, chunk));
    const u32 corner = own.chunk(lane / kLanes, column_of(chunk));
#pragma unroll
    for (int first = 0; first < 32; first += kAtOnce) {
#pragma unroll
      for (int i = 0; 32 * i + first < kRows; ++i) {
        const u32 place = tile::shuffle(places_[i], first + lane / kLanes);
        const char* const row = from + tile::u64{place} * steps().bytes;
        const u32 to = (corner ^ first % 8 * 16) + (32 * i + first) * tile::kPanelRowBytes;
#pragma unroll
        for (int before = 0; before < kPadded; before += 8) {
          const u32 at = to + column_of(before) / tile::kPanelColumns * Tile::kPanelBytes;
          if (before + kLanes <= kChunks) {
            tile::copy_async<16>(at, row + 16 * before);
          } else if (before + chunk < kPadded) {
            tile::copy_async_or_zeros(at, row + 16 * before, before + chunk < kChunks);
          }
        }
      }
    }
  }

  /// Eight rows of a panel at a time. Each load comes before the stores of the one before, which it
  /// could not pass.
  template <class Tile>
  static __forceinline__ void widen(Tile own) {
    constexpr int kEightRows = 8 * tile::kPanelRowBytes / sizeof(Chunk);
    // Through a shuffle, or its addresses would be held in registers that the copies need.
    const u32 lane = tile::shuffle(tile::lane_index(), tile::lane_index());
    u32 first = own.chunk(lane % 8, lane / 8 * 16);
#pragma unroll 1
    for (int panel = 0; panel < Tile::kPanels; ++panel, first += Tile::kPanelBytes) {
      if (kChunks % 4 != 0 && 4 * panel + lane / 8 >= kChunks) break;
      Chunk* const near = &tile::shared_object<Chunk>(first);
      Chunk* const far = &tile::shared_object<Chunk>(first ^ 16);
      const Float8s<16>* const narrow = &tile::shared_object<Float8s<16>>(first ^ panel % 2 * 16);
      Float8s<16> next = *narrow;
#pragma unroll
      for (int i = 0; i < kRows / 8; ++i) {
        const Float8s<16> now = next;
        if (i + 1 < kRows / 8) next = narrow[(i + 1) * kEightRows];
        near[i * kEightRows] = widened<Stored, Element>(now.pairs);
        far[i * kEightRows] = widened<Stored, Element>(now.pairs + 4);
      }
    }
  }

  template <class Tile>
  static __forceinline__ void clear(Tile own, int first_row) {
    tile::sync_warp();
#pragma unroll 2
    for (int chunk = 8 * first_row + tile::lane_index(); chunk < 8 * kRows; chunk += 32) {
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel)
        tile::shared_object<Chunk>(own.panel(panel) + 16 * chunk) = {};
    }
  }

  const ForwardParameters& parameters_;
  /// This warp's first row of a block.
  const int first_;
  const void* start_ = nullptr;
  int batch_ = 0;
  int first_row_ = 0;
  /// In `RowSteps` from `start_`, for the block at `found_key_`.
  u32 places_[kFound] = {};
  int found_key_ = kNone;
};

}  // namespace treadle::attention
