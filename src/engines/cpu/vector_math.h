// Exponentials on vectors of float or double. NaN stays NaN.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <numbers>
#include <type_traits>

#include "engines/cpu/vector.h"

namespace treadle::engines::cpu {

/// 1 / n!, for as many n as bring the series of e^r within rounding error for |r| <= ln(2) / 2.
template <class T>
inline constexpr auto kExpSeries = [] {
  std::array<T, sizeof(T) == 4 ? 8 : 14> terms = {1};
  double factorial = 1;
  for (unsigned n = 1; n < terms.size(); ++n) {
    factorial *= n;
    terms[n] = static_cast<T>(1 / factorial);
  }
  return terms;
}();

TREADLE_BEGIN_VECTOR_CODE

/// e^x = power * (1 + excess), where `power` is a power of two, or 0 if that would be subnormal.
template <class T>
struct SplitExp {
  Vector<T> power, excess;
};

template <class T>
[[gnu::always_inline]] inline SplitExp<T> split_exp(Vector<T> x) {
  using Bits = Vector<std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>>;
  constexpr int kFractionBits = std::numeric_limits<T>::digits - 1;
  constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  // Adding this rounds to a whole number, and leaves its biased exponent in the lowest bits.
  constexpr T kRounder = static_cast<T>((std::uint64_t{3} << (kFractionBits - 1)) + kBias);
  // ln(2) in two parts, the first short enough that its product with any exponent is exact.
  constexpr auto kLn2High = static_cast<T>(45426.0 / 65536);
  constexpr auto kLn2Low = static_cast<T>(1.4286068203094172321e-6);

  x = larger(x, broadcast<T>(-kBias * std::numbers::ln2_v<T>));
  const Vector<T> rounded = x * std::numbers::log2e_v<T> + kRounder;
  const Vector<T> exponent = rounded - kRounder;
  const Vector<T> r = x - exponent * kLn2High - exponent * kLn2Low;
  Vector<T> series = broadcast(kExpSeries<T>.back());
#pragma GCC unroll 16
  for (int n = kExpSeries<T>.size() - 2; n >= 1; --n) series = series * r + kExpSeries<T>[n];
  const Bits power = __builtin_bit_cast(Bits, rounded) << kFractionBits;
  return {__builtin_bit_cast(Vector<T>, power), series * r};
}

/// e^x for x <= 0. Exactly 1 at 0, and exactly 0 at -inf.
template <class T>
[[gnu::always_inline]] inline Vector<T> exp_nonpositive(Vector<T> x) {
  const SplitExp<T> e = split_exp<T>(x);
  return e.power * e.excess + e.power;
}

/// Keeps its relative accuracy near 0, which matters once a soft cap multiplies it.
template <class T>
inline Vector<T> tanh(Vector<T> x) {
  const SplitExp<T> e = split_exp<T>(larger(x, -x) * T{-2});
  const Vector<T> exp_minus_one = e.power * e.excess + (e.power - T{1});
  const Vector<T> negative = exp_minus_one / (exp_minus_one + T{2});
  return x < T{0} ? negative : -negative;
}

TREADLE_END_VECTOR_CODE
}  // namespace treadle::engines::cpu
