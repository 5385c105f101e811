// A warp takes a token, and finds k times the best logit that ranks below the one before.
#pragma once

#include "routing/elements.cuh"

namespace treadle::routing {

/// Ordered as the logits are, with NaN highest and the zeros equal. It is never 0.
__forceinline__ u32 key_of(float logit) {
  const u32 bits = tile::bits_of(logit == 0 ? 0.0F : logit);
  return logit != logit ? ~0U : bits >> 31 != 0 ? ~bits : bits | 1U << 31;
}

__forceinline__ float logit_of(u32 key) {
  return tile::float_from_bits(key >> 31 != 0 ? key & ~(1U << 31) : ~key);
}

struct Choice {
  u32 key;
  i32 expert;

  /// Candidates come in order of expert, so the first of equals stays.
  __forceinline__ void consider(Choice candidate, Choice previous) {
    const bool is_left = candidate.key < previous.key ||
                         (candidate.key == previous.key && candidate.expert > previous.expert);
    if (is_left && candidate.key > key) *this = candidate;
  }

  [[nodiscard]] __forceinline__ Choice best_in_warp() const {
    const u32 best = tile::warp_maximum(key);
    return {best, static_cast<i32>(~tile::warp_maximum(key == best ? ~expert : 0))};
  }
};

template <class Logit, int kHeld>
__forceinline__ void route_top_k(const TopKParameters& p) {
  follow_previous_grid();
  const int lane = tile::thread_index() % 32;
  const i32 token = tile::block_index() * (kTopKThreads / 32) + tile::thread_index() / 32;
  if (token >= p.tokens) return;
  const auto key_at = [&](i32 expert) { return key_of(value_at<Logit>(p.logits, token, expert)); };
  u32 keys[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) keys[i] = key_at(tile::lesser(lane + 32 * i, p.expert_count - 1));

  Choice previous = {~0U, -1};
  float highest = 0;
  float total = 0;
  float own_weight = 0;
  for (i32 slot = 0; slot < p.k; ++slot) {
    Choice best = {0, 0};
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const i32 expert = lane + 32 * i;
      best.consider({expert < p.expert_count ? keys[i] : 0, expert}, previous);
    }
    if constexpr (kHeld == kMostHeldLogits) {
      for (i32 expert = lane + 32 * kHeld; expert < p.expert_count; expert += 32) {
        best.consider({key_at(expert), expert}, previous);
      }
    }
    previous = best.best_in_warp();
    if (slot == 0) highest = logit_of(previous.key);
    const float weight = pointwise::exp(logit_of(previous.key) - highest);
    total += weight;
    if (slot == lane) own_weight = weight;
    if (slot % 32 == lane) {
      p.experts.at<i32>(token, slot) = previous.expert;
      if (slot >= 32) p.scores.at<float>(token, slot) = weight;
    }
  }
  if (lane < p.k) p.scores.at<float>(token, lane) = own_weight / total;
  for (i32 slot = lane + 32; slot < p.k; slot += 32) p.scores.at<float>(token, slot) /= total;
}

}  // namespace treadle::routing
