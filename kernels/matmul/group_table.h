// The table that turns a grouped matmul's offsets into runs of rows, one for each row of tiles.
#pragma once

#include "tile/scalars.h"

namespace treadle::matmul {

using tile::i32;
using tile::i64;
using tile::u32;

inline constexpr int kGroupTableThreads = 256;

/// int32 or int64 on the device.
struct Integers {
  const void* data;
  i64 stride;
  bool is_wide;

  [[nodiscard]] i64 operator[](i64 i) const {
    return is_wide ? static_cast<const i64*>(data)[i * stride]
                   : static_cast<const i32*>(data)[i * stride];
  }
};

struct RowIndices {
  Integers indices;
  i32 rows;

  /// -1 for an index outside the tensor.
  [[nodiscard]] i32 operator[](i32 i) const {
    const i64 index = indices[i];
    return index >= 0 && index < rows ? static_cast<i32>(index) : -1;
  }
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
