// One step of wgmma on FP8: D (64 x N, fp32) += A (64 x 32) * B (32 x N). See wgmma_float8.cuh.
//
// A's four registers hold what they would of 16-bit elements, each of which is two of these.
#pragma once

#include "tile/ptx/wgmma.cuh"

namespace treadle::tile {

template <int N>
struct WgmmaFloat8Step;

// clang-format off
#define TREADLE_FLOAT8_OPEN(N, TYPES) \
  "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32." TYPES " {" TREADLE_TEXT_##N "}, "

#define TREADLE_FLOAT8_FROM_SHARED(N, TYPES, add, a0, b0, ...) \
  asm volatile(TREADLE_FLOAT8_OPEN(N, TYPES) "%" #a0 ", %" #b0 ", %" #add ", 1, 1;" \
               : TREADLE_BIND_##N : "n"(int{kAdd}), "l"(a), "l"(b))

#define TREADLE_FLOAT8_FROM_REGISTERS(N, TYPES, add, a0, a1, a2, a3, b0, ...) \
  asm volatile(TREADLE_FLOAT8_OPEN(N, TYPES) \
               "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b0 ", %" #add ", 1, 1;" \
               : TREADLE_BIND_##N : "n"(int{kAdd}), TREADLE_A(0), "l"(b))

#define TREADLE_BY_FLOAT8_TYPES(STATEMENT, N, ...) \
  constexpr int kTypes = 2 * kSameType<A, Float8E5M2> + kSameType<B, Float8E5M2>; \
  if constexpr (kTypes == 0) STATEMENT(N, "e4m3.e4m3", __VA_ARGS__); \
  if constexpr (kTypes == 1) STATEMENT(N, "e4m3.e5m2", __VA_ARGS__); \
  if constexpr (kTypes == 2) STATEMENT(N, "e5m2.e4m3", __VA_ARGS__); \
  if constexpr (kTypes == 3) STATEMENT(N, "e5m2.e5m2", __VA_ARGS__);

#define TREADLE_WGMMA_FLOAT8_STEP(N, ...) \
  template <> \
  struct WgmmaFloat8Step<N> { \
    template <class A, class B, bool kAdd> \
    static __forceinline__ void from_shared(float* d, u64 a, u64 b) { \
      TREADLE_BY_FLOAT8_TYPES(TREADLE_FLOAT8_FROM_SHARED, N, __VA_ARGS__) \
    } \
    template <class A, class B, bool kAdd> \
    static __forceinline__ void from_registers(float* d, const u32* a, u64 b) { \
      TREADLE_BY_FLOAT8_TYPES(TREADLE_FLOAT8_FROM_REGISTERS, N, __VA_ARGS__) \
    } \
  };
// clang-format on

TREADLE_EACH_WIDTH(TREADLE_WGMMA_FLOAT8_STEP)

}  // namespace treadle::tile
