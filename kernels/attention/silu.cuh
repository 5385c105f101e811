// HSTU's weights, which take the place of the softmax: SiLU of each score, with no sum over a row.
//
// With h half the score and t = tanh(h), the weight is h + h t. Twice its slope is
// 1 + t + h (1 - t^2). The scores that arrive here are halved already.
#pragma once

#include "attention/score_parameters.h"
#include "attention/softmax.cuh"
#include "tile/tile.cuh"

namespace treadle::attention {

/// Has the members of a Softmax whose peak never moves.
struct SiluWeights {
  float peak[2] = {0, 0};
  float sum[2] = {0, 0};

  template <int kWidth, int kColumns>
  __forceinline__ void raise_peak(const tile::Accumulator<kColumns>& /*scores*/, float /*to_log2*/,
                                  float (&rescale)[2]) {
    rescale[0] = rescale[1] = 1;
  }

  template <int kWidth, int kBegin, int kEnd, int kColumns>
  __forceinline__ void exponentiate(tile::Accumulator<kColumns>& scores, float /*to_log2*/) {
#pragma unroll
    for (int i = kBegin; i < kEnd; ++i) {
      float& half = scores.values[i];
      half = tile::multiply_add(half, tile::fast_tanh(half), half);
      // No sum holds it in its place.
      tile::pin(half);
    }
  }

  [[nodiscard]] static __forceinline__ RowResult finish(int /*half*/) { return {1, 0}; }
};

/// Rounds the weights of scores `kBegin` to `kEnd` into `weights` if they are wanted. Leaves twice
/// the slope, less 1, in their place.
template <int kBegin, int kEnd, bool kWanted, class Element, int kColumns>
__forceinline__ void differentiate_silu(tile::Accumulator<kColumns>& scores,
                                        tile::RegisterTile<Element, kColumns>& weights) {
#pragma unroll
  for (int i = kBegin; i < kEnd; i += 2) {
    float pair[2];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float half = scores.values[i + j];
      const float tanh = tile::fast_tanh(half);
      pair[j] = tile::multiply_add(half, tanh, half);
      scores.values[i + j] = tile::multiply_add(half, tile::multiply_add(-tanh, tanh, 1.0F), tanh);
    }
    if constexpr (kWanted) weights.values[i / 2] = tile::pack<Element>(pair[0], pair[1]);
  }
}

template <bool kSilu, bool kNatural>
struct NormaliserOf {
  using Type = Softmax<kNatural>;
};
template <bool kNatural>
struct NormaliserOf<true, kNatural> {
  using Type = SiluWeights;
};
/// What turns scores into weights.
template <ScoreConfig kConfig>
using Normaliser = typename NormaliserOf<kConfig.silu, kConfig.natural()>::Type;

/// A score that gives no weight and no slope. For SiLU it is finite, and its tanh is exactly -1.
template <ScoreConfig kConfig>
__forceinline__ float hidden_score() {
  return kConfig.silu ? -1024.0F : minus_infinity();
}

}  // namespace treadle::attention
