// Quantises with one scale for each line, reading x once. A team of threads holds a line in
// registers: some lanes of a warp, or else a whole block.
#pragma once

#include "quantization/patch.cuh"

namespace treadle::quantization {

/// Over a team of `lanes`. The whole block takes part.
__forceinline__ float maximum_of_team(float most, int lanes) {
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) {
    const float other = tile::shuffle_xor(most, bit);
    if (bit < lanes) most = tile::maximum_or_nan(most, other);
  }
  if (lanes <= 32) return most;
  float* const by_warp = reinterpret_cast<float*>(tile::shared_memory());
  const int thread = tile::thread_index();
  if (thread % 32 == 0) by_warp[thread / 32] = most;
  tile::sync_block();
  // Magnitudes and a positive NaN are ordered as their bits are.
  return real(tile::warp_maximum(thread % 32 < lanes / 32 ? word(by_warp[thread % 32]) : 0));
}

template <QuantizeConfig kConfig, class Wide, class Stored>
__forceinline__ void quantize_lines(const LineParameters& p) {
  const int lanes = p.lanes.value;
  const int thread = tile::thread_index();
  const i32 matrix = p.blocks_in_matrix.divide(tile::block_index());
  const i32 line =
      p.blocks_in_matrix.remainder(tile::block_index()) * p.teams + p.lanes.divide(thread);
  const auto corner = [&](int run) {
    return Corner{matrix, line, (run * lanes + p.lanes.remainder(thread)) * kRun.length};
  };
  const auto has = [&](int run) {
    return line < p.tiles.lines && corner(run).position < p.tiles.length;
  };
  tile::wait_for_previous_grid();

  Patch<Wide, kRun, false> x[kRunsInThread];
#pragma unroll
  for (int run = 0; run < kRunsInThread; ++run) {
    if (has(run)) x[run].load(p.tiles, p.wide, corner(run));
  }
  float most = 0;
#pragma unroll
  for (const auto& run : x) most = tile::maximum_or_nan(most, run.amax(0));
  most = tile::maximum_or_nan(maximum_of_team(most, lanes), p.amax_floor);

  const bool has_global = kConfig.recipe.scale_type == ScaleType::kE4M3;
  const Scale scale = scale_for(kConfig.recipe, most, has_global ? p.global_scale_of(matrix) : 1);
  if (has(0) && corner(0).position == 0) {
    p.store_scale(kConfig.recipe.scale_type,
                  p.tiles.start(p.scales, matrix) + p.scales.offset(line, 0), scale.bits);
  }
#pragma unroll
  for (int run = 0; run < kRunsInThread; ++run) {
    if (!has(run)) break;
    Patch<Stored, kRun, false> values;
    values.fill([&](int i, int j) { return x[run].value(i, j) * scale.multiplier; });
    values.store(p.tiles, p.values, corner(run));
  }
}

}  // namespace treadle::quantization
