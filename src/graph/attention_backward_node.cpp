#include "graph/attention_backward_node.h"

#include "graph/attention_arguments.h"
#include "graph/attention_cache.h"
#include "graph/attention_node.h"
#include "graph/attention_precision.h"
#include "graph/mask_node.h"
#include "graph/results.h"
#include "graph/score_function.h"
#include "support/text.h"

namespace treadle::graph {
namespace {

using support::refuse;

/// What messages call a tensor, and its offsets.
struct Role {
  std::string_view tensor, offsets;
};

constexpr Role kOutput = {"output", "output's offsets"};
constexpr Role kLse = {"lse", "lse's offsets"};
constexpr Role kOutputGradient = {"output_gradient", "output_gradient's offsets"};
constexpr Role kLseGradient = {"lse_gradient", "lse_gradient's offsets"};
constexpr Role kQGradient = {"q_gradient", "q_gradient's offsets"};
constexpr Role kKGradient = {"k_gradient", "k_gradient's offsets"};
constexpr Role kVGradient = {"v_gradient", "v_gradient's offsets"};
constexpr std::string_view kBiasGradient = "bias_gradient";
constexpr std::string_view kSinksGradient = "sinks_gradient";

/// A result of the forward pass, or the gradient at one.
SequenceOperand forward_result(TensorTable& tensors, Tensor tensor, Role role, DataType type,
                               const std::vector<std::int64_t>& dims) {
  const Argument argument = argument_of(tensors, tensor, role.tensor);
  if (argument.spec.type != type) {
    refuse(argument.label, " has type ", name_of(argument.spec.type), "; it must be ",
           name_of(type), ", as the forward pass gives");
  }
  SequenceOperand operand;
  if (argument.spec.dims.size() >= dims.size() && argument.spec.dims[0] == dims[0]) {
    operand = sequence_operand(tensors, argument, role.offsets);
    trim_to_rank(operand, dims.size());
  }
  if (operand.dims != dims) {
    refuse(argument.label, " has dims ", argument.spec.dims, "; it needs ", dims,
           ", as the forward pass gives");
  }
  return operand;
}

void resolve_forward_results(const AttentionBackwardInputs& inputs, TensorTable& tensors,
                             AttentionBackwardProblem& problem) {
  AttentionProblem& forward = problem.forward;
  const auto like_output = [&](Tensor tensor, Role role) {
    const DataType type =
        is_float8(forward.q.type)
            ? narrow_result_type(tensors[tensor.id].spec.type, role.tensor, forward)
            : forward.q.type;
    return forward_result(tensors, tensor, role, type,
                          {forward.batch(), forward.heads(), forward.q_extent(), forward.v_size()});
  };
  const auto like_lse = [&](Tensor tensor, Role role) {
    return forward_result(tensors, tensor, role, score_type(forward),
                          {forward.batch(), forward.heads(), forward.q_extent()});
  };
  if (forward.silu_divisor) {
    if (inputs.lse_gradient) refuse("SiLU weights have no LSE; leave lse_gradient unset");
    forward.output = problem.output_gradient = like_output(inputs.output_gradient, kOutputGradient);
    return;
  }
  forward.output = like_output(inputs.output, kOutput);
  forward.lse = like_lse(inputs.lse, kLse);
  problem.output_gradient = like_output(inputs.output_gradient, kOutputGradient);
  if (inputs.lse_gradient) problem.lse_gradient = like_lse(*inputs.lse_gradient, kLseGradient);
}

Argument describe_gradient(TensorTable& tensors, Tensor gradient, std::string_view role,
                           const TensorSpec& input, DataType type, OutputLayout layout) {
  return describe_result(tensors, gradient, role, type, input.dims, std::move(layout),
                         dimension_order(input));
}

void infer_sequence_gradients(const AttentionBackwardNode& node, TensorTable& tensors,
                              AttentionBackwardProblem& problem) {
  const auto infer = [&](Tensor gradient, Role role, Tensor of) {
    const TensorSpec& input = tensors[of.id].spec;
    const TensorRecord& record = tensors[gradient.id];
    const Argument result = describe_gradient(
        tensors, gradient, role.tensor, input,
        narrow_result_type(node.inputs.gradient_type, "gradient_type", problem.forward),
        record.is_needed() ? record.layout
                           : discarded_layout({&input}, input.dims[1] * input.dims[3]));
    // Dense gradients are written in full anyway.
    if (node.options.fill_unused_rows && record.layout.ragged) {
      check_fillable(result);
      problem.fill_unused_rows = true;
    }
    return sequence_operand(tensors, result, role.offsets);
  };
  problem.q_gradient = infer(node.result.q, kQGradient, node.inputs.q);
  problem.k_gradient = infer(node.result.k, kKGradient, node.inputs.k);
  problem.v_gradient = infer(node.result.v, kVGradient, node.inputs.v);
}

/// The gradient of the bias or the sinks, padded to `rank` dims. Nothing if it is not wanted.
std::optional<Operand> optional_gradient(TensorTable& tensors, std::optional<Tensor> gradient,
                                         std::string_view role, std::optional<Tensor> of,
                                         std::size_t rank) {
  if (!gradient || !of) return std::nullopt;
  const TensorRecord& record = tensors[gradient->id];
  if (record.layout.ragged) {
    refuse(Label{role, record.layout.name}, " is ragged; it must be a dense tensor");
  }
  Operand operand = dense_operand(describe_gradient(tensors, *gradient, role, tensors[of->id].spec,
                                                    tensors[of->id].spec.type, record.layout));
  pad_to_rank(operand, rank);
  return record.is_needed() ? std::optional(std::move(operand)) : std::nullopt;
}

}  // namespace

AttentionBackwardNode add_attention_backward(TensorTable& tensors,
                                             const AttentionBackwardInputs& inputs,
                                             const AttentionOptions& options) {
  std::vector<TensorUse> uses = tensors_of(inputs.q, inputs.k, inputs.v, options);
  if (!options.silu_divisor) {
    uses.insert(uses.end(), {{kOutput.tensor, inputs.output}, {kLse.tensor, inputs.lse}});
  }
  if (options.mask) uses.push_back({"the mask's map by keys", options.mask->by_keys});
  uses.insert(uses.end(), {{kOutputGradient.tensor, inputs.output_gradient},
                           {kLseGradient.tensor, inputs.lse_gradient}});
  for (const TensorUse& use : precision_tensors_of(inputs)) uses.push_back(use);
  mark_as_read(tensors, uses);
  mark_score_function(tensors, options);

  AttentionGradients gradients = {
      add_result(tensors), add_result(tensors), add_result(tensors), {}, {}};
  if (options.bias && tensors[options.bias->id].spec.type != DataType::kBool) {
    gradients.bias = add_result(tensors);
  }
  if (options.sinks) gradients.sinks = add_result(tensors);
  return {inputs, options, gradients};
}

std::vector<Tensor> results_of(const AttentionBackwardNode& node) {
  std::vector results = {node.result.q, node.result.k, node.result.v};
  if (node.result.bias) results.push_back(*node.result.bias);
  if (node.result.sinks) results.push_back(*node.result.sinks);
  if (const auto& amax = node.amax)
    results.insert(results.end(), {amax->q, amax->k, amax->v, amax->scores});
  return results;
}

AttentionBackwardProblem validate(const AttentionBackwardNode& node, TensorTable& tensors) {
  const auto& [inputs, options, gradients, amax] = node;
  refuse_cache(argument_of(tensors, inputs.q, "q"), argument_of(tensors, inputs.k, "k"), options);
  AttentionBackwardProblem problem;
  problem.forward = resolve_arguments(tensors, inputs.q, inputs.k, inputs.v, options);
  problem.deterministic = inputs.deterministic;
  if (options.mask) resolve_map_by_keys(tensors, *options.mask, problem.forward);
  resolve_forward_results(inputs, tensors, problem);
  infer_sequence_gradients(node, tensors, problem);
  resolve_gradient_scaling(tensors, inputs, amax, problem);
  problem.bias_gradient =
      optional_gradient(tensors, gradients.bias, kBiasGradient, options.bias, 4);
  if (auto sinks = optional_gradient(tensors, gradients.sinks, kSinksGradient, options.sinks, 2)) {
    problem.sinks_gradient = {sinks->id, sinks->type, {sinks->dims[1]}, {sinks->strides[1]}};
  }
  return problem;
}

std::vector<OperandUse> operands_of(const AttentionBackwardProblem& problem) {
  std::vector<OperandUse> uses = operands_of(problem.forward);
  const auto add = [&uses](const SequenceOperand& operand, Role role) {
    add_use(uses, operand, role.tensor, role.offsets);
  };
  add(problem.output_gradient, kOutputGradient);
  if (problem.lse_gradient) add(*problem.lse_gradient, kLseGradient);
  add(problem.q_gradient, kQGradient);
  add(problem.k_gradient, kKGradient);
  add(problem.v_gradient, kVGradient);
  if (problem.bias_gradient) uses.push_back({kBiasGradient, &*problem.bias_gradient});
  if (problem.sinks_gradient) uses.push_back({kSinksGradient, &*problem.sinks_gradient});
  add_precision_uses(uses, problem);
  return uses;
}

}  // namespace treadle::graph
