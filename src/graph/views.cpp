#include "graph/views.h"

#include <algorithm>
#include <numeric>

#include "support/text.h"

namespace treadle::graph {
namespace {

using std::int64_t;
using support::refuse;

struct Run {
  int64_t start, count, step;
};

Run run_of(const Slices& view, std::size_t axis, int64_t dim) {
  const Slice slice = axis < view.slices.size() ? view.slices[axis] : Slice{};
  const int64_t step = std::clamp(slice.step, -dim - 1, dim + 1);
  const int64_t least = step > 0 ? 0 : -1;
  const int64_t most = dim + least;
  const auto bound = [&](std::optional<int64_t> given, int64_t unset) {
    return given ? std::clamp(*given < 0 ? *given + dim : *given, least, most) : unset;
  };
  const int64_t start = bound(slice.start, step > 0 ? least : most);
  const int64_t stop = bound(slice.stop, step > 0 ? most : least);
  const int64_t length = step > 0 ? stop - start : start - stop;
  if (length <= 0) return {0, 0, 0};
  return {start, (length - 1) / std::abs(step) + 1, step};
}

Dims dims_of(const Reshape& view, const Label& label, const Dims& dims) {
  if (view.dims.size() > kMaxRank || std::ranges::any_of(view.dims, [](auto n) { return n < 0; })) {
    refuse("reshape's dims are ", view.dims, "; give at most ", kMaxRank, ", none negative");
  }
  const int64_t count = element_count(label, dims);
  if (element_count({"reshape's result", {}}, view.dims) != count) {
    refuse(label, " has dims ", dims, " and cannot be reshaped to ", view.dims,
           "; the new dims must also hold ", count, " elements");
  }
  return view.dims;
}

Dims dims_of(const Slices& view, const Label& label, Dims dims) {
  if (view.slices.size() > dims.size()) {
    refuse(label, " has dims ", dims, " but ", view.slices.size(),
           " slices; give at most one for each axis");
  }
  for (std::size_t axis = 0; axis < view.slices.size(); ++axis) {
    if (view.slices[axis].step == 0) refuse("slices[", axis, "].step is 0; it must not be");
    dims[axis] = run_of(view, axis, dims[axis]).count;
  }
  return dims;
}

Dims dims_of(const Transpose& view, const Label& label, const Dims& dims) {
  std::vector<int> axes(dims.size());
  std::iota(axes.begin(), axes.end(), 0);
  if (!std::ranges::is_permutation(view.permutation, axes)) {
    refuse("permutation is ", Dims(view.permutation.begin(), view.permutation.end()), ", but ",
           label, " has dims ", dims, "; name each axis once, counting from 0");
  }
  Dims result;
  for (const int axis : view.permutation) result.push_back(dims[axis]);
  return result;
}

// From the innermost outwards, each new axis takes its share of a run of evenly spaced elements.
std::optional<Placement> place(const Reshape& view, const Dims& dims, const Placement& placement) {
  if (std::ranges::count(dims, 0) > 0) return Placement{};
  const Dims old_strides = placement.strides(dims.size());
  Dims strides(view.dims.size());
  std::size_t old_axis = dims.size();
  int64_t left = 1;
  int64_t stride = 0;
  for (std::size_t axis = view.dims.size(); axis-- > 0;) {
    while (left % view.dims[axis] != 0) {
      if (dims[--old_axis] == 1) continue;
      if (left == 1) stride = old_strides[old_axis];
      if (old_strides[old_axis] != stride * left) return std::nullopt;
      left *= dims[old_axis];
    }
    strides[axis] = stride;
    stride *= view.dims[axis];
    left /= view.dims[axis];
  }
  return Placement::of(view.dims, strides, placement.offset);
}

std::optional<Placement> place(const Slices& view, Dims dims, const Placement& placement) {
  Dims strides = placement.strides(dims.size());
  int64_t offset = placement.offset;
  for (std::size_t axis = 0; axis < dims.size(); ++axis) {
    const Run run = run_of(view, axis, dims[axis]);
    offset += run.start * strides[axis];
    strides[axis] *= run.step;
    dims[axis] = run.count;
  }
  return Placement::of(dims, strides, offset);
}

std::optional<Placement> place(const Transpose& view, const Dims& dims,
                               const Placement& placement) {
  const Dims strides = placement.strides(dims.size());
  Placement result = {.offset = placement.offset};
  for (std::size_t axis = 0; axis < dims.size(); ++axis) {
    result.reversed_strides[dims.size() - 1 - axis] = strides[view.permutation[axis]];
  }
  return result;
}

}  // namespace

Placement Placement::of(const Dims& dims, const Dims& strides, int64_t offset) {
  if (std::ranges::count(dims, 0) > 0) return {};
  Placement placement = {.offset = offset};
  for (std::size_t axis = 0; axis < dims.size(); ++axis) {
    if (dims[axis] > 1) placement.reversed_strides[dims.size() - 1 - axis] = strides[axis];
  }
  return placement;
}

Dims Placement::strides(std::size_t rank) const {
  return {reversed_strides.rend() - static_cast<std::ptrdiff_t>(rank), reversed_strides.rend()};
}

const char* name_of(const View& view) {
  return std::array{"reshape", "slice", "transpose"}[view.index()];
}

Dims viewed_dims(const View& view, const Label& label, const Dims& dims) {
  return std::visit([&](const auto& kind) { return dims_of(kind, label, dims); }, view);
}

std::optional<Placement> viewed(const View& view, const Dims& dims, const Placement& placement) {
  return std::visit([&](const auto& kind) { return place(kind, dims, placement); }, view);
}

int64_t element_count(const Label& label, const Dims& dims) {
  int64_t count = 1;
  for (const int64_t dim : dims) {
    if (dim > kMaxBytes / count) {
      refuse(label, " with dims ", dims, " has more than the limit of 2^48 elements");
    }
    count *= std::max<int64_t>(dim, 1);
  }
  return std::ranges::count(dims, 0) > 0 ? 0 : count;
}

int checked_axis(int axis, const Label& label, const Dims& dims) {
  const int rank = static_cast<int>(dims.size());
  if (axis < -rank || axis >= rank) {
    refuse("axis is ", axis, ", but ", label, " has dims ", dims, "; it must be at least ", -rank,
           " and below ", rank);
  }
  return axis < 0 ? axis + rank : axis;
}

}  // namespace treadle::graph
