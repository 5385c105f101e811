// Copies windows of an image out as the rows of a matrix.
#pragma once

#include "conv/parameters.h"
#include "tile/ptx/thread.cuh"

namespace treadle::conv {

template <int kBytes>
__forceinline__ void unfold(const UnfoldParameters& p) {
  struct alignas(kBytes) Unit {
    tile::u8 bytes[kBytes];
  };
  const i64 depth = i64{p.taps.count} * p.channels.value;
  for (i64 i = i64{tile::block_index()} * kThreads + tile::thread_index();
       i < p.groups * p.rows * depth; i += i64{tile::block_count()} * kThreads) {
    const i64 line = i / depth;
    const auto place = static_cast<i32>(i - line * depth);
    const i64 first = p.source_of(line, p.channels.divide(place));
    Unit unit = {};
    if (first >= 0) {
      unit = static_cast<const Unit*>(
          p.image.data)[first + p.channels.remainder(place) * p.image.channel_stride];
    }
    static_cast<Unit*>(p.matrix)[line * p.row_stride + place] = unit;
  }
}

}  // namespace treadle::conv
