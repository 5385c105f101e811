#include "graph/dropout_mask_node.h"

#include <algorithm>
#include <array>

#include "graph/results.h"
#include "graph/views.h"
#include "support/text.h"

namespace treadle::graph {
namespace {

constexpr std::string_view kSeedRole = "dropout's seed";
constexpr std::string_view kOffsetRole = "dropout's offset";
constexpr std::string_view kMaskRole = "the dropout mask";

}  // namespace

DropoutMaskNode add_dropout_mask(TensorTable& tensors, const Dropout& dropout,
                                 std::vector<std::int64_t> dims) {
  mark_as_read(tensors, std::array<TensorUse, 2>{
                            {{kSeedRole, dropout.seed}, {kOffsetRole, dropout.offset}}});
  return {dropout, std::move(dims), add_result(tensors)};
}

std::vector<Tensor> results_of(const DropoutMaskNode& node) { return {node.result}; }

DropoutMaskProblem validate(const DropoutMaskNode& node, TensorTable& tensors) {
  const auto& [probability, seed, offset] = node.dropout;
  if (!(probability >= 0 && probability < 1)) {
    support::refuse("dropout is ", probability, "; the probability must be at least 0 and below 1");
  }
  const auto fits = [](std::int64_t dim) { return dim >= 0 && dim < kDimLimit; };
  if (node.dims.size() != 4 || !std::ranges::all_of(node.dims, fits)) {
    support::refuse(kMaskRole, " has dims ", node.dims,
                    "; it needs (B, Hq, Sq, Skv), each below 2^30");
  }
  element_count({kMaskRole, {}}, node.dims);
  return {
      {probability, index_scalar(argument_of(tensors, seed, kSeedRole)),
       index_scalar(argument_of(tensors, offset, kOffsetRole))},
      dense_operand(describe_result(tensors, node.result, kMaskRole, DataType::kFloat32, node.dims,
                                    tensors[node.result.id].layout, std::array{0, 1, 2, 3}))};
}

std::vector<OperandUse> operands_of(const DropoutMaskProblem& problem) {
  return {{kSeedRole, &problem.dropout.seed},
          {kOffsetRole, &problem.dropout.offset},
          {kMaskRole, &problem.mask}};
}

}  // namespace treadle::graph
