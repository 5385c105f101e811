#include "graph/score_function.h"

#include <algorithm>
#include <map>
#include <set>

#include "graph/attention_arguments.h"
#include "graph/pointwise.h"
#include "support/text.h"

namespace treadle::graph {
namespace {

using support::refuse;
using Kind = ScoreStep::Kind;

constexpr std::string_view kTensorRole = "a tensor of the score function";
constexpr std::string_view kHostScalarRole = "a host scalar of the score function";

Tensor add_step(TensorTable& tensors, ScoreStep step) {
  return tensors.add({.spec = {.dims = {1, 1, 1, 1}},
                      .storage = Storage::kIntermediate,
                      .is_in_memory = false,
                      .depends_on_scores = true,
                      .score_step = std::move(step)});
}

ScoreStep call_of(Pointwise operation, const std::vector<Tensor>& arguments,
                  const PointwiseOptions& options) {
  ScoreStep step = {.kind = Kind::kCall, .operation = operation, .options = options};
  for (const Tensor argument : arguments) step.arguments.push_back(argument.id);
  return step;
}

/// The ids of the tensors that `root` is computed from, and its own.
std::set<int> reach(const TensorTable& tensors, Tensor root) {
  std::set<int> reached = {root.id};
  for (auto id = reached.end(); id != reached.begin();) {
    const auto& step = tensors[*--id].score_step;
    if (step) reached.insert(step->arguments.begin(), step->arguments.end());
    if (reached.size() > kMostScoreSteps) {
      refuse("the score function has more than ", kMostScoreSteps,
             " operations and operands, which is the most");
    }
  }
  return reached;
}

Operand tensor_operand(const Argument& tensor, const AttentionProblem& problem) {
  const std::vector scores = {problem.batch(), problem.heads(), problem.q_extent(),
                              problem.kv_extent()};
  Operand operand = dense_operand(tensor);
  pad_to_rank(operand, scores.size());
  if (!broadcasts_to(operand, scores)) {
    refuse(tensor.label, " has dims ", tensor.spec.dims, ", which do not broadcast to the scores' ",
           scores, "; each must be the same or 1");
  }
  return operand;
}

ScoreStep leaf_of(TensorTable& tensors, int id, const AttentionProblem& problem,
                  ScoreProgram& program) {
  const TensorRecord& record = tensors[id];
  if (record.constant) {
    return {.kind = Kind::kConstant,
            .constant = *record.constant,
            .options = {.type = record.spec.type}};
  }
  const bool on_host = record.is_on_host;
  const Argument argument = argument_of(tensors, {id}, on_host ? kHostScalarRole : kTensorRole);
  std::vector<Operand>& operands = on_host ? program.host_scalars : program.tensors;
  const std::size_t most = on_host ? kMostScoreHostScalars : kMostScoreTensors;
  if (operands.size() == most) {
    refuse("the score function reads more than ", most, on_host ? " host scalars" : " tensors",
           ", which is the most");
  }
  operands.push_back(tensor_operand(argument, problem));
  return {.kind = on_host ? Kind::kHostScalar : Kind::kTensor,
          .number = static_cast<int>(operands.size()) - 1};
}

/// Checks a step whose arguments are still ids.
DataType type_of(const ScoreStep& step, const TensorTable& tensors, DataType score_type) {
  if (step.kind == Kind::kPosition) return *step.options.type;
  if (step.kind != Kind::kCall) return score_type;
  check_pointwise(step.operation, step.arguments.size(), step.options);
  std::vector<DataType> types;
  types.reserve(step.arguments.size());
  for (const int id : step.arguments) types.push_back(tensors[id].spec.type);
  return result_type(step.operation, types, step.options);
}

}  // namespace

Tensor add_score_argument(TensorTable& tensors, Kind kind) { return add_step(tensors, {kind}); }

bool depends_on_scores(const TensorTable& tensors, const std::vector<Tensor>& arguments) {
  for (const Tensor argument : arguments) tensors.check_owner(argument, "an argument");
  return std::ranges::any_of(arguments, [&](Tensor t) { return tensors[t.id].depends_on_scores; });
}

Tensor add_score_position(TensorTable& tensors, int axis, DataType type) {
  size_of(type);
  if (axis < -4 || axis > 3) refuse("axis is ", axis, "; the scores have axes 0 to 3");
  return add_step(tensors,
                  {.kind = Kind::kPosition, .number = (axis + 4) % 4, .options = {.type = type}});
}

Tensor add_score_call(TensorTable& tensors, Pointwise operation,
                      const std::vector<Tensor>& arguments, const PointwiseOptions& options) {
  const Tensor result = add_step(tensors, call_of(operation, arguments, options));
  for (const Tensor argument : arguments) tensors[argument.id].is_consumed = true;
  return result;
}

void note_call(TensorTable& tensors, Tensor result, Pointwise operation,
               const std::vector<Tensor>& arguments, const PointwiseOptions& options) {
  tensors[result.id].score_step = call_of(operation, arguments, options);
}

void mark_score_function(TensorTable& tensors, const AttentionOptions& options) {
  if (!options.score_function) return;
  const auto& [result, gradient] = *options.score_function;
  tensors.check_owner(result, "score_function.result");
  if (gradient) tensors.check_owner(*gradient, "score_function.gradient");
  for (const Tensor root : {result, gradient.value_or(result)}) {
    for (const int id : reach(tensors, root)) {
      TensorRecord& record = tensors[id];
      const bool is_loaded = !record.score_step && !record.constant && !record.is_on_host;
      (is_loaded ? record.is_read : record.is_consumed) = true;
      record.is_read_by_rows |= is_loaded;
    }
  }
}

ScoreProgram resolve_score_function(TensorTable& tensors, const ScoreFunction& function,
                                    const AttentionProblem& problem) {
  if (problem.softcap) {
    refuse("softcap is ", *problem.softcap,
           " beside a score function; leave it unset, and write the cap in the function");
  }
  std::set<int> ids = reach(tensors, function.result);
  for (const int id : ids) {
    if (const auto& step = tensors[id].score_step; step && step->kind == Kind::kGradient) {
      refuse("score_function.result depends on score_gradient(); only its gradient may");
    }
  }
  if (function.gradient) ids.merge(reach(tensors, *function.gradient));

  ScoreProgram program;
  std::map<int, int> step_of;
  for (const int id : ids) {
    TensorRecord& record = tensors[id];
    step_of[id] = static_cast<int>(program.steps.size());
    if (!record.score_step) {
      program.steps.push_back(leaf_of(tensors, id, problem, program));
      continue;
    }
    ScoreStep& step = program.steps.emplace_back(*record.score_step);
    record.spec.type = type_of(step, tensors, score_type(problem));
    for (int& argument : step.arguments) argument = step_of[argument];
  }
  if (tensors[function.result.id].spec.type == DataType::kBool) {
    refuse("the score function gives bool, but must give the new score; to mask, select between ",
           "the score and -inf");
  }
  program.result = step_of[function.result.id];
  if (function.gradient) program.gradient = step_of[function.gradient->id];
  return program;
}

void add_uses(std::vector<OperandUse>& uses, const ScoreProgram& program) {
  for (const Operand& tensor : program.tensors) uses.push_back({kTensorRole, &tensor});
  for (const Operand& scalar : program.host_scalars) uses.push_back({kHostScalarRole, &scalar});
}

}  // namespace treadle::graph
