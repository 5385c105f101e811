#pragma once

#include "runtime/tensor_map.h"

namespace treadle::runtime {

/// TMA's im2col view of images: a box is one tap of consecutive windows, a row for each.
struct PixelMapSpec {
  /// Channels, the spatial dims, and images. Only the first side of its box counts.
  TensorMapSpec image;
  /// Where the first window starts, and how far past the last pixel the last one does.
  std::array<int, 3> lower_corner = {}, upper_corner = {};
  /// From one window to the next, along each dim of the image.
  std::array<std::uint32_t, 5> steps = {1, 1, 1, 1, 1};
  std::uint32_t pixels = 0;
};

/// A context must be current.
void encode_pixel_map(const PixelMapSpec& spec, const void* base, tile::TensorMap& map);

}  // namespace treadle::runtime
