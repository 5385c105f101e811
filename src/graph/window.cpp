#include "graph/window.h"

#include <algorithm>
#include <numeric>

#include "graph/results.h"
#include "support/text.h"

namespace treadle::graph {
namespace {

using std::int64_t;
using support::refuse;
using List = std::vector<int64_t>;

List checked_list(const char* name, const List& given, std::size_t count, int64_t least) {
  if (given.empty()) return List(count, least);  // NOLINT(modernize-return-braced-init-list)
  if (given.size() != count) {
    refuse(name, " is ", given, "; it needs ", count, " entries, one for each spatial dim");
  }
  if (std::ranges::min(given) < least || std::ranges::max(given) >= kDimLimit) {
    refuse(name, " is ", given, "; each entry must be at least ", least, " and below 2^30");
  }
  return given;
}

}  // namespace

int64_t product_of(const WindowAxes& axes, int64_t WindowAxis::*field) {
  return axes[0].*field * axes[1].*field * axes[2].*field;
}

void check_image_dims(const Label& label, const List& dims) {
  if (dims.size() < 3 || dims.size() > 2 + kSpatialAxes) {
    refuse(label, " has dims ", dims, "; it needs two, and then one to three spatial dims");
  }
  if (dims[0] < 0 || *std::min_element(dims.begin() + 1, dims.end()) < 1 ||
      std::ranges::max(dims) >= kDimLimit) {
    refuse(label, " has dims ", dims, "; each must be below 2^30, and all but the first positive");
  }
}

WindowAxes window_axes(const List& dims, const List& taps, const WindowOptions& options) {
  const std::size_t count = dims.size() - 2;
  const List size = checked_list("the window", taps, count, 1);
  const List stride = checked_list("stride", options.stride, count, 1);
  const List dilation = checked_list("dilation", options.dilation, count, 1);
  const List before = checked_list("padding", options.padding_before, count, 0);
  const List after = checked_list("padding", options.padding_after, count, 0);
  WindowAxes axes;
  auto pixels = static_cast<double>(std::max<int64_t>(dims[0], 1));
  double all_taps = 1;
  for (std::size_t i = 0; i < count; ++i) {
    const int64_t padded = before[i] + dims[2 + i] + after[i];
    const int64_t span = (size[i] - 1) * dilation[i] + 1;
    if (span > padded) {
      refuse("the window spans ", span, " along spatial dim ", i, ", where the padded image has ",
             padded, "; it must fit");
    }
    axes[kSpatialAxes - count + i] = {
        dims[2 + i], (padded - span) / stride[i] + 1, size[i], stride[i], dilation[i], before[i]};
    pixels *= static_cast<double>(padded);
    all_taps *= static_cast<double>(size[i]);
  }
  if (std::max(pixels, all_taps) >= kDimLimit) {
    refuse("the images have dims ", dims,
           "; with their padding they must have under 2^30 pixels in all, so split the batch");
  }
  return axes;
}

List dims_of_windows(List dims, int64_t channels, const WindowAxes& axes) {
  dims[1] = channels;
  for (int back = 1; back + 2 <= std::ssize(dims); ++back) {
    dims.end()[-back] = axes.end()[-back].positions;
  }
  return dims;
}

Operand image_result(TensorTable& tensors, Tensor tensor, std::string_view role, DataType type,
                     List dims, const TensorSpec& model) {
  std::vector<int> order(dims.size());
  std::iota(order.begin(), order.end(), 0);
  if (model.strides[1] <= model.strides.back()) {
    std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  }
  return dense_operand(describe_result(tensors, tensor, role, type, std::move(dims),
                                       tensors[tensor.id].layout, order));
}

void add_spatial_axes(Operand& operand) {
  const std::size_t missing = 2 + kSpatialAxes - operand.dims.size();
  operand.dims.insert(operand.dims.begin() + 2, missing, 1);
  operand.strides.insert(operand.strides.begin() + 2, missing, 0);
}

}  // namespace treadle::graph
