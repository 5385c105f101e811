// The running softmax of a thread's two rows.
#pragma once

#include "attention/tensor_rows.h"
#include "tile/tile.cuh"

namespace treadle::attention {

inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;
inline constexpr float kLowestFloat = -3.4028234663852886e38F;

__forceinline__ float minus_infinity() { return tile::float_from_bits(0xff800000); }

struct RowResult {
  /// Turns the accumulated P V into O.
  float normaliser;
  float lse;
};

/// The two terms of LSE = max + log(sum).
struct RowTerms {
  float max, sum;

  static __forceinline__ RowTerms of_empty_row() { return {minus_infinity(), 0}; }

  /// `peak` is in the scores' own units. Without a sink, pass -inf.
  static __forceinline__ RowTerms of(float peak, float total, float sink) {
    if (total == 0) peak = minus_infinity();
    const float max = tile::maximum(peak, sink);
    if (tile::absolute(max) == -minus_infinity()) return {max, max > 0 ? 1 : total};
    return {max, total * tile::fast_exp2((peak - max) * kLog2E) +
                     tile::fast_exp2((sink - max) * kLog2E)};
  }

  __forceinline__ void store(const TermArrays& arrays, i64 at) const {
    if (arrays.max != nullptr) arrays.max[at] = max;
    if (arrays.sum != nullptr) arrays.sum[at] = sum;
  }
};

/// With `kNatural`, scores keep their own units until the maximum has been subtracted. That costs
/// an instruction each, and is needed where a bias may be as low as the lowest float. Without it,
/// the largest weight of a row is 2 to the power of `kLift`.
template <bool kNatural, int kLift = 0>
struct Softmax {
  /// Starts finite, so that a row of -inf needs no special case.
  float peak[2] = {kLowestFloat, kLowestFloat};
  /// This thread's columns only; the quad's parts meet in `finish`.
  float sum[2] = {0, 0};

  /// Takes in the maximum of the first `kWidth` columns. `rescale` gets the factor by which earlier
  /// weights shrink.
  template <int kWidth, int kColumns>
  __forceinline__ void raise_peak(const tile::Accumulator<kColumns>& scores, float to_log2,
                                  float (&rescale)[2]) {
    float top[4] = {scores.values[0], scores.values[1], scores.values[2], scores.values[3]};
#pragma unroll
    for (int i = 4; i < kWidth / 2; i += 4) {
      top[0] = tile::maximum(top[0], scores.values[i]);
      top[1] = tile::maximum(top[1], scores.values[i + 1]);
      top[2] = tile::maximum(top[2], scores.values[i + 2]);
      top[3] = tile::maximum(top[3], scores.values[i + 3]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float row = tile::quad_maximum(tile::maximum(top[2 * half], top[2 * half + 1]));
      const float scaled = kNatural ? row : row * to_log2;
      const float next = tile::maximum(peak[half], kLift == 0 ? scaled : scaled - kLift);
      rescale[half] = tile::fast_exp2((peak[half] - next) * (kNatural ? kLog2E : 1));
      peak[half] = next;
      sum[half] *= rescale[half];
    }
  }

  /// Turns scores `kBegin` to `kEnd` into weights, counting through the first row and then the
  /// second. The first row's can thus start while the second's maximum is still being taken.
  template <int kWidth, int kBegin, int kEnd, int kColumns>
  __forceinline__ void exponentiate(tile::Accumulator<kColumns>& scores, float to_log2) {
    constexpr int kRow = kWidth / 4;
    exponentiate_row<0, kBegin, tile::lesser(kEnd, kRow)>(scores, to_log2);
    exponentiate_row<1, tile::greater(kBegin - kRow, 0), kEnd - kRow>(scores, to_log2);
  }

  [[nodiscard]] __forceinline__ RowResult finish(int half) const {
    const float total = tile::quad_sum(sum[half]);
    return {total == 0 ? 0 : tile::fast_reciprocal(total),
            peak[half] * (kNatural ? 1 : kLn2) + tile::fast_log2(total) * kLn2};
  }

  /// Every lane calls it, and gets those of the row that it names.
  [[nodiscard]] __forceinline__ RowTerms terms(bool second, float sink) const {
    const float totals[2] = {tile::quad_sum(sum[0]), tile::quad_sum(sum[1])};
    return RowTerms::of((second ? peak[1] : peak[0]) * (kNatural ? 1 : kLn2),
                        second ? totals[1] : totals[0], sink);
  }

 private:
  template <int kHalf, int kBegin, int kEnd, int kColumns>
  __forceinline__ void exponentiate_row(tile::Accumulator<kColumns>& scores, float to_log2) {
    const float top = peak[kHalf];
    float total = sum[kHalf];
#pragma unroll
    for (int own = kBegin; own < kEnd; ++own) {
      float& score = scores.values[scores.index(kHalf, own)];
      score = tile::fast_exp2(kNatural ? (score - top) * kLog2E
                                       : tile::multiply_add(score, to_log2, -top));
      total += score;
    }
    sum[kHalf] = total;
  }
};

/// LSE and the maximum as sparse attention gives them: without the sink, and with an LSE of +inf
/// where there is no key. `peak` is in the scores' own units, and either array may be null.
__forceinline__ void store_bare_statistics(float* lse_array, float* max_array, i64 at, float lse,
                                           float peak) {
  const bool is_empty = lse == minus_infinity();
  if (lse_array != nullptr) lse_array[at] = is_empty ? -lse : lse;
  if (max_array != nullptr) max_array[at] = is_empty ? lse : peak;
}

/// Adds one more logit, which has no value, to a finished row.
__forceinline__ RowResult with_sink(RowResult row, float sink) {
  const float peak = tile::maximum(row.lse, sink);
  if (tile::absolute(peak) == -minus_infinity()) return {0, peak};
  const float keys = tile::fast_exp2((row.lse - peak) * kLog2E);
  const float total = keys + tile::fast_exp2((sink - peak) * kLog2E);
  return {row.normaliser * keys * tile::fast_reciprocal(total),
          peak + tile::fast_log2(total) * kLn2};
}

}  // namespace treadle::attention
