// Finds rows of a KV cache, and copies them to shared memory by cp.async where TMA cannot. Each
// lane finds one row, and eight lanes at a time copy 128 bytes of it.
#pragma once

#include "attention/cache_rows.h"
#include "tile/ptx/copy.cuh"
#include "tile/warp.cuh"

namespace treadle::attention {

/// A lane's view of one head of one sequence.
template <bool kPaged>
class RowFinder {
 public:
  __forceinline__ RowFinder(const CacheRows& rows, i64 start, i32 batch)
      : rows_(rows), start_(start), batch_(batch) {}

  /// Starts the read of the page table, a step before `found` needs it.
  __forceinline__ void look_up(i32 row) {
    row_ = row;
    if (kPaged && rows_.paged()) entry_ = rows_.entry(batch_, row);
  }

  /// Both are in elements from the tensor's base.
  [[nodiscard]] __forceinline__ i64 start() const { return start_; }
  [[nodiscard]] __forceinline__ i64 found() const {
    return start_ +
           (kPaged && rows_.paged() ? rows_.paged_offset(entry_, row_) : row_ * rows_.row_stride);
  }

 private:
  const CacheRows& rows_;
  i64 start_;
  i32 batch_;
  i32 row_ = 0;
  i64 entry_ = 0;
};

/// A warp copies `kChunks` chunks of 16 bytes from each of `kRows` rows, of which lane r holds row
/// r. Rows from `real_rows` on, and chunks up to `kPaddedChunks`, become zeros.
/// `place(row, chunk)` is the shared address.
template <int kRows, int kChunks, int kPaddedChunks, class Place>
__forceinline__ void copy_rows(const void* own_row, int real_rows, Place place) {
  static_assert(kRows % 4 == 0 && kRows <= 32);
  const int lane = tile::lane_index();
#pragma unroll
  for (int first = 0; first < kRows; first += 4) {
    const int row = first + lane / 8;
    const char* const from = static_cast<const char*>(tile::shuffle_pointer(own_row, row));
#pragma unroll
    for (int panel = 0; panel < kPaddedChunks; panel += 8) {
      const int chunk = panel + lane % 8;
      const bool real = row < real_rows && (panel + 8 <= kChunks || chunk < kChunks);
      if (panel + 8 <= kPaddedChunks || chunk < kPaddedChunks) {
        tile::copy_async<16>(place(row, chunk), from + 16 * chunk, real ? 16 : 0);
      }
    }
  }
}

struct alignas(16) Chunk {
  tile::u32 words[4];
};

/// Widens 16 FP8 values into 16 bytes of a swizzled tile and the 16 beside them.
template <class Float8, class Element, bool kScaled = false>
__forceinline__ void widen_chunk(const Chunk narrow, tile::u32 address, float scale = 1) {
  const auto widened = [scale](tile::u32 low_bytes) {
    const tile::u32 pair = tile::to_float16_pair<Float8>(static_cast<tile::u16>(low_bytes));
    if constexpr (tile::kSameType<Element, tile::Float16> && !kScaled) return pair;
    const auto value = [scale](tile::u32 bits) {
      const float stored = tile::to_float(tile::Float16{static_cast<tile::u16>(bits)});
      return kScaled ? stored * scale : stored;
    };
    return tile::pack<Element>(value(pair), value(pair >> 16));
  };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const tile::u32 near = narrow.words[2 * half];
    const tile::u32 far = narrow.words[2 * half + 1];
    tile::shared_object<Chunk>(address ^ 16 * half) = {
        {widened(near), widened(near >> 16), widened(far), widened(far >> 16)}};
  }
}

/// Kept in pairs, which the conversion takes from either half of a register without a shift.
template <int kCount>
struct alignas(kCount) Float8s {
  tile::u16 pairs[kCount / 2];
};

/// Four pairs of FP8 values. Both 16-bit types hold them exactly, so nothing is rounded.
template <class Float8, class Element>
__forceinline__ Chunk widened(const tile::u16* pairs) {
  Chunk wide;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    tile::u32& pair = wide.words[i] = tile::to_float16_pair<Float8>(pairs[i]);
    if constexpr (!tile::kSameType<Element, tile::Float16>) {
      const float low = tile::to_float(tile::Float16{static_cast<tile::u16>(pair)});
      const float high = tile::to_float(tile::Float16{static_cast<tile::u16>(pair >> 16)});
      pair = tile::pick_bytes(tile::bits_of(low), tile::bits_of(high), 0x7632);
    }
  }
  return wide;
}

}  // namespace treadle::attention
