// Where one side's elements lie in a stage of shared memory.
#pragma once

#include "matmul_sm80/parameters.h"
#include "tile/ptx/thread.cuh"

namespace treadle::matmul_sm80 {

/// Rows as in global memory, with the chunks of each 128 bytes permuted against bank conflicts.
template <Config kConfig, bool kIsLeft>
struct Layout {
  static constexpr Side kSide = kIsLeft ? kConfig.left : kConfig.right;
  static constexpr int kBytes = kConfig.element_bytes();
  static constexpr int kChunk = kChunkBytes / kBytes;
  static constexpr u32 kRowBytes = kSide.along_depth ? kConfig.depth_bytes : kSide.lines * kBytes;

  /// In the first stage or slot.
  static constexpr u32 offset(u32 line, u32 depth) {
    return (kSide.is_computed ? kConfig.slots_at(kIsLeft) : kConfig.staged_at(kIsLeft)) +
           swizzled(line, depth);
  }

  /// The offset of the element that lies a constant number of lines and depths past another. The
  /// numbers may share no bit with the other's, which makes this one exclusive or, or nothing.
  /// The sum is signed so that it cannot wrap, and so becomes part of the instruction.
  static constexpr i32 past(u32 offset, u32 lines, u32 depths) {
    const u32 step = swizzled(lines, depths);
    return static_cast<i32>(offset ^ (step & 0x70)) + static_cast<i32>(step & ~0x70);
  }

  /// The first of the lines that this thread's warp multiplies.
  static __forceinline__ u32 warp_first() {
    const u32 warp = static_cast<u32>(tile::thread_index()) / 32;
    return (kIsLeft ? warp % kSide.warps : warp / kConfig.left.warps) * kSide.warp_lines();
  }

 private:
  /// A warp reads one chunk from each of 8 rows, but two from each of 4 for TF32 across the depth,
  /// as does half a warp for float64.
  static constexpr u32 kTurn =
      kBytes == 8 || (kSide.format == Format::kTf32 && !kSide.along_depth) ? 2 : 1;

  static constexpr u32 swizzled(u32 line, u32 depth) {
    const u32 plain =
        kSide.along_depth ? line * kRowBytes + depth * kBytes : depth * kRowBytes + line * kBytes;
    return plain ^ (plain / tile::greater(kRowBytes, 128U) * kTurn % 8 * kChunkBytes);
  }
};

template <class T>
__forceinline__ T& in_shared(i32 offset) {
  return *reinterpret_cast<T*>(tile::shared_memory() + offset);
}

/// Read or written in one access.
template <class T, int kCount>
struct alignas(tile::lesser<int>(sizeof(T) * kCount, 16)) Run {
  T values[kCount];
};

}  // namespace treadle::matmul_sm80
