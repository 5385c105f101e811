#include "codegen/score_hoisting.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <optional>
#include <set>

namespace treadle::codegen {
namespace {

using attention::Kept;
using enum Op;

constexpr DataType kFloat = DataType::kFloat32;

/// What a term depends on, as bits. One with none of them is uniform.
enum Source { kOnScore = 1, kOnGradient = 2, kOnPosition = 4, kOnTensor = 8 };

int source_of(const Term& input) {
  if (input.detail == kScoreInput) return kOnScore;
  if (input.detail == kGradientInput) return kOnGradient;
  if (input.detail < kFirstTensor) return kOnPosition;
  return input.detail < kFirstUniform ? kOnTensor : 0;
}

std::vector<int> sources_of(const Expression& expression) {
  std::vector<int> sources;
  for (const Term& term : expression.terms()) {
    int bits = term.op == kInput ? source_of(term) : 0;
    for (const int argument : term.arguments) bits |= argument >= 0 ? sources[argument] : 0;
    sources.push_back(bits);
  }
  return sources;
}

Term term_of(Value value) { return value.expression->terms()[value.term]; }

bool is_constant(const Term& term, double value) {
  return term.op == kConstant && term.constant() == value;
}

/// Whether it is the gradient that arrives, times something that does not depend on that.
bool is_linear(Value gradient) {
  const Expression& expression = *gradient.expression;
  const std::vector<int> sources = sources_of(expression);
  std::set<int> linear;
  const auto is = [&linear](int term) { return linear.contains(term); };
  const auto is_free = [&sources](int term) { return (sources[term] & kOnGradient) == 0; };
  for (const int index : expression.reach({&gradient.term, 1})) {
    const Term& term = expression.terms()[index];
    const auto [a, b, c] = term.arguments;
    const Op op = term.op;
    if (is_constant(term, 0) || (op == kInput && !is_free(index)) ||
        ((op == kNegate || (op == kCast && is_real(term.type))) && is(a)) ||
        ((op == kAdd || op == kSubtract || (op == kSelect && is_free(c))) && is(a) && is(b)) ||
        ((op == kMultiply || op == kDivide) && is(a) && is_free(b)) ||
        (op == kMultiply && is_free(a) && is(b))) {
      linear.insert(index);
    }
  }
  return is(gradient.term);
}

/// Whether it is finite wherever the score is, short of overflow.
bool is_finite(Value value) {
  static constexpr std::array kSafe = {kAdd, kSubtract, kMultiply, kNegate,  kAbs,
                                       kMax, kMin,      kTanh,     kSigmoid, kSin,
                                       kCos, kSelect,   kCast,     kInput};
  const Expression& expression = *value.expression;
  const std::vector<int> sources = sources_of(expression);
  const auto is_safe = [&](int index) {
    const Term& term = expression.terms()[index];
    return sources[index] == 0 || !is_real(term.type) || std::ranges::count(kSafe, term.op) > 0 ||
           (term.op == kDivide && sources[term.arguments[1]] == 0);
  };
  return (sources[value.term] & kOnTensor) == 0 &&
         std::ranges::all_of(expression.reach({&value.term, 1}), is_safe);
}

bool is_known_positive(Value value) {
  const Expression& expression = *value.expression;
  return std::ranges::all_of(expression.reach({&value.term, 1}), [&](int index) {
    const Term& term = expression.terms()[index];
    return term.op == kMultiply || term.op == kDivide ||
           (term.op == kConstant && term.constant() > 0);
  });
}

/// A uniform factor times the rest. A part that is missing is 1.
struct Scaled {
  std::optional<Value> factor = {}, rest = {};
};

std::optional<Value> product(std::optional<Value> a, std::optional<Value> b) {
  if (a && b) return *a * *b;
  return a ? a : b;
}

std::optional<Value> quotient(std::optional<Value> a, std::optional<Value> b) {
  if (!b) return a;
  return a ? *a / *b : 1.0 / *b;
}

/// Rewrites terms of the scaled score as `Scaled` terms of the raw one, in the same expression.
class Factoring {
 public:
  Factoring(Expression& expression, const graph::AttentionProblem& problem)
      : expression_(expression),
        scale_(expression.constant(problem.scale, kFloat)),
        needs_fine_tanh_(problem.q.type != DataType::kBFloat16),
        sources_(sources_of(expression)),
        exact_(exact_terms(expression)) {}

  Scaled of(int root) {
    for (const int index : expression_.reach({&root, 1})) {
      if (!rewritten_.contains(index)) rewritten_[index] = rewrite(index);
    }
    return rewritten_[root];
  }

  Value whole(const Scaled& value) {
    return product(value.rest, value.factor).value_or(expression_.constant(1, kFloat));
  }

