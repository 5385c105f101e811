// What convolution and pooling share: an image, and the windows on it.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "graph/operands.h"
#include "treadle/conv.h"

namespace treadle::graph {

inline constexpr int kSpatialAxes = 3;

/// Tap t of window p is at `p * stride + t * dilation - before`, of the image's `size`.
struct WindowAxis {
  std::int64_t size = 1, positions = 1, taps = 1, stride = 1, dilation = 1, before = 0;

  /// Each element is its own window.
  [[nodiscard]] bool is_pointwise() const {
    return taps == 1 && stride == 1 && before == 0 && positions == size;
  }
};

/// From the outermost. An image of fewer dims has leading axes of size 1.
using WindowAxes = std::array<WindowAxis, kSpatialAxes>;

/// One field multiplied over the axes.
std::int64_t product_of(const WindowAxes& axes, std::int64_t WindowAxis::*field);

/// Refuses all but 3 to 5 dims below 2^30, of which only the first may be 0.
void check_image_dims(const Label& label, const std::vector<std::int64_t>& dims);

/// For windows of `taps` on an image of `dims`, which have been checked.
WindowAxes window_axes(const std::vector<std::int64_t>& dims, const std::vector<std::int64_t>& taps,
                       const WindowOptions& options);

/// An image like that of `dims`, with an element for each window.
std::vector<std::int64_t> dims_of_windows(std::vector<std::int64_t> dims, std::int64_t channels,
                                          const WindowAxes& axes);

/// Describes a result, which is channels-last if `model` is and the caller gave no strides.
Operand image_result(TensorTable& tensors, Tensor tensor, std::string_view role, DataType type,
                     std::vector<std::int64_t> dims, const TensorSpec& model);

/// Gives an image or a filter three spatial dims.
void add_spatial_axes(Operand& operand);

}  // namespace treadle::graph
