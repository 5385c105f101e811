#include <array>

#include "engines/conv/engines.h"

namespace treadle::engines {

std::span<const ConvEngine* const> engines_for(const graph::ConvProblem& problem) {
  static constexpr std::array kEngines = {&kDepthwiseConv, &kSm90Conv, &kSm80Conv, &kCudaConv,
                                          &kCpuConv};
  static constexpr std::array kSm80First = {&kDepthwiseConv, &kSm80Conv, &kSm90Conv, &kCudaConv,
                                            &kCpuConv};
  return suits_sm80(problem) ? kSm80First : kEngines;
}

std::span<const PoolEngine* const> engines_for(const graph::PoolProblem& /*problem*/) {
  static constexpr std::array kEngines = {&kCudaPool, &kCpuPool};
  return kEngines;
}

}  // namespace treadle::engines
