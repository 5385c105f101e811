#include "graph/all_gather_node.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <utility>

#include "graph/results.h"
#include "support/text.h"

namespace treadle::graph {
namespace {

constexpr std::string_view kMailboxRole = "a mailbox";
constexpr std::string_view kGatheredRole = "the gathered values";

Operand mailbox_operand(const AllGatherNode& node, TensorTable& tensors, Tensor tensor,
                        std::int64_t count) {
  const Argument mailbox = argument_of(tensors, tensor, kMailboxRole);
  const std::int64_t ranks = std::ssize(node.mailboxes);
  if (tensors[tensor.id].storage != Storage::kInput || tensor.id == node.x.id ||
      std::ranges::count(node.mailboxes, tensor.id, &Tensor::id) > 1) {
    support::refuse(mailbox.label, " is written in place, so it must be an input of its own");
  }
  Operand operand = dense_operand(mailbox);
  const std::vector dims = {ranks, 2 * count};
  if (operand.type != DataType::kFloat32 || !trim_to_rank(operand, 2) || operand.dims != dims ||
      (count > 0 && (operand.strides[1] != 1 || (ranks > 1 && operand.strides[0] != dims[1])))) {
    support::refuse(mailbox.label, " is ", name_of(operand.type), " with dims ", mailbox.spec.dims,
                    " and strides ", mailbox.spec.strides, "; it must be contiguous float32 ",
                    dims);
  }
  return operand;
}

}  // namespace

AllGatherNode add_all_gather(TensorTable& tensors, Tensor x, std::vector<Tensor> mailboxes) {
  std::vector<TensorUse> uses = {{"x", x}};
  for (const Tensor mailbox : mailboxes) uses.push_back({kMailboxRole, mailbox});
  mark_as_read(tensors, uses);
  return {x, std::move(mailboxes), add_result(tensors)};
}

std::vector<Tensor> results_of(const AllGatherNode& node) {
  std::vector results = node.mailboxes;
  results.push_back(node.result);
  return results;
}

AllGatherProblem validate(const AllGatherNode& node, TensorTable& tensors) {
  if (node.mailboxes.empty()) support::refuse("all_gather has no mailbox; give one for each GPU");
  const Argument x = argument_of(tensors, node.x, "x");
  if (x.spec.type != DataType::kFloat32 || x.spec.dims.size() != 1 || x.spec.dims[0] >= kDimLimit) {
    support::refuse(x.label, " is ", name_of(x.spec.type), " with dims ", x.spec.dims,
                    "; all_gather takes float32 with one dim, below 2^30");
  }
  const std::int64_t count = x.spec.dims[0];
  AllGatherProblem problem;
  problem.x = dense_operand(x);
  for (const Tensor mailbox : node.mailboxes) {
    problem.mailboxes.push_back(mailbox_operand(node, tensors, mailbox, count));
  }
  problem.gathered = dense_operand(describe_result(
      tensors, node.result, kGatheredRole, DataType::kFloat32, {std::ssize(node.mailboxes), count},
      tensors[node.result.id].layout, std::array{0, 1}));
  return problem;
}

std::vector<OperandUse> operands_of(const AllGatherProblem& problem) {
  std::vector<OperandUse> uses = {{"x", &problem.x}, {kGatheredRole, &problem.gathered}};
  for (const Operand& mailbox : problem.mailboxes) uses.push_back({kMailboxRole, &mailbox});
  return uses;
}

std::vector<const Operand*> updated_by(const AllGatherProblem& problem) {
  std::vector<const Operand*> updated;
  updated.reserve(problem.mailboxes.size());
  for (const Operand& mailbox : problem.mailboxes) updated.push_back(&mailbox);
  return updated;
}

}  // namespace treadle::graph
