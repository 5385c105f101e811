// A warp's sums on the tensor cores. A step takes 32 bytes of each line, whatever the format.
#pragma once

#include "matmul_sm80/layout.cuh"
#include "tile/ptx/math.cuh"
#include "tile/ptx/matrix.cuh"
#include "tile/ptx/mma.cuh"

namespace treadle::matmul_sm80 {

/// One side's registers for a step: four for each 16 lines, in the order that mma.sync takes them.
template <Config kConfig, bool kIsLeft>
class Fragments {
  using Own = Layout<kConfig, kIsLeft>;
  static constexpr Side kSide = Own::kSide;
  /// ldmatrix transposes 16-bit elements only, and would part the words of a float64.
  static constexpr bool kByElements = kSide.along_depth ? Own::kBytes == 8 : Own::kBytes != 2;
  static constexpr int kPerWord = tile::ceil_div(4, Own::kBytes);

  static constexpr u32 line_of(u32 matrix) { return 8 * (kIsLeft ? matrix % 2 : matrix / 2); }
  static constexpr u32 depth_of(u32 matrix) {
    return Own::kChunk * (kIsLeft ? matrix / 2 : matrix % 2);
  }

  static __forceinline__ u32 word(u32 first, u32 line, u32 depth) {
    if constexpr (kPerWord == 1) return in_shared<u32>(Own::past(first, line, depth));
    u32 bytes = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      bytes |= u32{in_shared<u8>(Own::past(first, line, depth + i))} << 8 * i;
    return bytes;
  }

 public:
  static constexpr int kBlocks = kSide.warp_lines() / 16;
  u32 registers[kBlocks][4];

  static __forceinline__ u32 first_offset() {
    const u32 lane = tile::thread_index() % 32U;
    if (kByElements) return Own::offset(Own::warp_first() + lane / 4, lane % 4 * kPerWord);
    return Own::offset(Own::warp_first() + line_of(lane / 8) + (kSide.along_depth ? lane % 8 : 0),
                       depth_of(lane / 8) + (kSide.along_depth ? 0 : lane % 8));
  }

  __forceinline__ void load(u32 first, int step) {
    const u32 shared = tile::shared_address(tile::shared_memory());
    const u32 depth = 2 * Own::kChunk * step;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (!kIsLeft && !kConfig.needs(step, 16 * block)) continue;
      if constexpr (Own::kBytes == 8) {
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          const auto words = in_shared<Run<u32, 2>>(Own::past(first, 16 * block + 4 * i, depth));
          registers[block][i] = words.values[0];
          registers[block][i + 1] = words.values[1];
        }
      } else if constexpr (kByElements) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          registers[block][i] = word(first, 16 * block + line_of(i), depth + depth_of(i));
        }
      } else if constexpr (kSide.along_depth) {
        tile::load_matrices(registers[block], shared + Own::past(first, 16 * block, depth));
      } else {
        tile::load_matrices_transposed(registers[block],
                                       shared + Own::past(first, 16 * block, depth));
      }
    }
  }

  /// The tensor cores would cut the bits off, which shrinks every product. So each value first
  /// grows by half its last place. cvt.rna would chain them all through one predicate.
  __forceinline__ void round_to_tf32() {
#pragma unroll
    for (int i = 0; i < 4 * kBlocks; ++i) {
      u32& bits = registers[i / 4][i % 4];
      const float power = tile::float_from_bits(bits & 0xff800000);
      bits = tile::bits_of(tile::multiply_add(power, 0x1p-11F, tile::float_from_bits(bits)));
    }
  }
};

template <Config kConfig, class Sum>
class TensorProducts {
  using Left = Fragments<kConfig, true>;
  using Right = Fragments<kConfig, false>;
  static constexpr Format kFormat = kConfig.left.format;
  static constexpr int kColumns = 2 * Right::kBlocks;

 public:
  static constexpr int kSteps = kConfig.depth_bytes / 32;

  __forceinline__ void load(u32 left_stage, u32 right_stage, int step) {
    left_[step % 2].load(left_stage + left_first_, step);
    right_[step % 2].load(right_stage + right_first_, step);
  }

  __forceinline__ void multiply(int step) {
    Left& left = left_[step % 2];
    Right& right = right_[step % 2];
    if constexpr (kFormat == Format::kTf32) {
      left.round_to_tf32();
      right.round_to_tf32();
    }
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
#pragma unroll
      for (int i = 0; i < Left::kBlocks; ++i) {
        // Back and forth, so that each instruction shares an operand with the one before.
        const int row = column % 2 == 0 ? i : Left::kBlocks - 1 - i;
        if (!kConfig.needs(step, 8 * column)) continue;
        const u32* const lines = right.registers[column / 2] + column % 2 * 2;
        if constexpr (kConfig.diagonal > 0 && kConfig.diagonal < 16) {
          add_blocks(sums_[row][column], left.registers[row], lines, column % 2);
        } else {
          add_product(sums_[row][column], left.registers[row], lines);
        }
      }
    }
  }

  /// Calls `put(left line, right line, run)`, where a run of sums goes along the right lines.
  template <class Put>
  __forceinline__ void for_each_sum(const Put& put) const {
    const u32 lane = tile::thread_index() % 32U;
    const u32 left = Layout<kConfig, true>::warp_first() + lane / 4;
    const u32 right = Layout<kConfig, false>::warp_first() + lane % 4 * 2;
#pragma unroll
    for (int row = 0; row < 2 * Left::kBlocks; ++row) {
#pragma unroll
      for (int column = 0; column < kColumns; ++column) {
        const Sum* const pair = sums_[row / 2][column] + row % 2 * 2;
        put(left + 8 * row, right + 8 * column, Run<Sum, 2>{pair[0], pair[1]});
      }
    }
  }

 private:
  static __forceinline__ void add_product(Sum* sums, const u32* left, const u32* right) {
    if constexpr (kFormat == Format::kFloat16) {
      tile::mma<tile::Float16>(sums, left, right);
    } else if constexpr (kFormat == Format::kBFloat16) {
      tile::mma<tile::BFloat16>(sums, left, right);
    } else if constexpr (kFormat == Format::kTf32) {
      tile::mma_tf32(sums, left, right);
    } else if constexpr (kFormat == Format::kFloat64) {
      tile::mma_float64(sums, left, right);
    } else {
      tile::mma_bytes<kFormat == Format::kInt8, kConfig.right.format == Format::kInt8>(sums, left,
                                                                                       right);
    }
  }

  /// Takes in turn the diagonal's blocks in one half of a step. A lane has the same block's depths
  /// and columns. The zeros beside a block do not keep a NaN in it, so the lanes must.
  static __forceinline__ void add_blocks(Sum* sums, const u32* left, const u32* right, int half) {
    const int own_block = tile::thread_index() % 4 * 2 / kConfig.diagonal;
#pragma unroll
    for (int block = 0; block < 8 / kConfig.diagonal; ++block) {
      const bool is_own = kConfig.diagonal == 8 || block == own_block;
      u32 factors[4];
      Sum found[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        factors[i] = is_own && i / 2 == half ? left[i] : 0;
        found[i] = sums[i];
      }
      add_product(found, factors, right);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] = is_own ? found[i] : sums[i];
    }
  }

  u32 left_first_ = Left::first_offset();
  u32 right_first_ = Right::first_offset();
  Left left_[2];
  Right right_[2];
  Sum sums_[Left::kBlocks][kColumns][4] = {};
};

}  // namespace treadle::matmul_sm80
