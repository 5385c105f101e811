// Which keys a query sees, by position alone.
#pragma once

#include "attention/sequence.h"
#include "tile/scalars.h"

namespace treadle::attention {

/// Sequence extents stay below half of this, so the sums below fit 32 bits.
inline constexpr i32 kUnbounded = 1 << 30;

struct Band {
  /// Keys on each side of the diagonal, at most `kUnbounded`.
  i32 left, right;
  bool bottom_right;
};

/// The band within one sequence.
struct Visibility {
  i32 q_length, kv_length;
  /// The key on the diagonal of query 0.
  i32 diagonal;

  static Visibility of(const Band& band, const Sequence& sequence) {
    return {sequence.q_length, sequence.kv_length,
            band.bottom_right ? sequence.kv_length - sequence.q_length : 0};
  }

  /// Query `token` sees the keys from `begin` up to `end`; none if `end` is not the greater.
  [[nodiscard]] i32 begin(const Band& band, i32 token) const {
    return tile::greater(token + diagonal - band.left, 0);
  }
  [[nodiscard]] i32 end(const Band& band, i32 token) const {
    return tile::clamp(token + diagonal + band.right + 1, 0, kv_length);
  }
};

}  // namespace treadle::attention
