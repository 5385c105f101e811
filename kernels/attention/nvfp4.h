// Rounds values to NVFP4 and back, with no global scale. Shared by the host and the device.
#pragma once

#include "quantization/recipe.h"

namespace treadle::attention {

/// Elements that share a scale.
inline constexpr int kNvfp4Block = 16;
inline constexpr float kLeastNvfp4Scale = 0x1p-9F;

constexpr float nvfp4_scale(float amax) {
  using E4M3 = pointwise::Float8Bits<tile::Float8E4M3>;
  return E4M3::widen(E4M3::narrow(tile::greater(amax / 6, kLeastNvfp4Scale)));
}

/// NaN stays NaN.
constexpr float round_to_e2m1(float value) {
  // Floats next to `large` are spaced as E2M1 is next to the value, so the addition rounds.
  const float power = quantization::real(quantization::word(value) & 0x7f800000);
  const float large = tile::clamp(power, 1.0F, 4.0F) * 0x1.8p22F;
  return tile::clamp((value + large) - large, -6.0F, 6.0F);
}

/// One block, or what there is of it. The results are exact in float16 and bfloat16.
constexpr void round_to_nvfp4(float* values, int count) {
  float amax = 0;
  for (int i = 0; i < count; ++i) amax = tile::greater(amax, tile::greater(values[i], -values[i]));
  const float scale = nvfp4_scale(amax);
  for (int i = 0; i < count; ++i) values[i] = round_to_e2m1(values[i] / scale) * scale;
}

}  // namespace treadle::attention
