// Reshapes, slices and transposes, as maps from one set of strides to another.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "graph/tensors.h"
#include "treadle/pointwise.h"

namespace treadle::graph {

using Dims = std::vector<std::int64_t>;

/// Where the elements of a tensor lie. Strides count from the last axis and are 0 where the dim is
/// 1 or absent, so broadcasting changes nothing.
struct Placement {
  std::int64_t offset = 0;
  std::array<std::int64_t, kMaxRank> reversed_strides = {};

  static Placement of(const Dims& dims, const Dims& strides, std::int64_t offset = 0);
  [[nodiscard]] Dims strides(std::size_t rank) const;
  auto operator<=>(const Placement&) const = default;  // NOLINT(modernize-use-nullptr)
};

struct Reshape {
  Dims dims;
};
struct Slices {
  std::vector<Slice> slices;
};
struct Transpose {
  std::vector<int> permutation;
};
using View = std::variant<Reshape, Slices, Transpose>;

const char* name_of(const View& view);

/// The dims of a view of the tensor `label`. Throws InvalidArgument if the view does not suit it.
Dims viewed_dims(const View& view, const Label& label, const Dims& dims);

/// Nothing for a reshape that no strides can express.
std::optional<Placement> viewed(const View& view, const Dims& dims, const Placement& placement);

/// Throws InvalidArgument past 2^48.
std::int64_t element_count(const Label& label, const Dims& dims);

/// Counts a negative axis from the end. Throws InvalidArgument if there is no such axis.
int checked_axis(int axis, const Label& label, const Dims& dims);

}  // namespace treadle::graph
