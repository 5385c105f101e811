// Precedes every kernel's source: CUDA's keywords, and the hooks that check plain loads and stores.
#pragma once

#include "instructions.h"

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// As on the GPU, registers that a helper hands to wgmma must outlive the helper.
#define __forceinline__ inline __attribute__((always_inline))

#define TREADLE_UNCHECKED __attribute__((no_sanitize("kernel-address", "alignment")))
#define TREADLE_HOOK extern "C" __attribute__((visibility("hidden"))) TREADLE_UNCHECKED

// The linker's bounds of this module, which holds the kernel's constants.
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];

namespace treadle::emulator {

template <class Parameter>
Parameter parameter_of(void (*kernel)(Parameter));

template <auto kKernel>
TREADLE_UNCHECKED void run_kernel(const void* parameter) {
  kKernel(*static_cast<const decltype(parameter_of(kKernel))*>(parameter));
}

/// The numbers are the kernel's launch bounds.
template <auto kKernel, long kThreads = 0, long kBlocks = 1>
inline constexpr EntryPoint kEntryPoint = {sizeof(parameter_of(kKernel)), run_kernel<kKernel>,
                                           kBlocks};

TREADLE_UNCHECKED static inline void on_access(const void* pointer, u64 bytes, Access access) {
  const auto address = reinterpret_cast<u64>(pointer);
  const auto frame = reinterpret_cast<u64>(__builtin_frame_address(0));
  if ((address ^ frame) < kStackBytes) return;
  if (address >= reinterpret_cast<u64>(__ehdr_start) && address < reinterpret_cast<u64>(_end)) {
    return;
  }
  check_access(pointer, bytes, access);
}

// GCC's sanitizers call these; no sanitizer library is linked.
#define TREADLE_ACCESS_HOOKS(SUFFIX, BYTES, ...)                                          \
  TREADLE_HOOK void __asan_load##SUFFIX##_noabort(void* at __VA_OPT__(, ) __VA_ARGS__) {  \
    on_access(at, BYTES, Access::kRead);                                                  \
  }                                                                                       \
  TREADLE_HOOK void __asan_store##SUFFIX##_noabort(void* at __VA_OPT__(, ) __VA_ARGS__) { \
    on_access(at, BYTES, Access::kWrite);                                                 \
  }
TREADLE_ACCESS_HOOKS(1, 1)
TREADLE_ACCESS_HOOKS(2, 2)
TREADLE_ACCESS_HOOKS(4, 4)
TREADLE_ACCESS_HOOKS(8, 8)
TREADLE_ACCESS_HOOKS(16, 16)
TREADLE_ACCESS_HOOKS(N, bytes, long bytes)

TREADLE_HOOK void __asan_handle_no_return() {}

struct TypeMismatch {
  const char* file;
  u32 line;
  u32 column;
  const void* type;
  u8 log2_alignment;
};
TREADLE_HOOK void __ubsan_handle_type_mismatch_v1(void* mismatch, void* address) {
  report_misaligned(address, 1ULL << static_cast<TypeMismatch*>(mismatch)->log2_alignment);
}

// A GPU gives some value, but the host would end the process.
TREADLE_HOOK void __ubsan_handle_divrem_overflow(void*, void*, void*) { report_bad_division(); }

}  // namespace treadle::emulator
