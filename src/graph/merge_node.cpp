#include "graph/merge_node.h"

#include <array>
#include <string>

#include "graph/results.h"
#include "graph/rowwise.h"
#include "rowwise/merge.h"
#include "support/text.h"

namespace treadle::graph {
namespace {

using rowwise::kMostParts;
using support::concat;
using support::refuse;

struct PartRoles {
  std::string output, lse;
};

/// Plans keep views of these.
const PartRoles& roles_of(std::size_t part) {
  static const auto roles = [] {
    std::array<PartRoles, kMostParts> all;
    for (int i = 0; i < kMostParts; ++i) {
      all[i] = {concat("outputs[", i, "]"), concat("lses[", i, "]")};
    }
    return all;
  }();
  return roles[part];
}

DataType lse_type(const Argument& output) {
  return output.spec.type == DataType::kFloat64 ? DataType::kFloat64 : DataType::kFloat32;
}

std::vector<std::int64_t> lse_dims(const Argument& output) {
  return {output.spec.dims.begin(), output.spec.dims.end() - 1};
}

MergeProblem::Part part_of(TensorTable& tensors, const Argument& output, const Argument& lse,
                           const Argument& first) {
  require_float(output);
  if (output.spec.dims != first.spec.dims) {
    refuse(output.label, " has dims ", output.spec.dims, " but ", first.label, " has ",
           first.spec.dims, "; they must be equal");
  }
  if (lse_type(output) != lse_type(first)) {
    refuse(output.label, " has type ", name_of(output.spec.type), " but ", first.label, " has ",
           name_of(first.spec.type), "; either every part is float64, or none");
  }
  require_packed_alike(output, first);
  if (lse.spec.type != lse_type(first)) {
    refuse(lse.label, " has type ", name_of(lse.spec.type), "; it must be ",
           name_of(lse_type(first)));
  }
  MergeProblem::Part part = {sequence_operand(tensors, output, "a part's offsets"),
                             sequence_operand(tensors, lse, "a part's offsets")};
  if (!trim_to_rank(part.lse, 3) || part.lse.dims != lse_dims(first)) {
    refuse(lse.label, " has dims ", lse.spec.dims, "; it needs one value for each row of ",
           output.label, ", as ", lse_dims(first));
  }
  return part;
}

}  // namespace

MergeNode add_merge(TensorTable& tensors, const std::vector<AttentionResult>& parts) {
  if (parts.size() < 2 || parts.size() > kMostParts) {
    refuse("the number of parts is ", parts.size(), "; one merge takes from 2 to ", kMostParts,
           ", and its result can be merged again");
  }
  std::vector<TensorUse> uses;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    uses.push_back({roles_of(i).output, parts[i].output});
    uses.push_back({roles_of(i).lse, parts[i].lse});
  }
  mark_as_read(tensors, uses);
  return {parts, {.output = add_result(tensors), .lse = add_result(tensors)}};
}

std::vector<Tensor> results_of(const MergeNode& node) {
  return {node.result.output, node.result.lse};
}

MergeProblem validate(const MergeNode& node, TensorTable& tensors) {
  const Argument first = argument_of(tensors, node.parts[0].output, roles_of(0).output);
  require_rows(first);
  MergeProblem problem;
  for (std::size_t i = 0; i < node.parts.size(); ++i) {
    const Argument output = argument_of(tensors, node.parts[i].output, roles_of(i).output);
    const Argument lse = argument_of(tensors, node.parts[i].lse, roles_of(i).lse);
    problem.parts.push_back(part_of(tensors, output, lse, first));
  }

  const Argument output = describe_rows_like(tensors, node.result.output, "output", first.spec.type,
                                             first.spec.dims, first.spec);
  require_packed_alike(output, first);
  problem.output = sequence_operand(tensors, output, "output's offsets");

  const TensorRecord& record = tensors[node.result.lse.id];
  std::vector dims = lse_dims(first);
  if (record.layout.strides.size() == 4) dims.push_back(1);
  const Argument lse = describe_rows_like(tensors, node.result.lse, "lse", lse_type(first), dims,
                                          tensors[node.parts[0].lse.id].spec);
  if (record.is_needed()) {
    problem.lse = sequence_operand(tensors, lse, "lse's offsets");
    trim_to_rank(*problem.lse, 3);
  }
  return problem;
}

std::vector<OperandUse> operands_of(const MergeProblem& problem) {
  std::vector<OperandUse> uses;
  for (std::size_t i = 0; i < problem.parts.size(); ++i) {
    add_use(uses, problem.parts[i].output, roles_of(i).output, "a part's offsets");
    add_use(uses, problem.parts[i].lse, roles_of(i).lse, "a part's offsets");
  }
  add_use(uses, problem.output, "output", "output's offsets");
  if (problem.lse) add_use(uses, *problem.lse, "lse", "lse's offsets");
  return uses;
}

}  // namespace treadle::graph