  /// If the rest is a tanh, rewrites it from now on so that the factor is not negative. That is
  /// free, since tanh is odd.
  bool take_sign_inside(const Scaled& value) {
    if (!value.rest || !tanhs_.contains(value.rest->term)) return false;
    const Value factor = whole({value.factor});
    sign_ = select(constant_like(factor, -1), constant_like(factor, 1), factor < 0.0);
    signed_tanh_ = value.rest->term;
    rewritten_.clear();
    return true;
  }

 private:
  Scaled rewrite(int index) {
    const Value value = {&expression_, index};
    Term term = term_of(value);
    const bool is_float = held_as(term.type) == kFloat;
    if (sources_[index] == 0 && is_float) return is_constant(term, 1) ? Scaled{} : Scaled{value};
    if (term.op == kInput && term.detail == kScoreInput) return {scale_, value};
    if (sources_[index] == 0 || term.op == kInput || exact_[index]) return {{}, value};

    const Scaled a = rewritten_[term.arguments[0]];
    const Scaled b = rewritten_[term.arguments[1]];
    if (is_float && term.op == kMultiply) {
      const bool signs_cancel = is_sign(a.factor) && is_sign(b.factor);
      return {signs_cancel ? std::nullopt : product(a.factor, b.factor), product(a.rest, b.rest)};
    }
    if (is_float && term.op == kDivide) {
      return {quotient(a.factor, b.factor), quotient(a.rest, b.rest)};
    }
    if (is_float && term.op == kNegate) return {-whole({a.factor}), a.rest};
    if (is_float && term.op == kTanh) {
      const Value y = tanh(a);
      if (y.term != signed_tanh_) return {{}, y};
      return {sign_, tanh({product(a.factor, sign_), a.rest})};
    }
    for (int& argument : term.arguments) {
      if (argument >= 0) argument = whole(rewritten_[argument]).term;
    }
    return {{}, expression_.add(term)};
  }

  [[nodiscard]] bool is_sign(std::optional<Value> factor) const {
    return factor && sign_ && factor->term == sign_->term;
  }

  /// The hardware's tanh is about as exact as a bf16 weight, but coarser than an fp16 one.
  Value tanh(const Scaled& x) {
    const Value y = needs_fine_tanh_
                        ? 1.0 - 2.0 / (call(kExp, whole({whole({x.factor}) * 2.0, x.rest})) + 1.0)
                        : call(kTanh, whole(x));
    tanhs_.insert(y.term);
    return y;
  }

