// Single floating-point values, whose type may be known only at run time.
#pragma once

#include "tile/ptx/math.cuh"

namespace treadle::tile {

__forceinline__ float widen(Float16 value) { return to_float(value); }
__forceinline__ float widen(BFloat16 value) { return to_float(value); }
__forceinline__ float widen(float value) { return value; }
__forceinline__ float widen(double value) { return static_cast<float>(value); }

// `Type` is a family's own enumeration. `type` is its kFloat32, kFloat16 or kBFloat16.
template <class Type>
__forceinline__ float load_value(const void* data, Type type, i64 at) {
  if (type == Type::kFloat32) return static_cast<const float*>(data)[at];
  const u16 bits = static_cast<const u16*>(data)[at];
  return type == Type::kFloat16 ? widen(Float16{bits}) : widen(BFloat16{bits});
}

template <class Type>
__forceinline__ void store_value(void* data, Type type, i64 at, float value) {
  if (type == Type::kFloat32) {
    static_cast<float*>(data)[at] = value;
    return;
  }
  const u32 pair = type == Type::kFloat16 ? pack<Float16>(value, 0) : pack<BFloat16>(value, 0);
  static_cast<u16*>(data)[at] = static_cast<u16>(pair);
}

}  // namespace treadle::tile
