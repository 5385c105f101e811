#pragma once

#include <string>
#include <string_view>

#include "runtime/kernel.h"

namespace treadle::runtime {

struct Compilation {
  std::string cubin;
  /// Warnings, and ptxas's account of registers and spills.
  std::string log;
};

/// Runs NVRTC, bypassing the caches. Needs no GPU. Throws Error with the log if it fails.
Compilation compile(const KernelSource& source);

/// A digest, in hexadecimal, of everything that decides what `compile` returns.
std::string compilation_key(const KernelSource& source, std::string_view nvrtc_identity);

}  // namespace treadle::runtime
