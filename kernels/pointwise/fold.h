// How a reduction makes one value of many.
#pragma once

#include "pointwise/arithmetic.h"

namespace treadle::pointwise {

enum class Fold { kNone, kSum, kProduct, kMin, kMax, kMaxFromZero, kMean, kRootOfSum };

/// The total of no values. T is float, double or i64.
template <class T>
constexpr T empty_total(Fold fold) {
  if (fold != Fold::kMin && fold != Fold::kMax) return fold == Fold::kProduct ? 1 : 0;
  if constexpr (kIsReal<T>) {
    return __builtin_bit_cast(float, fold == Fold::kMin ? 0x7f800000U : 0xff800000U);
  } else {
    return fold == Fold::kMin ? kHighest<T> : kLowest<T>;
  }
}

template <class T>
constexpr T combine(Fold fold, T a, T b) {
  if (fold == Fold::kProduct) return multiply(a, b);
  if (fold == Fold::kMin) return smaller_of(a, b);
  return fold == Fold::kMax || fold == Fold::kMaxFromZero ? larger_of(a, b) : add(a, b);
}

}  // namespace treadle::pointwise
