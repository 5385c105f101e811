// Compiled kernels on disk, one to a file. docs/cache.md describes the format.
#pragma once

#include <optional>
#include <string>

#include "runtime/kernel.h"
#include "treadle/system.h"

namespace treadle::runtime {

/// The cubin stored under a `compilation_key`, unless it is absent or damaged.
std::optional<std::string> read_cached(const std::string& key);

/// Stores a cubin and evicts the least recently used. Warns, once in a process, if it cannot.
void write_cached(const std::string& key, const KernelSource& source, const std::string& cubin);

/// Whether kernels can be stored, found by storing a file.
Finding diagnose_cache();

}  // namespace treadle::runtime
