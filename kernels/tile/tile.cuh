// Tiles of 16-bit elements in shared memory and in registers, and the products between them.
#pragma once

#include "tile/ptx/math.cuh"
#include "tile/ptx/matrix.cuh"
#include "tile/ptx/thread.cuh"
#include "tile/ptx/tma.cuh"
#include "tile/ptx/wgmma.cuh"
#include "tile/scalars.h"
#include "tile/tile_layout.h"

namespace treadle::tile {

/// Pinned, or the compiler hoists every address derived from it out of the main loop, and spills.
__forceinline__ int lane_index() {
  u32 thread = thread_index();
  pin(thread);
  return static_cast<int>(thread % 32);
}

/// Taken through a shuffle, so that the compiler knows it is the same in every lane.
__forceinline__ int warp_index() { return shuffle(thread_index() / 32, 0); }

/// A view of `kRows` x `kColumns` elements in the layout of tile_layout.h, aligned to 1024 bytes.
template <class Element, int kRows, int kColumns>
struct SharedTile {
  static_assert(kRows % 8 == 0, "the swizzle repeats every 8 rows");
  static constexpr int kPanels = panel_count(kColumns);
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  static constexpr int kBytes = tile_bytes(kRows, kColumns);

  u32 address;

  /// The tile `index` places after this one.
  [[nodiscard]] __forceinline__ SharedTile operator[](int index) const {
    return {address + index * kBytes};
  }

  [[nodiscard]] __forceinline__ u32 panel(int index) const { return address + index * kPanelBytes; }

  /// The eight elements from `column`, a multiple of 8.
  [[nodiscard]] __forceinline__ u32 chunk(int row, int column) const {
    const int swizzled = (column % kPanelColumns / 8) ^ (row % 8);
    return panel(column / kPanelColumns) + row * kPanelRowBytes + swizzled * 16;
  }

  /// The address `columns` to the right of `from`, whose own column shares no bit with `columns`.
  /// One instruction, where `chunk` takes several.
  static __forceinline__ u32 right_of(u32 from, int columns) {
    return (from ^ columns % kPanelColumns * 2) + columns / kPanelColumns * kPanelBytes;
  }

  /// What this lane names to ldmatrix or stmatrix, for 16 columns of the 16 rows from `first_row`.
  [[nodiscard]] __forceinline__ u32 matrix_row(int first_row) const {
    const int lane = lane_index();
    return chunk(first_row + lane % 16, lane / 16 * 8);
  }

  /// The wgmma operand that sums over columns 16 * step and on.
  [[nodiscard]] __forceinline__ u64 descriptor_along_columns(int step) const {
    return descriptor(step / 4 * kPanelBytes + step % 4 * 32, 16);
  }

  /// The transposed wgmma operand that sums over rows 16 * step and on.
  /// A tile that TMA wrote with rows, and so a swizzle, of 32 or 64 bytes has no other use.
  template <int kRowBytes = kPanelRowBytes>
  [[nodiscard]] __forceinline__ u64 descriptor_along_rows(int step) const {
    return descriptor<kRowBytes>(step * 16 * kRowBytes, kPanelBytes);
  }

 private:
  template <int kRowBytes = kPanelRowBytes>
  [[nodiscard]] __forceinline__ u64 descriptor(int offset, int leading_bytes) const {
    constexpr u32 kSwizzle = (kRowBytes == 128 ? 1U : kRowBytes == 64 ? 2U : 3U) << 30;
    constexpr u32 kEightRows = 8 * kRowBytes / 16;
    // In a cluster the upper bits of a shared address hold the block's rank.
    const u32 low = (address & 0x3ffff) / 16 + (offset / 16 + (leading_bytes / 16 << 16));
    return u64{kSwizzle | kEightRows} << 32 | low;
  }
};

/// A warpgroup's 64 x `kColumns` fp32 tile. Each thread holds parts of two rows, 8 apart; the four
/// lanes of a quad share those rows.
template <int kColumns>
struct Accumulator {
  static constexpr int kCount = kColumns / 2;
  float values[kCount];

