// The engines of append and merge.
#pragma once

#include "engines/engine.h"
#include "runtime/kernel.h"

namespace treadle::engines {

extern const AppendEngine kCudaAppend, kCpuAppend;
extern const MergeEngine kCudaMerge, kCpuMerge;

/// What the "cuda" engines compile. `capability` is 90 for compute capability 9.0.
runtime::KernelSource cuda_source(const graph::AppendProblem& problem, int capability);
runtime::KernelSource cuda_source(const graph::MergeProblem& problem, int capability);

}  // namespace treadle::engines
