// Adds up the runs' partial gradients of the filters, always in the same order.
#pragma once

#include "causal_conv/scalars.cuh"

namespace treadle::causal_conv {

/// A block takes 32 columns of the partials, and each of its warps a share of the rows. It needs a
/// float of shared memory for each thread.
__forceinline__ void write_totals(const Parameters& p) {
  constexpr int kWarps = kTotalsThreads / kWarpThreads;
  const int thread = tile::thread_index();
  const i64 columns = i64{p.sums()} * p.channels;
  const i64 column = i64{tile::block_index()} * kWarpThreads + thread % kWarpThreads;
  float sum = 0;
  if (column < columns) {
#pragma unroll 8
    for (i64 row = thread / kWarpThreads; row < p.partial_rows; row += kWarps) {
      sum += p.partials[row * columns + column];
    }
  }
  auto* const shares = reinterpret_cast<float*>(tile::shared_memory());
  shares[thread] = sum;
  tile::sync_block();
  if (thread >= kWarpThreads || column >= columns) return;
  for (int warp = 1; warp < kWarps; ++warp) sum += shares[warp * kWarpThreads + thread];

  const auto index = static_cast<int>(column / p.channels);
  const i64 channel = column % p.channels;
  const int mixer_tap = index - p.projections() * p.width;
  const auto store = [sum](const View& view, i64 row, int tap) {
    if (view.exists()) write(view, 0, row, tap, sum);
  };
  if (mixer_tap < 0) {
    store(p.weight_gradient, channel * p.projections() + index / p.width, index % p.width);
  } else if (mixer_tap < p.mixer_width) {
    store(p.mixer_gradient, channel, mixer_tap);
  } else {
    store(p.bias_gradient, channel, 0);
  }
}

}  // namespace treadle::causal_conv
