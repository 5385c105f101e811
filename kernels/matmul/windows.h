// A convolution as a matmul. One operand is never in memory: it has a line for each window, and
// along that the taps, each with its channels padded to whole stages. The first batch dim counts
// groups.
//
// A strided data gradient goes by phases. The pixels with the same remainders by the strides take
// the same few taps, so each such set is a convolution of stride 1, whose rows are scattered.
#pragma once

#include "tile/scalars.h"

namespace treadle::matmul {

/// TMA's limit.
inline constexpr int kMostWindowStride = 8;

/// The taps of one phase along one axis.
struct PhaseTaps {
  /// `divisor` is at least 1.
  tile::i32 count;
  tile::Divisor divisor;
  /// Of the first: in the window, and in the filter's elements.
  tile::i32 offset;
  tile::i64 filter_start;
};

struct WalkAxis {
  /// Window p starts at `corner + p * stride`.
  tile::Divisor windows;
  tile::i32 corner, stride;
  /// From one of a phase's taps to the next.
  tile::i32 offset_step;
  tile::i64 filter_step;
  tile::Divisor phases;
  tile::i32 result_size;
  PhaseTaps taps[kMostWindowStride];
};

/// Channels and the filter's elements count 16 bits.
struct alignas(128) WindowWalk {
  /// From the innermost.
  WalkAxis axes[3];
  /// Of a group, and the stages that those fill.
  tile::i32 channels;
  tile::Divisor blocks;
  /// In the map, and how far each group lies from the one before.
  tile::i32 images, group_channels, group_images;

  [[nodiscard]] tile::i32 stages(tile::i32 phase) const {
    tile::i32 count = blocks.value;
#pragma unroll
    for (const WalkAxis& axis : axes) {
      count *= axis.taps[axis.phases.remainder(phase)].count;
      phase = axis.phases.divide(phase);
    }
    return count;
  }

  /// The result's pixel for a window of a phase, or -1.
  template <int kRank>
  [[nodiscard]] tile::i32 pixel_of(tile::i32 window, tile::i32 phase) const {
    tile::i32 pixel = 0;
    tile::i32 pitch = 1;
    bool exists = true;
#pragma unroll
    for (int i = 0; i < kRank; ++i) {
      const WalkAxis& axis = axes[i];
      const tile::i32 at =
          axis.windows.remainder(window) * axis.phases.value + axis.phases.remainder(phase);
      window = axis.windows.divide(window);
      phase = axis.phases.divide(phase);
      exists = exists && at < axis.result_size;
      pixel += at * pitch;
      pitch *= axis.result_size;
    }
    return exists ? pixel + window * pitch : -1;
  }
};

}  // namespace treadle::matmul
