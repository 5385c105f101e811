// One warp's matrix multiply: D (16 x 8, fp32) += A (16 x 16) * B (16 x 8), on 16-bit elements.
//
// D and A are laid out as one warp's part of a wgmma. Lane l holds column l / 4 of B: rows
// 2 * (l % 4) and the next in its first register, and the rows 8 further on in its second.
#pragma once

#include "tile/scalars.h"

namespace treadle::tile {

#define TREADLE_MMA(TYPE)                                             \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"   \
               " {%0, %1, %2, %3};"                                   \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

template <class Element>
__forceinline__ void mma(float* d, const u32* a, const u32* b) {
  if constexpr (kSameType<Element, BFloat16>) {
    TREADLE_MMA("bf16");
  } else {
    TREADLE_MMA("f16");
  }
}

#undef TREADLE_MMA

// These have as many bytes of depth, 32, and their registers hold the same bytes of A and B.

/// Ignores the last 13 bits of each float32.
__forceinline__ void mma_tf32(float* d, const u32* a, const u32* b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
      " {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

#define TREADLE_MMA(TYPES)                                          \
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32." TYPES       \
               ".s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}," \
               " {%0, %1, %2, %3};"                                 \
               : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])     \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

/// The sums wrap.
template <bool kSignedA, bool kSignedB>
__forceinline__ void mma_bytes(i32* d, const u32* a, const u32* b) {
  if constexpr (kSignedA && kSignedB) {
    TREADLE_MMA("s8.s8");
  } else if constexpr (kSignedA) {
    TREADLE_MMA("s8.u8");
  } else if constexpr (kSignedB) {
    TREADLE_MMA("u8.s8");
  } else {
    TREADLE_MMA("u8.u8");
  }
}

#undef TREADLE_MMA

/// This too has 32 bytes of depth, but each two registers are one element: the low word first.
__forceinline__ void mma_float64(double* d, const u32* a, const u32* b) {
  asm volatile(
      "{ .reg .f64 a0, a1, b0; mov.b64 a0, {%4, %5}; mov.b64 a1, {%6, %7}; mov.b64 b0, {%8, %9};"
#if __CUDA_ARCH__ >= 900
      "  mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64"
      "    {%0, %1, %2, %3}, {a0, a1}, {b0}, {%0, %1, %2, %3}; }"
#else
      "  mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {a0}, {b0}, {%0, %1};"
      "  mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%2, %3}, {a1}, {b0}, {%2, %3}; }"
#endif
      : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

/// Like `load_matrices`, with each 8x8 matrix transposed: gives B when its rows run along K.
__forceinline__ void load_matrices_transposed(u32* fragment, u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(row_address)
               : "memory");
}

}  // namespace treadle::tile
