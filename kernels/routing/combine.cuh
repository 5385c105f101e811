// Adds up each token's rows. A thread has one unit of a few tokens, and loads several rows of each
// before it uses any, since memory stays busy only with many loads under way.
#pragma once

#include "routing/elements.cuh"

namespace treadle::routing {

template <class Element, class Index, class Score, class Result, CombineConfig kConfig>
class Combine {
 public:
  static __forceinline__ void run(const CombineParameters& p) {
    const int lane_bits = p.slabs.lane_bits;
    const i32 token_step = kCombineThreads >> lane_bits;
    const i32 token = p.slab_count.divide(tile::block_index()) * token_step * kTokens +
                      (tile::thread_index() >> lane_bits);
    const i32 unit = (p.slab_count.remainder(tile::block_index()) << lane_bits) +
                     (tile::thread_index() & ((1 << lane_bits) - 1));
    follow_previous_grid();
    if (unit >= p.slabs.units || token >= p.tokens) return;

    float sums[kTokens][kWidth] = {};
#pragma unroll 1
    for (i32 slot = 0; slot < kConfig.k; slot += kSlots) {
      add_rows(p, token, token_step, slot, unit, sums);
    }
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      if (const i32 own = token + i * token_step; own < p.tokens) {
        unit_at<Result, kWidth>(p.result, own, unit) = Pack<Result, kWidth>::of(sums[i]);
      }
    }
  }

 private:
  static constexpr int kWidth = kConfig.columns;
  static constexpr int kSlots = kConfig.slots();
  static constexpr int kTokens = kConfig.tokens();
  using Unit = Pack<Element, kWidth>;

  /// Known strides leave one instruction for an address, where others take ten.
  static __forceinline__ Matrix by_slot(const Matrix& matrix) {
    return {matrix.data, matrix.row_stride, kConfig.is_compact ? 1 : matrix.column_stride};
  }

  static __forceinline__ Unit unit_of(const CombineParameters& p, Index row, i32 unit) {
    if constexpr (!kConfig.is_compact) return unit_at<Element, kWidth>(p.x, row, unit);
    const auto* first = reinterpret_cast<const char*>(&unit_at<Element, kWidth>(p.x, 0, unit));
    const auto pitch = static_cast<u32>(p.x.row_stride * sizeof(Element));
    return *reinterpret_cast<const Unit*>(first + tile::u64{static_cast<u32>(row)} * pitch);
  }

  static __forceinline__ void add_rows(const CombineParameters& p, i32 first_token, i32 token_step,
                                       i32 first_slot, i32 unit, float (&sums)[kTokens][kWidth]) {
    Index rows[kTokens * kSlots];
    float scores[kTokens * kSlots];
#pragma unroll
    for (int i = 0; i < kTokens * kSlots; ++i) {
      // Loads past the ends repeat the last, since unconditional ones stay together.
      const i32 token = tile::lesser(first_token + i / kSlots * token_step, p.tokens - 1);
      const i32 slot = first_slot + i % kSlots;
      const i32 last = kConfig.k % kSlots == 0 ? slot : tile::lesser(slot, kConfig.k - 1);
      rows[i] = by_slot(p.rows).template at<Index>(token, last);
      if (slot != last) rows[i] = -1;
      scores[i] = 1;
      if constexpr (kIsGiven<Score>) scores[i] = value_at<Score>(by_slot(p.scores), token, last);
    }
    Unit units[kTokens * kSlots] = {};
#pragma unroll
    for (int i = 0; i < kTokens * kSlots; ++i) {
      const bool is_there = rows[i] >= 0 && rows[i] < p.x_rows;
      if (is_there) units[i] = unit_of(p, rows[i], unit);
      if (kIsGiven<Score> && !is_there) scores[i] = 0;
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
};

}  // namespace treadle::routing
