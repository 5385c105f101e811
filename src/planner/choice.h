// Chooses an engine for each step, and lists the choices that are worth timing.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "engines/engine.h"
#include "planner/steps.h"

namespace treadle::planner {

struct Choice {
  std::string_view engine;
  /// Those of the caller's that are meant for this step.
  Knobs knobs;
  /// A line for each other engine, on why it is not the one.
  std::string others;
  /// Refers to the step.
  std::function<std::unique_ptr<engines::Executable>(const Knobs&)> build;
};

/// One for each step. Throws Unsupported if a step has none.
std::vector<Choice> choose_engines(const std::vector<Step>& steps, const PlanOptions& options);

std::vector<PlanOptions> list_candidates(const std::vector<Step>& steps, Device device);

}  // namespace treadle::planner
