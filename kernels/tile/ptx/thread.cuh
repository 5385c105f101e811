// Who a thread is, and how threads of a warp, block, cluster or grid meet.
#pragma once

#include "tile/scalars.h"

namespace treadle::tile {

inline constexpr u32 kWholeWarp = 0xffffffff;

__forceinline__ int thread_index() { return static_cast<int>(threadIdx.x); }
__forceinline__ int block_index() { return static_cast<int>(blockIdx.x); }
__forceinline__ int block_count() { return static_cast<int>(gridDim.x); }

/// The block's dynamic shared memory, aligned to 1024 bytes.
__forceinline__ u8* shared_memory() {
  extern __shared__ __align__(1024) u8 dynamic_shared_memory[];
  return dynamic_shared_memory;
}

/// The 32-bit address by which instructions name shared memory.
__forceinline__ u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// Every lane of the warp takes part in these. T is a 32-bit type.
template <class T>
__forceinline__ T shuffle(T value, int lane) {
  return __shfl_sync(kWholeWarp, value, lane);
}
template <class T>
__forceinline__ T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(kWholeWarp, value, mask);
}
__forceinline__ u32 ballot(bool vote) { return __ballot_sync(kWholeWarp, vote); }
__forceinline__ bool any_lane(bool vote) { return __any_sync(kWholeWarp, vote) != 0; }
__forceinline__ u32 warp_sum(u32 value) { return __reduce_add_sync(kWholeWarp, value); }
__forceinline__ u32 warp_maximum(u32 value) { return __reduce_max_sync(kWholeWarp, value); }
__forceinline__ void assume(bool truth) { __builtin_assume(truth); }
__forceinline__ void sync_warp() { __syncwarp(); }

/// True in one lane, always the same. Unlike `lane == 0`, it keeps operands in uniform registers.
__forceinline__ bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

__forceinline__ void sync_block() { __syncthreads(); }

__forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

/// The same, but it orders no memory accesses, which saves a fence. It is enough after
/// `fence_mbarrier_init`.
__forceinline__ void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                   : "memory");
}

/// Named barriers 1 to 15. `threads` counts those that arrive and those that sync.
__forceinline__ void named_barrier_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
__forceinline__ void named_barrier_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

/// A whole warpgroup gives registers to the block's pool, or waits until it can take them.
template <int kRegisters>
__forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
__forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// The compiler forgets what it knew of the value, so work on it stays after this point.
__forceinline__ void make_opaque(u32& value) { asm volatile("" : "+r"(value)); }

/// On global or shared memory. Returns the value before.
__forceinline__ int atomic_add(int* address, int value) { return atomicAdd(address, value); }

// On global memory.
__forceinline__ void atomic_accumulate(float* address, float value) { atomicAdd(address, value); }
/// Predicated, like `store_global_if`.
__forceinline__ void atomic_accumulate_if(bool wanted, float* address, float value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p red.global.add.f32 [%1], %2; }" ::"r"(int{wanted}),
      "l"(address), "f"(value)
      : "memory");
}
/// Each of the four on its own.
__forceinline__ void atomic_accumulate(float* address, const Floats<4>& four) {
#if __CUDA_ARCH__ < 900
  for (int i = 0; i < 4; ++i) atomicAdd(address + i, four.values[i]);
#else
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(four.values[0]),
               "f"(four.values[1]), "f"(four.values[2]), "f"(four.values[3])
               : "memory");
#endif
}
__forceinline__ void atomic_accumulate(u64* address, u64 value) { atomicAdd(address, value); }
__forceinline__ void atomic_maximum(u32* address, u32 value) { atomicMax(address, value); }

/// Eight bytes. Predicated, where an `if` around many of these would become as many branches.
__forceinline__ void store_global_if(bool wanted, void* address, u32 low, u32 high) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(
                   int{wanted}),
               "l"(address), "r"(low), "r"(high)
               : "memory");
}

/// Four bytes.
__forceinline__ void store_global_if(bool wanted, void* address, u32 word) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2; }" ::"r"(int{wanted}),
      "l"(address), "r"(word)
      : "memory");
}

/// 16 bytes in one instruction, where the compiler might split an assignment into four.
__forceinline__ void store_global(void* address, const u32* words) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3]));
}

/// 16 bytes that nothing reads soon: L2 drops them first.
__forceinline__ void store_streaming(void* address, const u32 (&words)[4]) {
  asm volatile("st.global.cs.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3]));
}

/// In a launch that overlaps the previous one: returns once that grid's writes are visible.
__forceinline__ void wait_for_previous_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
__forceinline__ void allow_next_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace treadle::tile
