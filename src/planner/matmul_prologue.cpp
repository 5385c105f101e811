#include "planner/matmul_prologue.h"

#include <algorithm>

namespace treadle::planner {

std::optional<codegen::Region> take_source(const graph::Operand& operand, Neighbours& neighbours) {
  const Step* const step = neighbours.sole_writer_for(operand);
  if (step == nullptr || !step->is_region()) return std::nullopt;
  // Several regions may write a part each.
  const codegen::Region* const region = neighbours.writer_of(step->written[0]);
  if (region == nullptr || !region->reduced.empty() || region->outputs.size() != 1) {
    return std::nullopt;
  }
  const codegen::Access& output = region->outputs[0];
  const bool runs_forwards = std::ranges::all_of(output.strides, [](auto x) { return x >= 0; });
  if (output.offset != 0 || !runs_forwards) return std::nullopt;
  return neighbours.take(region);
}

void absorb_prologues(graph::MatmulProblem& problem, Neighbours& neighbours) {
  if (!problem.has_sums()) return;
  if (!problem.a_scales) problem.a_prologue = take_source(problem.a, neighbours);
  if (!problem.b_scales) problem.b_prologue = take_source(problem.b, neighbours);
}

}  // namespace treadle::planner
