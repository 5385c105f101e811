// Which operands the chunked kernels take, and how they are described to them.
#pragma once

#include <optional>
#include <string>

#include "delta_rule/parameters.h"
#include "engines/engine.h"
#include "graph/delta_rule_node.h"

namespace treadle::engines::chunked {

std::optional<std::string> decline_operands(const graph::DeltaRuleProblem& problem,
                                            bool is_portable);
std::optional<std::string> decline_operands(const graph::DeltaRuleBackwardProblem& problem,
                                            bool is_portable);

/// Whether the operand is copied 16 bytes at a time.
bool is_in_rows(const graph::DeltaRuleProblem& problem, const graph::Operand& operand);
bool is_in_rows(const graph::DeltaRuleBackwardProblem& problem, const graph::Operand& operand);

/// Without the address of its offsets.
delta_rule::Batch batch_of(const graph::DeltaRule& problem);

delta_rule::Strided bind(const graph::Operand& tensor, const Execution& execution);
delta_rule::Tensors bind(const graph::DeltaRuleOperands& tensors, const Execution& execution);
delta_rule::Problem bind_problem(const graph::DeltaRule& problem, const Execution& execution);
delta_rule::States bind_states(const std::optional<graph::Operand>& states,
                               const Execution& execution);

}  // namespace treadle::engines::chunked
