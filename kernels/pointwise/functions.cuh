// Everything that the device text of an expression calls.
#pragma once

#include "pointwise/arithmetic.h"
#include "tile/ptx/library.cuh"
#include "tile/ptx/math.cuh"

namespace treadle::pointwise {

namespace library = tile::library;
using library::ceil, library::floor, library::pow, library::exp, library::expm1, library::log,
    library::sqrt, library::rsqrt, library::sin, library::cos, library::tan, library::erf,
    library::tanh;

/// Names an input or a result of an expression.
template <int kNumber>
struct Slot {
  static constexpr int kValue = kNumber;
};

__forceinline__ double double_from_bits(u64 bits) { return __builtin_bit_cast(double, bits); }

__forceinline__ float magnitude(float x) { return library::fabs(x); }
__forceinline__ double magnitude(double x) { return library::fabs(x); }
__forceinline__ float modulo(float a, float b) { return library::fmod(a, b); }
__forceinline__ double modulo(double a, double b) { return library::fmod(a, b); }

__forceinline__ float normal_cdf(float x) {
  constexpr NormalTail kTail;
  const float t = magnitude(x);
  float power = kTail.coefficients[0];
#pragma unroll
  for (int i = 1; i < 8; ++i) power = tile::multiply_add(power, t, kTail.coefficients[i]);
  const float tail = tile::fast_exp2(tile::multiply_add(power, t, -1));
  return x < 0 ? tail : 1 - tail;
}
__forceinline__ double normal_cdf(double x) { return library::erfc(x * -0.7071067811865476) / 2; }

__forceinline__ float sigmoid(float x) {
  return tile::fast_reciprocal(1 + tile::fast_exp2(x * -1.44269504F));
}
__forceinline__ double sigmoid(double x) { return 1 / (1 + exp(-x)); }

template <class T>
__forceinline__ T softplus(T x) {
  return larger_of(x, T{0}) + library::log1p(exp(-magnitude(x)));
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
inline constexpr bool kConvertsFloat8 = false;
#else
inline constexpr bool kConvertsFloat8 = true;
#endif

/// Two values as a 16-bit or 8-bit float, `low` at the lower address.
template <class Stored>
__forceinline__ u32 narrow_pair(float low, float high) {
  if constexpr (sizeof(Stored) == 2) {
    return tile::pack<Stored>(low, high);
  } else if constexpr (kConvertsFloat8) {
    return tile::pack_float8<Stored>(low, high);
  } else {
    return Float8Bits<Stored>::narrow(low) | u32{Float8Bits<Stored>::narrow(high)} << 8;
  }
}

/// The element in the low bits.
template <class Stored, class Bits>
__forceinline__ Held<Stored> from_bits(Bits bits) {
  if constexpr (kSameType<Stored, double>) {
    return double_from_bits(bits);
  } else if constexpr (kSameType<Stored, float>) {
    return tile::float_from_bits(static_cast<u32>(bits));
  } else if constexpr (kSameType<Stored, bool>) {
    return static_cast<u8>(bits) != 0;
  } else if constexpr (!__is_class(Stored)) {
    return static_cast<Stored>(bits);
  } else if constexpr (sizeof(Stored) == 2) {
    return tile::to_float(Stored{static_cast<u16>(bits)});
  } else if constexpr (kConvertsFloat8) {
    return from_bits<tile::Float16>(tile::to_float16_pair<Stored>(static_cast<u8>(bits)));
  } else {
    return Float8Bits<Stored>::widen(static_cast<u8>(bits));
  }
}

/// The nearest element, in the low bits and with zeros above.
template <class Stored>
__forceinline__ auto to_bits(Held<Stored> value) {
  if constexpr (sizeof(Stored) == 8) {
    return __builtin_bit_cast(u64, value);
  } else if constexpr (sizeof(Stored) == 4) {
    return __builtin_bit_cast(u32, value);
  } else if constexpr (__is_class(Stored)) {
    return narrow_pair<Stored>(value, 0);
  } else {
    return u32{static_cast<u8>(cast<Stored>(value))};
  }
}

template <class Stored>
__forceinline__ Held<Stored> round_to(Held<Stored> value) {
  return from_bits<Stored>(to_bits<Stored>(value));
}

/// The same, but with one or two instructions for the floats of these. See `codegen::Accuracy`.
namespace approximate {

using namespace pointwise;

#define TREADLE_APPROXIMATE(name, of_floats)      \
  template <class T, class... Others>             \
  __forceinline__ T name(T x, Others... others) { \
    if constexpr (kSameType<T, float>) {          \
      return of_floats;                           \
    } else {                                      \
      return pointwise::name(x, others...);       \
    }                                             \
  }
TREADLE_APPROXIMATE(tanh, tile::fast_tanh(x))
TREADLE_APPROXIMATE(exp, tile::fast_exp2(x * 1.44269504F))
TREADLE_APPROXIMATE(log, tile::fast_log2(x) * 0.693147181F)
TREADLE_APPROXIMATE(divide, x* tile::fast_reciprocal(others...))
TREADLE_APPROXIMATE(sqrt, tile::fast_sqrt(x))
TREADLE_APPROXIMATE(sin, tile::fast_sin(x))
TREADLE_APPROXIMATE(cos, tile::fast_cos(x))
TREADLE_APPROXIMATE(tan, tile::fast_sin(x) * tile::fast_reciprocal(tile::fast_cos(x)))
#undef TREADLE_APPROXIMATE

}  // namespace approximate
}  // namespace treadle::pointwise
