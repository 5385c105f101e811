// Routing, sorting, combining and grouped reduction, through the real compiler.
#include <gtest/gtest.h>

#include "engines/routing/engines.h"
#include "shipped.h"

namespace treadle::engines {
namespace {

using enum DataType;

graph::Operand matrix(DataType type, std::int64_t columns) {
  return {0, type, {1024, columns}, {columns, 1}};
}

template <class Problem>
void check(const Problem& problem, int capability = 90) {
  const runtime::KernelSource source = cuda_request(problem, capability).source;
  shipped::expect_no_faults(source.architecture + source.text, source);
}

void check_sort(DataType index, std::int64_t experts, int capability) {
  const graph::Operand rows = {0, kInt32, {8192}, {1}};
  check(graph::SortProblem{matrix(index, 8),
                           {0, kInt32, {experts + 1}, {1}},
                           rows,
                           matrix(kInt32, 8),
                           {{matrix(kFloat32, 8), rows}}},
        capability);
}

void check_combine(DataType type, DataType index, std::int64_t k) {
  check(graph::CombineProblem{matrix(type, 2048), matrix(index, k), matrix(type, 2048),
                              matrix(kFloat32, k)});
}

TEST(ShippedRoutingKernels, CompileWithoutFaults) {
  check(graph::TopKProblem{matrix(kBFloat16, 128), {}, {}}, 80);
  check(graph::TopKProblem{matrix(kFloat32, 32768), matrix(kInt32, 2048), {}, false});
  check_sort(kInt64, 128, 90);
  check_combine(kBFloat16, kInt32, 8);
  graph::GroupedReduceProblem sums = {codegen::Fold::kSum, matrix(kBFloat16, 2048), {}};
  check(sums);
  if (!shipped::wants_all_kernels()) return;
  check(graph::TopKProblem{matrix(kFloat32, 4096), {}, {}});
  for (const int experts : {8, 1000, 8000}) check_sort(kInt32, experts, 80);
  for (const DataType type : {kFloat16, kFloat32}) {
    for (const int k : {1, 3, 8}) check_combine(type, kInt64, k);
  }
  sums.weights = matrix(kFloat32, 1);
  sums.groups.gather_a.emplace();
  check(sums);
  check(
      graph::GroupedReduceProblem{
          codegen::Fold::kMaxFromZero, matrix(kFloat8E4M3, 2048), {}, {}, true},
      80);
}

}  // namespace
}  // namespace treadle::engines
