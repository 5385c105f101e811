// Rounds the weights and the score gradients to FP8 or NVFP4, in kernels that multiply in 16 bits.
#pragma once

#include "attention/nvfp4.h"
#include "attention/score.cuh"
#include "attention/values.cuh"
#include "pointwise/float8_pair.cuh"

namespace treadle::attention {

/// Multiplies by `scale`, and rounds to the nearest finite value.
template <Rounding kRounding, int kColumns>
__forceinline__ void round_to_float8(tile::Accumulator<kColumns>& values, float scale) {
  constexpr Scalar kType = kRounding == Rounding::kE4M3 ? Scalar::kFloat8E4M3 : Scalar::kFloat8E5M2;
  using Float8 = typename ScalarType<kType>::Type;
#pragma unroll
  for (int i = 0; i < values.kCount; i += 2) {
    const tile::u32 pair = tile::to_float16_pair<Float8>(
        pointwise::float8_pair<Float8>(values.values[i] * scale, values.values[i + 1] * scale));
    values.values[i] = widen(tile::Float16{static_cast<tile::u16>(pair)});
    values.values[i + 1] = widen(tile::Float16{static_cast<tile::u16>(pair >> 16)});
  }
}

/// `nvfp4_scale` in a few instructions. It may differ at a tie.
__forceinline__ float fast_nvfp4_scale(float amax) {
  const float exact = tile::maximum(amax * (1.0F / 6), kLeastNvfp4Scale);
  const tile::u32 pair =
      tile::to_float16_pair<tile::Float8E4M3>(pointwise::float8_pair<tile::Float8E4M3>(exact, 0));
  return widen(tile::Float16{static_cast<tile::u16>(pair)});
}

/// For the forward pass, whose weights lack their row's normaliser until the end.
struct ForwardRounding {
  /// In base 2.
  float lse[2];

  /// `first` is that of the tile's first head at token 0.
  __forceinline__ void move_to(const float* first, const TensorRows& layout, const ThreadRows& rows,
                               int length) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool is_real = rows.token[half] < length;
      lse[half] = is_real ? first[layout.offset(rows.head[half], rows.token[half])] * kLog2E : 0;
    }
  }

  template <int kWidth, bool kNatural, int kColumns>
  __forceinline__ void apply(tile::Accumulator<kColumns>& weights,
                             const Softmax<kNatural>& softmax) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float lacking = softmax.peak[half] * (kNatural ? kLog2E : 1) - lse[half];
      // The bounds keep both factors finite. Below the lower one, every weight rounds to 0.
      const float exponent = tile::minimum(tile::maximum(lacking, -24), 0);
      const float normaliser = tile::fast_exp2(exponent);
      const float inverse = tile::fast_exp2(-exponent);
#pragma unroll
      for (int own = 0; own < kWidth / 4; own += 4) {
        const auto at = [&](int i) -> float& {
          return weights.values[weights.index(half, own + i)];
        };
        const float top = tile::maximum(tile::maximum(at(0), at(1)), tile::maximum(at(2), at(3)));
        const float scale = fast_nvfp4_scale(tile::quad_maximum(top) * normaliser);
        const float down = normaliser * tile::fast_reciprocal(scale);
#pragma unroll
        for (int i = 0; i < 4; ++i) at(i) = round_to_e2m1(at(i) * down) * (scale * inverse);
      }
    }
  }
};

/// For the backward pass. Rows from `length` on are padding, and may hold anything.
template <RoundingConfig kConfig, bool kByKeys>
class BackwardRounding {
 public:
  __forceinline__ explicit BackwardRounding(const RoundingParameters& parameters)
      : parameters_(parameters) {
    if constexpr (kConfig.weights == Rounding::kE4M3 || kConfig.weights == Rounding::kE5M2) {
      weight_scale_ = *parameters.weight_scale;
    }
    if constexpr (kConfig.score_gradients != Rounding::kNone) {
      gradient_scale_ = *parameters.score_gradient_scale * parameters.score_gradient_factor;
    }
  }

  /// The rows are keys, so a warp's 16 are a block of NVFP4.
  template <int kColumns>
  __forceinline__ void round_weights(tile::Accumulator<kColumns>& weights, const ThreadRows& rows,
                                     int length) const {
    if constexpr (kConfig.weights == Rounding::kNvfp4) {
#pragma unroll
      for (int own = 0; own < kColumns / 4; ++own) {
        float& upper = weights.values[weights.index(0, own)];
        float& lower = weights.values[weights.index(1, own)];
        float top =
            tile::maximum(rows.token[0] < length ? upper : 0, rows.token[1] < length ? lower : 0);
#pragma unroll
        for (int bit = 4; bit < 32; bit *= 2) top = tile::maximum(top, tile::shuffle_xor(top, bit));
        const float scale = fast_nvfp4_scale(top);
        const float down = tile::fast_reciprocal(scale);
        upper = round_to_e2m1(upper * down) * scale;
        lower = round_to_e2m1(lower * down) * scale;
      }
    } else if constexpr (kConfig.weights != Rounding::kNone) {
      round_to_float8<kConfig.weights>(weights, weight_scale_);
    }
  }

  template <int kColumns>
  __forceinline__ void round_gradients(tile::Accumulator<kColumns>& gradients,
                                       const ThreadRows& rows, int length) {
    if constexpr (kMeasures) {
      float top[2] = {amax_, amax_};
#pragma unroll
      for (int i = 0; i < gradients.kCount; ++i) {
        float& row = top[gradients.half(i)];
        row = tile::maximum_or_nan(row, tile::absolute(gradients.values[i]));
      }
      amax_ = tile::maximum_or_nan(rows.token[0] < length ? top[0] : amax_,
                                   rows.token[1] < length ? top[1] : amax_);
    }
    if constexpr (kConfig.score_gradients != Rounding::kNone) {
      round_to_float8<kConfig.score_gradients>(gradients, gradient_scale_);
    }
  }

  /// Every lane calls it, after its last block.
  __forceinline__ void finish() const {
    if constexpr (kMeasures) {
      raise_amax(parameters_.score_gradient_amax, amax_ * parameters_.score_gradient_factor);
    }
  }

 private:
  /// The pass by keys is the one that always runs.
  static constexpr bool kMeasures = kConfig.measures && kByKeys;

  const RoundingParameters& parameters_;
  float weight_scale_ = 1;
  float gradient_scale_ = 1;
  float amax_ = 0;
};

}  // namespace treadle::attention
