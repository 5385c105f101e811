// Reading and writing single values whose type is named by a `Scalar`.
#pragma once

#include "attention/score_parameters.h"
#include "tile/ptx/math.cuh"

namespace treadle::attention {

template <Scalar kType>
struct ScalarType {
  using Type = tile::u8;
};
template <>
struct ScalarType<Scalar::kFloat16> {
  using Type = tile::Float16;
};
template <>
struct ScalarType<Scalar::kBFloat16> {
  using Type = tile::BFloat16;
};
template <>
struct ScalarType<Scalar::kFloat32> {
  using Type = float;
};
template <>
struct ScalarType<Scalar::kFloat64> {
  using Type = double;
};
template <>
struct ScalarType<Scalar::kFloat8E4M3> {
  using Type = tile::Float8E4M3;
};
template <>
struct ScalarType<Scalar::kFloat8E5M2> {
  using Type = tile::Float8E5M2;
};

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

__forceinline__ void store_value(void* data, Scalar type, i64 at, float value) {
  if (type == Scalar::kFloat32) {
    static_cast<float*>(data)[at] = value;
  } else if (type == Scalar::kFloat64) {
    static_cast<double*>(data)[at] = value;
  } else {
    static_cast<tile::u16*>(data)[at] = type == Scalar::kFloat16
                                            ? tile::pack<tile::Float16>(value, 0)
                                            : tile::pack<tile::BFloat16>(value, 0);
  }
}

}  // namespace treadle::attention
