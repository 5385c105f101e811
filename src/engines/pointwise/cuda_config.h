// Chooses the kernel of a region, and how it reaches each tensor.
#pragma once

#include "engines/pointwise/cuda_program.h"
#include "runtime/kernel.h"

namespace treadle::engines {

struct RegionKernel {
  enum class Kind { kMap, kTranspose, kReduce };

  Kind kind = Kind::kMap;
  DeviceProgram program;
  int shared_bytes = 0;

  /// Takes its own knobs out of `knobs`.
  RegionKernel(const codegen::Region& region, Knobs& knobs);

  /// `capability` is 90 for compute capability 9.0.
  [[nodiscard]] runtime::KernelRequest request(const codegen::Region& region, int capability) const;
};

}  // namespace treadle::engines
