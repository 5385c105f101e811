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

  /// The high word of an int32 is 0, whatever its sign.
  struct Words {
    u32 low, high;
  };
  /// Loads that leave nothing to compute. An element that is not `wanted` is -1.
  [[nodiscard]] Words words(i64 i, bool wanted) const {
    const u32* const low = static_cast<const u32*>(data) + i * stride * (is_wide ? 2 : 1);
    Words found = {~0U, 0};
    if (wanted) found.low = low[0];
    if (wanted && is_wide) found.high = low[1];
    return found;
  }
};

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
