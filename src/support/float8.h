// FP8 on the host, with the results of the GPU's conversions.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

namespace treadle::support {

struct Float8Format {
  int fraction_bits;
  int bias;
  /// The bits of the largest finite value. Those above are NaN, or first infinity if there is one.
  std::uint8_t largest;
  bool has_infinity;

  [[nodiscard]] float widen(std::uint8_t bits) const {
    const int magnitude = bits & 0x7f;
    const int exponent = magnitude >> fraction_bits;
    const int fraction = magnitude - (std::max(exponent - 1, 0) << fraction_bits);
    float value =
        std::ldexp(static_cast<float>(fraction), std::max(exponent, 1) - bias - fraction_bits);
    if (magnitude > largest) {
      value = has_infinity && magnitude == largest + 1 ? std::numeric_limits<float>::infinity()
                                                       : std::numeric_limits<float>::quiet_NaN();
    }
    return bits > 0x7f ? -value : value;
  }

  /// Rounds to nearest even. What is too large, infinity included, becomes the largest value.
  [[nodiscard]] std::uint8_t narrow(double value) const {
    if (std::isnan(value)) return 0x7f;
    const double size = std::min<double>(std::abs(value), widen(largest));
    const int exponent = std::max(std::ilogb(size), 1 - bias);
    const auto steps = static_cast<int>(std::nearbyint(std::ldexp(size, fraction_bits - exponent)));
    return (std::signbit(value) ? 0x80 : 0) | (((exponent + bias - 1) << fraction_bits) + steps);
  }
};

inline constexpr Float8Format kE4M3 = {3, 7, 0x7e, false};
inline constexpr Float8Format kE5M2 = {2, 15, 0x7b, true};

}  // namespace treadle::support
