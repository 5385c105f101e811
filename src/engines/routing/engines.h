// The engines of the steps around a grouped matmul.
#pragma once

#include "engines/engine.h"
#include "graph/grouped_reduce_node.h"
#include "graph/routing_nodes.h"
#include "runtime/kernel.h"

namespace treadle::engines {

extern const Engine<graph::TopKProblem> kCudaTopK, kCpuTopK;
extern const Engine<graph::SortProblem> kCudaSort, kCpuSort;
extern const Engine<graph::CombineProblem> kCudaCombine, kCpuCombine;
extern const Engine<graph::GroupedReduceProblem> kCudaGroupedReduce, kCpuGroupedReduce;

/// What the "cuda" engines compile. `capability` is 90 for compute capability 9.0.
runtime::KernelRequest cuda_request(const graph::TopKProblem& problem, int capability);
runtime::KernelRequest cuda_request(const graph::SortProblem& problem, int capability);
runtime::KernelRequest cuda_request(const graph::CombineProblem& problem, int capability);
runtime::KernelRequest cuda_request(const graph::GroupedReduceProblem& problem, int capability);

}  // namespace treadle::engines
