#include "runtime/target.h"

#include <algorithm>
#include <cstdlib>
#include <vector>

namespace treadle::runtime {
namespace {

std::vector<int> known_capabilities(const Nvrtc& api) {
  int count = 0;
  if (api.count_architectures == nullptr || api.count_architectures(&count) != rtc::kSuccess) {
    return {};
  }
  std::vector<int> known(count);
  api.list_architectures(known.data());
  return known;
}

}  // namespace

Target target_for(const Nvrtc& api, const std::string& wanted) {
  const int capability = std::atoi(wanted.c_str() + std::min(wanted.size(), sizeof("sm_") - 1));
  int nearest = 0;
  for (const int known : known_capabilities(api)) {
    if (known == capability) return {wanted};
    // Only the first of a major version is sure to run on all that follow.
    if (known < capability && known % 10 == 0) nearest = std::max(nearest, known);
  }
  if (nearest == 0) return {wanted};
  const bool is_ptx = nearest / 10 != capability / 10;
  return {(is_ptx ? "compute_" : "sm_") + std::to_string(nearest), is_ptx};
}

}  // namespace treadle::runtime
