#include "engines/conv/sm90_windows.h"

#include <algorithm>
#include <numeric>

#include "support/text.h"

namespace treadle::engines::convolution {
namespace {

using graph::WindowAxis;
using std::int64_t;

tile::Divisor divisor(int64_t value) { return tile::Divisor::of(static_cast<int>(value)); }

/// `filter_stride` counts 16 bits.
matmul::WalkAxis walk_along(const WindowAxis& axis, ConvPass pass, int64_t filter_stride) {
  const auto [size, positions, taps, stride, dilation, before] = axis;
  if (pass != ConvPass::kDataGradient) {
    return {.windows = divisor(positions),
            .corner = static_cast<int>(-before),
            .stride = static_cast<int>(stride),
            .offset_step = static_cast<int>(dilation),
            .filter_step = filter_stride,
            .phases = divisor(1),
            .result_size = static_cast<int>(positions),
            .taps = {{static_cast<int>(taps), divisor(taps), 0, 0}}};
  }
  // Pixel `i * stride + phase` takes tap t from window `i + (phase + before - t * dilation) /
  // stride`, where that divides.
  const int64_t period = stride / std::gcd(stride, dilation);
  const int64_t least = before - (taps - 1) * dilation;
  const int64_t corner = least > 0 ? tile::ceil_div(least, stride) : least / stride;
  matmul::WalkAxis walk = {.windows = divisor(tile::ceil_div(size, stride)),
                           .corner = static_cast<int>(corner),
                           .stride = 1,
                           .offset_step = static_cast<int>(-period * dilation / stride),
                           .filter_step = period * filter_stride,
                           .phases = divisor(stride),
                           .result_size = static_cast<int>(size),
                           .taps = {}};
  for (int phase = 0; phase < stride; ++phase) {
    walk.taps[phase].divisor = divisor(1);
    for (int64_t first = 0; first < std::min(period, taps); ++first) {
      const int64_t shift = phase + before - first * dilation;
      if (shift % stride != 0) continue;
      const int64_t count = tile::ceil_div(taps - first, period);
      walk.taps[phase] = {static_cast<int>(count), divisor(count),
                          static_cast<int>(shift / stride - corner), first * filter_stride};
    }
  }
  return walk;
}

int upper_corner(const matmul::WalkAxis& walk, const WindowAxis& axis, ConvPass pass) {
  const int64_t size = pass == ConvPass::kDataGradient ? axis.positions : axis.size;
  return static_cast<int>(walk.corner + (walk.windows.value - 1) * walk.stride - (size - 1));
}

}  // namespace

int window_rank(const graph::WindowAxes& axes) {
  int rank = graph::kSpatialAxes;
  while (rank > 1 && axes.end()[-rank].size == 1 && axes.end()[-rank].is_pointwise()) --rank;
  return rank;
}

std::optional<std::string> window_obstacle(const graph::WindowAxes& axes, ConvPass pass) {
  const int limit = 1 << (16 / window_rank(axes) - 1);
  for (const WindowAxis& axis : axes) {
    if (axis.stride > matmul::kMostWindowStride) {
      return support::concat("a stride is ", axis.stride, "; it must be at most 8");
    }
    const matmul::WalkAxis walk = walk_along(axis, pass, 0);
    const int upper = upper_corner(walk, axis, pass);
    if (std::min(walk.corner, upper) < -limit || std::max(walk.corner, upper) >= limit ||
        (axis.taps - 1) * axis.dilation >= 2 * int64_t{limit}) {
      return support::concat("in these dims the padding and the filter's span must be below ",
                             limit);
    }
  }
  return std::nullopt;
}

sm90::ImageWindows windows_of(const ConvProblem& problem) {
  const Access& image = problem.source();
  const int64_t bytes = size_of(image.type);
  const auto halves = [bytes](int64_t elements) { return elements * bytes / 2; };
  const int64_t channels = halves(image.dims[kChannel]);
  const int64_t groups = image.dims[kGroup];
  const bool has_filter = problem.pass != ConvPass::kWeightGradient;
  const bool groups_are_images = has_filter && groups > 1 && channels % matmul::kDepth != 0;

  sm90::ImageWindows windows = {.walk = {}, .map = {}, .channels = image.dims[kChannel]};
  matmul::WindowWalk& walk = windows.walk;
  walk.channels = static_cast<int>(channels);
  walk.blocks = divisor(tile::ceil_div<int64_t>(channels, matmul::kDepth));
  walk.images = static_cast<int>(problem.images() * (groups_are_images ? groups : 1));
  walk.group_images = groups_are_images ? static_cast<int>(problem.images()) : 0;
  walk.group_channels = groups_are_images ? 0 : static_cast<int>(halves(image.strides[kGroup]));

  const int rank = window_rank(problem.axes);
  const bool is_tf32 = image.type == DataType::kFloat32;
  runtime::TensorMapSpec& map = windows.map.image;
  map = {.type = is_tf32 ? image.type : DataType::kFloat16,
         .rank = rank + 2,
         .extents = {static_cast<std::uint64_t>((groups - 1) * walk.group_channels + channels) /
                     (is_tf32 ? 2 : 1)},
         .box = {is_tf32 ? 32U : 64U},
         .swizzle_bytes = tile::kPanelRowBytes,
         .rounds_to_tf32 = is_tf32};
  for (int i = 0; i < graph::kSpatialAxes; ++i) {
    const WindowAxis& axis = problem.axes.end()[-1 - i];
    walk.axes[i] =
        walk_along(axis, problem.pass, has_filter ? halves(problem.weight.strides[kWide - i]) : 0);
    if (i >= rank) continue;
    map.extents[1 + i] = image.dims[kWide - i];
    map.strides[i] = image.strides[kWide - i] * bytes;
    windows.map.lower_corner[i] = walk.axes[i].corner;
    windows.map.upper_corner[i] = upper_corner(walk.axes[i], axis, problem.pass);
    windows.map.steps[1 + i] = walk.axes[i].stride;
  }
  map.extents[1 + rank] = walk.images;
  map.strides[rank] =
      image.strides[problem.images() > 1 || !groups_are_images ? kImage : kGroup] * bytes;
  for (int i = 0; i <= rank; ++i) map.footprint += (map.extents[1 + i] - 1) * map.strides[i];
  // The stride of a dim of 1 is never followed, but the driver does not promise to take 0.
  for (int i = 0; i <= rank; ++i) {
    if (map.extents[1 + i] == 1) map.strides[i] = tile::kPanelRowBytes;
  }
  return windows;
}

}  // namespace treadle::engines::convolution
