// The table that turns a grouped matmul's offsets into runs of rows, one for each row of tiles.
#pragma once

#include "tile/integers.h"

namespace treadle::matmul {

using tile::i32;
using tile::i64;
using tile::Integers;
using tile::u32;

inline constexpr int kGroupTableThreads = 256;

struct RowIndices {
  Integers indices;
  i32 rows;

  /// -1 for an index outside the tensor.
  [[nodiscard]] i32 checked(Integers::Words index) const {
    return index.high == 0 && index.low < static_cast<u32>(rows) ? static_cast<i32>(index.low) : -1;
  }
  [[nodiscard]] i32 operator[](i32 i) const { return checked(indices.words(i, true)); }
};

/// Some of a group's rows start at `begin`, and the group's last is before `end`.
struct alignas(16) GroupRun {
  i32 batch, begin, end;
};

struct alignas(16) GroupTable {
  /// Starts at 0, for the scheduler to count with.
  i32 claimed_tiles;
  i32 count;

  [[nodiscard]] GroupRun* runs() { return reinterpret_cast<GroupRun*>(this + 1); }
};

struct GroupTableParameters {
  GroupTable* table;
  Integers offsets;
  /// Of offsets: as many as groups, or one more.
  i32 offset_count;
  i32 groups, batch, rows;
  /// Rows in a run. With 0 each group is one run, even if it is empty.
  i32 run_rows;
};

}  // namespace treadle::matmul
