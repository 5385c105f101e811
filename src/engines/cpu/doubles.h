// Moves evenly spaced elements of any float type to and from doubles.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "engines/cpu/evaluator.h"

namespace treadle::engines::cpu {

inline void read_doubles(const BatchKernels& kernels, DataType type, const std::byte* from,
                         std::int64_t stride, std::int64_t count, double* to) {
  const bool is_wide = type == DataType::kFloat64;
  std::array<float, kBatchElements> narrow;
  for (std::int64_t first = 0; first < count; first += kBatchElements) {
    const auto some = static_cast<int>(std::min<std::int64_t>(count - first, kBatchElements));
    kernels.reader(type)(from + first * stride * size_of(type), stride, some,
                         is_wide ? static_cast<void*>(to + first) : narrow.data());
    if (!is_wide) std::copy_n(narrow.begin(), some, to + first);
  }
}

inline void write_doubles(const BatchKernels& kernels, DataType type, const double* from,
                          std::int64_t count, std::byte* to, std::int64_t stride) {
  const bool is_wide = type == DataType::kFloat64;
  std::array<float, kBatchElements> narrow;
  for (std::int64_t first = 0; first < count; first += kBatchElements) {
    const auto some = static_cast<int>(std::min<std::int64_t>(count - first, kBatchElements));
    if (!is_wide) std::copy_n(from + first, some, narrow.begin());
    kernels.writer(type)(is_wide ? static_cast<const void*>(from + first) : narrow.data(), some,
                         to + first * stride * size_of(type), stride);
  }
}

}  // namespace treadle::engines::cpu
