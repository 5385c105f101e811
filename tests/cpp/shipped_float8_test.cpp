// The attention kernel on FP8 tensor cores. See shipped.h.
#include <gtest/gtest.h>

#include "engines/attention/sm90_config.h"
#include "engines/attention/sm90_fp8.h"
#include "engines/attention/sm90_fp8_prepare.h"
#include "shipped.h"
#include "support/text.h"

namespace treadle::engines::sm90 {
namespace {

/// Holds only what the choice of kernels reads.
graph::AttentionProblem float8_problem(int size, bool every_feature) {
  graph::AttentionProblem problem;
  problem.q.type = DataType::kFloat8E4M3;
  problem.q.dims = {2, 8, 4096, size};
  problem.k = problem.v = problem.output = problem.q;
  if (!every_feature) {
    problem.output.type = DataType::kBFloat16;
    return problem;
  }
  problem.k.page_table.emplace();
  problem.softcap = 30;
  problem.sinks.emplace();
  problem.output_amax.emplace();
  return problem;
}

void expect_clean_float8(int size, bool every_feature) {
  Knobs none;
  const auto config = choose_float8_config(float8_problem(size, every_feature), none);
  shipped::expect_no_faults(support::concat("D=", size, every_feature ? " with everything" : ""),
                            forward_kernel(config).source);
}

TEST(ShippedFloat8Kernels, CompileWithoutFaults) {
  shipped::expect_no_faults("prepare", prepare_source());
  if (!shipped::wants_more_kernels()) {
    expect_clean_float8(128, true);
    expect_clean_float8(256, false);
    return;
  }
  const int step = shipped::wants_all_kernels() ? 16 : 64;
  for (int size = step; size <= 256; size += step) {
    for (const bool every_feature : {false, true}) expect_clean_float8(size, every_feature);
  }
}

}  // namespace
}  // namespace treadle::engines::sm90
