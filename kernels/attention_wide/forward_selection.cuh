// What sparse attention adds to the scores: its mask, and the softmax of its leading slots.
#pragma once

#include "attention/softmax.cuh"
#include "attention_wide/forward_shared.cuh"

namespace treadle::attention {

/// Where the index in one of a token's slots lies.
__forceinline__ const u32* index_address(const WideParameters& parameters, const WideWork& work,
                                         int slot) {
  const CacheRows& cache = parameters.v_cache;
  return static_cast<const u32*>(cache.table.data) + work.batch * cache.table_batch_stride +
         slot * cache.table.stride;
}

/// Which slots of a block name a row. The loaders bring the indices: a load from global memory here
/// would hold up the next fence.
class SelectedKeys {
 public:
  /// `indices` is a shared address. Only the first `used` are in use.
  __forceinline__ void read(u32 indices, int used, u32 rows) {
#pragma unroll
    for (int word = 0; word < 2; ++word) {
      const int slot = 32 * word + tile::lane_index();
      named_[word] =
          tile::ballot((tile::shared_object<u32>(indices + 4 * slot) < rows) & (slot < used));
    }
  }

  __forceinline__ void hide_others(tile::Accumulator<kWideRows>& scores) const {
    if ((named_[0] & named_[1]) == ~0U) return;
    const u32 named[2] = {named_[0] >> tile::fragment_column(),
                          named_[1] >> tile::fragment_column()};
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) {
      const float kept = scores.values[i];
      const int column = scores.column(i);
      scores.values[i] = (named[column / 32] & 1U << column % 32) == 0 ? minus_infinity() : kept;
    }
  }

 private:
  u32 named_[2];
};

/// What `softmax` would become with only the first `count` columns of a block, which is left as it
/// is.
__forceinline__ Softmax<false> softmax_of_first(Softmax<false> softmax,
                                                const tile::Accumulator<kWideRows>& scores,
                                                int count, float to_log2) {
  const int own_count = count - tile::fragment_column();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto score = [&](int own) {
      const int i = scores.index(half, own);
      return scores.column(i) < own_count ? scores.values[i] : minus_infinity();
    };
    float top = minus_infinity();
#pragma unroll
    for (int own = 0; own < kWideRows / 4; ++own) top = tile::maximum(top, score(own));
    const float peak = tile::maximum(softmax.peak[half], tile::quad_maximum(top) * to_log2);
    softmax.sum[half] *= tile::fast_exp2(softmax.peak[half] - peak);
    softmax.peak[half] = peak;
#pragma unroll
    for (int own = 0; own < kWideRows / 4; ++own) {
      softmax.sum[half] += tile::fast_exp2(tile::multiply_add(score(own), to_log2, -peak));
    }
  }
  return softmax;
}

}  // namespace treadle::attention
