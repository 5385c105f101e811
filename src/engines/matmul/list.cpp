#include <array>

#include "engines/matmul/engines.h"
#include "engines/matmul/sm80_estimate.h"

namespace treadle::engines {

std::span<const MatmulEngine* const> engines_for(const graph::MatmulProblem& problem) {
  static constexpr std::array kEngines = {&kNarrowMatmul, &kSm90Matmul, &kSm80Matmul, &kCpuMatmul};
  static constexpr std::array kFusingFirst = {&kNarrowMatmul, &kSm80Matmul, &kSm90Matmul,
                                              &kCpuMatmul};
  return sm80::Estimator::saves_a_pass(problem) ? kFusingFirst : kEngines;
}

}  // namespace treadle::engines