  /// Which of the thread's two rows `values[i]` is in.
  static constexpr int half(int i) { return i / 2 % 2; }
  /// Where the thread's `own`-th value of a row is.
  static constexpr int index(int half, int own) { return own / 2 * 4 + 2 * half + own % 2; }
  /// The column of `values[i]`, less `fragment_column()`.
  static constexpr int column(int i) { return i / 4 * 8 + i % 2; }
};

/// The row, among its warp's 16, of a thread's first or second half.
__forceinline__ int fragment_row(int half) { return lane_index() / 4 + 8 * half; }
__forceinline__ int fragment_column() { return lane_index() % 4 * 2; }

/// A warpgroup's 64 x `kColumns` 16-bit tile, as the left operand of a product. Register i holds
/// what an accumulator has in values 2i and 2i + 1.
template <class Element, int kColumns>
struct RegisterTile {
  static_assert(kColumns % 16 == 0);
  static constexpr int kCount = kColumns / 4;
  u32 values[kCount];
};

/// Pins the registers of the first `kColumns` columns; by default, all.
template <int kColumns = -1, int kAll>
__forceinline__ void pin(Accumulator<kAll>& tile) {
#pragma unroll
  for (int i = 0; i < (kColumns < 0 ? kAll : kColumns) / 2; ++i) pin(tile.values[i]);
}
template <class Element, int kColumns>
__forceinline__ void pin(RegisterTile<Element, kColumns>& tile) {
#pragma unroll
  for (u32& value : tile.values) pin(value);
}

/// Rounds the first `kColumns` columns.
template <int kColumns, class Element, int kTo, int kFrom>
__forceinline__ void convert(RegisterTile<Element, kTo>& to, const Accumulator<kFrom>& from) {
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i) {
    to.values[i] = pack<Element>(from.values[2 * i], from.values[2 * i + 1]);
  }
}

/// Each warp reads the 16 rows from `first_row`.
template <class Element, int kColumns, int kRows>
__forceinline__ void load(RegisterTile<Element, kColumns>& to,
                          SharedTile<Element, kRows, kColumns> from, int first_row) {
  const u32 row = from.matrix_row(first_row);
#pragma unroll
  for (int step = 0; step < kColumns / 16; ++step) {
    load_matrices(&to.values[4 * step], from.right_of(row, 16 * step));
  }
}

/// Goes between a warp's reads of a tile and its release to TMA. Without the fence, the arrival can
/// overtake the reads.
__forceinline__ void finish_reading() {
  fence_async_shared();
  sync_warp();
}

/// Each warp writes the 16 rows from `first_row`.
template <class Element, int kColumns, int kRows>
__forceinline__ void store(SharedTile<Element, kRows, kColumns> to, int first_row,
                           const RegisterTile<Element, kColumns>& from) {
  const u32 row = to.matrix_row(first_row);
#pragma unroll
  for (int step = 0; step < kColumns / 16; ++step) {
    store_matrices(to.right_of(row, 16 * step), &from.values[4 * step]);
  }
}

/// What register `i` of a RegisterTile would hold of `from`, with its rows scaled. 0 past the end.
template <class Element, int kColumns>
__forceinline__ u32 pack_scaled(const Accumulator<kColumns>& from, int i, const float (&scale)[2]) {
  if (2 * i >= from.kCount) return 0;
  return pack<Element>(from.values[2 * i] * scale[i % 2], from.values[2 * i + 1] * scale[i % 2]);
}

/// Each warp writes its 16 rows, scaled and rounded, from `first_row` on.
template <class Element, int kRows, int kWider, int kColumns>
__forceinline__ void store_scaled(SharedTile<Element, kRows, kWider> to, int first_row,
                                  const Accumulator<kColumns>& from, const float (&scale)[2]) {
  const u32 row = to.matrix_row(first_row);
#pragma unroll
  for (int column = 0; column < kColumns; column += 16) {
    u32 four[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) four[i] = pack_scaled<Element>(from, column / 4 + i, scale);
    store_matrices(to.right_of(row, column), four);
  }
}

/// Writes one of the thread's two rows, scaled and rounded, to global memory if `wanted`.
/// Neighbouring lanes trade halves first, so that a quad writes a whole 32-byte sector at once.
template <class Element, int kColumns>
__forceinline__ void store_scaled_row(Element* row, const Accumulator<kColumns>& from, int half,
                                      const float (&scale)[2], bool wanted) {
  const bool odd = lane_index() % 2 == 1;
  row += fragment_column() + (odd ? 6 : 0);
  // Otherwise each column gets an address of its own, which spills. On wider rows the pin does.
  if constexpr (kColumns <= 192) pin(row);
#pragma unroll
  for (int column = 0; column + 16 <= kColumns; column += 16) {
    const u32 left = pack_scaled<Element>(from, column / 4 + half, scale);
    const u32 right = pack_scaled<Element>(from, column / 4 + half + 2, scale);
    const u32 received = shuffle_xor(odd ? left : right, 1);
    const u32 low = odd ? received : left;
    const u32 high = odd ? right : received;
    store_global_if(wanted, row + column, low, high);
  }
  // The last eight columns all go through the even lanes.
  if constexpr (kColumns % 16 != 0) {
    const u32 low = pack_scaled<Element>(from, kColumns / 4 - 2 + half, scale);
    store_global_if(wanted & !odd, row + kColumns - 8, low, shuffle_xor(low, 1));
  }
}

/// Writes one of the thread's two rows, scaled, to global memory.
template <int kColumns>
__forceinline__ void store_float_row(float* row, const Accumulator<kColumns>& from, int half,
                                     float scale) {
  row += fragment_column();
  // Otherwise each column gets an address of its own.
  pin(row);
#pragma unroll
  for (int i = 2 * half; i < from.kCount; i += 4) {
    store_global_if(true, row + from.column(i), bits_of(from.values[i] * scale),
                    bits_of(from.values[i + 1] * scale));
  }
}

