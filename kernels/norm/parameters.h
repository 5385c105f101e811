// What the two kernels of a row chain have compiled in, and what they take at launch.
//
// Where teams hold rows, the kept loops of the Program count rows, and its one reduced loop is the
// columns. Rows whose carried outputs go to the same elements form a group; without such outputs
// there is one group. Strips have the loops of a reduction.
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
  /// Whether the launch that joins their shares may start beside this one.
  bool joins_early;
  /// The address of a carried output is that of the blocks' shares, (blocks, columns or 1).
  pointwise::Operand operands[kOperands];
};

/// The shares that a block loads together when it joins the parts of a strip.
inline constexpr int kSharesAtOnce = 4096;

struct StripConfig {
  int threads;
  /// The items of a strip: a power of two.
  int across;
  /// Of a round, in each thread.
  int units;
  int totals;
  /// The slots from which on the inputs and the outputs are values that a whole row shares.
  int first_value_input, first_value_output;
  /// A bit for each input that passes through the ring, and for those of them that the totals need.
  int staged_inputs, summed_inputs;
  /// Of the ring, each for one round. An input has its place in a slot at its `shared_offset`.
  int slots, slot_bytes;
};

/// The rows of an item, whose totals one thread takes side by side.
constexpr int item_width(const pointwise::Config& config) {
  return config.columns_are_reduced ? 1 : config.width;
}

/// Where the scratch for a value of each row starts, after that for the warps' totals.
constexpr int scratch_offset(const StripConfig& config, int rows, int value) {
  return 8 * rows * (config.totals * config.threads / 32 + value);
}

template <int kOperands>
struct StripParameters {
  /// Its groups are the strips. `part_totals` is by total, strip, part and row.
  pointwise::Nest nest;
  /// Whether this is the second launch.
  bool joins;
  pointwise::Operand operands[kOperands];
};

}  // namespace treadle::norm
