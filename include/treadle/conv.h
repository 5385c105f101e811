// Convolution and pooling. An image has dims (N, C, ...) and a filter (K, C / groups, ...), with
// one to three spatial dims, whatever their strides. The groups follow from those dims.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "treadle/tensor.h"

namespace treadle {

/// How a window moves over an image. Each list has an entry for each spatial dim, or none, which
/// means steps of 1 and no padding.
struct WindowOptions {
  std::vector<std::int64_t> stride = {};
  std::vector<std::int64_t> dilation = {};
  std::vector<std::int64_t> padding_before = {}, padding_after = {};
};

struct ConvOptions {
  WindowOptions window = {};
  /// True convolution. Without it this is the cross-correlation that deep learning calls so.
  bool flip_filter = false;
  /// As in `MatmulOptions`.
  std::optional<DataType> type = {};
  bool allow_tf32 = false;
};

enum class PoolMode {
  /// NaN is greater than any number. A window of padding alone gives -inf.
  kMax,
  /// Of the elements inside the image. A window of padding alone gives 0.
  kAverage,
  /// Padding counts, as zeros.
  kAverageWithPadding,
};

struct PoolOptions {
  PoolMode mode = PoolMode::kMax;
  /// Of the window, along each spatial dim.
  std::vector<std::int64_t> size = {};
  WindowOptions window = {};
};

}  // namespace treadle
