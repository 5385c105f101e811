// A pointwise computation on single elements. It knows nothing of shapes, memory or names.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "codegen/operations.h"
#include "graph/arithmetic_types.h"

namespace treadle::codegen {

using graph::held_as;
using graph::is_real;
using graph::promote;

struct Term {
  Op op;
  /// Every value that the term takes is one of this type.
  DataType type;
  /// Earlier terms, then -1. An operation's arguments are held in one type, a mask aside.
  std::array<int, 3> arguments = {-1, -1, -1};
  /// An input's number, or the bits of a constant as a double.
  std::int64_t detail = 0;

  [[nodiscard]] double constant() const;
  auto operator<=>(const Term&) const = default;  // NOLINT(modernize-use-nullptr)
};

class Expression;

/// A term of an expression that is being built. Its operators add terms.
struct Value {
  Expression* expression = nullptr;
  int term = -1;

  [[nodiscard]] DataType type() const;
};

class Expression {
 public:
  /// Each comes after its arguments, and no two are alike.
  [[nodiscard]] const std::vector<Term>& terms() const { return terms_; }
  /// The terms that are its results.
  [[nodiscard]] const std::vector<int>& results() const { return results_; }

  Value input(int number, DataType type);
  /// A value of an integer type must fit it.
  Value constant(double value, DataType type);
  Value add(const Term& term);
  void add_result(Value value) { results_.push_back(value.term); }

  /// The terms that `roots` depend on, themselves included, in order.
  [[nodiscard]] std::vector<int> reach(std::span<const int> roots) const;

  /// Copies what the terms `roots` of `source` need, which may be this expression. Each input of
  /// theirs is replaced by `input_for(term)`, which must be held in the same type.
  template <class InputFor>
  std::vector<Value> copy(const Expression& source, std::span<const int> roots,
                          const InputFor& input_for) {
    std::map<int, int> copies = {{-1, -1}};
    for (const int index : source.reach(roots)) {
      Term term = source.terms_[index];
      for (int& argument : term.arguments) argument = copies[argument];
      copies[index] = (term.op == Op::kInput ? input_for(term) : add(term)).term;
    }
    std::vector<Value> values;
    values.reserve(roots.size());
    for (const int root : roots) values.push_back({this, copies[root]});
    return values;
  }

  /// The results of `function`, whose inputs are given by number.
  std::vector<Value> apply(const Expression& function, std::span<const Value> inputs);

 private:
  std::vector<Term> terms_;
  std::vector<int> results_;
  std::map<Term, int> index_of_;
};

/// Floats round to nearest even, and toward zero on the way to an integer. Integers and FP8
/// saturate, NaN becomes the integer 0, and anything but 0 is true.
Value convert(Value value, DataType type);

/// Converts the arguments to one type in the operation's domain.
Value call(Op op, Value a, Value b = {}, Value c = {});

inline Value select(Value a, Value b, Value mask) { return call(Op::kSelect, a, b, mask); }
inline Value operator-(Value a) { return call(Op::kNegate, a); }
inline Value operator!(Value a) { return call(Op::kNot, a); }

/// A constant of the type that `like` is held in.
inline Value constant_like(Value like, double value) {
  return like.expression->constant(value, held_as(like.type()));
}

#define TREADLE_OPERATOR(symbol, op)                                                       \
  inline Value operator symbol(Value a, Value b) { return call(Op::op, a, b); }            \
  inline Value operator symbol(Value a, double b) { return a symbol constant_like(a, b); } \
  inline Value operator symbol(double a, Value b) { return constant_like(b, a) symbol b; }
TREADLE_OPERATOR(+, kAdd)
TREADLE_OPERATOR(-, kSubtract)
TREADLE_OPERATOR(*, kMultiply)
TREADLE_OPERATOR(/, kDivide)
TREADLE_OPERATOR(==, kEqual)
TREADLE_OPERATOR(<, kLess)
TREADLE_OPERATOR(<=, kAtMost)
#undef TREADLE_OPERATOR

/// `seed` times the derivative of `result` with respect to `input`. Rounding counts as the
/// identity, and a branch of `select` that is not taken contributes nothing, even if it is NaN.
Value derivative(Value result, Value input, Value seed);

}  // namespace treadle::codegen
