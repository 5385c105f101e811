// Which patch each thread of a depthwise convolution has, and which it prefetches.
#pragma once

#include "conv/parameters.h"

namespace treadle::conv {

struct OrderedParameters : DepthwiseParameters {
  /// Neighbouring threads have a run of a pixel's units, and then that run in the next patch. So a
  /// block has much of a row of patches, and reads the pixels that those share once.
  tile::Divisor run, runs;
  /// An SM has too few threads to wait for memory. So the first rows of patches each prefetch the
  /// row `lead` after them. In a weight gradient, a thread prefetches its next patch unless that is
  /// 0.
  i32 prefetching_lines, lead;
};

}  // namespace treadle::conv
