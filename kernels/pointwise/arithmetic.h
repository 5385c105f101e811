// The operations of an expression that need no mathematical library.
// The CPU engine includes this too, so both give the same answers at the edges.
#pragma once

#include "tile/scalars.h"

namespace treadle::pointwise {

using tile::i32;
using tile::i64;
using tile::kSameType;
using tile::u16;
using tile::u32;
using tile::u64;
using tile::u8;

template <class T>
inline constexpr bool kIsReal = kSameType<T, float> || kSameType<T, double>;

template <class Stored>
constexpr auto held_value() {
  if constexpr (__is_class(Stored))
    return 0.0F;
  else if constexpr (sizeof(Stored) == 1 && !kSameType<Stored, bool>)
    return 0;
  else
    return Stored{};
}

/// The type in which the values of a stored type are computed.
template <class Stored>
using Held = decltype(held_value<Stored>());

// Integers wrap.
template <class T>
constexpr T add(T a, T b) {
  if constexpr (kIsReal<T>)
    return a + b;
  else
    return static_cast<T>(static_cast<u64>(a) + static_cast<u64>(b));
}
template <class T>
constexpr T subtract(T a, T b) {
  if constexpr (kIsReal<T>)
    return a - b;
  else
    return static_cast<T>(static_cast<u64>(a) - static_cast<u64>(b));
}
template <class T>
constexpr T multiply(T a, T b) {
  if constexpr (kIsReal<T>)
    return a * b;
  else
    return static_cast<T>(static_cast<u64>(a) * static_cast<u64>(b));
}
template <class T>
constexpr T negate(T a) {
  if constexpr (kIsReal<T>)
    return -a;
  else
    return subtract(T{0}, a);
}

// An integer divided by 0 gives 0, and so does its remainder.
template <class T>
constexpr T divide(T a, T b) {
  if constexpr (kIsReal<T>)
    return a / b;
  else
    return b == 0 ? 0 : b == -1 ? negate(a) : a / b;
}
template <class T>
requires(!kIsReal<T>) constexpr T modulo(T a, T b) { return b == 0 || b == -1 ? 0 : a % b; }
template <class T>
requires(!kIsReal<T>) constexpr T magnitude(T a) { return a < 0 ? negate(a) : a; }

// NaN wins.
template <class T>
constexpr T larger_of(T a, T b) {
  return (a < b) | (b != b) ? b : a;
}
template <class T>
constexpr T smaller_of(T a, T b) {
  return (b < a) | (b != b) ? b : a;
}

template <class T>
constexpr bool is_equal(T a, T b) {
  return a == b;
}
template <class T>
constexpr bool is_less(T a, T b) {
  return a < b;
}
template <class T>
constexpr bool is_at_most(T a, T b) {
  return a <= b;
}
constexpr bool is_false(bool a) { return !a; }
constexpr bool both(bool a, bool b) { return a && b; }
constexpr bool either(bool a, bool b) { return a || b; }
template <class T>
constexpr T choose(T a, T b, bool mask) {
  return mask ? a : b;
}

template <class Integer>
inline constexpr i64 kHighest = kSameType<Integer, u8>
                                    ? 255
                                    : static_cast<i64>((u64{1} << (8 * sizeof(Integer) - 1)) - 1);
template <class Integer>
inline constexpr i64 kLowest = kSameType<Integer, u8> ? 0 : -kHighest<Integer> - 1;

/// Between bool, integers, float and double. Integers saturate, and NaN becomes 0.
template <class To, class From>
constexpr To cast(From x) {
  if constexpr (kSameType<To, bool>) {
    return x != 0;
  } else if constexpr (kIsReal<To> || (!kIsReal<From> && sizeof(To) > sizeof(From)) ||
                       kSameType<To, From>) {
    return static_cast<To>(x);
  } else {
    if (x >= static_cast<From>(kHighest<To>)) return static_cast<To>(kHighest<To>);
    if (x <= static_cast<From>(kLowest<To>)) return static_cast<To>(kLowest<To>);
    return x != x ? To{0} : static_cast<To>(x);
  }
}

/// The high half of an int64 counts only where the value does not fit an int32.
template <class T>
constexpr u32 folded_word(T x) {
  if constexpr (kSameType<T, i32>) {
    return static_cast<u32>(x);
  } else {
    const auto whole = static_cast<u64>(cast<i64>(x));
    return static_cast<u32>(whole) + static_cast<u32>((whole + (1U << 31)) >> 32) * 0x85ebca6bU;
  }
}

/// Its high bits are the best mixed, so compare it with a threshold.
template <class T>
constexpr T hash(T key, T counter) {
  const u32 word = folded_word(key);
  const u64 product = u64{word + (folded_word(counter) + 1) * 0x9e3779b9U} * 0xd2511f53U;
  const u32 mixed = static_cast<u32>(product >> 32) ^ static_cast<u32>(product) ^ word;
  return static_cast<T>(static_cast<i32>(mixed * 0xcd9e8d57U));
}

/// FP8 without the instructions for it, and with their results.
template <class Float8>
struct Float8Bits {
  static constexpr bool kHasInfinity = kSameType<Float8, tile::Float8E5M2>;
  static constexpr u32 kDropped = kHasInfinity ? 21 : 20;
  static constexpr u32 kRebias = (kHasInfinity ? 127U - 15U : 127U - 7U) << 23;
  static constexpr u32 kLargest = kHasInfinity ? 0x7b : 0x7e;
  /// Floats next to this are spaced as FP8 subnormals are.
  static constexpr u32 kSubnormalBase = kRebias + ((kDropped + 1) << 23);

  static constexpr float real(u32 bits) { return __builtin_bit_cast(float, bits); }

  static constexpr float widen(u8 bits) {
    const u32 size = bits & 0x7fU;
    float value = real((size << kDropped) + kRebias);
    if (size << kDropped < 1U << 23) value = real(kSubnormalBase + size) - real(kSubnormalBase);
    if (size > kLargest) value = real(kHasInfinity && size == 0x7c ? 0x7f800000U : 0x7fc00000U);
    return bits > 0x7f ? -value : value;
  }

  static constexpr u8 narrow(float value) {
    const u32 bits = __builtin_bit_cast(u32, value);
    const u32 size = bits & 0x7fffffffU;
    if (size > 0x7f800000U) return 0x7f;
    u32 result = (size - kRebias + (1U << (kDropped - 1)) - 1 + (size >> kDropped & 1)) >> kDropped;
    if (size < kRebias + (1U << 23)) {
      result = __builtin_bit_cast(u32, real(size) + real(kSubnormalBase)) - kSubnormalBase;
    }
    return static_cast<u8>(tile::lesser(result, kLargest) | (bits >> 24 & 0x80));
  }
};

/// The normal distribution's tail beyond t >= 0 is 2^(p(t) - 1), where p has these coefficients
/// from t^8 down to t. A minimax fit: the tail is within 7e-8, and within a part in 4000 up to
/// t = 6. Beyond that p keeps falling, so t needs no clamp.
struct NormalTail {
  float coefficients[8] = {-7.71278735e-07F, 1.36691979e-05F,  -6.15779936e-05F, -4.35770955e-04F,
                           7.43802404e-03F,  -5.27343266e-02F, -4.59140331e-01F, -1.15111136e+00F};
};

}  // namespace treadle::pointwise
