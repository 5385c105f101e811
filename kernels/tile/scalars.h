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

}  // namespace treadle::tile
