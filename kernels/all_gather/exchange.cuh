// A value and its flag travel in one 8-byte store, so no fence has to order them.
#pragma once

#include "all_gather/parameters.h"
#include "tile/ptx/system.cuh"
#include "tile/ptx/thread.cuh"

namespace treadle::all_gather {

using tile::i64;
using tile::u32;
using tile::u64;

inline constexpr u64 kArrived = u64{1} << 32;
/// Ten minutes: another rank may be compiling, or saving a checkpoint.
inline constexpr u64 kPatienceNanoseconds = 600'000'000'000;

__forceinline__ float receive(const u64* letter, u64 start) {
  for (;;) {
    const u64 bits = tile::load_system(letter);
    if (bits >= kArrived) return __builtin_bit_cast(float, static_cast<u32>(bits));
    if (tile::nanoseconds() > start + kPatienceNanoseconds) tile::trap();
  }
}

/// Runs as one block that sends everything before it waits, so no GPU waits for a block that
/// another has yet to schedule.
__forceinline__ void exchange(const Parameters& parameters) {
  const i64 count = parameters.count;
  for (i64 i = tile::thread_index(); i < count; i += kBlockThreads) {
    const u64 bits = kArrived | __builtin_bit_cast(u32, parameters.x[i * parameters.x_stride]);
    for (int to = 0; to < parameters.ranks; ++to) {
      tile::store_system(parameters.mailboxes[to] + parameters.rank * count + i, bits);
    }
  }
  const u64* const own = parameters.mailboxes[parameters.rank];
  const u64 start = tile::nanoseconds();
  for (i64 i = tile::thread_index(); i < count; i += kBlockThreads) {
    for (int from = 0; from < parameters.ranks; ++from) {
      const i64 place = from * parameters.gathered_strides[0] + i * parameters.gathered_strides[1];
      parameters.gathered[place] = receive(own + from * count + i, start);
    }
  }
}

}  // namespace treadle::all_gather
