#include "graph/attention_node.h"

#include <array>

#include "graph/attention_arguments.h"
#include "graph/attention_cache.h"
#include "graph/attention_precision.h"
#include "graph/mask_node.h"
#include "graph/results.h"
#include "graph/score_function.h"
#include "support/text.h"

namespace treadle::graph {
namespace {

using support::refuse;

constexpr std::array kHeadMajor = {0, 1, 2, 3};

void check_filled_alike(const Argument& result, const Argument& first) {
  const Ragged& ragged = *result.spec.ragged;
  if (ragged.offsets.id != first.spec.ragged->offsets.id) {
    refuse("fill_unused_rows needs one offset tensor, but ", result.label, " and ", first.label,
           " have different ones");
  }
  if (ragged.total_rows != first.spec.ragged->total_rows) {
    refuse("fill_unused_rows needs one total_rows, but ", result.label, " has ", *ragged.total_rows,
           " and ", first.label, " has ", *first.spec.ragged->total_rows);
  }
}

bool have_one_layout(const SequenceOperand& a, const SequenceOperand& b) {
  if (a.strides != b.strides || a.ragged.has_value() != b.ragged.has_value()) return false;
  return !a.ragged || (a.ragged->offsets.id == b.ragged->offsets.id &&
                       a.ragged->multiplier == b.ragged->multiplier &&
                       a.ragged->total_rows == b.ragged->total_rows);
}

/// Describes LSE and its terms. Returns the one whose layout those that are needed all have.
Argument infer_row_values(const AttentionNode& node, TensorTable& tensors,
                          AttentionProblem& problem) {
  const auto describe = [&](Tensor tensor, std::string_view role) {
    const OutputLayout& layout = tensors[tensor.id].layout;
    std::vector dims = {problem.batch(), problem.heads(), problem.q_extent()};
    if (layout.strides.size() == 4) dims.push_back(1);
    return describe_result(tensors, tensor, role, score_type(problem), std::move(dims), layout,
                           kHeadMajor);
  };
  std::optional<Argument> model;
  const auto infer = [&](Tensor tensor, std::string_view role) -> std::optional<SequenceOperand> {
    const Argument result = describe(tensor, role);
    if (!tensors[tensor.id].is_needed()) return std::nullopt;
    SequenceOperand operand = sequence_operand(tensors, result, "lse's offsets");
    trim_to_rank(operand, 3);
    if (!problem.lse) {
      model.emplace(result);
      problem.lse = operand;
    } else if (!have_one_layout(operand, *problem.lse)) {
      throw Unsupported(support::concat(
          role, " must have the strides and the ragged offsets of the other results for each row"));
    }
    return operand;
  };
  infer(node.result.lse, "lse");
  if (node.terms) {
    problem.row_max = infer(node.terms->max, "the row maximum");
    problem.row_sum = infer(node.terms->sum, "the row sum");
  }
  return model ? *model : argument_of(tensors, node.result.lse, "lse");
}

void infer_results(const AttentionNode& node, TensorTable& tensors, AttentionProblem& problem) {
  const TensorSpec& q = tensors[node.q.id].spec;
  const Argument lse = infer_row_values(node, tensors, problem);
  const TensorRecord& lse_record = tensors[lse.id];

  const TensorRecord& record = tensors[node.result.output.id];
  const bool discarded = !record.is_needed() && lse_record.is_needed();
  const Argument output = describe_result(
      tensors, node.result.output, "output",
      narrow_result_type(node.options.output_type, "output_type", problem),
      {problem.batch(), problem.heads(), problem.q_extent(), problem.v_size()},
      discarded ? discarded_layout({&lse.spec, &q}, problem.heads() * problem.v_size())
                : record.layout,
      dimension_order(q));
  problem.output = sequence_operand(tensors, output, "output's offsets");

  // Dense results are written in full anyway.
  const bool fills_output = node.options.fill_unused_rows && record.layout.ragged;
  const bool fills_lse = node.options.fill_unused_rows && lse_record.layout.ragged;
  if (fills_output) check_fillable(output);
  if (fills_lse) check_fillable(lse);
  if (fills_output && fills_lse) check_filled_alike(lse, output);
  problem.fill_unused_rows = fills_output || fills_lse;
}

}  // namespace

AttentionNode add_attention(TensorTable& tensors, Tensor q, Tensor k, Tensor v,
                            const AttentionOptions& options) {
  mark_as_read(tensors, tensors_of(q, k, v, options));
  mark_score_function(tensors, options);
  return {q, k, v, options, {.output = add_result(tensors), .lse = add_result(tensors)}};
}

std::vector<Tensor> results_of(const AttentionNode& node) {
  std::vector results = {node.result.output, node.result.lse};
  if (node.terms) results.insert(results.end(), {node.terms->max, node.terms->sum});
  if (node.amax) results.insert(results.end(), {node.amax->output, node.amax->weights});
  return results;
}

AttentionProblem validate(const AttentionNode& node, TensorTable& tensors) {
  AttentionProblem problem = resolve_arguments(tensors, node.q, node.k, node.v, node.options);
  problem.batch_invariant = node.options.batch_invariant;
  infer_results(node, tensors, problem);
  if (problem.silu_divisor && problem.lse) refuse("SiLU weights have no LSE; leave it unused");
  resolve_output_scaling(tensors, node.options, node.amax, problem);
  return problem;
}

std::vector<OperandUse> operands_of(const AttentionProblem& problem) {
  std::vector<OperandUse> uses;
  add_use(uses, problem.q, "q", "q's offsets");
  add_use(uses, problem.k, "k", "k's offsets");
  add_use(uses, problem.v, "v", "v's offsets");
  add_use(uses, problem.output, "output", "output's offsets");
  if (problem.lse) add_use(uses, *problem.lse, "lse", "lse's offsets");
  if (problem.row_max) uses.push_back({"the row maximum", &*problem.row_max});
  if (problem.row_sum) uses.push_back({"the row sum", &*problem.row_sum});
  if (problem.q_lengths) uses.push_back({"q_lengths", &*problem.q_lengths});
  if (problem.kv_lengths) uses.push_back({"kv_lengths", &*problem.kv_lengths});
  if (problem.bias) uses.push_back({"bias", &*problem.bias});
  if (problem.alibi_slopes) uses.push_back({"alibi_slopes", &*problem.alibi_slopes});
  if (problem.sinks) uses.push_back({"sinks", &*problem.sinks});
  if (problem.dropout) {
    uses.push_back({"dropout's seed", &problem.dropout->seed});
    uses.push_back({"dropout's offset", &problem.dropout->offset});
  }
  if (problem.score_function) add_uses(uses, *problem.score_function);
  if (problem.mask) add_uses(uses, *problem.mask);
  add_cache_uses(uses, problem);
  add_precision_uses(uses, problem);
  return uses;
}

}  // namespace treadle::graph