  Expression& expression_;
  Value scale_;
  bool needs_fine_tanh_;
  std::vector<int> sources_;
  std::vector<bool> exact_;
  std::map<int, Scaled> rewritten_;
  std::set<int> tanhs_;
  std::optional<Value> sign_;
  int signed_tanh_ = -1;
};

/// The score short of a positive factor, if it is a tanh or the raw score under masks of -inf. Any
/// other may be too large for the softmax's fused multiplication.
std::optional<Scaled> without_factor(Value result, Factoring& factoring) {
  Expression& expression = *result.expression;
  std::vector<MaskedScore> masks;
  while (const auto masked = as_masked(expression, result.term)) {
    masks.push_back(*masked);
    result.term = masked->kept;
  }
  const bool is_tanh = factoring.take_sign_inside(factoring.of(result.term));
  const Scaled score = factoring.of(result.term);
  const bool is_raw = score.rest && score.rest->term == expression.input(kScoreInput, kFloat).term;
  if (!is_tanh && !(is_raw && is_known_positive(factoring.whole({score.factor})))) return {};

  Value rest = factoring.whole({{}, score.rest});
  const Value hidden = expression.constant(-std::numeric_limits<double>::infinity(), kFloat);
  for (const MaskedScore& masked : masks) {
    const Value mask = factoring.whole(factoring.of(masked.mask));
    rest = masked.keeps_where ? select(rest, hidden, mask) : select(hidden, rest, mask);
  }
  return Scaled{score.factor, rest};
}

/// Whether a kernel gains from knowing that argument of an operation.
bool is_compiled_in(const Term& argument, const Term& user, int place) {
  if (argument.op != kConstant) return false;
  if (!is_real(argument.type)) return place == 1 && (user.op == kDivide || user.op == kModulo);
  const double size = std::abs(argument.constant());
  return size == 0 || size == 1 || size == 2 || std::isinf(size);
}

/// Copies `roots` for the kernel, with an input in place of each uniform term that they take.
/// `uniforms` collects those.
Expression kernel_part(const std::vector<Value>& roots, std::vector<int>& uniforms) {
  const Expression& source = *roots[0].expression;
  const std::vector<int> sources = sources_of(source);
  Expression part;
  std::map<int, Value> copies;
  const auto copy_of = [&](int index) {
    if (sources[index] != 0) return copies[index];
    const auto number = std::ranges::find(uniforms, index) - uniforms.begin();
    if (number == std::ssize(uniforms)) uniforms.push_back(index);
    return part.input(kFirstUniform + static_cast<int>(number), source.terms()[index].type);
  };
  for (const Value root : roots) {
    for (const int index : source.reach({&root.term, 1})) {
      if (sources[index] == 0) continue;
      Term term = source.terms()[index];
      for (int place = 0; place < 3 && term.arguments[place] >= 0; ++place) {
        int& argument = term.arguments[place];
        const Term& given = source.terms()[argument];
        argument = (is_compiled_in(given, term, place) ? part.add(given) : copy_of(argument)).term;
      }
      copies[index] = part.add(term);
    }
    part.add_result(copy_of(root.term));
  }
  return part;
}

Expression host_part(const Expression& source, const std::vector<int>& roots) {
  Expression host;
  const auto renumbered = [&host](const Term& input) {
    return host.input(static_cast<int>(input.detail) - kFirstUniform, input.type);
  };
  for (const Value result : host.copy(source, roots, renumbered)) host.add_result(result);
  return host;
}

Value slope_of(Value gradient) {
  Expression& expression = *gradient.expression;
  return expression.copy(expression, {&gradient.term, 1}, [&expression](const Term& input) {
    return input.detail == kGradientInput ? expression.constant(1, kFloat) : expression.add(input);
  })[0];
}

}  // namespace

HoistedScore hoist_score_function(const graph::AttentionProblem& problem, bool with_gradient) {
  Expression source =
      score_expression(problem, with_gradient ? ScorePart::kBoth : ScorePart::kResult);
  const Value result = {&source, source.results().front()};
  const Value gradient = {&source, source.results().back()};
  std::optional<Value> slope;
  if (with_gradient && is_linear(gradient)) slope = slope_of(gradient);

  HoistedScore hoisted;
  attention::FunctionConfig& config = hoisted.config;
  Factoring factoring(source, problem);
  const std::optional<Scaled> incomplete = without_factor(result, factoring);
  const Scaled score = incomplete.value_or(Scaled{{}, factoring.whole(factoring.of(result.term))});
  Scaled pulled;
  if (with_gradient) pulled = factoring.of(slope.value_or(gradient).term);
  // Without its factor, a gradient could leave the range of float16.
  const bool may_lack_factor =
      slope && (!pulled.rest || incomplete || problem.q.type == DataType::kBFloat16);
  if (with_gradient && !may_lack_factor) pulled = {{}, factoring.whole(pulled)};
  if (pulled.rest) config.kept = slope ? Kept::kSlope : Kept::kRawScore;

  std::vector forward = {factoring.whole({{}, score.rest})};
  if (config.kept == Kept::kSlope) forward.push_back(*pulled.rest);
  std::vector<int> uniforms;
  hoisted.forward = kernel_part(forward, uniforms);
  if (config.kept == Kept::kRawScore) hoisted.backward = kernel_part({*pulled.rest}, uniforms);
  uniforms.insert(uniforms.begin(),
                  {factoring.whole({score.factor}).term, factoring.whole({pulled.factor}).term});
  hoisted.host = host_part(source, uniforms);

  const std::vector<int> sources = sources_of(source);
  const int read = sources[result.term] | sources[gradient.term];
  config.present = true;
  config.is_complete = !incomplete;
  config.is_placed = (read & (kOnPosition | kOnTensor)) != 0;
  for (const graph::Operand& tensor : problem.score_function->tensors) {
    config.tensor_axes |= varying_axes(tensor);
    config.reads_matrix |= tensor.strides[2] != 0 && tensor.strides[3] != 0;
  }
  config.has_finite_slope = slope && is_finite(*slope);
  return hoisted;
}

int varying_axes(const graph::Operand& tensor) {
  int axes = 1;
  for (int axis = 1; axis < 4; ++axis) axes |= tensor.strides[axis] != 0 ? 1 << axis : 0;
  return axes;
}

std::vector<bool> exact_terms(const Expression& expression) {
  const std::vector<int> sources = sources_of(expression);
  std::vector<bool> exact(sources.size());
  for (std::size_t index = sources.size(); index-- > 0;) {
    const Term& term = expression.terms()[index];
    const bool jumps =
        !is_real(term.type) || term.op == kFloor || term.op == kCeil || term.op == kModulo;
    if (!jumps && !exact[index]) continue;
    for (const int argument : term.arguments) {
      if (argument >= 0) exact[argument] = (sources[argument] & (kOnScore | kOnGradient)) == 0;
    }
  }
  return exact;
}

}  // namespace treadle::codegen
