// One channel's arithmetic, on registers. `x` starts kWidth - 1 tokens before token 0.
#pragma once

#include "causal_conv/marks.cuh"

namespace treadle::causal_conv {

struct AllLinked {
  [[nodiscard]] constexpr bool has(int /*token*/, int /*lag*/) const { return true; }
};

template <int kWidth, class Linked = AllLinked>
__forceinline__ float convolve(const float* x, const float (&taps)[kWidth], int token, float sum,
                               const Linked& links = {}) {
#pragma unroll
  for (int tap = 0; tap < kWidth; ++tap) {
    if (links.has(token, kWidth - 1 - tap)) sum = multiply_add(taps[tap], x[token + tap], sum);
  }
  return sum;
}

/// The gradient at one input, given those at the outputs.
template <int kWidth, class Linked = AllLinked>
__forceinline__ float correlate(const float* slopes, const float (&taps)[kWidth], int token,
                                const Linked& links = {}) {
  float sum = 0;
#pragma unroll
  for (int lag = 0; lag < kWidth; ++lag) {
    if (links.has(token + lag, lag)) {
      sum = multiply_add(taps[kWidth - 1 - lag], slopes[token + lag], sum);
    }
  }
  return sum;
}

/// Adds one output's share to the gradients of the taps.
template <int kWidth, class Linked = AllLinked>
__forceinline__ void add_to_taps(const float* x, float slope, int token, float (&sums)[kWidth],
                                 const Linked& links = {}) {
#pragma unroll
  for (int tap = 0; tap < kWidth; ++tap) {
    if (links.has(token, kWidth - 1 - tap)) {
      sums[tap] = multiply_add(slope, x[token + tap], sums[tap]);
    }
  }
}

}  // namespace treadle::causal_conv
