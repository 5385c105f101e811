// Takes what is the same for a whole row out of the work on each of its elements.
#pragma once

#include "codegen/row_chain.h"

namespace treadle::codegen {

/// Appends an output for each such value that a full-sized result needs, and an input by which
/// those results get it back. Like the totals, they have no tensor.
RowChain with_row_values(RowChain chain);

}  // namespace treadle::codegen
