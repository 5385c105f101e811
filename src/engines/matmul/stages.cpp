#include "engines/matmul/stages.h"

#include <algorithm>
#include <array>
#include <utility>

#include "tile/scalars.h"

namespace treadle::engines {

using codegen::Access;
using codegen::Region;
using codegen::Value;

MatmulStages::MatmulStages(const std::vector<graph::OperandUse>& uses) {
  for (const graph::OperandUse& use : uses) {
    first_id_ = std::max(first_id_, use.operand->id + 1);
  }
}

graph::Operand MatmulStages::temporary(DataType type, std::vector<std::int64_t> dims,
                                       std::vector<std::int64_t> strides) {
  std::size_t elements = 0;
  for (std::size_t axis = 0; axis < dims.size(); ++axis) {
    elements = std::max<std::size_t>(elements, dims[axis] * strides[axis]);
  }
  if (std::ranges::count(dims, 0) > 0) elements = 0;
  offsets_.push_back(temporary_bytes_);
  temporary_bytes_ +=
      tile::round_up<std::size_t>(std::max<std::size_t>(elements, 1) * size_of(type), 256);
  return {first_id_ + static_cast<int>(offsets_.size()) - 1, type, std::move(dims),
          std::move(strides)};
}

Region MatmulStages::defer_epilogue(graph::MatmulProblem& problem, int parts) {
  const Region old = problem.epilogue;
  const DataType type = problem.sum_type();
  std::vector<std::int64_t> dims = old.dims;
  dims.insert(dims.begin(), parts);
  std::vector<std::int64_t> strides(dims.size(), 1);
  for (std::size_t axis = dims.size() - 1; axis > 0; --axis) {
    strides[axis - 1] = strides[axis] * dims[axis];
  }

  Region& sums = problem.epilogue = {dims, {}, {}, {}, {}};
  Region rest = {old.dims, old.reduced, {}, old.outputs, {}};
  const auto add_input = [](Region& region, const Access& access) {
    region.inputs.push_back(access);
    return region.expression.input(static_cast<int>(region.inputs.size()) - 1, access.type);
  };
  std::vector<Value> arguments;
  for (int product = 0; product < problem.products(); ++product) {
    const graph::Operand stored = temporary(type, dims, strides);
    sums.expression.add_result(
        add_input(sums, {{graph::kSums, type, dims, std::vector<std::int64_t>(dims.size())}}));
    sums.outputs.push_back({stored});
    Value total = rest.expression.constant(0, type);
    for (int part = 0; part < parts; ++part) {
      Access addend = {{stored.id, type, old.dims, {strides.begin() + 1, strides.end()}}};
      addend.offset = part * strides[0];
      total = part == 0 ? add_input(rest, addend) : total + add_input(rest, addend);
    }
    arguments.push_back(total);
  }
  for (std::size_t i = arguments.size(); i < old.inputs.size(); ++i) {
    arguments.push_back(add_input(rest, old.inputs[i]));
  }
  for (const Value result : rest.expression.apply(old.expression, arguments)) {
    rest.expression.add_result(result);
  }

  for (graph::Operand* operand :
       {&problem.a, &problem.b, problem.b_scales ? &problem.b_scales->scales : nullptr}) {
    if (operand == nullptr) continue;
    operand->dims.insert(operand->dims.begin(), parts);
    operand->strides.insert(operand->strides.begin(), 0);
  }
  return rest;
}

std::size_t MatmulStages::workspace_bytes() const {
  std::size_t scratch = 0;
  for (const auto& stage : stages_) scratch = std::max(scratch, stage->workspace_bytes());
  return temporary_bytes_ + scratch;
}

int MatmulStages::alignment(const graph::Operand& operand) const {
  int most = size_of(operand.type);
  for (const auto& stage : stages_) most = std::max(most, stage->alignment(operand));
  return most;
}

void MatmulStages::run(const Execution& execution) const {
  if (offsets_.empty()) {
    for (const auto& stage : stages_) stage->run(execution);
    return;
  }
  char* const workspace = static_cast<char*>(execution.workspace);
  // As in a plan, only a graph with very many tensors keeps their addresses on the heap.
  const std::size_t count = first_id_ + offsets_.size();
  std::array<void*, 136> few;
  std::vector<void*> many(count > few.size() ? count : 0);
  const std::span addresses(many.empty() ? few.data() : many.data(), count);
  auto next = std::copy_n(execution.addresses.begin(), first_id_, addresses.begin());
  for (const std::size_t offset : offsets_) *next++ = workspace + offset;
  for (const auto& stage : stages_) {
    stage->run({addresses, workspace + temporary_bytes_, execution.stream});
  }
}

bool needs_kernel(const graph::MatmulProblem& problem) {
  if (!problem.groups_rows()) return problem.has_sums();
  return problem.groups->count > 0 && problem.rows() > 0 &&
         std::ranges::count(problem.epilogue.dims, 0) == 0;
}

int most_parts(const graph::MatmulProblem& problem) {
  const int others = static_cast<int>(problem.epilogue.inputs.size()) - problem.products();
  return (codegen::kMostInputs - others) / problem.products();
}

}  // namespace treadle::engines
