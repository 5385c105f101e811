#include <array>

#include "engines/conv/engines.h"

namespace treadle::engines {

std::span<const ConvEngine* const> engines_for(const graph::ConvProblem& /*problem*/) {
  static constexpr std::array kEngines = {&kDepthwiseConv, &kSm90Conv,         &kSm80Conv,
                                          &kCudaConv,      &kSm80ConvOnHopper, &kCpuConv};
  return kEngines;
}

std::span<const PoolEngine* const> engines_for(const graph::PoolProblem& /*problem*/) {
  static constexpr std::array kEngines = {&kCudaPool, &kCpuPool};
  return kEngines;
}

}  // namespace treadle::engines
