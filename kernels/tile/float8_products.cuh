// Products of tiles that hold FP8, two elements to each of their 16-bit columns.
#pragma once

#include "tile/ptx/wgmma_float8_step.cuh"
#include "tile/tile.cuh"

namespace treadle::tile {

/// The first in the lowest byte.
template <class Float8>
__forceinline__ u32 pack_four_float8(float a, float b, float c, float d) {
  return pack_float8<Float8>(a, b) | u32{pack_float8<Float8>(c, d)} << 16;
}

/// Issues d = a * transpose(b), for the first `kWidth` rows of b, in `kSteps` steps of 32 elements.
/// `a` is a SharedTile or a RegisterTile.
template <int kWidth, int kSteps, class A, class B, int kStep = 0, class Left, class Right>
__forceinline__ void multiply_float8(float* d, const Left& a, Right b) {
  using Step = WgmmaFloat8Step<kWidth>;
  const u64 right = b.descriptor_along_columns(kStep);
  if constexpr (requires { a.values; }) {
    Step::template from_registers<A, B, (kStep > 0)>(d, &a.values[4 * kStep], right);
  } else {
    Step::template from_shared<A, B, (kStep > 0)>(d, a.descriptor_along_columns(kStep), right);
  }
  if constexpr (kStep + 1 < kSteps) multiply_float8<kWidth, kSteps, A, B, kStep + 1>(d, a, b);
}

}  // namespace treadle::tile
