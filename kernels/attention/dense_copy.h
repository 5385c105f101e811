// A copy of a KV cache's live keys that TMA can read: in a line, and 16 bits wide. It lies in the
// spare workspace, and holds the sequences whose keys many queries read, as far as there is room.
#pragma once

#include "attention/band.h"
#include "attention/cache_rows.h"

namespace treadle::attention {

inline constexpr int kCopyThreads = 256;
inline constexpr int kCopyBlocksPerSm = 4;
/// A warp copies this many rows of a head at a time, and each sequence takes a multiple of them.
inline constexpr int kCopyRun = 32;

/// What the copy has of one sequence.
struct CopiedKeys {
  ColumnRange keys;
  /// The row at which key 0 would lie.
  i32 origin;
};

struct DenseCopy {
  /// One for each sequence. Null if there is no copy.
  CopiedKeys* sequences;
  /// Each head has this many rows.
  i32 rows;
};

struct CopiedTensor {
  CacheRows cache;
  const void* from;
  void* to;
  i32 heads;
};

struct DenseCopyParameters {
  BatchLayout layout;
  Band band;
  CopiedTensor k, v;
  DenseCopy copy;
  /// A sequence is copied if this many queries see each of its keys, on average.
  i32 least_readers;
};

/// How the copying blocks share out a sequence.
struct CopyJob {
  CopiedKeys copied;
  i32 kv_first;
  i64 k_start, v_start;
};

inline constexpr int kCopySharedBytes = kCopyThreads * (sizeof(CopyJob) + 4) + 4 * 32;

}  // namespace treadle::attention
