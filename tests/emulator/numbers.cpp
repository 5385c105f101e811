#include "numbers.h"

#include <cmath>

#include "fault.h"
#include "support/float8.h"

namespace treadle::emulator {
namespace {

constexpr u16 kNan = 0x7fff;

/// Drops the low `bits`, rounding to nearest even.
u32 round_off(u32 value, int bits) {
  return (value + (1U << (bits - 1)) - 1 + ((value >> bits) & 1)) >> bits;
}

u32 float16_magnitude(float magnitude) {
  if (magnitude >= 0x1p16F) return 0x7c00;
  if (magnitude < 0x1p-14F) return static_cast<u32>(std::nearbyint(magnitude * 0x1p24F));
  return round_off(std::bit_cast<u32>(magnitude) - (112U << 23), 13);
}

}  // namespace

void report_bad_division() { fail("an integer division by zero, or one that overflows"); }

float widen(Format format, u16 bits) {
  return format == Format::kBFloat16 ? widen_bfloat16(bits) : widen_float16(bits);
}

u16 narrow(Format format, float value) {
  if (std::isnan(value)) return kNan;
  if (format == Format::kBFloat16)
    return static_cast<u16>(round_off(std::bit_cast<u32>(value), 16));
  return static_cast<u16>((std::signbit(value) ? 0x8000U : 0) | float16_magnitude(std::abs(value)));
}

float nearest_tf32(float value) {
  if (std::isnan(value)) return std::nanf("");
  return std::bit_cast<float>(round_off(std::bit_cast<u32>(value), 13) << 13);
}

float widen_float8(bool five_exponent_bits, u8 bits) {
  return (five_exponent_bits ? support::kE5M2 : support::kE4M3).widen(bits);
}

u8 narrow_float8(bool five_exponent_bits, float value) {
  return (five_exponent_bits ? support::kE5M2 : support::kE4M3).narrow(value);
}

}  // namespace treadle::emulator
