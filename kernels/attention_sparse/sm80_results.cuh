// How the sm80 forward pass of sparse attention finishes a row: at once, or in a second kernel that
// merges the parts of its slots as decoding does.
#pragma once

#include "attention/decode_partial.cuh"
#include "attention_sparse/sm80_parameters.h"

namespace treadle::attention::sparse_forward {

__forceinline__ float* partial_row(const Parameters& p, i64 part, int token, int head) {
  return p.partials +
         ((part * p.selection.tokens + token) * p.heads + head) * partial_row_floats(p.form);
}

/// Turns the accumulated P V into O.
__forceinline__ float output_factor(const Parameters& p, RowResult bare, int head) {
  if (p.sinks.data == nullptr) return bare.normaliser;
  return with_sink(bare, head_value(p.sinks, 0, head)).normaliser;
}

/// Each thread has four columns of a row.
__forceinline__ void merge_parts(const Parameters& p) {
  constexpr int kInFlight = 8;
  const i64 index = i64{tile::block_index()} * kMergeThreads + tile::thread_index();
  const i32 item = index % p.form.items.value;
  const i64 row = index / p.form.items.value;
  const int token = row / p.heads;
  const int head = row % p.heads;
  if (token >= p.selection.tokens) return;
  Partial<1> merged;
#pragma unroll 1
  for (int first = 0; first < p.parts; first += kInFlight) {
    Partial<1> loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i < p.parts)
        loaded[i] = Partial<1>::load(p.form, partial_row(p, first + i, token, head), item);
    }
    merged.absorb(p.form, loaded);
  }
  const RowResult bare = {merged.sum == 0 ? 0 : tile::fast_reciprocal(merged.sum),
                          (merged.peak + tile::fast_log2(merged.sum)) * kLn2};
  const float factor = output_factor(p, bare, head);
  const auto pair = [&](int i) {
    const float low = merged.output[0].values[i] * factor;
    const float high = merged.output[0].values[i + 1] * factor;
    return p.form.is_bfloat16 ? tile::pack<tile::BFloat16>(low, high)
                              : tile::pack<tile::Float16>(low, high);
  };
  tile::store_global_if(true, p.output.at(token, head) + 4 * item, pair(0), pair(2));
  if (item != 0) return;
  store_bare_statistics(p.lse, p.row_max, p.statistic_at(token, head), bare.lse,
                        merged.peak * kLn2);
}

}  // namespace treadle::attention::sparse_forward
