// Regions that follow one another, as one kernel that holds a row while it works through them.
#pragma once

#include <string_view>
#include <vector>

#include "codegen/region.h"

namespace treadle::codegen {

inline constexpr int kMostTotals = 8;

struct RowChain {
  static constexpr std::string_view kName = "norm";

  /// Its first outputs are totals over a row, and as many inputs give those back to the expression.
  /// They have no tensor. An output with another fold is carried from row to row; all such reduce
  /// the same axes. `reduced` has the axes along which a row runs.
  Region region;
  /// For each total, from 0 upwards. A total depends only on those of earlier stages.
  std::vector<int> stages;
  /// Tensors of bytes whose accesses have the type bool, and reach one bit for each element.
  std::vector<int> bit_tensors = {};
};

inline std::vector<graph::OperandUse> operands_of(const RowChain& chain) {
  std::vector<graph::OperandUse> uses = operands_of(chain.region);
  std::erase_if(uses, [](const graph::OperandUse& use) { return use.operand->id < 0; });
  return uses;
}

}  // namespace treadle::codegen
