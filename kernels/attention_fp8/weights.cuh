// Rounds the softmax's weights to FP8.
//
// The instruction for that shares its unit with the exponentials, which bound the kernel. But a
// weight of at most 1 in float16 has the bits of FP8 in it: e5m2's are its upper byte, and those of
// 256 times it in e4m3 lie one bit lower, subnormals included.
#pragma once

#include "attention/softmax.cuh"
#include "attention/values.cuh"

namespace treadle::attention {

using Float8Softmax = Softmax<false, true>;

/// What a weight of 1 becomes.
constexpr float weight_lift(Scalar type) { return type == Scalar::kFloat8E4M3 ? 256 : 1; }

/// From two pairs of float16. Ties round up. NaN is lost, but it has reached the row's sum.
template <Scalar kType>
__forceinline__ u32 round_weights(u32 low, u32 high) {
  constexpr u32 kShift = kType == Scalar::kFloat8E4M3 ? 2 : 1;
  constexpr u32 kHalves = 0x00800080;
  return tile::pick_bytes(low * kShift + kHalves, high * kShift + kHalves, 0x7531);
}

}  // namespace treadle::attention
