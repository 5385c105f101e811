// The sums of one block of a product, which is one task of the CPU engine.
#pragma once

#include <cstddef>
#include <cstdint>

#include "engines/cpu/convert.h"

namespace treadle::engines::cpu {

/// A block has at most so many rows and columns, and is summed so much depth at a time.
inline constexpr std::int64_t kBlockRows = 192;
inline constexpr std::int64_t kBlockColumns = 256;
inline constexpr std::int64_t kBlockDepth = 256;

struct BlockProduct {
  /// Each has the whole depth.
  Block a, b;
  /// Of a float type, or int32 if the sums are.
  Block c;
  DataType sum_type;
};

/// Where the parts of a thread's scratch memory start, and where it ends, in sums.
struct BlockScratch {
  static constexpr std::int64_t kA = 0;
  static constexpr std::int64_t kB = kA + kBlockRows * kBlockDepth;
  static constexpr std::int64_t kC = kB + kBlockDepth * kBlockColumns;
  static constexpr std::int64_t kOnes = kC + kBlockRows * kBlockColumns;
  static constexpr std::int64_t kStaging = kOnes + kBlockRows;
  static constexpr std::int64_t kEnd = kStaging + 16 * kBlockDepth;
};

using BlockKernel = void (*)(const BlockProduct& product, void* scratch);

extern const BlockKernel kBaselineBlock, kAvx2Block, kAvx512Block;

}  // namespace treadle::engines::cpu
