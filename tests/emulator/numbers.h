#pragma once

#include <bit>

#include "device/instructions.h"

namespace treadle::emulator {

/// Each is written without branches, so that loops over them vectorise.
inline float widen_bfloat16(u16 bits) { return std::bit_cast<float>(u32{bits} << 16); }

inline float widen_float16(u16 bits) {
  const u32 sign = u32{bits & 0x8000U} << 16;
  const u32 exponent = bits & 0x7c00U;
  const u32 shifted = u32{bits & 0x7fffU} << 13;
  const u32 normal = shifted + (exponent == 0x7c00 ? 224U << 23 : 112U << 23);
  const u32 subnormal = std::bit_cast<u32>(static_cast<float>(bits & 0x3ff) * 0x1p-24F);
  return std::bit_cast<float>(sign | (exponent == 0 ? subnormal : normal));
}

float nearest_tf32(float value);

/// Element 0 or 1 of a register that packs two.
inline u16 half_of(u32 pair, int which) { return static_cast<u16>(pair >> (16 * which)); }

constexpr u32 bytes_of(Format format) {
  return format == Format::kFloat32 || format == Format::kTf32 ? 4 : 2;
}

}  // namespace treadle::emulator
