#pragma once

#include <optional>

#include "engines/engine.h"
#include "tile/integers.h"

namespace treadle::engines {

/// `list` has rank 1.
inline tile::Integers integers_of(const graph::Operand& list, const void* data) {
  return {data, list.strides[0], list.type == DataType::kInt64};
}

inline tile::Integers bind_integers(const std::optional<graph::Operand>& list,
                                    const Execution& execution) {
  return list ? integers_of(*list, execution.addresses[list->id]) : tile::Integers{};
}

}  // namespace treadle::engines
