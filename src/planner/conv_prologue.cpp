#include "planner/conv_prologue.h"

#include <algorithm>

#include "engines/conv/engines.h"
#include "planner/matmul_prologue.h"

namespace treadle::planner {
namespace {

bool runs_on_sm80(const graph::ConvProblem& problem, const PlanOptions& options) {
  const auto all = engines::engines_for(problem);
  const auto is_named = [&](const auto* engine) { return engine->name == options.engine; };
  const bool is_pinned = std::ranges::any_of(all, is_named);
  const auto winner = std::ranges::find_if(all, [&](const auto* engine) {
    return (!is_pinned || is_named(engine)) && !engine->decline(problem, options.device);
  });
  return winner != all.end() && (*winner)->name == engines::kSm80Conv.name;
}

}  // namespace

void absorb_conv_prologues(const graph::TensorTable& tensors, std::vector<Step>& steps,
                           const PlanOptions& options) {
  for (int step = 0; step < std::ssize(steps); ++step) {
    auto* const problem = std::get_if<graph::ConvProblem>(&steps[step].problem);
    if (problem == nullptr) continue;
    Neighbours neighbours(tensors, steps, step);
    const codegen::Region* const region = source_of(problem->source(), neighbours);
    if (region == nullptr) continue;
    // The work itself may be what puts sm80 first.
    graph::ConvProblem fused = *problem;
    fused.prologue = *region;
    if (runs_on_sm80(fused, options)) problem->prologue = neighbours.take(region);
  }
  std::erase_if(steps, [](const Step& step) { return step.written.empty(); });
}

}  // namespace treadle::planner
