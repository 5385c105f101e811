// Reading and writing single values whose type is named by a `Scalar`.
#pragma once

#include "attention/score_parameters.h"
#include "tile/values.cuh"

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

using tile::widen;

__forceinline__ float head_value(const HeadValues& values, int batch, int head) {
  const i64 at = batch * values.batch_stride + head * values.head_stride;
  if (values.type == Scalar::kFloat64) return widen(static_cast<const double*>(values.data)[at]);
  return tile::load_value(values.data, values.type, at);
}

__forceinline__ void store_value(void* data, Scalar type, i64 at, float value) {
  if (type == Scalar::kFloat64) {
    static_cast<double*>(data)[at] = value;
  } else {
    tile::store_value(data, type, at, value);
  }
}

}  // namespace treadle::attention
