// Adds up each token's rows. A thread has one unit of `kTokens` tokens, and loads `kSlots` rows of
// each before it uses any, since memory stays busy only with many loads under way.
#pragma once

#include "routing/elements.cuh"

namespace treadle::routing {

template <class Element, class Index, class Score, class Result, int kWidth, int kTokens,
          int kSlots>
__forceinline__ void combine_units(const CombineParameters& p, i32 first_token, i32 token_step,
                                   i32 unit) {
  float sums[kTokens][kWidth] = {};
  for (i32 first_slot = 0; first_slot < p.k; first_slot += kSlots) {
    Index rows[kTokens * kSlots];
    float scores[kTokens * kSlots];
#pragma unroll
    for (int i = 0; i < kTokens * kSlots; ++i) {
      const i32 token = first_token + i / kSlots * token_step;
      const i32 slot = first_slot + i % kSlots;
      // Unconditional loads stay together.
      const i32 near_token = tile::lesser(token, p.tokens - 1);
      const i32 near_slot = tile::lesser(slot, p.k - 1);
      rows[i] = p.rows.at<Index>(near_token, near_slot);
      if (token != near_token || slot != near_slot) rows[i] = -1;
      scores[i] = 1;
      if constexpr (kIsGiven<Score>) scores[i] = value_at<Score>(p.scores, near_token, near_slot);
    }
    Pack<Element, kWidth> units[kTokens * kSlots] = {};
#pragma unroll
    for (int i = 0; i < kTokens * kSlots; ++i) {
      const bool is_there = rows[i] >= 0 && rows[i] < p.x_rows;
      if (is_there) units[i] = unit_at<Element, kWidth>(p.x, rows[i], unit);
      if (!is_there) scores[i] = 0;
    }
#pragma unroll
    for (int i = 0; i < kTokens * kSlots; ++i) {
#pragma unroll
      for (int column = 0; column < kWidth; ++column) {
        float& sum = sums[i / kSlots][column];
        sum = tile::multiply_add(scores[i], units[i].value(column), sum);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    const i32 token = first_token + i * token_step;
    if (token < p.tokens) {
      unit_at<Result, kWidth>(p.result, token, unit) = Pack<Result, kWidth>::of(sums[i]);
    }
  }
}

template <class Element, class Index, class Score, class Result, int kWidth, int kTokens,
          int kSlots>
__forceinline__ void combine_rows(const CombineParameters& p) {
  follow_previous_grid();
  const int lane_bits = p.slabs.lane_bits;
  const i32 token_step = kCombineThreads >> lane_bits;
#pragma unroll 1
  for (i64 task = tile::block_index(); task < p.tasks; task += tile::block_count()) {
    const i32 token = static_cast<i32>(task / p.slabs.count) * token_step * kTokens +
                      (tile::thread_index() >> lane_bits);
    const i32 unit = (static_cast<i32>(task % p.slabs.count) << lane_bits) +
                     (tile::thread_index() & ((1 << lane_bits) - 1));
    if (unit < p.slabs.units && token < p.tokens) {
      combine_units<Element, Index, Score, Result, kWidth, kTokens, kSlots>(p, token, token_step,
                                                                            unit);
    }
  }
}

}  // namespace treadle::routing
