// Which weights dropout keeps. Shared by every engine and both passes.
//
// Philox turns the seed, the offset and a row's place into that row's key. Each weight then takes
// a five-instruction hash of the row's key and its own column. Drawing several weights from one
// Philox call would tie the mask to a register layout, and the backward pass holds the scores
// transposed.
#pragma once

#include "attention/sequence.h"
#include "tile/scalars.h"

namespace treadle::attention {

using tile::u32;
using tile::u64;

struct DropoutParameters {
  IndexArray seed, offset;
  /// A weight is dropped if its random number is below this: probability * 2^32.
  u32 threshold;
  /// 1 / (1 - probability).
  float keep_scale;
};

struct alignas(8) DropoutRow {
  u32 start, mask;

  [[nodiscard]] bool keeps(u32 key, u32 threshold) const {
    const u32 counter = start + key * 0x9e3779b9U;
    const u64 product = u64{counter} * 0xd2511f53U;
    const u32 folded = static_cast<u32>(product >> 32) ^ static_cast<u32>(product) ^ mask;
    // The comparison looks at the high bits, and this brings every other bit to bear on them.
    return folded * 0xcd9e8d57U >= threshold;
  }
};

/// Philox 4x32-10. `head` counts through the batch: batch entry * heads + head, modulo 2^32.
inline DropoutRow dropout_row(u64 seed, u64 offset, u32 head, u32 query) {
  u32 x[4] = {static_cast<u32>(offset), static_cast<u32>(offset >> 32), query, head};
  u32 key[2] = {static_cast<u32>(seed), static_cast<u32>(seed >> 32)};
  for (int round = 0; round < 10; ++round) {
    const u64 first = u64{0xd2511f53U} * x[0];
    const u64 second = u64{0xcd9e8d57U} * x[2];
    x[0] = static_cast<u32>(second >> 32) ^ x[1] ^ key[0];
    x[1] = static_cast<u32>(second);
    x[2] = static_cast<u32>(first >> 32) ^ x[3] ^ key[1];
    x[3] = static_cast<u32>(first);
    key[0] += 0x9e3779b9U;
    key[1] += 0xbb67ae85U;
  }
  return {x[0], x[1]};
}

}  // namespace treadle::attention
