// What is done to the scores between Q K^T and the softmax, and to the weights after it.
#pragma once

#include "attention/dropout.h"
#include "attention/function_parameters.h"
#include "attention/sequence.h"
#include "tile/scalars.h"

namespace treadle::attention {

enum class Scalar : int {
  kNone,
  kBool,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kFloat8E4M3,
  kFloat8E5M2
};

constexpr bool is_float8(Scalar type) {
  return type == Scalar::kFloat8E4M3 || type == Scalar::kFloat8E5M2;
}

enum class Rounding : int { kNone, kE4M3, kE5M2, kNvfp4 };

/// What rounding.cuh does to P and dS.
struct RoundingConfig {
  Rounding weights, score_gradients;
  /// Takes the amax of dS.
  bool measures;

  [[nodiscard]] constexpr bool any() const {
    return weights != Rounding::kNone || score_gradients != Rounding::kNone || measures;
  }
};

/// The part that is compiled in.
struct ScoreConfig {
  Scalar element;
  /// Of K and V: `element`, or FP8.
  Scalar cache;
  Scalar bias;
  bool softcap;
  bool alibi;
  bool dropout;
  /// The scale is positive, so it can wait until after the mask and the row maximum.
  bool positive_scale;
  FunctionConfig function = {};
  RoundingConfig rounding = {};
  /// The weights are those of silu.cuh. None of the above then applies.
  bool silu = false;

  [[nodiscard]] constexpr bool additive_bias() const {
    return bias != Scalar::kNone && bias != Scalar::kBool;
  }
  /// Whether a score may be as low as the lowest float; see `Softmax`.
  [[nodiscard]] constexpr bool natural() const { return additive_bias() || function.is_complete; }
  /// Whether the scores are multiplied by the scale before the softmax sees them.
  [[nodiscard]] constexpr bool scales_early() const {
    if (function.is_complete) return false;
    return additive_bias() || alibi || (!positive_scale && !softcap && !function.present);
  }
  /// Whether anything is kept in registers for each row.
  [[nodiscard]] constexpr bool plain() const {
    return bias == Scalar::kNone && !alibi && !dropout && !is_float8(cache) &&
           !function.is_placed && rounding.weights != Rounding::kNvfp4;
  }
};

/// A value for each batch entry and head, of any float type.
struct HeadValues {
  const void* data;
  i64 batch_stride, head_stride;
  Scalar type;
};

/// What an FP8 cache's values are multiplied by, for each batch entry and head of the cache.
struct Descale {
  const float* data;
  i64 batch_stride, head_stride;
  tile::Divisor query_heads;

  [[nodiscard]] float at(i32 batch, i32 query_head) const {
    if (data == nullptr) return 1;
    return data[batch * batch_stride + query_heads.divide(query_head) * head_stride];
  }
};

struct Bias {
  const void* data;
  i64 batch_stride, head_stride, row_stride, column_stride;
  /// Each even column and the next can be read as one aligned value.
  bool paired;
  /// So can each even row and the next, and columns differ.
  bool paired_rows;
  /// So can eight columns, and rows differ.
  bool in_eights;
};

struct RoundingParameters {
  const float *weight_scale, *score_gradient_scale;
  /// The bits of a float.
  u32* score_gradient_amax;
  /// What a kernel's dS lacks of the gradient at Q K^T.
  float score_gradient_factor;
};

struct ScoreParameters {
  /// Raw scores are multiplied by `before_cap` on their way into tanh, and then by `scale` if the
  /// configuration scales early. `to_log2` brings the result into base 2. With SiLU, `scale` is
  /// what the weights lack.
  float before_cap, scale, to_log2;
  i32 heads;
  Bias bias;
  HeadValues alibi_slopes, sinks;
  DropoutParameters dropout;
  Descale k_descale, v_descale;
};

}  // namespace treadle::attention
