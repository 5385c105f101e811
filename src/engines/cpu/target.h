// Vector code is written once and compiled once for each instruction set, with no compiler flags.
//
// A source file defines TREADLE_VECTOR_BYTES as 32 (AVX2 and FMA) or 64 (AVX-512) before its first
// include, or leaves it at 16 (the baseline: SSE2 or NEON). Vector code sits between
// TREADLE_BEGIN_VECTOR_CODE and TREADLE_END_VECTOR_CODE, which enable the instructions and open an
// inline namespace named for the width. Every #include stays outside, so the linker can never
// choose an AVX copy of an inline function that baseline code shares.
#pragma once

#ifndef TREADLE_VECTOR_BYTES
#define TREADLE_VECTOR_BYTES 16
#endif

#define TREADLE_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define TREADLE_PUSH_TARGET(features) \
  TREADLE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define TREADLE_POP_TARGET TREADLE_PRAGMA(clang attribute pop)
#else
#define TREADLE_PUSH_TARGET(features) \
  TREADLE_PRAGMA(GCC push_options) TREADLE_PRAGMA(GCC target(features))
#define TREADLE_POP_TARGET TREADLE_PRAGMA(GCC pop_options)
#endif

// clang-format off
#if TREADLE_VECTOR_BYTES == 64
#define TREADLE_BEGIN_VECTOR_CODE \
  TREADLE_PUSH_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl") inline namespace avx512 {
#define TREADLE_END_VECTOR_CODE } TREADLE_POP_TARGET
#elif TREADLE_VECTOR_BYTES == 32
#define TREADLE_BEGIN_VECTOR_CODE TREADLE_PUSH_TARGET("avx2,fma") inline namespace avx2 {
#define TREADLE_END_VECTOR_CODE } TREADLE_POP_TARGET
#else
#define TREADLE_BEGIN_VECTOR_CODE inline namespace baseline {
#define TREADLE_END_VECTOR_CODE }
#endif
// clang-format on

namespace treadle::engines::cpu {

/// The widest vectors this processor runs. It also runs every narrower width.
inline int widest_vector_bytes() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return avx512 ? 64 : 32;
  }
#endif
  return 16;
}

}  // namespace treadle::engines::cpu
