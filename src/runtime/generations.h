// What follows from a GPU's compute capability, which is written 89 for 8.9.
#pragma once

namespace treadle::runtime {

/// Ampere, the first with `cp.async` and bfloat16.
inline constexpr int kOldestCapability = 80;

/// The shared memory that a block can opt in to, for a GPU that is not there to be asked.
constexpr int shared_bytes_of(int capability) {
  if (capability == 80 || capability == 87) return 163 << 10;
  return capability >= 90 && capability < 120 ? 227 << 10 : 99 << 10;
}

}  // namespace treadle::runtime
