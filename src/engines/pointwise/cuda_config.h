// Chooses the kernel of a region, and how it reaches each tensor.
#pragma once

#include "engines/pointwise/cuda_program.h"
#include "runtime/kernel.h"

namespace treadle::engines {

inline constexpr int kMostUnroll = 16;
/// Lanes whose 16 bytes each fill a cache line.
inline constexpr int kLanesInLine = 8;

/// With its loops in order. The rest of its `config` is left to the caller.
DeviceProgram program_of(const codegen::Region& region, const Loops& loops);

struct RegionKernel {
  enum class Kind { kMap, kTranspose, kReduce };

  Kind kind = Kind::kMap;
  DeviceProgram program;
  int shared_bytes = 0;
  /// That must fit an SM. Left to itself, ptxas saves registers by putting loads off.
  int resident_blocks = 1;
  /// Of a reduction: as many as are expected to.
  int blocks_in_sm = 1;
  /// See `Nest::period`.
  std::int64_t period = 0;

  /// Takes its own knobs out of `knobs`.
  RegionKernel(const codegen::Region& region, Knobs& knobs);

  /// `capability` is 90 for compute capability 9.0.
  [[nodiscard]] runtime::KernelRequest request(const codegen::Region& region, int capability) const;
};

}  // namespace treadle::engines
