// What happens to scores between Q K^T and the softmax: soft cap, bias and ALiBi; and, after
// it, dropout.
#pragma once

#include "attention/forward_shared.cuh"
#include "attention/softmax.cuh"

namespace treadle::attention {

__forceinline__ float widen(tile::Float16 value) { return tile::to_float(value); }
__forceinline__ float widen(tile::BFloat16 value) { return tile::to_float(value); }
__forceinline__ float widen(float value) { return value; }
__forceinline__ float widen(double value) { return static_cast<float>(value); }

__forceinline__ float head_value(const HeadValues& values, int batch, int head) {
  const i64 at = batch * values.batch_stride + head * values.head_stride;
  if (values.type == Scalar::kFloat32) return static_cast<const float*>(values.data)[at];
  if (values.type == Scalar::kFloat64) return widen(static_cast<const double*>(values.data)[at]);
  const tile::u16 bits = static_cast<const tile::u16*>(values.data)[at];
  return values.type == Scalar::kFloat16 ? widen(tile::Float16{bits}) : widen(tile::BFloat16{bits});
}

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
};

template <ForwardConfig kConfig>
class ScorePolicy {
 public:
  using Scores = tile::Accumulator<kConfig.key_block>;

  __forceinline__ void start_tile(const ForwardParameters& parameters, const Work& work,
                                  int warp_first_token) {
    const ThreadRows rows(parameters.pack_shift, warp_first_token);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = work.first_head + rows.head[half];
      if constexpr (kConfig.alibi) {
        slope_[half] = head_value(parameters.score.alibi_slopes, work.batch, head);
        diagonal_[half] = rows.token[half] + work.visibility.diagonal;
      }
      if constexpr (kConfig.dropout) {
        const DropoutParameters& dropout = parameters.score.dropout;
        dropout_[half] = dropout_row(dropout.seed.at(0), dropout.offset.at(0),
                                     static_cast<u32>(work.batch) * parameters.score.heads + head,
                                     rows.token[half]);
      }
      if constexpr (kConfig.bias != Scalar::kNone) {
        const Bias& bias = parameters.score.bias;
        // Rows past the length reread the last real one: their own may be NaN, or not exist.
        const int token = tile::lesser(rows.token[half], work.visibility.q_length - 1);
        bias_row_[half] =
            work.batch * bias.batch_stride + head * bias.head_stride + token * bias.row_stride;
      }
    }
  }

  template <int kWidth>
  __forceinline__ void modify(Scores& scores, const ScoreParameters& parameters, const Work& work,
                              int first_key) const {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      if constexpr (kConfig.softcap)
        scores.values[i] = cap(scores.values[i] * parameters.before_cap);
      if constexpr (kConfig.scales_early()) scores.values[i] *= parameters.scale;
    }
    const int own_key = first_key + tile::fragment_column();
    if constexpr (kConfig.alibi) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        const int half = Scores::half(i);
        const float ahead = static_cast<float>(own_key - diagonal_[half]) + Scores::column(i);
        scores.values[i] -= slope_[half] * tile::absolute(ahead);
      }
    }
    if constexpr (kConfig.bias != Scalar::kNone) {
      const int kv_length = work.visibility.kv_length;
      if (work.visibility.q_length == 0 || kv_length == 0) return;
      if (parameters.bias.paired && first_key + kWidth <= kv_length) {
        add_paired_bias<kWidth>(scores, parameters.bias, own_key);
      } else {
        add_strided_bias<kWidth>(scores, parameters.bias, own_key, kv_length - 1);
      }
    }
  }

  template <int kWidth>
  __forceinline__ void drop(Scores& weights, const ScoreParameters& parameters,
                            int first_key) const {
    if constexpr (kConfig.dropout) {
      const int own_key = first_key + tile::fragment_column();
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        const DropoutRow& row = dropout_[Scores::half(i)];
        if (!row.keeps(own_key + Scores::column(i), parameters.dropout.threshold)) {
          weights.values[i] = 0;
        }
      }
    }
  }

 private:
  /// The hardware's tanh is about as exact as a bf16 weight, but coarser than an fp16 one.
  static __forceinline__ float cap(float x) {
    if constexpr (kConfig.element == Scalar::kBFloat16) return tile::fast_tanh(x);
    return 1 - 2 * tile::fast_reciprocal(tile::fast_exp2(x * (2 * kLog2E)) + 1);
  }

  template <class Value>
  static __forceinline__ void apply_bias(float& score, Value bias) {
    if constexpr (kConfig.additive_bias()) {
      score += widen(bias);
    } else if (bias == 0) {
      score = minus_infinity();
    }
  }

  template <int kWidth>
  __forceinline__ void add_paired_bias(Scores& scores, const Bias& bias, int own_key) const {
    using Value = typename ScalarType<kConfig.bias>::Type;
    struct alignas(2 * sizeof(Value)) Pair {
      Value first, second;
    };
#pragma unroll
    for (int i = 0; i < kWidth / 2; i += 2) {
      const Value* row =
          static_cast<const Value*>(bias.data) + bias_row_[Scores::half(i)] + own_key;
      const Pair pair = *reinterpret_cast<const Pair*>(row + Scores::column(i));
      apply_bias(scores.values[i], pair.first);
      apply_bias(scores.values[i + 1], pair.second);
    }
  }

  /// Keys past `last_key` reread it, and are masked afterwards.
  template <int kWidth>
  __forceinline__ void add_strided_bias(Scores& scores, const Bias& bias, int own_key,
                                        int last_key) const {
    using Value = typename ScalarType<kConfig.bias>::Type;
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      const Value* row = static_cast<const Value*>(bias.data) + bias_row_[Scores::half(i)];
      const int key = tile::lesser(own_key + Scores::column(i), last_key);
      apply_bias(scores.values[i], row[key * bias.key_stride]);
    }
  }

  float slope_[2];
  int diagonal_[2];
  i64 bias_row_[2];
  DropoutRow dropout_[2];
};

}  // namespace treadle::attention
