// What the kernels of a region have compiled in, and what they take at launch.
//
// A region is a nest of loops: the kept ones from the innermost, then the reduced ones likewise.
// The columns are the innermost loop of all, and a unit is `width` consecutive positions in them.
#pragma once

#include "pointwise/fold.h"

namespace treadle::pointwise {

inline constexpr int kMostLoops = 8;
/// The side of a tile that is transposed in shared memory.
inline constexpr int kTileSide = 64;

/// How the elements of one unit are reached.
enum class Pattern {
  /// One aligned access. The tensor is dense in the loops' order, so it needs no coordinates.
  kLinear,
  /// One aligned access.
  kVector,
  /// One element serves the whole unit.
  kUniform,
  kScattered,
  /// Through a tile in shared memory.
  kStaged,
  /// The element came with the launch.
  kHost,
  /// There is no element: the value is its offset.
  kPosition,
  /// The kernel has it in registers: a result of its own work, or a value that it goes on with.
  kRegister,
  /// One element serves each row, and a unit has parts of at most two.
  kByRow,
};

struct AccessConfig {
  /// Among the inputs or the outputs, and among both.
  int slot, operand;
  Pattern pattern;
  /// Bit i is set if the stride along loop i is not 0.
  int loop_mask;
  Fold fold;
  /// Of a staged tile, in bytes.
  int shared_offset;
};

struct Config {
  int kept_loops, reduced_loops;
  bool columns_are_reduced;
  int threads;
  int width;
  /// Units that a thread loads before it uses the first.
  int unroll;
  /// A unit may run on from the end of one row into the next.
  bool straddles;
  /// Counts or offsets need 64 bits.
  bool is_large;
  /// Bit i is set if all of a thread's units are at one place in loop i.
  int held_loops;
  /// Rows of a reduction start and end anywhere. What lies outside aligned units goes by elements.
  bool has_ragged_rows;
  /// The most elements that one access brings into a tile.
  int staged_width;
};

/// Elements between the rows of a staged tile. An odd number of words avoids bank conflicts.
constexpr int staged_pitch(int element_bytes) {
  return kTileSide + tile::greater(4 / element_bytes, 1);
}

struct Extent {
  i64 size;
  /// Unless the kernel is large.
  tile::Divisor divisor;
};

/// How a reduction's threads share its items, which are kept units, and the steps of each.
struct Sharing {
  /// The bits from `low_bit` to below `high_bit` of a thread's index choose among the steps. The
  /// others choose the item.
  i32 low_bit, high_bit;
  /// Blocks that cover all the items once. Each part of the steps has as many.
  Extent groups;
  i64 parts;
};

enum class Pass : i32 {
  kUnits,
  /// For addresses that do not allow vectors.
  kElements,
  /// Combines the totals that a reduction's parts left in the workspace.
  kJoin,
};

struct Nest {
  Extent loops[kMostLoops];
  /// Elements in each group of loops.
  i64 kept, reduced;
  /// The work of the grid, which may have fewer blocks if the kernel is large.
  i64 blocks;
  Pass pass;
  /// Of a transposition, whose first two loops count tiles.
  i64 columns, rows;
  /// Whether its first loop is the one along the rows.
  bool goes_down;
  /// Of a map with held loops: the elements from one of a thread's units to the next.
  Extent period;
  Sharing sharing;
  /// By output, part and kept element. Each takes 8 bytes.
  u64* part_totals;
};

struct Operand {
  union {
    /// Of the first element.
    void* address;
    /// A host scalar, or the first position.
    u64 bits;
  };
  i64 strides[kMostLoops];
};

/// The operands come last, so the host's longest list serves a kernel that has fewer.
template <int kOperands>
struct Parameters {
  Nest nest;
  Operand operands[kOperands];
};

}  // namespace treadle::pointwise
