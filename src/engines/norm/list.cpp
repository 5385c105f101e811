#include <array>

#include "engines/norm/engines.h"

namespace treadle::engines {

std::span<const ChainEngine* const> engines_for(const codegen::RowChain& /*chain*/) {
  static constexpr std::array kEngines = {&kCudaChain, &kCpuChain};
  return kEngines;
}

}  // namespace treadle::engines
