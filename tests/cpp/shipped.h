// Compiles the kernels that ship with the real NVRTC, which needs no GPU. A spill or a serialised
// wgmma gives right results slowly, so no other test would notice one.
//
// Each family of kernels has a shipped_*_test.cpp, whose suites' names start with Shipped.
#pragma once

#include <string>
#include <vector>

#include "runtime/compiler.h"

namespace treadle::shipped {

/// Fails the test with a line that starts with FAULT and the label, unless the kernel is clean.
void expect_no_faults(const std::string& label, const runtime::KernelSource& source);

/// CI compiles a quick sample. TREADLE_TEST_MORE_KERNELS=1 asks for the common kernels, and
/// TREADLE_TEST_ALL_KERNELS=1 for every one.
bool wants_more_kernels();
bool wants_all_kernels();

/// With the real NVRTC.
runtime::Compilation compiled(const runtime::KernelSource& source);

/// The lines of a compiler's log that tell of a fault.
std::vector<std::string> faults_in(const std::string& log);
std::vector<std::string> faults_of(const runtime::KernelSource& source);

}  // namespace treadle::shipped
