// Reading and writing single values whose type is named by a `Scalar`.
#pragma once

#include "attention/score_parameters.h"
#include "tile/ptx/thread.cuh"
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

/// Every lane calls it. The bits of magnitudes are ordered as they are, with NaN on top.
__forceinline__ void raise_amax(u32* amax, float value) {
  const u32 top = tile::warp_maximum(tile::bits_of(value) & 0x7fffffff);
  // A stale value is only too low, and reading it spares most of the atomics.
  if (tile::thread_index() % 32 == 0 && top > *amax) tile::atomic_maximum(amax, top);
}

}  // namespace treadle::attention
