// The pointwise regions around a convolution's kernel: copies of operands into a layout that it
// reads, and the part of the epilogue that it cannot do.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "conv/taps.h"
#include "engines/conv/engines.h"
#include "engines/matmul/stages.h"

namespace treadle::engines::convolution {

using codegen::Access;
using codegen::Region;
using graph::ConvPass;
using graph::ConvProblem;
using Dims = std::vector<std::int64_t>;

/// The axes of an image. A filter has the last three too.
enum Axis : int { kImage, kGroup, kChannel, kDeep, kHigh, kWide };
/// The others of a filter.
enum FilterAxis : int { kFilterGroup, kFilterOut, kFilterIn };

/// Axes from the innermost.
using Order = std::array<int, 6>;
inline constexpr Order kChannelsLast = {kChannel, kGroup, kWide, kHigh, kDeep, kImage};

/// The axis of the filter that a pass sums over, and the one that its result keeps.
inline std::pair<int, int> filter_axes(ConvPass pass) {
  if (pass == ConvPass::kDataGradient) return {kFilterOut, kFilterIn};
  return {kFilterIn, kFilterOut};
}

/// A line for each of the result's channels, along which lie the taps and in those the depth.
inline Order filter_order(ConvPass pass) {
  const auto [summed, kept] = filter_axes(pass);
  return {summed, kWide, kHigh, kDeep, kept, kFilterGroup};
}

/// The one stride that runs through all the pixels of all the images, if there is one.
std::optional<std::int64_t> pixel_stride(const graph::Operand& image);

std::int64_t count_pixels(const Dims& image);

/// An image as (G, pixels, C / G).
void to_matrices(graph::Operand& image);

/// As (G, C / G, pixels).
graph::Operand to_transposed_matrices(graph::Operand image);

void add_batch_dim(graph::Operand& operand, std::int64_t size);

/// The (parts, G, K / G, columns) that a kernel leaves of a weight gradient, as the parts and then
/// the filter's `dims`. The pitches count columns.
Access as_filters(Access sums, const Dims& dims, std::int64_t row_pitch, std::int64_t tap_pitch);

/// Ways to share out `steps` of depth, none empty, so that `blocks` for each part fill up to so
/// many waves.
std::vector<int> parts_that_fill(std::int64_t blocks, std::int64_t steps, int sm_count, int waves);

/// The pixel at each tap of a window, or else the window that has a pixel at each tap.
conv::Taps taps_of(const graph::WindowAxes& axes, bool is_transposed);

Region copy_of(const Access& from, const Access& to);

/// Has the sums of `dims` as its input, and stores them.
Region store_of_sums(const Access& to);

std::optional<std::string> decline_gpu(Device device);

class Staging {
 public:
  explicit Staging(const ConvProblem& problem)
      : stages_(std::make_unique<MatmulStages>(operands_of(problem))) {}

  [[nodiscard]] MatmulStages& stages() { return *stages_; }

  /// A temporary without gaps, which has room for at least `least` elements.
  Access allocate(DataType type, const Dims& dims, const Order& order, std::int64_t least = 0);
  /// These run before the kernel. `to` may have greater dims.
  void start_with(Region region) { before_.push_back(std::move(region)); }
  void fill_with_zeros(const Access& to);
  void copy(const Access& from, Access to);
  /// A copy whose innermost axis is padded to a multiple of `multiple`, with zeros if `clears`.
  Access copied(const Access& from, DataType type, const Order& order, std::int64_t multiple = 1,
                bool clears = false);

  /// Runs after the kernel, and before those that were given earlier.
  void finish_with(Region region) { after_.push_back(std::move(region)); }
  /// Runs the epilogue after the kernel, on these sums.
  void finish_from(const Access& sums, Region epilogue);
  /// Adds up the first axis of `parts`, and stores that as a weight gradient's epilogue would.
  void finish_from_parts(const Access& parts, const Region& epilogue);
  /// Leaves an epilogue whose tensors all `fit`, as channels-last ones must, and that has
  /// reductions only if the kernel `folds`.
  void trim(Region& epilogue, bool folds, const std::function<bool(const Access&)>& fits);

  /// `knobs` are for the regions.
  std::unique_ptr<Executable> around(std::unique_ptr<Executable> kernel, Device device,
                                     const Knobs& knobs = {}) &&;

 private:
  std::unique_ptr<MatmulStages> stages_;
  std::vector<Region> before_, after_;
};

}  // namespace treadle::engines::convolution
