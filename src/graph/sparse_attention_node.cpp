#include "graph/sparse_attention_node.h"

#include <algorithm>
#include <cmath>

#include "graph/arithmetic_types.h"
#include "graph/groups.h"
#include "graph/results.h"
#include "support/text.h"

namespace treadle::graph {
namespace {

using support::refuse;
using Dims = std::vector<std::int64_t>;

constexpr std::int64_t kUsualValueSize = 512;

Operand exactly(const Argument& argument, DataType type, const Dims& dims) {
  if (argument.spec.type != type || argument.spec.dims != dims) {
    refuse(argument.label, " is ", name_of(argument.spec.type), " with dims ", argument.spec.dims,
           "; it must be ", name_of(type), " with dims ", dims);
  }
  return dense_operand(argument);
}

Operand queries_of(const Argument& q) {
  const Dims& dims = q.spec.dims;
  if (dims.size() != 3 || std::ranges::max(dims) >= kDimLimit || dims[1] == 0 || dims[2] == 0) {
    refuse(q.label, " has dims ", dims,
           "; it must be (tokens, heads, head size), each below 2^30 and the last two above 0");
  }
  require_float(q);
  return dense_operand(q);
}

void add_scales(const Argument& scales, SparseAttentionProblem& problem) {
  require_matrix(scales, "(rows, runs of columns)");
  const std::int64_t runs = scales.spec.dims[1];
  if (runs == 0 || problem.kv.dims[1] % runs != 0) {
    refuse(scales.label, " has ", runs, " columns, which must divide the ", problem.kv.dims[1],
           " of kv");
  }
  problem.kv_scales = exactly(scales, DataType::kFloat32, {problem.keys(), runs});
}

void add_rows(const SparseAttentionNode& node, TensorTable& tensors,
              SparseAttentionProblem& problem) {
  const SparseAttentionInputs& inputs = node.inputs;
  const Argument kv = argument_of(tensors, inputs.kv, "kv");
  require_matrix(kv, "(rows, head size)");
  const bool is_narrow = kv.spec.type == DataType::kFloat8E4M3;
  if (is_narrow && node.backward) refuse(kv.label, " is FP8, which has no backward pass");
  if (!is_narrow && (inputs.kv_scales || inputs.kv_tail)) {
    refuse(kv.label, " has type ", name_of(kv.spec.type), ", but kv_scales and kv_tail go with ",
           name_of(DataType::kFloat8E4M3));
  }
  const std::int64_t keys = kv.spec.dims[0];
  std::int64_t columns = problem.qk_size();
  if (inputs.kv_tail) {
    columns = std::clamp<std::int64_t>(kv.spec.dims[1], 1, columns);
    problem.kv_tail = exactly(argument_of(tensors, *inputs.kv_tail, "kv_tail"), problem.q.type,
                              {keys, problem.qk_size() - columns});
  }
  problem.kv = exactly(kv, is_narrow ? kv.spec.type : problem.q.type, {keys, columns});
  if (inputs.kv_scales) add_scales(argument_of(tensors, *inputs.kv_scales, "kv_scales"), problem);
}

void add_selection(const SparseAttentionNode& node, TensorTable& tensors,
                   SparseAttentionProblem& problem) {
  const Argument indices = argument_of(tensors, node.inputs.indices, "indices");
  require_matrix(indices, "(tokens, slots)");
  problem.indices = exactly(indices, DataType::kInt32, {problem.tokens(), indices.spec.dims[1]});
  if (const auto& lengths = node.inputs.lengths) {
    problem.lengths =
        index_vector(argument_of(tensors, *lengths, "lengths"), problem.tokens(), "tokens");
  }
  problem.indexer_topk = node.options.indexer_topk;
  if (problem.indexer_topk < 0 || problem.indexer_topk > problem.slots()) {
    refuse("indexer_topk is ", problem.indexer_topk, "; it must be from 0 to the ", problem.slots(),
           " slots of ", indices.label);
  }
}

void add_results(const SparseAttentionResult& result, const Dims& output_dims, TensorTable& tensors,
                 SparseAttentionProblem& problem) {
  problem.output = row_major_result(tensors, result.output, "output", problem.q.type, output_dims);
  const auto statistic = [&](Tensor tensor, std::string_view role) {
    const Operand operand = row_major_result(tensors, tensor, role, held_as(problem.q.type),
                                             {problem.tokens(), problem.heads()});
    return tensors[tensor.id].is_needed() ? std::optional(operand) : std::nullopt;
  };
  problem.lse = statistic(result.lse, "lse");
  problem.row_max = statistic(result.row_max, "row_max");
  problem.indexer_lse = statistic(result.indexer_lse, "indexer_lse");
}

void add_gradients(const SparseAttentionBackwardInputs& given,
                   const SparseAttentionGradients& results, const Dims& output_dims,
                   TensorTable& tensors, SparseAttentionProblem& problem) {
  const DataType type = problem.q.type;
  problem.output = exactly(argument_of(tensors, given.output, "output"), type, output_dims);
  problem.lse = exactly(argument_of(tensors, given.lse, "lse"), held_as(type),
                        {problem.tokens(), problem.heads()});
  SparseAttentionProblem::Gradients gradients = {
      exactly(argument_of(tensors, given.output_gradient, "output_gradient"), type, output_dims),
      row_major_result(tensors, results.q, "q_gradient", type, problem.q.dims),
      row_major_result(tensors, results.kv, "kv_gradient", type, problem.kv.dims)};
  if (results.sinks && problem.sinks) {
    const Operand sinks = row_major_result(tensors, *results.sinks, "sinks_gradient",
                                           problem.sinks->type, {problem.heads()});
    if (tensors[sinks.id].is_needed()) gradients.sinks = sinks;
  }
  problem.gradients = gradients;
}

}  // namespace

SparseAttentionNode add_sparse_attention(
    TensorTable& tensors, const SparseAttentionInputs& inputs,
    const SparseAttentionOptions& options,
    const std::optional<SparseAttentionBackwardInputs>& backward) {
  std::vector<TensorUse> uses = {{"q", inputs.q},
                                 {"kv", inputs.kv},
                                 {"indices", inputs.indices},
                                 {"lengths", inputs.lengths},
                                 {"sinks", inputs.sinks},
                                 {"kv_scales", inputs.kv_scales},
                                 {"kv_tail", inputs.kv_tail}};
  if (backward) {
    uses.push_back({"output", backward->output});
    uses.push_back({"lse", backward->lse});
    uses.push_back({"output_gradient", backward->output_gradient});
  }
  mark_as_read(tensors, uses);
  SparseAttentionNode node = {inputs, options, backward};
  if (backward) {
    node.gradients = {add_result(tensors), add_result(tensors)};
    if (inputs.sinks) node.gradients.sinks = add_result(tensors);
  } else {
    node.result = {add_result(tensors), add_result(tensors), add_result(tensors),
                   add_result(tensors)};
  }
  return node;
}

std::vector<Tensor> results_of(const SparseAttentionNode& node) {
  if (!node.backward) {
    return {node.result.output, node.result.lse, node.result.row_max, node.result.indexer_lse};
  }
  std::vector<Tensor> results = {node.gradients.q, node.gradients.kv};
  if (node.gradients.sinks) results.push_back(*node.gradients.sinks);
  return results;
}

SparseAttentionProblem validate(const SparseAttentionNode& node, TensorTable& tensors) {
  SparseAttentionProblem problem;
  problem.q = queries_of(argument_of(tensors, node.inputs.q, "q"));
  add_rows(node, tensors, problem);
  add_selection(node, tensors, problem);
  if (node.inputs.sinks) {
    const Argument sinks = argument_of(tensors, *node.inputs.sinks, "sinks");
    require_float(sinks);
    problem.sinks = exactly(sinks, sinks.spec.type, {problem.heads()});
  }
  const std::int64_t size = problem.qk_size();
  problem.scale = node.options.scale.value_or(1 / std::sqrt(static_cast<double>(size)));
  if (!std::isfinite(problem.scale)) refuse("scale is ", problem.scale, "; it must be finite");
  const std::int64_t v_size = node.options.v_size.value_or(std::min(size, kUsualValueSize));
  if (v_size < 1 || v_size > size) {
    refuse("v_size is ", v_size, "; it must be from 1 to the head size, ", size);
  }
  const Dims output_dims = {problem.tokens(), problem.heads(), v_size};
  if (node.backward) {
    add_gradients(*node.backward, node.gradients, output_dims, tensors, problem);
  } else {
    add_results(node.result, output_dims, tensors, problem);
  }
  return problem;
}

std::vector<OperandUse> operands_of(const SparseAttentionProblem& problem) {
  std::vector<OperandUse> uses = {{"q", &problem.q},
                                  {"kv", &problem.kv},
                                  {"indices", &problem.indices},
                                  {"output", &problem.output}};
  const auto add = [&uses](std::string_view role, const std::optional<Operand>& operand) {
    if (operand) uses.push_back({role, &*operand});
  };
  add("lengths", problem.lengths);
  add("sinks", problem.sinks);
  add("kv_scales", problem.kv_scales);
  add("kv_tail", problem.kv_tail);
  add("lse", problem.lse);
  add("row_max", problem.row_max);
  add("indexer_lse", problem.indexer_lse);
  if (const auto& gradients = problem.gradients) {
    uses.push_back({"output_gradient", &gradients->output});
    uses.push_back({"q_gradient", &gradients->q});
    uses.push_back({"kv_gradient", &gradients->kv});
    add("sinks_gradient", gradients->sinks);
  }
  return uses;
}

}  // namespace treadle::graph
