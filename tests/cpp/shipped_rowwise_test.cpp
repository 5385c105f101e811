// Append and merge, through the real compiler.
#include <gtest/gtest.h>

#include <optional>
#include <vector>

#include "engines/rowwise/engines.h"
#include "shipped.h"

namespace treadle::engines {
namespace {

using shipped::expect_no_faults;
using shipped::wants_all_kernels;

TEST(ShippedRowwiseKernels, CompileWithoutFaults) {
  const auto check = [](const auto& problem, int capability) {
    const runtime::KernelSource source = cuda_source(problem, capability);
    expect_no_faults(source.architecture + source.text, source);
  };
  const auto check_append = [&](DataType given, DataType cached, std::optional<bool> interleaved) {
    graph::AppendProblem problem;
    problem.k.from.type = given;
    problem.k.to.type = cached;
    if (interleaved) problem.rotary = {.cos = {}, .sin = {}, .interleaved = *interleaved};
    check(problem, 90);
  };
  const auto check_merge = [&](DataType type, int parts, int capability) {
    graph::MergeProblem problem;
    problem.output.type = type;
    problem.parts.assign(parts, {problem.output, {}});
    check(problem, capability);
  };
  check_append(DataType::kBFloat16, DataType::kBFloat16, false);
  check_append(DataType::kFloat16, DataType::kFloat8E4M3, std::nullopt);
  check_merge(DataType::kBFloat16, 2, 80);
  if (!wants_all_kernels()) return;
  for (const DataType type : {DataType::kBFloat16, DataType::kFloat32}) {
    for (const auto interleaved : std::vector<std::optional<bool>>{std::nullopt, false, true}) {
      for (const auto cached : {type, DataType::kFloat8E4M3})
        check_append(type, cached, interleaved);
    }
    for (const int parts : {2, 3, 4, 5, 8, 16}) check_merge(type, parts, 90);
  }
}

}  // namespace
}  // namespace treadle::engines
