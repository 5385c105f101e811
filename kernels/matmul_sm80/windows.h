// What the host passes to the portable matmul kernel when its left side is a convolution's windows.
//
// The side has a row for each window. Along a row lie its taps, and in each the channels of one
// group, which are whole chunks. The rows are the lines, or in a weight gradient the depth. The
// innermost batch dim is the group.
//
// A strided data gradient goes by phases, as in matmul/windows.h. They are the next batch dim.
#pragma once

#include "conv/taps.h"
#include "matmul_sm80/parameters.h"

namespace treadle::matmul_sm80 {

/// The result's pixel `window * stride + phase` takes every `period`-th tap of the filter, or none.
struct PhaseAxis {
  tile::Divisor phases;
  i32 result_size, stride, dilation, before, filter_taps, period;
  /// Some phases have one tap fewer than the TapAxis.
  tile::Divisor fewer_taps;
};

struct Windows {
  conv::Taps taps;
  tile::Divisor channels;
  /// From one pixel to the next, through all the images. The left Matrix has the address.
  i32 pixel_bytes;
  PhaseAxis phases[3];
};

template <int kOperands>
struct WindowLaunch {
  Windows windows;
  Launch<kOperands> product;
};

}  // namespace treadle::matmul_sm80
