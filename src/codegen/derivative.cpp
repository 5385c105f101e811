// Differentiates forwards. Nothing mixes elements, so a gradient can be carried forwards as well as
// backwards, and this way a `select` discards the NaN of the branch that it does not take.
#include <numbers>
#include <optional>

#include "codegen/expression.h"

namespace treadle::codegen {
namespace {

using enum Op;

constexpr double kErfSlope = 2 * std::numbers::inv_sqrtpi;
constexpr double kNormalSlope = std::numbers::inv_sqrtpi / std::numbers::sqrt2;

/// A change in a value. Nothing means exactly 0, which even infinity times it leaves 0.
struct Tangent {
  std::optional<Value> value = {};

  [[nodiscard]] Value or_zero(Value like) const { return value ? *value : constant_like(like, 0); }
};

Tangent operator+(Tangent a, Tangent b) {
  if (a.value && b.value) return {*a.value + *b.value};
  return a.value ? a : b;
}
Tangent operator-(Tangent a) { return a.value ? Tangent{-*a.value} : a; }
Tangent operator-(Tangent a, Tangent b) { return a + -b; }
Tangent operator*(Tangent a, Value b) { return a.value ? Tangent{*a.value * b} : a; }
Tangent operator/(Tangent a, Value b) { return a.value ? Tangent{*a.value / b} : a; }

Tangent select(Tangent a, Tangent b, Value mask) {
  if (!a.value && !b.value) return {};
  const Value like = a.value ? *a.value : *b.value;
  return {codegen::select(a.or_zero(like), b.or_zero(like), mask)};
}

Tangent tangent_of(const Term& term, Value y, Tangent da, Tangent db) {
  const Value a = {y.expression, term.arguments[0]};
  const Value b = {y.expression, term.arguments[1]};
  const Value c = {y.expression, term.arguments[2]};
  // NOLINTBEGIN(bugprone-branch-clone)
  switch (term.op) {
#define TREADLE_X(name, function, arguments, domain, tangent) \
  case name:                                                  \
    return tangent;
    TREADLE_OPERATIONS(TREADLE_X)
#undef TREADLE_X
    default:
      return {convert(da.or_zero(y), held_as(term.type))};
  }
  // NOLINTEND(bugprone-branch-clone)
}

}  // namespace

Value derivative(Value result, Value input, Value seed) {
  Expression& expression = *result.expression;
  std::map<int, Tangent> tangents = {{input.term, {seed}}};
  for (const int index : expression.reach({&result.term, 1})) {
    const Term term = expression.terms()[index];
    const Tangent da = tangents[term.arguments[0]];
    const Tangent db = tangents[term.arguments[1]];
    if (index == input.term || !is_real(term.type) || (!da.value && !db.value)) continue;
    tangents[index] = tangent_of(term, {&expression, index}, da, db);
  }
  return tangents[result.term].or_zero(seed);
}

}  // namespace treadle::codegen
