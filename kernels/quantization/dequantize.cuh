// A block does one tile, and a thread a patch of 8 by 8, so that its stores have 16 bytes whichever
// way the result lies. Threads never meet.
#pragma once

#include "quantization/patch.cuh"

namespace treadle::quantization {

template <ScaleType kType>
__forceinline__ float load_scale(void* scales, i64 offset) {
  using pointwise::Pack;
  if constexpr (kType == ScaleType::kE8M0) {
    return widen_e8m0(static_cast<const u8*>(scales)[offset]);
  } else if constexpr (kType == ScaleType::kE4M3) {
    return Pack<tile::Float8E4M3, 1>::at(scales, offset).value(0);
  } else if constexpr (kType == ScaleType::kFloat16) {
    return Pack<tile::Float16, 1>::at(scales, offset).value(0);
  } else if constexpr (kType == ScaleType::kBFloat16) {
    return Pack<tile::BFloat16, 1>::at(scales, offset).value(0);
  } else {
    return static_cast<const float*>(scales)[offset];
  }
}

template <DequantizeConfig kConfig, class Stored, class Wide>
__forceinline__ void dequantize(const DequantizeParameters& p) {
  constexpr PatchShape kShape = kDequantizedPatch;
  using Threads = Layout<kShape, kConfig.result_lies_across ? 4 : 16>;
  const Corner corner = Threads::patch_of(p.tiles.corner(tile::block_index()));
  tile::wait_for_previous_grid();
  if (corner.line >= p.tiles.lines || corner.position >= p.tiles.length) return;

  Patch<Stored, kShape, false> values;
  values.load(p.tiles, p.values, corner);

  constexpr int kLines = kConfig.lines_share ? 1 : kShape.lines;
  constexpr int kPositions = kConfig.positions_share ? 1 : kShape.length;
  const i64 start = p.tiles.start(p.scales, corner.matrix);
  const float global_scale = p.global_scale_of(corner.matrix);
  float scales[kLines][kPositions];
#pragma unroll
  for (int i = 0; i < kLines; ++i) {
#pragma unroll
    for (int j = 0; j < kPositions; ++j) {
      const i64 offset = p.scales.offset(
          p.block_lines.divide(tile::lesser(corner.line + i, p.tiles.lines - 1)),
          p.block_length.divide(tile::lesser(corner.position + j, p.tiles.length - 1)),
          kConfig.swizzle);
      scales[i][j] = load_scale<kConfig.scale_type>(p.scales.data, start + offset) * global_scale;
    }
  }

  Patch<Wide, kShape, kConfig.result_lies_across> result;
  result.fill(
      [&](int i, int j) { return values.value(i, j) * scales[i % kLines][j % kPositions]; });
  result.store(p.tiles, p.wide, corner);
}

}  // namespace treadle::quantization
