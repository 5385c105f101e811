#include <array>

#include "engines/pointwise/engines.h"

namespace treadle::engines {

std::span<const RegionEngine* const> engines_for(const codegen::Region& /*region*/) {
  static constexpr std::array kEngines = {&kCudaRegion, &kCpuRegion};
  return kEngines;
}

}  // namespace treadle::engines
