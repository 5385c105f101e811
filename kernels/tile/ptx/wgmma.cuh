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

/// `d` is N / 2 registers, overwritten unless `accumulate`. B is a descriptor; A is a descriptor or
/// four registers. A transposed operand is MN-major: its rows in shared memory run along K.
template <int N>
struct Wgmma;

#define TREADLE_WGMMA_HEAD(N, TYPE, ACCUMULATE)  \
  "{ .reg .pred p; setp.ne.b32 p, %" #ACCUMULATE \
  ", 0;\n"                                       \
  "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {" TREADLE_TEXT_##N "}, "

#define TREADLE_WGMMA_SHARED(N, TYPE, o0, o1, o2, o3, o4)                                  \
  asm volatile(                                                                            \
      TREADLE_WGMMA_HEAD(N, TYPE, o0) "%" #o1 ", %" #o2 ", p, 1, 1, %" #o3 ", %" #o4 "; }" \
      : TREADLE_BIND_##N                                                                   \
      : "r"(int{accumulate}), "l"(a), "l"(b), "n"(int{kTransposeA}), "n"(int{kTransposeB}))

#define TREADLE_WGMMA_REGISTERS(N, TYPE, o0, o1, o2, o3, o4, o5, o6)                             \
  asm volatile(TREADLE_WGMMA_HEAD(N, TYPE, o0) "{%" #o1 ", %" #o2 ", %" #o3 ", %" #o4 "}, %" #o5 \
                                               ", p, 1, 1, %" #o6 "; }"                          \
               : TREADLE_BIND_##N                                                                \
               : "r"(int{accumulate}), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),       \
                 "n"(int{kTransposeB}))

#define TREADLE_WGMMA(N, o0, o1, o2, o3, o4, o5, o6)                                             \
  template <>                                                                                    \
  struct Wgmma<N> {                                                                              \
    template <class Element, bool kTransposeA, bool kTransposeB>                                 \
    static __forceinline__ void from_shared(float* d, u64 a, u64 b, bool accumulate) {           \
      if constexpr (kSameType<Element, BFloat16>) {                                              \
        TREADLE_WGMMA_SHARED(N, "bf16", o0, o1, o2, o3, o4);                                     \
      } else {                                                                                   \
        TREADLE_WGMMA_SHARED(N, "f16", o0, o1, o2, o3, o4);                                      \
      }                                                                                          \
    }                                                                                            \
    template <class Element, bool kTransposeB>                                                   \
    static __forceinline__ void from_registers(float* d, const u32* a, u64 b, bool accumulate) { \
      if constexpr (kSameType<Element, BFloat16>) {                                              \
        TREADLE_WGMMA_REGISTERS(N, "bf16", o0, o1, o2, o3, o4, o5, o6);                          \
      } else {                                                                                   \
        TREADLE_WGMMA_REGISTERS(N, "f16", o0, o1, o2, o3, o4, o5, o6);                           \
      }                                                                                          \
    }                                                                                            \
  };

TREADLE_EACH_WIDTH(TREADLE_WGMMA)

}  // namespace treadle::tile
