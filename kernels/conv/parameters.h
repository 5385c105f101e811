// What the host passes to the kernels that unfold windows and convolve depthwise.
#pragma once

#include "conv/taps.h"
#include "pointwise/parameters.h"

namespace treadle::conv {

/// Channels and strides count the units that move together.
struct UnfoldParameters {
  Taps taps;
  Image image;
  i64 group_stride;
  /// Has a line for each row of each group. Row 0 is window `first`, of `windows`.
  void* matrix;
  i64 row_stride, groups, rows, first, windows;
  tile::Divisor channels;

  /// Of the first channel of a line's tap, or -1 for zeros.
  [[nodiscard]] i64 source_of(i64 line, i32 tap) const {
    const i64 window = first + line % rows;
    if (window >= windows) return -1;
    const Pixel pixel = taps.source(taps.window(static_cast<i32>(window)), tap);
    return pixel.exists() ? image.offset(pixel, 0) + line / rows * group_stride : -1;
  }
};

/// A thread has `size` neighbouring windows along an axis, which is a multiple of the divisor.
struct PatchAxis {
  int size, taps;
  Steps steps;
};

struct DepthwiseConfig {
  PatchAxis down, across;
  /// A thread's channels, which are a unit.
  int width;
};

/// Channels-last images.
struct Planes {
  void* data;
  /// Strides in bytes spare each address its shifts.
  i64 image_bytes, row_bytes, column_bytes;
  i32 rows, columns;
};

inline constexpr int kMostOperands = 24;

struct DepthwiseParameters {
  Planes source, gradient;
  /// float32 (taps, C). A weight gradient writes one for each slot.
  void* filter;
  tile::Divisor units, patches_across, patches_down;
  /// A slot is a thread for each unit. It takes every `slots`-th patch.
  i32 patches, slots;
  /// Of windows.
  i32 rows, columns;
  pointwise::Operand operands[kMostOperands];
};

}  // namespace treadle::conv
