// Rounds rows of weights and of score gradients to FP8 or NVFP4, and measures them.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <span>

#include "attention/nvfp4.h"
#include "graph/attention.h"

namespace treadle::engines::cpu {

using E4M3 = pointwise::Float8Bits<tile::Float8E4M3>;
using E5M2 = pointwise::Float8Bits<tile::Float8E5M2>;

inline std::uint8_t narrow_to_float8(DataType type, float value) {
  return type == DataType::kFloat8E4M3 ? E4M3::narrow(value) : E5M2::narrow(value);
}

/// These are ordered as the magnitudes are, with NaN on top.
inline std::uint32_t magnitude_bits(float value) {
  return std::bit_cast<std::uint32_t>(value) & 0x7fffffff;
}

inline void raise_amax(void* amax, std::uint32_t bits) {
  const std::atomic_ref shared(*static_cast<std::uint32_t*>(amax));
  std::uint32_t seen = shared.load();
  while (seen < bits && !shared.compare_exchange_weak(seen, bits)) {
  }
}

/// `values` starts at this column of its row. The rest of the row counts as 0.
inline void round_row_to_nvfp4(float* values, std::int64_t first_column, int count) {
  for (int done = 0, size = 0; done < count; done += size) {
    const auto place = static_cast<int>((first_column + done) % attention::kNvfp4Block);
    size = std::min(attention::kNvfp4Block - place, count - done);
    attention::round_to_nvfp4(values + done, size);
  }
}

inline void round_row_to_float8(DataType type, std::span<float> values, float scale) {
  for (float& value : values) {
    const std::uint8_t byte = narrow_to_float8(type, value * scale);
    value = type == DataType::kFloat8E4M3 ? E4M3::widen(byte) : E5M2::widen(byte);
  }
}

/// For the forward pass, whose weights lack `normaliser`.
inline void round_unnormalised_weights(std::span<float> weights, std::int64_t first_key,
                                       float normaliser) {
  // Below this, every weight rounds to 0.
  constexpr float kLeast = 0x1p-24F;
  normaliser = normaliser > kLeast ? std::min(normaliser, 1.0F) : kLeast;
  for (float& weight : weights) weight *= normaliser;
  round_row_to_nvfp4(weights.data(), first_key, static_cast<int>(weights.size()));
  for (float& weight : weights) weight /= normaliser;
}

/// One row of each. If the gradients are rounded, they also take in the attention's scale.
inline void round_for_gradients(const graph::AttentionBackwardProblem& problem,
                                std::span<void* const> addresses, std::int64_t first_key,
                                std::span<float> weights, std::span<float> gradients) {
  const auto value_of = [&](const auto& scalar) {
    return *static_cast<const float*>(addresses[scalar->id]);
  };
  const graph::AttentionProblem& forward = problem.forward;
  if (forward.weight_rounding == DataType::kFloat4E2M1) {
    round_row_to_nvfp4(weights.data(), first_key, static_cast<int>(weights.size()));
  } else if (forward.weight_rounding) {
    round_row_to_float8(*forward.weight_rounding, weights, value_of(forward.weight_scale));
  }
  const auto scale = static_cast<float>(forward.scale);
  if (const auto& amax = problem.score_gradient_amax) {
    std::uint32_t top = 0;
    for (const float gradient : gradients) top = std::max(top, magnitude_bits(gradient * scale));
    raise_amax(addresses[amax->id], top);
  }
  if (const auto type = problem.score_gradient_rounding) {
    round_row_to_float8(*type, gradients, value_of(problem.score_gradient_scale) * scale);
  }
}

}  // namespace treadle::engines::cpu
