// The emulator's version of kernels/tile/ptx/thread.cuh.
#pragma once

#include "instructions.h"
#include "tile/scalars.h"

namespace treadle::tile {

inline constexpr u32 kWholeWarp = 0xffffffff;

using emulator::atomic_add;
using emulator::ballot;
using emulator::block_count;
using emulator::block_index;
using emulator::elect_one;
using emulator::shared_address;
using emulator::shared_memory;
using emulator::sync_block;
using emulator::sync_cluster;
using emulator::sync_warp;
using emulator::thread_index;

template <class T>
T shuffle(T value, int lane) {
  return __builtin_bit_cast(T, emulator::shuffle(__builtin_bit_cast(u32, value), lane));
}
template <class T>
T shuffle_xor(T value, int mask) {
  return shuffle(value, thread_index() ^ mask);
}
inline void meet_cluster() { sync_cluster(); }
inline bool any_lane(bool vote) { return ballot(vote) != 0; }
inline void assume(bool truth) {
  if (!truth) __builtin_trap();
}
inline u32 warp_sum(u32 value) {
  for (int mask = 1; mask < 32; mask *= 2) value += shuffle_xor(value, mask);
  return value;
}
inline u32 warp_maximum(u32 value) {
  for (int mask = 1; mask < 32; mask *= 2) value = greater(value, shuffle_xor(value, mask));
  return value;
}

inline void named_barrier_sync(int barrier, int threads) {
  emulator::named_barrier(barrier, threads, true);
}
inline void named_barrier_arrive(int barrier, int threads) {
  emulator::named_barrier(barrier, threads, false);
}

template <int kRegisters>
void shrink_registers() {
  emulator::shrink_registers(kRegisters);
}
template <int kRegisters>
void grow_registers() {
  emulator::grow_registers(kRegisters);
}

// Launches never overlap here.
inline void make_opaque(u32& /*value*/) {}
inline void wait_for_previous_grid() {}
inline void allow_next_grid() {}

// Fibers switch only inside the emulator's own functions.
inline void atomic_accumulate(float* address, float value) { *address += value; }
inline void atomic_accumulate_if(bool wanted, float* address, float value) {
  if (wanted) *address += value;
}
inline void atomic_accumulate(float* address, const Floats<4>& four) {
  Floats<4> sums = *reinterpret_cast<Floats<4>*>(address);
  for (int i = 0; i < 4; ++i) sums.values[i] += four.values[i];
  *reinterpret_cast<Floats<4>*>(address) = sums;
}
inline void atomic_accumulate(u64* address, u64 value) { *address += value; }
inline void atomic_maximum(u32* address, u32 value) { *address = greater(*address, value); }

inline void store_global(void* address, const u32* words) {
  const u32 four[] = {words[0], words[1], words[2], words[3]};
  *static_cast<Floats<4>*>(address) = __builtin_bit_cast(Floats<4>, four);
}
inline void store_streaming(void* address, const u32 (&words)[4]) { store_global(address, words); }

inline void store_global_if(bool wanted, void* address, u32 low, u32 high) {
  if (wanted) *static_cast<u64*>(address) = u64{high} << 32 | low;
}
inline void store_global_if(bool wanted, void* address, u32 word) {
  if (wanted) *static_cast<u32*>(address) = word;
}

}  // namespace treadle::tile
