#include "codegen/row_values.h"

#include <algorithm>
#include <map>
#include <utility>

namespace treadle::codegen {
namespace {

enum class Varies { kNever, kByRow, kWithinRow };

Varies variation_of(const Region& region, const Access& access) {
  Varies varies =
      access.id < 0 && access.source == Access::Source::kMemory ? Varies::kByRow : Varies::kNever;
  for (std::size_t axis = 0; axis < region.dims.size(); ++axis) {
    if (access.strides[axis] == 0 || region.dims[axis] == 1) continue;
    varies = std::max(varies, region.reduced[axis] ? Varies::kWithinRow : Varies::kByRow);
  }
  return varies;
}

}  // namespace

RowChain with_row_values(RowChain chain) {
  Region& region = chain.region;
  const Expression old = std::exchange(region.expression, {});
  Expression& expression = region.expression;
  std::vector<Varies> variations;
  // The terms keep their numbers.
  for (const Term& term : old.terms()) {
    expression.add(term);
    Varies varies = Varies::kNever;
    if (term.op == Op::kInput) varies = variation_of(region, region.inputs[term.detail]);
    for (const int argument : term.arguments) {
      if (argument >= 0) varies = std::max(varies, variations[argument]);
    }
    variations.push_back(varies);
  }

  std::vector<int> roots;
  const auto is_full_sized = [&](std::size_t output) {
    return variation_of(region, region.outputs[output]) == Varies::kWithinRow;
  };
  for (std::size_t i = 0; i < old.results().size(); ++i) {
    if (is_full_sized(i)) roots.push_back(old.results()[i]);
  }
  std::map<int, int> replacements;
  std::vector<int> row_values;
  const auto replacement_of = [&](int term) {
    if (term < 0 || variations[term] == Varies::kNever) return term;
    if (!replacements.contains(term)) {
      const DataType type = held_as(old.terms()[term].type);
      replacements[term] = expression.input(static_cast<int>(region.inputs.size()), type).term;
      const Access value = {{-1, type, region.dims, std::vector<std::int64_t>(region.dims.size())}};
      region.inputs.push_back(value);
      region.outputs.push_back(value);
      row_values.push_back(term);
    }
    return replacements[term];
  };
  for (const int index : old.reach(roots)) {
    if (variations[index] != Varies::kWithinRow) continue;
    Term term = old.terms()[index];
    for (int& argument : term.arguments) argument = replacement_of(argument);
    replacements[index] = expression.add(term).term;
  }
  for (std::size_t i = 0; i < old.results().size(); ++i) {
    const int term = old.results()[i];
    expression.add_result({&expression, is_full_sized(i) ? replacement_of(term) : term});
  }
  for (const int term : row_values) expression.add_result({&expression, term});
  return chain;
}

}  // namespace treadle::codegen
