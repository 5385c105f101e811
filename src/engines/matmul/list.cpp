#include <array>

#include "engines/matmul/engines.h"

namespace treadle::engines {

std::span<const MatmulEngine* const> engines_for(const graph::MatmulProblem& /*problem*/) {
  static constexpr std::array kEngines = {&kNarrowMatmul, &kSm90Matmul, &kSm80Matmul, &kCpuMatmul};
  return kEngines;
}

}  // namespace treadle::engines
