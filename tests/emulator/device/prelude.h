// Precedes every kernel's source: CUDA's keywords, and what makes a kernel an entry point.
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

// The linker's bounds of this module.
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];

namespace treadle::emulator {

template <class Parameter>
Parameter parameter_of(void (*kernel)(Parameter));

template <auto kKernel>
__attribute__((no_sanitize("kernel-address", "alignment"))) void run_kernel(const void* parameter) {
  kKernel(*static_cast<const decltype(parameter_of(kKernel))*>(parameter));
}

/// The numbers are the kernel's launch bounds.
template <auto kKernel, long kThreads = 0, long kBlocks = 1>
inline constexpr EntryPoint kEntryPoint = {sizeof(parameter_of(kKernel)), run_kernel<kKernel>,
                                           kBlocks, __ehdr_start, _end};

}  // namespace treadle::emulator