/// What `tile` gives wgmma for one step of a sum over its rows, or else over its columns.
template <bool kAlongRows, class Tile>
__forceinline__ u64 descriptor_of(Tile tile, int step) {
  if constexpr (kAlongRows) {
    return tile.descriptor_along_rows(step);
  } else {
    return tile.descriptor_along_columns(step);
  }
}

/// Issues `kSteps` steps of a product `kWidth` wide, four at a time as far as they go.
template <int kWidth, int kSteps, class Element, bool kAlongRows, bool kLeftAlongRows = kAlongRows,
          class A, class B>
__forceinline__ void issue_from_shared(float* d, A a, B b, bool accumulate) {
#pragma unroll
  for (int step = 0; step + 4 <= kSteps; step += 4) {
    u64 left[4];
    u64 right[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      left[i] = descriptor_of<kLeftAlongRows>(a, step + i);
      right[i] = descriptor_of<kAlongRows>(b, step + i);
    }
    Wgmma<kWidth>::template four_from_shared<Element, kLeftAlongRows, kAlongRows>(
        d, left, right, accumulate || step > 0);
  }
  if constexpr (kSteps % 4 != 0) {
#pragma unroll
    for (int step = kSteps / 4 * 4; step < kSteps; ++step) {
      Wgmma<kWidth>::template from_shared<Element, kLeftAlongRows, kAlongRows>(
          d, descriptor_of<kLeftAlongRows>(a, step), descriptor_of<kAlongRows>(b, step),
          accumulate || step > 0);
    }
  }
}
template <int kWidth, int kSteps, class Element, bool kAlongRows, class B>
__forceinline__ void issue_from_registers(float* d, const u32* a, B b, bool accumulate) {
#pragma unroll
  for (int step = 0; step + 4 <= kSteps; step += 4) {
    u64 right[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) right[i] = descriptor_of<kAlongRows>(b, step + i);
    Wgmma<kWidth>::template four_from_registers<Element, kAlongRows>(d, &a[4 * step], right,
                                                                     accumulate || step > 0);
  }
  if constexpr (kSteps % 4 != 0) {
#pragma unroll
    for (int step = kSteps / 4 * 4; step < kSteps; ++step) {
      Wgmma<kWidth>::template from_registers<Element, kAlongRows>(
          d, &a[4 * step], descriptor_of<kAlongRows>(b, step), accumulate || step > 0);
    }
  }
}

/// Issues d = a * transpose(b), for the first `kWidth` rows of b.
template <int kWidth, int kColumns, class Element, int kDepth>
__forceinline__ void multiply_transposed(Accumulator<kColumns>& d,
                                         SharedTile<Element, 64, kDepth> a,
                                         SharedTile<Element, kColumns, kDepth> b) {
  issue_from_shared<kWidth, kDepth / 16, Element, false>(d.values, a, b, false);
}
template <int kWidth, int kColumns, class Element, int kDepth>
__forceinline__ void multiply_transposed(Accumulator<kColumns>& d,
                                         const RegisterTile<Element, kDepth>& a,
                                         SharedTile<Element, kColumns, kDepth> b) {
  issue_from_registers<kWidth, kDepth / 16, Element, false>(d.values, a.values, b, false);
}

/// Issues d += a * b, or without `accumulate` d = a * b, over the first `kWidth` columns of a.
template <int kWidth, int kColumns, class Element, int kDepth, int kWider>
__forceinline__ void multiply_accumulate(Accumulator<kColumns>& d,
                                         const RegisterTile<Element, kDepth>& a,
                                         SharedTile<Element, kDepth, kWider> b,
                                         bool accumulate = true) {
  issue_from_registers<kColumns, kWidth / 16, Element, true>(d.values, a.values, b, accumulate);
}

/// Issues d += transpose(a) * b, or without `accumulate` d = transpose(a) * b.
template <int kColumns, class Element, int kDepth, int kWider>
__forceinline__ void multiply_along_rows(Accumulator<kColumns>& d,
                                         SharedTile<Element, kDepth, 64> a,
                                         SharedTile<Element, kDepth, kWider> b, bool accumulate) {
  issue_from_shared<kColumns, kDepth / 16, Element, true>(d.values, a, b, accumulate);
}

template <class T>
__forceinline__ T& shared_object(u32 address) {
  return *reinterpret_cast<T*>(shared_memory() + (address - shared_address(shared_memory())));
}

// Reductions over the four lanes that share a row.
__forceinline__ float quad_maximum(float value) {
  value = maximum(value, shuffle_xor(value, 1));
  return maximum(value, shuffle_xor(value, 2));
}
__forceinline__ float quad_sum(float value) {
  value += shuffle_xor(value, 1);
  return value + shuffle_xor(value, 2);
}

}  // namespace treadle::tile
