// Warpgroup matrix multiply on 8-bit integers and on TF32: one step of 32 bytes along K.
//
// It is used like those of wgmma.cuh, but both operands are K-major in shared memory, and N is a
// multiple of 16. Integer sums wrap. TF32 ignores the low 13 bits of a float32.
#pragma once

#include "tile/ptx/wgmma.cuh"

namespace treadle::tile {

template <int N>
struct WgmmaKMajor;

__forceinline__ void pin(i32& value) { asm volatile("" : "+r"(value)::"memory"); }

// clang-format off
#define TREADLE_EIGHT_INTEGERS(i) "+r"(d[i]), "+r"(d[(i) + 1]), "+r"(d[(i) + 2]), "+r"(d[(i) + 3]), \
  "+r"(d[(i) + 4]), "+r"(d[(i) + 5]), "+r"(d[(i) + 6]), "+r"(d[(i) + 7])
#define TREADLE_INTEGERS_16 TREADLE_EIGHT_INTEGERS(0)
#define TREADLE_INTEGERS_32 TREADLE_INTEGERS_16, TREADLE_EIGHT_INTEGERS(8)
#define TREADLE_INTEGERS_48 TREADLE_INTEGERS_32, TREADLE_EIGHT_INTEGERS(16)
#define TREADLE_INTEGERS_64 TREADLE_INTEGERS_48, TREADLE_EIGHT_INTEGERS(24)
#define TREADLE_INTEGERS_80 TREADLE_INTEGERS_64, TREADLE_EIGHT_INTEGERS(32)
#define TREADLE_INTEGERS_96 TREADLE_INTEGERS_80, TREADLE_EIGHT_INTEGERS(40)
#define TREADLE_INTEGERS_112 TREADLE_INTEGERS_96, TREADLE_EIGHT_INTEGERS(48)
#define TREADLE_INTEGERS_128 TREADLE_INTEGERS_112, TREADLE_EIGHT_INTEGERS(56)
#define TREADLE_INTEGERS_144 TREADLE_INTEGERS_128, TREADLE_EIGHT_INTEGERS(64)
#define TREADLE_INTEGERS_160 TREADLE_INTEGERS_144, TREADLE_EIGHT_INTEGERS(72)
#define TREADLE_INTEGERS_176 TREADLE_INTEGERS_160, TREADLE_EIGHT_INTEGERS(80)
#define TREADLE_INTEGERS_192 TREADLE_INTEGERS_176, TREADLE_EIGHT_INTEGERS(88)
#define TREADLE_INTEGERS_208 TREADLE_INTEGERS_192, TREADLE_EIGHT_INTEGERS(96)
#define TREADLE_INTEGERS_224 TREADLE_INTEGERS_208, TREADLE_EIGHT_INTEGERS(104)
#define TREADLE_INTEGERS_240 TREADLE_INTEGERS_224, TREADLE_EIGHT_INTEGERS(112)
#define TREADLE_INTEGERS_256 TREADLE_INTEGERS_240, TREADLE_EIGHT_INTEGERS(120)

#define TREADLE_K_MAJOR_STEP(N, TYPES, SIGNS, BIND, add, a0, b0) \
  asm volatile(TREADLE_WGMMA_OPEN(add) "wgmma.mma_async.sync.aligned.m64n" #N TYPES \
               " {" TREADLE_TEXT_##N "}, %" #a0 ", %" #b0 ", p" SIGNS "; }" \
               : BIND##N : "r"(int{accumulate}), "l"(a), "l"(b))
#define TREADLE_INTEGER_STEP(N, TYPES, ...) \
  TREADLE_K_MAJOR_STEP(N, "k32.s32." TYPES, "", TREADLE_INTEGERS_, __VA_ARGS__)

#define TREADLE_WGMMA_K_MAJOR(N, ...) \
  template <> \
  struct WgmmaKMajor<N> { \
    template <bool kAIsSigned, bool kBIsSigned> \
    static __forceinline__ void of_integers(i32* d, u64 a, u64 b, bool accumulate) { \
      if constexpr (kAIsSigned && kBIsSigned) TREADLE_INTEGER_STEP(N, "s8.s8", __VA_ARGS__); \
      if constexpr (kAIsSigned && !kBIsSigned) TREADLE_INTEGER_STEP(N, "s8.u8", __VA_ARGS__); \
      if constexpr (!kAIsSigned && kBIsSigned) TREADLE_INTEGER_STEP(N, "u8.s8", __VA_ARGS__); \
      if constexpr (!kAIsSigned && !kBIsSigned) TREADLE_INTEGER_STEP(N, "u8.u8", __VA_ARGS__); \
    } \
    static __forceinline__ void of_tf32(float* d, u64 a, u64 b, bool accumulate) { \
      TREADLE_K_MAJOR_STEP(N, "k8.f32.tf32.tf32", ", 1, 1", TREADLE_BIND_, __VA_ARGS__); \
    } \
  };

TREADLE_WGMMA_K_MAJOR(16, 8, 9, 10)
TREADLE_WGMMA_K_MAJOR(32, 16, 17, 18)
TREADLE_WGMMA_K_MAJOR(48, 24, 25, 26)
TREADLE_WGMMA_K_MAJOR(64, 32, 33, 34)
TREADLE_WGMMA_K_MAJOR(80, 40, 41, 42)
TREADLE_WGMMA_K_MAJOR(96, 48, 49, 50)
TREADLE_WGMMA_K_MAJOR(112, 56, 57, 58)
TREADLE_WGMMA_K_MAJOR(128, 64, 65, 66)
TREADLE_WGMMA_K_MAJOR(144, 72, 73, 74)
TREADLE_WGMMA_K_MAJOR(160, 80, 81, 82)
TREADLE_WGMMA_K_MAJOR(176, 88, 89, 90)
TREADLE_WGMMA_K_MAJOR(192, 96, 97, 98)
TREADLE_WGMMA_K_MAJOR(208, 104, 105, 106)
TREADLE_WGMMA_K_MAJOR(224, 112, 113, 114)
TREADLE_WGMMA_K_MAJOR(240, 120, 121, 122)
TREADLE_WGMMA_K_MAJOR(256, 128, 129, 130)
// clang-format on

}  // namespace treadle::tile
