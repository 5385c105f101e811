// A region's axes as the fewest loops that visit them in a good order.
#pragma once

#include <cstdint>
#include <vector>

#include "codegen/region.h"

namespace treadle::engines {

struct Loop {
  std::int64_t size = 1;
  bool is_reduced = false;
  /// For each of the region's inputs, and then each of its outputs.
  std::vector<std::int64_t> strides;
};

struct Loops {
  explicit Loops(const codegen::Region& region);

  /// The innermost loop, along which engines vectorise.
  Loop columns;
  /// The others, each from the outermost. Neither is empty.
  std::vector<Loop> kept, reduced;
  /// Some tensor is dense along the last of `kept`, and strided along the columns. Never set for a
  /// region that reduces.
  bool is_transposed = false;
  bool reduces = false;

  /// How many results a reduction has, and how many elements go into each.
  [[nodiscard]] std::int64_t kept_elements() const;
  [[nodiscard]] std::int64_t reduced_elements() const;
};

/// The product of the sizes.
std::int64_t iterations(const std::vector<Loop>& loops);

/// The inputs, then the outputs.
std::vector<codegen::Access> accesses_of(const codegen::Region& region);

}  // namespace treadle::engines
