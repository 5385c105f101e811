#include "codegen/expression.h"

#include <algorithm>
#include <bit>
#include <set>

namespace treadle::codegen {

double Term::constant() const { return std::bit_cast<double>(detail); }

DataType Value::type() const { return expression->terms()[term].type; }

Value Expression::input(int number, DataType type) {
  return add({.op = Op::kInput, .type = type, .detail = number});
}

Value Expression::constant(double value, DataType type) {
  if (type == DataType::kBool) value = value != 0 ? 1 : 0;
  const auto bits = std::bit_cast<std::int64_t>(value);
  return convert(add({.op = Op::kConstant, .type = held_as(type), .detail = bits}), type);
}

Value Expression::add(const Term& term) {
  const auto [entry, is_new] = index_of_.try_emplace(term, static_cast<int>(terms_.size()));
  if (is_new) terms_.push_back(term);
  return {this, entry->second};
}

std::vector<int> Expression::reach(std::span<const int> roots) const {
  std::set<int> pending(roots.begin(), roots.end());
  std::vector<int> reached;
  while (!pending.empty()) {
    reached.push_back(pending.extract(std::prev(pending.end())).value());
    for (const int argument : terms_[reached.back()].arguments) {
      if (argument >= 0) pending.insert(argument);
    }
  }
  std::ranges::reverse(reached);
  return reached;
}

std::vector<Value> Expression::apply(const Expression& function, std::span<const Value> inputs) {
  return copy(function, function.results(),
              [inputs](const Term& input) { return convert(inputs[input.detail], input.type); });
}

Value convert(Value value, DataType type) {
  Expression& expression = *value.expression;
  const DataType held = held_as(type);
  if (held_as(value.type()) != held)
    value = expression.add({Op::kCast, held, {value.term, -1, -1}});
  if (type == held || type == value.type()) return value;
  return expression.add({Op::kRound, type, {value.term, -1, -1}});
}

Value call(Op op, Value a, Value b, Value c) {
  const auto [function, arguments, domain] = facts_of(op);
  DataType type = promote(a.type(), arguments > 1 ? b.type() : a.type());
  if (domain == Domain::kBooleans) {
    type = DataType::kBool;
  } else if (domain != Domain::kChoice) {
    type = promote(type, domain == Domain::kFloats ? DataType::kFloat32 : DataType::kInt32);
  }
  return a.expression->add({op,
                            domain == Domain::kComparison ? DataType::kBool : type,
                            {convert(a, type).term, arguments > 1 ? convert(b, type).term : -1,
                             arguments > 2 ? convert(c, DataType::kBool).term : -1}});
}

}  // namespace treadle::codegen
