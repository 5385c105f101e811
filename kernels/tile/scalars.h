// Scalar types and arithmetic for code shared by host and device. NVRTC has no system headers.
#pragma once

namespace treadle::tile {

using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

struct Float16 {
  u16 bits;
};
struct BFloat16 {
  u16 bits;
};
struct Float8E4M3 {
  u8 bits;
};
struct Float8E5M2 {
  u8 bits;
};

/// Read or written in one access.
template <int kCount>
struct alignas(4 * kCount) Floats {
  float values[kCount];
};

template <class A, class B>
inline constexpr bool kSameType = false;
template <class A>
inline constexpr bool kSameType<A, A> = true;

template <class T>
constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
constexpr T greater(T a, T b) {
  return a < b ? b : a;
}
template <class T>
constexpr T clamp(T value, T low, T high) {
  return lesser(greater(value, low), high);
}
template <class T>
constexpr T ceil_div(T value, T step) {
  return (value + step - 1) / step;
}
template <class T>
constexpr T round_up(T value, T step) {
  return ceil_div(value, step) * step;
}

/// Divides by multiplying. Both numbers are below 2^31, and the divisor is positive.
struct Divisor {
  i32 value;
  u32 multiplier, shift;

  static constexpr Divisor of(i32 value) {
    u32 shift = 31;
    while (u64{1} << (shift - 31) < static_cast<u64>(value)) ++shift;
    return {value, static_cast<u32>(ceil_div<u64>(u64{1} << shift, value)), shift};
  }

  [[nodiscard]] constexpr i32 divide(i32 number) const {
    return static_cast<i32>(u64{static_cast<u32>(number)} * multiplier >> shift);
  }
  [[nodiscard]] constexpr i32 remainder(i32 number) const {
    return number - divide(number) * value;
  }
};

}  // namespace treadle::tile
