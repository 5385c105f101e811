#include "planner/conv_epilogue.h"

#include <algorithm>

namespace treadle::planner {
namespace {

using codegen::Access;
using codegen::Region;

bool reads_in_place(const Region& region, const graph::Operand& result) {
  if (region.dims != result.dims) return false;
  const auto reads = [&result](const Access& input) { return input.id == result.id; };
  const auto input = std::ranges::find_if(region.inputs, reads);
  if (std::ranges::count_if(region.inputs, reads) != 1 || input->offset != 0) return false;
  for (std::size_t axis = 0; axis < result.dims.size(); ++axis) {
    if (result.dims[axis] > 1 && input->strides[axis] != result.strides[axis]) return false;
  }
  return true;
}

Region with_six_dims(Region region, const graph::ConvProblem& problem) {
  std::vector<bool>& reduced = region.reduced;
  if (!reduced.empty()) {
    reduced.insert(reduced.begin() + 2, 2 + graph::kSpatialAxes - reduced.size(), false);
    reduced.insert(reduced.begin() + 1, static_cast<bool>(reduced[1]));
  }
  region.dims = problem.epilogue.dims;
  for (Access& input : region.inputs) graph::split_groups(input, problem.groups());
  for (Access& output : region.outputs) graph::split_groups(output, problem.groups());
  return region;
}

}  // namespace

void absorb(graph::ConvProblem& problem, Neighbours& neighbours) {
  const int id = problem.result.id;
  const Region* const reader = neighbours.reader_of(id);
  if (problem.pass == graph::ConvPass::kWeightGradient || reader == nullptr ||
      !reads_in_place(*reader, problem.result)) {
    return;
  }
  const bool is_kept = neighbours.is_used_beyond(id, reader);
  if (is_kept && std::ssize(reader->outputs) == codegen::kMostOutputs) return;

  const Region region = with_six_dims(neighbours.take(reader), problem);
  const Region& own = problem.epilogue;
  Region epilogue = {own.dims, region.reduced, own.inputs, region.outputs, {}};
  codegen::Expression& expression = epilogue.expression;
  const codegen::Value rounded =
      convert(expression.input(0, problem.sum_type()), problem.result.type);
  std::vector<codegen::Value> arguments;
  for (const Access& input : region.inputs) {
    const auto number = static_cast<int>(epilogue.inputs.size());
    arguments.push_back(input.id == id ? rounded : expression.input(number, input.type));
    if (input.id != id) epilogue.inputs.push_back(input);
  }
  for (const auto result : expression.apply(region.expression, arguments)) {
    expression.add_result(result);
  }
  if (is_kept) {
    epilogue.outputs.push_back(own.outputs[0]);
    expression.add_result(rounded);
  }
  problem.epilogue = std::move(epilogue);
}

}  // namespace treadle::planner
