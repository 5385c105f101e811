// A warp's sums by fused multiply-adds, for float32. A step takes one chunk of depth.
#pragma once

#include "matmul_sm80/layout.cuh"
#include "tile/ptx/math.cuh"

namespace treadle::matmul_sm80 {

/// A thread's lines of one side, for a step. The lanes form a grid of 8 by 4.
template <Config kConfig, bool kIsLeft, class Element>
class Factors {
  using Own = Layout<kConfig, kIsLeft>;
  static constexpr bool kAlongDepth = Own::kSide.along_depth;
  static constexpr int kChunk = Own::kChunk;
  static constexpr int kLanes = kIsLeft ? 8 : 4;
  /// Neighbouring lines that a thread has.
  static constexpr int kRun = kAlongDepth ? 1 : kChunk;

 public:
  static constexpr int kLines = Own::kSide.warp_lines() / kLanes;

  /// Shared memory serves half a warp at once where lanes 1 or 2 apart read the same chunk.
  static __forceinline__ u32 first_line() {
    const u32 lane = tile::thread_index() % 32U;
    return Own::warp_first() + kRun * (kIsLeft ? lane / 2 % 8 : lane % 2 + lane / 16 * 2);
  }
  static constexpr u32 line(int i) { return i / kRun * kRun * kLanes + i % kRun; }

  __forceinline__ void load(u32 first, int step) {
#pragma unroll
    for (int i = 0; i < kLines; ++i) {
      chunks_[i] = in_shared<Run<Element, kChunk>>(
          Own::past(first, line(i - i % kRun), step * kChunk + i % kRun));
    }
  }

  [[nodiscard]] __forceinline__ Element at(int i, int depth) const {
    return kAlongDepth ? chunks_[i].values[depth] : chunks_[i - i % kRun + depth].values[i % kRun];
  }

 private:
  static_assert(kLines % kRun == 0);
  Run<Element, kChunk> chunks_[kLines];
};

template <Config kConfig, class Sum>
class ScalarProducts {
  using Left = Factors<kConfig, true, Sum>;
  using Right = Factors<kConfig, false, Sum>;

 public:
  static constexpr int kSteps = kConfig.depth_bytes / kChunkBytes;

  __forceinline__ void load(u32 left_stage, u32 right_stage, int step) {
    left_[step % 2].load(left_stage + left_first_, step);
    right_[step % 2].load(right_stage + right_first_, step);
  }

  __forceinline__ void multiply(int step) {
#pragma unroll
    for (int depth = 0; depth < kChunkBytes / kConfig.element_bytes(); ++depth) {
#pragma unroll
      for (int row = 0; row < Left::kLines; ++row) {
#pragma unroll
        for (int i = 0; i < Right::kLines; ++i) {
          // Back and forth, so that each instruction shares an operand with the one before.
          const int column = row % 2 == 0 ? i : Right::kLines - 1 - i;
          sums_[row][column] =
              tile::multiply_add(left_[step % 2].at(row, depth), right_[step % 2].at(column, depth),
                                 sums_[row][column]);
        }
      }
    }
  }

  /// As in TensorProducts.
  template <class Put>
  __forceinline__ void for_each_sum(const Put& put) const {
#pragma unroll
    for (int row = 0; row < Left::kLines; ++row) {
#pragma unroll
      for (int column = 0; column < Right::kLines; ++column) {
        put(Left::first_line() + Left::line(row), Right::first_line() + Right::line(column),
            Run<Sum, 1>{sums_[row][column]});
      }
    }
  }

 private:
  u32 left_first_ = Layout<kConfig, true>::offset(Left::first_line(), 0);
  u32 right_first_ = Layout<kConfig, false>::offset(Right::first_line(), 0);
  Left left_[2];
  Right right_[2];
  Sum sums_[Left::kLines][Right::kLines] = {};
};

}  // namespace treadle::matmul_sm80
