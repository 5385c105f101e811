// What the host passes to the portable matmul kernel when its left side is a convolution's windows.
#pragma once

#include "conv/taps.h"
#include "matmul_sm80/parameters.h"

namespace treadle::matmul_sm80 {

/// A line is a window. Along the depth lie its taps, and in each the channels of one group, which
/// are whole chunks. The innermost batch dim is the group.
struct Windows {
  conv::Taps taps;
  tile::Divisor channels;
  /// Only its strides, in bytes. The left Matrix has the address.
  conv::Image image;
};

template <int kOperands>
struct WindowLaunch {
  Windows windows;
  Launch<kOperands> product;
};

}  // namespace treadle::matmul_sm80
