#include "engines/norm/cpu_pass.h"

#include <algorithm>
#include <map>

namespace treadle::engines::cpu {
namespace {

using codegen::Op;
using codegen::Term;

/// For each term, whether it is the same all along a row.
std::vector<bool> terms_of_rows(const std::vector<Term>& terms, const Loop& columns) {
  std::vector<bool> is_of_row;
  const auto is_known = [&](int argument) { return argument < 0 || is_of_row[argument]; };
  for (const Term& term : terms) {
    is_of_row.push_back(term.op == Op::kInput ? columns.strides[term.detail] == 0
                                              : std::ranges::all_of(term.arguments, is_known));
  }
  return is_of_row;
}

}  // namespace

ChainPass::ChainPass(const codegen::Region& chain, const Loop& columns,
                     const std::vector<int>& outputs) {
  const codegen::Expression& whole = chain.expression;
  const std::vector<bool> is_of_row = terms_of_rows(whole.terms(), columns);
  std::vector<int> row_roots;
  std::vector<int> element_roots;
  for (const int output : outputs) {
    const bool is_row_output = chain.outputs[output].fold == codegen::Fold::kNone &&
                               columns.strides[chain.inputs.size() + output] == 0;
    (is_row_output ? row_outputs : element_outputs).push_back(output);
    (is_row_output ? row_roots : element_roots).push_back(whole.results()[output]);
  }

  std::map<int, int> copies = {{-1, -1}};
  // Any term but the elements' own operations becomes a constant or an input when it is first used.
  const auto copy_of = [&](int index) {
    if (const auto known = copies.find(index); known != copies.end()) return known->second;
    const Term& term = whole.terms()[index];
    if (term.op == Op::kConstant) return copies[index] = by_element.add(term).term;
    const auto number = static_cast<int>(is_of_row[index] ? std::ssize(row_roots) : term.detail);
    if (is_of_row[index]) row_roots.push_back(index);
    sources.push_back({is_of_row[index], number, graph::held_as(term.type)});
    return copies[index] = by_element.input(static_cast<int>(sources.size()) - 1, term.type).term;
  };
  for (const int index : whole.reach(element_roots)) {
    Term term = whole.terms()[index];
    if (is_of_row[index] || term.op == Op::kInput) continue;
    for (int& argument : term.arguments) argument = copy_of(argument);
    copies[index] = by_element.add(term).term;
  }
  for (const int root : element_roots) by_element.add_result({&by_element, copy_of(root)});

  const auto results = by_row.copy(whole, row_roots, [this](const Term& input) {
    row_inputs.push_back(static_cast<int>(input.detail));
    return by_row.add(input);
  });
  for (const codegen::Value result : results) by_row.add_result(result);
}

}  // namespace treadle::engines::cpu
