// Warpgroup matrix multiply on FP8: four steps of D (64 x N, fp32) += A (64 x 32) * B (32 x N).
//
// It is used like those of wgmma.cuh, but both operands are K-major in shared memory. D is
// overwritten, since the sums keep only about 14 bits and must be added up elsewhere.
#pragma once

#include "tile/ptx/wgmma.cuh"

namespace treadle::tile {

template <int N>
struct WgmmaFloat8;

// clang-format off
#define TREADLE_FLOAT8_STEP(N, TYPES, ADD, a, b) \
  "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32." TYPES " {" TREADLE_TEXT_##N "}, %" #a ", %" #b \
  ", " ADD ", 1, 1;\n"

#define TREADLE_FLOAT8_STEPS(N, TYPES, a0, b0, a1, b1, a2, b2, a3, b3, ...) \
  asm volatile(TREADLE_FLOAT8_STEP(N, TYPES, "0", a0, b0) TREADLE_FLOAT8_STEP(N, TYPES, "1", a1, b1) \
               TREADLE_FLOAT8_STEP(N, TYPES, "1", a2, b2) TREADLE_FLOAT8_STEP(N, TYPES, "1", a3, b3) \
               : TREADLE_BIND_##N \
               : "l"(a[0]), "l"(b[0]), "l"(a[1]), "l"(b[1]), "l"(a[2]), "l"(b[2]), "l"(a[3]), "l"(b[3]))

#define TREADLE_WGMMA_FLOAT8(N, ...) \
  template <> \
  struct WgmmaFloat8<N> { \
    template <bool kAIsE5M2, bool kBIsE5M2> \
    static __forceinline__ void four_from_shared(float* d, const u64* a, const u64* b) { \
      if constexpr (!kAIsE5M2 && !kBIsE5M2) TREADLE_FLOAT8_STEPS(N, "e4m3.e4m3", __VA_ARGS__); \
      if constexpr (!kAIsE5M2 && kBIsE5M2) TREADLE_FLOAT8_STEPS(N, "e4m3.e5m2", __VA_ARGS__); \
      if constexpr (kAIsE5M2 && !kBIsE5M2) TREADLE_FLOAT8_STEPS(N, "e5m2.e4m3", __VA_ARGS__); \
      if constexpr (kAIsE5M2 && kBIsE5M2) TREADLE_FLOAT8_STEPS(N, "e5m2.e5m2", __VA_ARGS__); \
    } \
  };
// clang-format on

TREADLE_EACH_WIDTH(TREADLE_WGMMA_FLOAT8)

}  // namespace treadle::tile
