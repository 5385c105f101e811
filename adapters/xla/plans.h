// The plans of requests, which all of XLA's threads share.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "treadle/plan.h"
#include "xla/description.h"

namespace treadle::xla {

struct PlannedRequest {
  Plan plan;
  std::vector<Operand> inputs, results;
  /// Its entry of `engine_calls`.
  std::atomic<std::int64_t>* calls;
};

/// Builds the plan unless it is known.
std::shared_ptr<const PlannedRequest> plan_for(std::string_view request, Device device);

/// How often XLA has had each operation launched on each engine. A replay does not count.
std::map<std::pair<std::string, std::string>, std::int64_t> engine_calls();

}  // namespace treadle::xla
