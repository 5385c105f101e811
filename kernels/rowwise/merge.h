// The tensors of a merge. Shared by the host and the device.
#pragma once

#include "rowwise/rows.h"

namespace treadle::rowwise {

/// As many as fit in a kernel's 4 KiB of parameters.
inline constexpr int kMostParts = 16;

/// Where one row lies in a part. Offsets are those of head 0, in elements.
struct PartRow {
  i64 output, lse;

  [[nodiscard]] bool inside() const { return output >= 0 && lse >= 0; }
};

struct Part {
  Rows output, lse;

  [[nodiscard]] PartRow locate(Row row) const { return {output.offset(row), lse.offset(row)}; }
};

struct MergeParameters {
  Part parts[kMostParts];
  /// Its LSE is null if it is not wanted.
  Part result;
  /// Of the first part's output.
  RowNumbers numbers;
  Slabs slabs;
  /// Whether every access can take kVectorColumns.
  bool vectors;
};

static_assert(sizeof(MergeParameters) <= 4096);

}  // namespace treadle::rowwise
