// The plans of requests, which all of XLA's threads share.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "treadle/plan.h"
#include "xla/description.h"

namespace treadle::xla {

struct PlannedRequest {
  Plan plan;
  std::vector<Operand> inputs, results;
  std::string operation;
};

/// Builds the plan unless it is known.
std::shared_ptr<const PlannedRequest> plan_for(std::string_view request, Device device);

}  // namespace treadle::xla
