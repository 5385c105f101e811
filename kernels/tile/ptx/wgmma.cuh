// Warpgroup matrix multiply: D (64 x N, fp32) += A (64 x 16) * B (16 x N), on 16-bit elements.
//
// The order is `wgmma_fence`, the multiplies, `wgmma_commit`, and later `wgmma_wait`. Until the
// wait D, A's registers and the shared-memory operands are in use.
#pragma once

#include "tile/ptx/wgmma_operands.cuh"
#include "tile/scalars.h"

namespace treadle::tile {

__forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Returns once all but the newest `kPending` groups are done.
template <int kPending>
__forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Stops the compiler from moving uses of a register across a fence or a wait.
__forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__forceinline__ void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
template <class T>
__forceinline__ void pin(T*& pointer) {
  asm volatile("" : "+l"(pointer)::"memory");
}

/// `d` is N / 2 registers, overwritten unless `accumulate`. B is a descriptor; A is a descriptor or
/// four registers. A transposed operand is MN-major: its rows in shared memory run along K.
///
/// The `four_` functions issue four steps along K. The time to compile grows with the operands of
/// each asm statement, and these name the accumulator once for all four.
template <int N>
struct Wgmma;

// clang-format off
#define TREADLE_WGMMA_OPEN(accumulate) "{ .reg .pred p; setp.ne.b32 p, %" #accumulate ", 0;\n"
#define TREADLE_WGMMA_NAME(N, TYPE) \
  "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {" TREADLE_TEXT_##N "}, "
#define TREADLE_SHARED_STEP(NAME, ADD, ta, tb, a, b) \
  NAME "%" #a ", %" #b ", " ADD ", 1, 1, %" #ta ", %" #tb ";\n"
#define TREADLE_REGISTER_STEP(NAME, ADD, tb, a0, a1, a2, a3, b) \
  NAME "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b ", " ADD ", 1, 1, %" #tb ";\n"

#define TREADLE_SHARED_FLAGS "r"(int{accumulate}), "n"(int{kTransposeA}), "n"(int{kTransposeB})
#define TREADLE_REGISTER_FLAGS "r"(int{accumulate}), "n"(int{kTransposeB})
#define TREADLE_A(i) "r"(a[i]), "r"(a[(i) + 1]), "r"(a[(i) + 2]), "r"(a[(i) + 3])

#define TREADLE_ONE_FROM_SHARED(NAME, N, add, ta, tb, a0, b0, ...) \
  asm volatile(TREADLE_WGMMA_OPEN(add) TREADLE_SHARED_STEP(NAME, "p", ta, tb, a0, b0) "}" \
               : TREADLE_BIND_##N : TREADLE_SHARED_FLAGS, "l"(a), "l"(b))

#define TREADLE_FOUR_FROM_SHARED(NAME, N, add, ta, tb, a0, b0, a1, b1, a2, b2, a3, b3, ...) \
  asm volatile(TREADLE_WGMMA_OPEN(add) \
               TREADLE_SHARED_STEP(NAME, "p", ta, tb, a0, b0) \
               TREADLE_SHARED_STEP(NAME, "1", ta, tb, a1, b1) \
               TREADLE_SHARED_STEP(NAME, "1", ta, tb, a2, b2) \
               TREADLE_SHARED_STEP(NAME, "1", ta, tb, a3, b3) "}" \
               : TREADLE_BIND_##N \
               : TREADLE_SHARED_FLAGS, "l"(a[0]), "l"(b[0]), "l"(a[1]), "l"(b[1]), \
                 "l"(a[2]), "l"(b[2]), "l"(a[3]), "l"(b[3]))

#define TREADLE_ONE_FROM_REGISTERS(NAME, N, add, tb, a0, a1, a2, a3, b0, ...) \
  asm volatile(TREADLE_WGMMA_OPEN(add) \
               TREADLE_REGISTER_STEP(NAME, "p", tb, a0, a1, a2, a3, b0) "}" \
               : TREADLE_BIND_##N : TREADLE_REGISTER_FLAGS, TREADLE_A(0), "l"(b))

#define TREADLE_FOUR_FROM_REGISTERS(NAME, N, add, tb, a0, a1, a2, a3, b0, a4, a5, a6, a7, b1, \
                                    a8, a9, a10, a11, b2, a12, a13, a14, a15, b3) \
  asm volatile(TREADLE_WGMMA_OPEN(add) \
               TREADLE_REGISTER_STEP(NAME, "p", tb, a0, a1, a2, a3, b0) \
               TREADLE_REGISTER_STEP(NAME, "1", tb, a4, a5, a6, a7, b1) \
               TREADLE_REGISTER_STEP(NAME, "1", tb, a8, a9, a10, a11, b2) \
               TREADLE_REGISTER_STEP(NAME, "1", tb, a12, a13, a14, a15, b3) "}" \
               : TREADLE_BIND_##N \
               : TREADLE_REGISTER_FLAGS, TREADLE_A(0), "l"(b[0]), TREADLE_A(4), "l"(b[1]), \
                 TREADLE_A(8), "l"(b[2]), TREADLE_A(12), "l"(b[3]))

#define TREADLE_BY_ELEMENT(STATEMENT, N, ...) \
  if constexpr (kSameType<Element, BFloat16>) { \
    STATEMENT(TREADLE_WGMMA_NAME(N, "bf16"), N, __VA_ARGS__); \
  } else { \
    STATEMENT(TREADLE_WGMMA_NAME(N, "f16"), N, __VA_ARGS__); \
  }

#define TREADLE_WGMMA(N, ...) \
  template <> \
  struct Wgmma<N> { \
    template <class Element, bool kTransposeA, bool kTransposeB> \
    static __forceinline__ void from_shared(float* d, u64 a, u64 b, bool accumulate) { \
      TREADLE_BY_ELEMENT(TREADLE_ONE_FROM_SHARED, N, __VA_ARGS__) \
    } \
    template <class Element, bool kTransposeA, bool kTransposeB> \
    static __forceinline__ void four_from_shared(float* d, const u64* a, const u64* b, \
                                                 bool accumulate) { \
      TREADLE_BY_ELEMENT(TREADLE_FOUR_FROM_SHARED, N, __VA_ARGS__) \
    } \
    template <class Element, bool kTransposeB> \
    static __forceinline__ void from_registers(float* d, const u32* a, u64 b, bool accumulate) { \
      TREADLE_BY_ELEMENT(TREADLE_ONE_FROM_REGISTERS, N, __VA_ARGS__) \
    } \
    template <class Element, bool kTransposeB> \
    static __forceinline__ void four_from_registers(float* d, const u32* a, const u64* b, \
                                                    bool accumulate) { \
      TREADLE_BY_ELEMENT(TREADLE_FOUR_FROM_REGISTERS, N, __VA_ARGS__) \
    } \
  };
// clang-format on

TREADLE_EACH_WIDTH(TREADLE_WGMMA)

}  // namespace treadle::tile
