// Keeps the peaks of a warp's running softmax, which may lag behind the rows' maxima.
//
// Among 32 rows some maximum rises in most steps. A peak moves only once a score passes it by more
// than the slack, so most steps need neither the quad's shuffles nor a rescaling of O. A row's
// result does not depend on the warp's other rows.
#pragma once

#include "attention/softmax.cuh"

namespace treadle::attention {

/// Of the thread's own columns, in one of its two rows.
template <int kWidth>
__forceinline__ float own_maximum(const tile::Accumulator<kWidth>& scores, int half) {
  float top = scores.values[2 * half];
#pragma unroll
  for (int own = 1; own < kWidth / 4; ++own)
    top = tile::maximum(top, scores.values[scores.index(half, own)]);
  return top;
}

/// `slack` is in the units of the peaks. With 0 they are the maxima. The whole warp calls it.
template <bool kNatural, int kStrips, int kWidth, int kSize>
__forceinline__ void follow_peaks(Softmax<kNatural> (&softmax)[kStrips],
                                  tile::Accumulator<kSize> (&output)[kStrips],
                                  const tile::Accumulator<kWidth> (&scores)[kStrips], float to_log2,
                                  float slack) {
  const float scale = kNatural ? 1 : to_log2;
  const auto passes = [&](float score, int row) {
    return tile::multiply_add(score, scale, -softmax[row / 2].peak[row % 2]) > slack;
  };
  float tops[2 * kStrips];
  bool any_passes = false;
#pragma unroll
  for (int row = 0; row < 2 * kStrips; ++row) {
    tops[row] = own_maximum(scores[row / 2], row % 2);
    any_passes |= passes(tops[row], row);
  }
  if (!tile::any_lane(any_passes)) return;
#pragma unroll
  for (int row = 0; row < 2 * kStrips; ++row) {
    float& peak = softmax[row / 2].peak[row % 2];
    const float top = tile::quad_maximum(tops[row]);
    const float next = passes(top, row) ? top * scale : peak;
    const float rescale = tile::fast_exp2((peak - next) * (kNatural ? kLog2E : 1));
    peak = next;
    softmax[row / 2].sum[row % 2] *= rescale;
#pragma unroll
    for (int own = 0; own < kSize / 4; ++own)
      output[row / 2].values[output[0].index(row % 2, own)] *= rescale;
  }
}

}  // namespace treadle::attention
