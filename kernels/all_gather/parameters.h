// Shared by the host and the device.
#pragma once

#include "tile/scalars.h"

namespace treadle::all_gather {

inline constexpr int kMostRanks = 32;
inline constexpr int kBlockThreads = 256;

struct Parameters {
  const float* x;
  float* gathered;
  /// Each is (ranks, count) letters: a value in the low half, and a flag in the high half.
  tile::u64* mailboxes[kMostRanks];
  tile::i64 count, x_stride, gathered_strides[2];
  int rank, ranks;
};

}  // namespace treadle::all_gather
