// Vectors of the width that the including source file chose (see target.h).
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#include "engines/cpu/target.h"

namespace treadle::engines::cpu {
TREADLE_BEGIN_VECTOR_CODE

inline constexpr int kVectorBytes = TREADLE_VECTOR_BYTES;

template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T>
inline constexpr T kInfinity = std::numeric_limits<T>::infinity();

template <class T, int kCount>
struct VectorOf {
  using Type __attribute__((vector_size(kCount * sizeof(T)))) = T;
};

template <class T, int kCount = kLanes<T>>
using Vector = typename VectorOf<T, kCount>::Type;

/// Neither `load` nor `store` needs alignment.
template <class T, int kCount = kLanes<T>>
inline Vector<T, kCount> load(const T* from) {
  Vector<T, kCount> vector;
  std::memcpy(&vector, from, sizeof(vector));
  return vector;
}

template <class T, class V>
inline void store(T* to, V vector) {
  std::memcpy(to, &vector, sizeof(vector));
}

template <class T>
inline Vector<T> broadcast(T value) {
  return value - Vector<T>{};  // Adding zero would lose the sign of -0, and so cost an instruction.
}

/// 0, 1, 2 and so on.
template <class T>
inline Vector<T> lane_numbers() {
  static constexpr std::array<T, 16> kNumbers = {0, 1, 2,  3,  4,  5,  6,  7,
                                                 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kNumbers.data());
}

/// Gives `a` where either is NaN.
template <class V>
inline V larger(V a, V b) {
  return b > a ? b : a;
}

/// Cuts `a` and `b` into runs of kRun lanes, and interleaves their even runs or their odd runs.
template <int kRun, bool kOdd, class V, int... kLane>
inline V interleave(V a, V b, std::integer_sequence<int, kLane...> /*lanes*/) {
  constexpr int kCount = sizeof...(kLane);
  return __builtin_shufflevector(
      a, b, (((kLane & kRun) != 0 ? kCount + kLane - kRun : kLane) + (kOdd ? kRun : 0))...);
}

template <class T>
using Lanes = std::make_integer_sequence<int, kLanes<T>>;

template <class T, int kRun = kLanes<T> / 2>
inline T largest_lane(Vector<T> vector) {
  if constexpr (kRun == 0) {
    return vector[0];
  } else {
    return largest_lane<T, kRun / 2>(
        larger(vector, interleave<kRun, true>(vector, vector, Lanes<T>{})));
  }
}

template <class T, int kRun = kLanes<T> / 2>
inline T sum_of_lanes(Vector<T> vector) {
  if constexpr (kRun == 0) {
    return vector[0];
  } else {
    return sum_of_lanes<T, kRun / 2>(vector + interleave<kRun, true>(vector, vector, Lanes<T>{}));
  }
}

template <class T>
using Square = std::array<Vector<T>, kLanes<T>>;

template <class T, int kRun = kLanes<T> / 2>
[[gnu::always_inline]] inline void transpose(Square<T>& rows) {
#pragma GCC unroll 16
  for (int row = 0; row < kLanes<T>; ++row) {
    if ((row & kRun) != 0) continue;
    const Vector<T> upper = rows[row];
    const Vector<T> lower = rows[row | kRun];
    rows[row] = interleave<kRun, false>(upper, lower, Lanes<T>{});
    rows[row | kRun] = interleave<kRun, true>(upper, lower, Lanes<T>{});
  }
  if constexpr (kRun > 1) transpose<T, kRun / 2>(rows);
}

TREADLE_END_VECTOR_CODE
}  // namespace treadle::engines::cpu
