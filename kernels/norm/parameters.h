// What the kernel of a row chain has compiled in, and what it takes at launch.
//
// The kept loops of its Program count rows, and its one reduced loop is the columns. Rows whose
// carried outputs go to the same elements form a group; without such outputs there is one group.
#pragma once

#include "pointwise/parameters.h"

namespace treadle::norm {

inline constexpr int kMostTotals = 8;
/// For two rows' totals from each warp.
inline constexpr int kExchangeBytes = 2 * kMostTotals * 32 * 8;

struct Config {
  int threads;
  /// The threads that share a row, a team: a power of two, or whole warps.
  int lanes;
  /// Of a row, in each thread. Only the last can lie past the row's end.
  int units;
  /// The first of the kept loops, which count the rows within a group.
  int group_loops;
  /// Whether a team may have more than one row.
  bool is_persistent;

  int totals;
  /// Ascending.
  int stage_of[kMostTotals];
  /// Whether the carried outputs reduce the columns too.
  bool carries_scalars;

  // A bit for each input. Those in none of the three are loaded at the start of each row.
  /// Loaded once for all rows.
  int fixed_inputs;
  /// Loaded where they are used, which saves registers.
  int late_inputs;
  /// Copied ahead into a ring in shared memory, at their `shared_offset` within a slot.
  int staged_inputs;
  int slots, slot_bytes;
};

template <int kOperands>
struct Parameters {
  pointwise::Nest nest;
  tile::i64 group_rows;
  /// The blocks of a group.
  pointwise::Extent parts;
  /// The address of a carried output is that of the blocks' shares, (blocks, columns or 1).
  pointwise::Operand operands[kOperands];
};

}  // namespace treadle::norm
