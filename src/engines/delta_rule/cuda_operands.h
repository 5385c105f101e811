// How operands are described to the kernels in delta_rule_recurrent.
#pragma once

#include <algorithm>
#include <optional>

#include "delta_rule_recurrent/parameters.h"
#include "engines/integers.h"
#include "graph/delta_rule_node.h"

namespace treadle::engines::stepwise {

/// `first_axis` is where the operand's first stride goes.
inline recurrent::View view_of(const graph::Operand& operand, const Execution& execution,
                               int first_axis = 0) {
  recurrent::View view = {execution.addresses[operand.id], {}};
  std::ranges::copy(operand.strides, view.strides + first_axis);
  return view;
}

inline recurrent::View view_of(const std::optional<graph::Operand>& operand,
                               const Execution& execution, int first_axis = 0) {
  return operand ? view_of(*operand, execution, first_axis) : recurrent::View{};
}

inline recurrent::Batch batch_of(const graph::DeltaRule& rule, const Execution& execution) {
  return {bind_integers(rule.offsets, execution), static_cast<int>(rule.sequences()),
          static_cast<int>(rule.tokens()), rule.updates};
}

}  // namespace treadle::engines::stepwise
