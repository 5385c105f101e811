#include "codegen/lowering.h"

#include <numbers>

#include "graph/pointwise.h"

namespace treadle::codegen {
namespace {

Value whole(Op rounding, Value x) { return is_real(x.type()) ? call(rounding, x) : x; }

Value scaled(Value x, std::optional<double> factor) { return factor ? x * *factor : x; }

// Each comparison is false for NaN, which therefore passes through.
Value relu(Value x, const PointwiseOptions& options) {
  const Value lower = constant_like(x, options.lower_clip.value_or(0));
  Value below = lower;
  if (const double slope = options.negative_slope.value_or(0); slope != 0) {
    below = options.lower_clip ? lower + slope * (x - lower) : slope * x;
  }
  const Value y = select(below, x, x <= lower);
  if (!options.upper_clip) return y;
  const Value upper = constant_like(x, *options.upper_clip);
  return select(upper, y, upper <= y);
}

Value elu(Value x, const PointwiseOptions& options) {
  return select(x, scaled(call(Op::kExpm1, x), options.alpha), 0.0 < x);
}

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
Value gelu_tanh(Value x) {
  constexpr double kScale = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return x * call(Op::kSigmoid, x * (kScale + kScale * 0.044715 * (x * x)));
}

Value softplus(Value x, const PointwiseOptions& options) {
  const Value y = call(Op::kSoftplus, scaled(x, options.beta));
  return options.beta ? y * (1 / *options.beta) : y;
}

Value swish(Value x, const PointwiseOptions& options) {
  return x * call(Op::kSigmoid, scaled(x, options.beta));
}

Value formula(Pointwise operation, Value a, Value b, Value c, const PointwiseOptions& options) {
  const auto backward = [&] {
    return derivative(formula(graph::forward_of(operation), b, {}, {}, options), b, a);
  };
  // NOLINTBEGIN(bugprone-branch-clone)
  switch (operation) {
#define TREADLE_X(name, text, arguments, signature, formula) \
  case Pointwise::name:                                      \
    return formula;
    TREADLE_POINTWISE(TREADLE_X)
#undef TREADLE_X
  }
  // NOLINTEND(bugprone-branch-clone)
  return a;
}

}  // namespace

Value lower(Pointwise operation, std::span<const Value> arguments,
            const PointwiseOptions& options) {
  std::vector<DataType> types;
  for (const Value argument : arguments) types.push_back(argument.type());
  const DataType type = graph::compute_type(operation, types, options);

  // Built apart, so that a derivative cannot take one of the formula's constants for its input.
  Expression function;
  function.add_result(formula(operation, function.input(0, type), function.input(1, type),
                              function.input(2, DataType::kBool), options));
  return convert(arguments[0].expression->apply(function, arguments)[0],
                 graph::result_type(operation, types, options));
}

LoweredReduction lower(Reduction mode, Value argument) {
  switch (mode) {
    case Reduction::kProduct:
      return {argument, Fold::kProduct};
    case Reduction::kMin:
      return {argument, Fold::kMin};
    case Reduction::kMax:
      return {argument, Fold::kMax};
    case Reduction::kAbsMax:
      return {call(Op::kAbs, argument), Fold::kMaxFromZero};
    case Reduction::kMean:
      return {argument, Fold::kMean};
    case Reduction::kNorm1:
      return {call(Op::kAbs, argument), Fold::kSum};
    case Reduction::kNorm2:
      return {argument * argument, Fold::kRootOfSum};
    case Reduction::kProductOfNonzeros:
      return {select(constant_like(argument, 1), argument, argument == 0.0), Fold::kProduct};
    case Reduction::kSum:
      break;
  }
  return {argument, Fold::kSum};
}

}  // namespace treadle::codegen
