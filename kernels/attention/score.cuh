// What happens to scores between Q K^T and the softmax: soft cap, bias and ALiBi.
#pragma once

#include "attention/band.h"
#include "attention/bias.cuh"
#include "attention/score_parameters.h"
#include "attention/silu.cuh"
#include "attention/softmax.cuh"
#include "attention/values.cuh"

namespace treadle::attention {

/// Where a thread's two rows lie.
struct ThreadRows {
  int token[2];
  /// Counted from the tile's first head.
  int head[2];

  __forceinline__ ThreadRows(int pack_shift, int warp_first_token) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = tile::fragment_row(half);
      token[half] = warp_first_token + (row >> pack_shift);
      head[half] = row & ((1 << pack_shift) - 1);
    }
  }

  /// Where rows count through each token's `group` of heads.
  __forceinline__ ThreadRows(const tile::Divisor& group, int warp_first_row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      token[half] = group.divide(warp_first_row + tile::fragment_row(half));
      head[half] = group.remainder(warp_first_row + tile::fragment_row(half));
    }
  }
};

__forceinline__ DropoutRow dropout_row_of(const ScoreParameters& parameters, int batch,
                                          int first_head, const ThreadRows& rows, int half) {
  const u32 head = static_cast<u32>(batch) * parameters.heads + first_head + rows.head[half];
  return dropout_row(parameters.dropout.seed.at(0), parameters.dropout.offset.at(0), head,
                     rows.token[half]);
}

template <int kWidth, int kBlock>
__forceinline__ void drop_weights(tile::Accumulator<kBlock>& weights, const DropoutRow (&rows)[2],
                                  const ScoreParameters& parameters, int first_key) {
  const int own_key = first_key + tile::fragment_column();
#pragma unroll
  for (int i = 0; i < kWidth / 2; ++i) {
    if (!rows[weights.half(i)].keeps(own_key + weights.column(i), parameters.dropout.threshold)) {
      weights.values[i] = 0;
    }
  }
}

/// What O lacks where weights were dropped, or V is stored in FP8.
__forceinline__ float values_scale(const ScoreParameters& parameters, bool dropout, bool descales,
                                   int batch, int head) {
  const float kept = dropout ? parameters.dropout.keep_scale : 1;
  return descales ? kept * parameters.v_descale.at(batch, head) : kept;
}

/// What O is multiplied by, besides the softmax's normaliser.
template <ScoreConfig kConfig>
__forceinline__ float output_scale(const ScoreParameters& parameters, int batch, int head) {
  if constexpr (kConfig.silu) return parameters.scale;
  return values_scale(parameters, kConfig.dropout, is_float8(kConfig.cache), batch, head);
}

/// In score_function.cuh.
template <FunctionConfig kConfig, bool kByKeys = false>
class ScoreFunction;

/// `kBiasRun` is the `kRun` of bias.cuh.
template <ScoreConfig kConfig, int kBlock, int kBiasRun = 16>
class ScorePolicy {
 public:
  using Scores = tile::Accumulator<kBlock>;

  __forceinline__ void move_to(const ScoreParameters& parameters, const Visibility& visibility,
                               int batch, int first_head, const ThreadRows& rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = first_head + rows.head[half];
      if constexpr (is_float8(kConfig.cache)) {
        descale_[half] = parameters.k_descale.at(batch, first_head);
      }
      if constexpr (kConfig.alibi) {
        // A tile with no rows may belong to no batch entry.
        slope_[half] = visibility.rows > 0 ? head_value(parameters.alibi_slopes, batch, head) : 0;
        diagonal_[half] = rows.token[half] + visibility.diagonal;
      }
      if constexpr (kConfig.bias != Scalar::kNone)
        bias_.move_to(parameters.bias, half, batch, head, rows.token[half], visibility.rows);
    }
  }

  /// With an FP8 cache, after `move_to`: one more factor that a row's raw scores lack.
  __forceinline__ void descale_row(int half, float factor) { descale_[half] *= factor; }

  /// Descales, and leaves tanh of the scaled scores if there is a soft cap, or their halves for
  /// SiLU.
  template <int kWidth>
  __forceinline__ void cap(Scores& scores, const ScoreParameters& parameters) const {
    if constexpr (is_float8(kConfig.cache)) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) scores.values[i] *= descale_[Scores::half(i)];
    }
    if constexpr (kConfig.silu) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) scores.values[i] *= parameters.before_cap;
    }
    if constexpr (kConfig.softcap) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        scores.values[i] = hyperbolic_tangent(scores.values[i] * parameters.before_cap);
      }
    }
  }

  template <int kWidth, bool kInEights = false>
  __forceinline__ void add_terms(Scores& scores, const ScoreParameters& parameters,
                                 const Visibility& visibility, int first_column) const {
    add_slopes<kWidth>(scores, parameters, first_column);
    if constexpr (kConfig.bias != Scalar::kNone) {
      if (visibility.rows == 0 || visibility.columns == 0) return;
      bias_.template apply<kWidth, kInEights>(scores, parameters.bias, first_column,
                                              visibility.columns);
    }
  }

  /// `add_terms` where rows are keys. The whole warp calls it.
  __forceinline__ void add_terms_by_keys(Scores& scores, const ScoreParameters& parameters,
                                         const Visibility& visibility, int first_column,
                                         const ThreadRows& rows) const {
    add_slopes<kBlock>(scores, parameters, first_column);
    if constexpr (kConfig.bias != Scalar::kNone) {
      if (visibility.rows == 0 || visibility.columns == 0) return;
      bias_.apply_by_keys(scores, parameters.bias, first_column, visibility.columns,
                          !tile::any_lane(rows.token[1] >= visibility.rows));
    }
  }

  [[nodiscard]] __forceinline__ const auto& bias() const { return bias_; }

 private:
  /// The hardware's tanh is about as exact as a bf16 weight, but coarser than an fp16 one.
  static __forceinline__ float hyperbolic_tangent(float x) {
    if constexpr (kConfig.element == Scalar::kBFloat16) return tile::fast_tanh(x);
    return 1 - 2 * tile::fast_reciprocal(tile::fast_exp2(x * (2 * kLog2E)) + 1);
  }

  /// Scales, if that cannot wait, and adds ALiBi.
  template <int kWidth>
  __forceinline__ void add_slopes(Scores& scores, const ScoreParameters& parameters,
                                  int first_column) const {
    if constexpr (kConfig.scales_early()) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) scores.values[i] *= parameters.scale;
    }
    const int own_column = first_column + tile::fragment_column();
    if constexpr (kConfig.alibi) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        const int half = Scores::half(i);
        const float ahead = static_cast<float>(own_column - diagonal_[half]) + Scores::column(i);
        scores.values[i] -= slope_[half] * tile::absolute(ahead);
      }
    }
  }

  float descale_[2];
  float slope_[2];
  int diagonal_[2];
  BiasRows<kConfig.bias, kBiasRun> bias_;
};

}  // namespace treadle::attention
