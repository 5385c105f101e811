// Reads the bias of a thread's two rows of scores straight from global memory.
#pragma once

#include "attention/softmax.cuh"
#include "attention/values.cuh"
#include "tile/ptx/copy.cuh"
#include "tile/ptx/transpose.cuh"
#include "tile/warp.cuh"

namespace treadle::attention {

/// A bias that cannot be read in pairs is read `kRun` columns at a time, which bounds the registers
/// that its addresses take.
template <Scalar kType, int kRun>
class BiasRows {
  using Value = typename ScalarType<kType>::Type;
  struct alignas(2 * sizeof(Value)) Pair {
    Value first, second;
  };

 public:
  /// Rows past the length reread the last real one: their own may be NaN, or not exist.
  __forceinline__ void move_to(const Bias& bias, int half, int batch, int head, int row, int rows) {
    row_[half] = static_cast<const Value*>(bias.data) + batch * bias.batch_stride +
                 head * bias.head_stride + tile::lesser(row, rows - 1) * bias.row_stride;
  }

  /// With `kInEights` the whole warp calls it.
  template <int kWidth, bool kInEights, int kBlock>
  __forceinline__ void apply(tile::Accumulator<kBlock>& scores, const Bias& bias, int first_column,
                             int columns) const {
    const bool is_whole = first_column + kWidth <= columns;
    if constexpr (kInEights && sizeof(Value) <= 2 && kWidth % 32 == 0) {
      if (bias.in_eights && is_whole && first_column % 8 == 0)
        return apply_eights<kWidth>(scores, first_column);
    }
    if (bias.paired && is_whole) {
      apply_pairs<kWidth>(scores, first_column + tile::fragment_column());
    } else {
      apply_strided<kWidth>(scores, bias, first_column, columns - 1);
    }
  }

  /// Brings a later block into L2, unless all rows share it.
  template <int kWidth>
  __forceinline__ void prefetch(const Bias& bias, int first_column) const {
    if (first_column < 0 || bias.column_stride != 1 || bias.row_stride == 0) return;
    constexpr int kSector = 32 / sizeof(Value);
#pragma unroll
    for (int i = 0; i < 2 * tile::ceil_div(kWidth, 4 * kSector); ++i)
      tile::prefetch(row_[i % 2] + first_column + (i / 2 * 4 + tile::lane_index() % 4) * kSector);
  }

  /// Where rows are keys, along which a bias usually lies. The whole warp calls it, and
  /// `has_all_rows` says whether its 16 are all real.
  template <int kBlock>
  __forceinline__ void apply_by_keys(tile::Accumulator<kBlock>& scores, const Bias& bias,
                                     int first_column, int columns, bool has_all_rows) const {
    if (bias.column_stride == 0) {
#pragma unroll
      for (int i = 0; i < scores.kCount; ++i) {
        apply_one(scores.values[i], *row_[scores.half(i)]);
        // Or the compiler keeps the old scores beside the new, and spills.
        tile::pin(scores.values[i]);
      }
      return;
    }
    if constexpr (sizeof(Value) == 2) {
      if (bias.paired_rows && has_all_rows)
        return apply_transposed(scores, bias, first_column, columns - 1);
    }
    apply_strided<kBlock>(scores, bias, first_column, columns - 1);
  }

  /// For a later block, which is `heads_ahead` of this one.
  template <int kBlock>
  __forceinline__ void prefetch_by_keys(const Bias& bias, int first_column, int heads_ahead) const {
    if (first_column < 0 || bias.column_stride == 0) return;
#pragma unroll
    for (int i = 0; i < kBlock; i += 32) {
      tile::prefetch(at_column(row_[0] + heads_ahead * bias.head_stride, bias,
                               first_column + i + tile::lane_index()));
    }
  }

 private:
  static __forceinline__ void apply_one(float& score, Value bias) {
    if constexpr (kType != Scalar::kBool) {
      score += widen(bias);
    } else if (bias == 0) {
      score = minus_infinity();
    }
  }

  static __forceinline__ void apply_bits(float* scores, u32 pair) {
    apply_one(scores[0], Value{static_cast<tile::u16>(pair)});
    apply_one(scores[1], Value{static_cast<tile::u16>(pair >> 16)});
  }

