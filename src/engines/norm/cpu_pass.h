// One pass of a chain over its rows, with what is the same along a row worked out once.
#pragma once

#include <vector>

#include "codegen/region.h"
#include "engines/pointwise/loops.h"

namespace treadle::engines::cpu {

struct ChainPass {
  /// An input of `by_element`.
  struct Source {
    /// Whether it is a result of `by_row`. Otherwise it is an input of the chain.
    bool is_of_row;
    int number;
    DataType held;
  };

  /// Computes the chain's outputs with these numbers.
  ChainPass(const codegen::Region& chain, const Loop& columns, const std::vector<int>& outputs);

  /// Takes the chain's inputs `row_inputs` under their own numbers. Its first results are the
  /// `row_outputs`, which have one element for each row.
  codegen::Expression by_row;
  std::vector<int> row_inputs, row_outputs;
  /// Its results are the other outputs.
  codegen::Expression by_element;
  std::vector<Source> sources;
  std::vector<int> element_outputs;
};

}  // namespace treadle::engines::cpu
