#include "codegen/score_function.h"

#include <limits>

#include "codegen/lowering.h"
#include "graph/attention_arguments.h"

namespace treadle::codegen {
namespace {

using graph::ScoreStep;

Value lower_step(const ScoreStep& step, const graph::ScoreProgram& program, DataType score_type,
                 const std::vector<Value>& earlier, Expression& expression) {
  using enum ScoreStep::Kind;
  switch (step.kind) {
    case kScore:
      return expression.input(kScoreInput, score_type);
    case kGradient:
      return expression.input(kGradientInput, score_type);
    case kPosition:
      return convert(expression.input(kFirstPosition + step.number, DataType::kInt32),
                     *step.options.type);
    case kConstant:
      return expression.constant(step.constant, *step.options.type);
    case kTensor:
      return expression.input(kFirstTensor + step.number, program.tensors[step.number].type);
    case kHostScalar:
      return expression.input(kFirstUniform + step.number, program.host_scalars[step.number].type);
    case kCall:
      break;
  }
  std::vector<Value> arguments;
  arguments.reserve(step.arguments.size());
  for (const int argument : step.arguments) arguments.push_back(earlier[argument]);
  return lower(step.operation, arguments, step.options);
}

}  // namespace

Expression score_expression(const graph::AttentionProblem& problem, ScorePart part) {
  const graph::ScoreProgram& program = *problem.score_function;
  const DataType type = graph::score_type(problem);
  Expression expression;
  std::vector<Value> values;
  values.reserve(program.steps.size());
  for (const ScoreStep& step : program.steps) {
    values.push_back(lower_step(step, program, type, values, expression));
  }
  Value result = convert(values[program.result], type);
  if (part != ScorePart::kGradient) expression.add_result(result);
  if (part == ScorePart::kResult) return expression;

  while (const auto masked = as_masked(expression, result.term)) result.term = masked->kept;
  const Value arriving = expression.input(kGradientInput, type);
  Value gradient = program.gradient
                       ? convert(values[*program.gradient], type)
                       : derivative(result, expression.input(kScoreInput, type), arriving);
  if (part == ScorePart::kGradient) gradient = select(arriving, gradient, arriving == 0.0);
  expression.add_result(gradient);
  return expression;
}

std::optional<MaskedScore> as_masked(const Expression& expression, int term) {
  const auto is_hidden = [&expression](int index) {
    const Term& value = expression.terms()[index];
    return value.op == Op::kConstant &&
           value.constant() == -std::numeric_limits<double>::infinity();
  };
  const Term& choice = expression.terms()[term];
  if (choice.op != Op::kSelect) return std::nullopt;
  const auto [first, second, mask] = choice.arguments;
  if (is_hidden(second)) return MaskedScore{first, mask, true};
  if (is_hidden(first)) return MaskedScore{second, mask, false};
  return std::nullopt;
}

}  // namespace treadle::codegen