  /// Columns are less than 4 GiB apart, which makes an address one instruction.
  static __forceinline__ const Value* at_column(const Value* row, const Bias& bias, u32 column) {
    const u32 stride = bias.column_stride * sizeof(Value);
    return reinterpret_cast<const Value*>(reinterpret_cast<const char*>(row) +
                                          u64{column} * stride);
  }

  template <int kWidth, int kBlock>
  __forceinline__ void apply_pairs(tile::Accumulator<kBlock>& scores, int own_column) const {
#pragma unroll
    for (int i = 0; i < kWidth / 2; i += 2) {
      const Value* const own = row_[scores.half(i)] + own_column;
      const Pair pair = *reinterpret_cast<const Pair*>(own + scores.column(i));
      apply_one(scores.values[i], pair.first);
      apply_one(scores.values[i + 1], pair.second);
    }
  }

  /// L1 looks up a request's rows one by one, so a quarter as many requests repay the shuffles.
  template <int kWidth, int kBlock>
  __forceinline__ void apply_eights(tile::Accumulator<kBlock>& scores, int first_column) const {
    struct alignas(8 * sizeof(Value)) Eight {
      u32 words[2 * sizeof(Value)];
    };
    const int own_column = first_column + 4 * tile::fragment_column();
#pragma unroll
    for (int column = 0; column < kWidth; column += 32) {
      Eight own[2];
#pragma unroll
      for (int half = 0; half < 2; ++half)
        own[half] = *reinterpret_cast<const Eight*>(row_[half] + own_column + column);
      float* const first = &scores.values[column / 2];
      if constexpr (sizeof(Value) == 2) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          tile::transpose_in_quad(own[half].words);
#pragma unroll
          for (int i = 0; i < 4; ++i) apply_bits(first + 4 * i + 2 * half, own[half].words[i]);
        }
      } else {
        // A word takes a pair from each row.
        u32 words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          words[i] = tile::pick_bytes(own[0].words[i / 2], own[1].words[i / 2],
                                      i % 2 == 0 ? 0x5410 : 0x7632);
        tile::transpose_in_quad(words);
#pragma unroll
        for (int i = 0; i < 16; ++i)
          apply_one(first[i], static_cast<Value>(words[i / 4] >> i % 4 * 8));
      }
    }
  }

  /// Reads pairs of rows, as the pass by queries would, and turns each 8 by 8 in registers.
  template <int kBlock>
  __forceinline__ void apply_transposed(tile::Accumulator<kBlock>& scores, const Bias& bias,
                                        int first_column, int last_column) const {
    constexpr int kInFlight = kBlock % 64 == 0 ? 64 : kBlock % 32 == 0 ? 32 : 16;
    const Value* const own = row_[0] - tile::fragment_row(0) + tile::fragment_column();
    const int own_column = first_column + tile::fragment_row(0);
#pragma unroll
    for (int done = 0; done < kBlock; done += kInFlight) {
      u32 pairs[kInFlight / 4];
#pragma unroll
      for (int i = 0; i < kInFlight / 4; ++i) {
        const u32 column = tile::lesser(own_column + done + i / 2 * 8, last_column);
        pairs[i] = *reinterpret_cast<const u32*>(at_column(own, bias, column) + i % 2 * 8);
      }
#pragma unroll
      for (int i = 0; i < kInFlight / 4; ++i)
        apply_bits(&scores.values[done / 2 + 2 * i], tile::transpose_matrix(pairs[i]));
    }
  }

  /// Columns past `last_column` reread it, and are masked afterwards.
  template <int kWidth, int kBlock>
  __forceinline__ void apply_strided(tile::Accumulator<kBlock>& scores, const Bias& bias,
                                     int first_column, int last_column) const {
    const int own_column = first_column + tile::fragment_column();
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      const bool starts_run = i > 0 && i % (kRun / 2) == 0;
      if (starts_run && first_column + scores.column(i) > last_column) return;
      const u32 column = tile::lesser(own_column + scores.column(i), last_column);
      apply_one(scores.values[i], *at_column(row_[scores.half(i)], bias, column));
    }
  }

  const Value* row_[2];
};

}  // namespace treadle::attention
