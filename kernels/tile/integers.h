// A list of offsets or indices on the device, whose width is known only at run time.
#pragma once

#include "tile/scalars.h"

namespace treadle::tile {

/// int32 or int64. One that is absent has no data.
struct Integers {
  const void* data;
  i64 stride;
  bool is_wide;

  [[nodiscard]] i64 operator[](i64 i) const {
    return is_wide ? static_cast<const i64*>(data)[i * stride]
                   : static_cast<const i32*>(data)[i * stride];
  }

  /// The high word of an int32 is 0, whatever its sign.
  struct Words {
    u32 low, high;
  };
  /// Loads that leave nothing to compute. An element that is not `wanted` is -1.
  [[nodiscard]] Words words(i64 i, bool wanted) const {
    const u32* const low = static_cast<const u32*>(data) + i * stride * (is_wide ? 2 : 1);
    Words found = {~0U, 0};
    if (wanted) found.low = low[0];
    if (wanted && is_wide) found.high = low[1];
    return found;
  }
};

}  // namespace treadle::tile
