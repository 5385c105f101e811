#include "planner/matmul_prologue.h"

#include <algorithm>

namespace treadle::planner {

const codegen::Region* source_of(const graph::Operand& operand, const Neighbours& neighbours) {
  const Step* const step = neighbours.sole_writer_for(operand);
  if (step == nullptr || !step->is_region()) return nullptr;
  // Several regions may write a part each.
  const codegen::Region* const region = neighbours.writer_of(step->written[0]);
  if (region == nullptr || !region->reduced.empty() || region->outputs.size() != 1) {
    return nullptr;
  }
  const codegen::Access& output = region->outputs[0];
  const bool runs_forwards = std::ranges::all_of(output.strides, [](auto x) { return x >= 0; });
  return output.offset == 0 && runs_forwards ? region : nullptr;
}

void absorb_prologues(graph::MatmulProblem& problem, Neighbours& neighbours) {
  if (!problem.has_sums()) return;
  const auto take = [&](const graph::Operand& operand, std::optional<codegen::Region>& prologue) {
    if (const auto* region = source_of(operand, neighbours)) prologue = neighbours.take(region);
  };
  if (!problem.a_scales) take(problem.a, problem.a_prologue);
  if (!problem.b_scales) take(problem.b, problem.b_prologue);
}

}  // namespace treadle::planner
