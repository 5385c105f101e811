// The types in which pointwise work is computed.
#pragma once

#include "treadle/tensor.h"

namespace treadle::graph {

/// The type in which values of `type` are held: float64, float32, int64, int32 or bool.
constexpr DataType held_as(DataType type) {
  switch (type) {
    case DataType::kFloat16:
    case DataType::kBFloat16:
    case DataType::kFloat8E4M3:
    case DataType::kFloat8E5M2:
      return DataType::kFloat32;
    case DataType::kInt8:
    case DataType::kUInt8:
      return DataType::kInt32;
    default:
      return type;
  }
}

/// The held type that serves both: a float before an integer, and then the wider.
constexpr DataType promote(DataType a, DataType b) {
  using enum DataType;
  for (const DataType type : {kFloat64, kFloat32, kInt64, kInt32}) {
    if (held_as(a) == type || held_as(b) == type) return type;
  }
  return kBool;
}

/// Whether values of `type` are held as floats.
constexpr bool is_real(DataType type) {
  return held_as(type) == DataType::kFloat32 || type == DataType::kFloat64;
}

}  // namespace treadle::graph
