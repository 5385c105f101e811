#include "planner/formulas.h"

#include <algorithm>

namespace treadle::planner {

using codegen::Term;
using codegen::Value;

Value Formulas::read(const Source& source) {
  const auto [entry, is_new] = numbers_.try_emplace(source, static_cast<int>(sources_.size()));
  if (is_new) sources_.push_back(source);
  return expression_.input(entry->second, source.type);
}

std::optional<Value> Formulas::view(Value value, const graph::Dims& dims, const graph::View& view) {
  bool is_possible = true;
  const auto values = expression_.copy(expression_, {&value.term, 1}, [&](const Term& input) {
    Source source = sources_[input.detail];
    const auto placement = graph::viewed(view, dims, source.placement);
    is_possible = is_possible && placement;
    source.placement = placement.value_or(source.placement);
    return read(source);
  });
  return is_possible ? std::optional(values[0]) : std::nullopt;
}

bool Formulas::reads(Value value, int id) const {
  return std::ranges::any_of(expression_.reach({&value.term, 1}), [&](int index) {
    const Term& term = expression_.terms()[index];
    return term.op == codegen::Op::kInput && sources_[term.detail].id == id;
  });
}

bool Formulas::fits(std::span<const int> terms) const {
  const std::vector<int> reached = expression_.reach(terms);
  const auto is_input = [this](int term) {
    return expression_.terms()[term].op == codegen::Op::kInput;
  };
  return std::ssize(reached) <= codegen::kMostTerms &&
         std::ranges::count_if(reached, is_input) <= codegen::kMostInputs;
}

void Formulas::fill(codegen::Region& region, std::span<const int> terms) const {
  const auto results = region.expression.copy(expression_, terms, [&](const Term& input) {
    const auto& [kind, id, type, placement] = sources_[input.detail];
    region.inputs.push_back(
        {{id, type, region.dims, placement.strides(region.dims.size())}, kind, placement.offset});
    return region.expression.input(static_cast<int>(region.inputs.size()) - 1, type);
  });
  for (const Value result : results) region.expression.add_result(result);
}

}  // namespace treadle::planner
