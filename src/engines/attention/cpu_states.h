// The softmax of some rows over some of their keys, and how two of those become one.
#pragma once

#include <algorithm>
#include <cstdint>

#include "engines/cpu/vector.h"
#include "engines/cpu/vector_math.h"

namespace treadle::engines::cpu {
TREADLE_BEGIN_VECTOR_CODE

/// The greater of two peaks, and what brings the sums under each to it.
template <class T>
struct Rescaling {
  T peak, first, second;
};

template <class T>
Rescaling<T> rescaling(T first, T second) {
  const T peak = std::max(first, second);
  const T reference = peak == -kInfinity<T> ? 0 : peak;  // -inf minus -inf would be NaN.
  const Vector<T> factors = exp_nonpositive<T>(Vector<T>{first - reference, second - reference});
  return {peak, factors[0], factors[1]};
}

/// For each row: the greatest logit, the sum of e^(logit - peak), and the values weighted so.
template <class T>
struct States {
  T* data;
  /// At least two more than `columns` padded to whole vectors.
  std::int64_t stride;
  std::int64_t columns;

  [[nodiscard]] T* output(int row) const { return data + row * stride; }
  [[nodiscard]] T& peak(int row) const { return output(row)[stride - 2]; }
  [[nodiscard]] T& sum(int row) const { return output(row)[stride - 1]; }

  void clear(int rows) const {
    std::fill(output(0), output(rows), T{0});
    for (int row = 0; row < rows; ++row) peak(row) = -kInfinity<T>;
  }

  /// Exact where either side saw no key. Two inlined copies might not round alike.
  [[gnu::noinline]] void fold(const States& later, int rows) const {
    for (int row = 0; row < rows; ++row) {
      const Rescaling<T> joint = rescaling(peak(row), later.peak(row));
      peak(row) = joint.peak;
      sum(row) = sum(row) * joint.first + later.sum(row) * joint.second;
      T* to = output(row);
      const T* from = later.output(row);
      for (std::int64_t i = 0; i < columns; i += kLanes<T>) {
        store(to + i, load(to + i) * joint.first + load(from + i) * joint.second);
      }
    }
  }
};

TREADLE_END_VECTOR_CODE
}  // namespace treadle::engines::cpu
