// The attention kernels that read a KV cache: decode, and prefill from pages or FP8. See shipped.h.
#include <gtest/gtest.h>

#include <string_view>
#include <vector>

#include "engines/attention/ragged_tables.h"
#include "engines/attention/sm90_config.h"
#include "engines/attention/sm90_decode_config.h"
#include "engines/attention/sm90_gather.h"
#include "engines/attention/tile_cuts.h"
#include "shipped.h"
#include "support/text.h"

namespace treadle::engines::sm90 {
namespace {

struct CacheVariant {
  std::string_view name;
  int queries = 1;
  int batch = 2;
  /// 0 for a dense cache.
  int page_size = 16;
  DataType cache = DataType::kBFloat16;
  bool every_score_term = false;
  /// The head size of the quick sample; 0 leaves it out.
  int size = 128;
  bool float16_queries = false;
};

// NOLINTNEXTLINE(readability-identifier-naming)
void PrintTo(const CacheVariant& variant, std::ostream* out) { *out << variant.name; }

constexpr CacheVariant kVariants[] = {
    {.name = "DecodeDense", .page_size = 0},
    {.name = "DecodePages", .size = 256},
    {.name = "DecodeRows", .batch = 256, .page_size = 1, .cache = DataType::kFloat16},
    {.name = "DecodeFloat8", .cache = DataType::kFloat8E4M3},
    {.name = "DecodeSeveral", .queries = 16},
    {.name = "DecodeEverything", .every_score_term = true, .size = 64},
    {.name = "PrefillPages", .queries = 4096},
    {.name = "PrefillRows", .queries = 4096, .page_size = 1, .size = 64},
    {.name = "PrefillFloat8", .queries = 4096, .cache = DataType::kFloat8E4M3},
    {.name = "PrefillRowsEverything",
     .queries = 4096,
     .page_size = 1,
     .every_score_term = true,
     .size = 0},
    {.name = "PrefillFloat8Everything",
     .queries = 4096,
     .cache = DataType::kFloat8E4M3,
     .every_score_term = true,
     .size = 0},
    {.name = "PrefillFloat8Float16",
     .queries = 4096,
     .cache = DataType::kFloat8E5M2,
     .size = 0,
     .float16_queries = true},
};

/// Holds only what the choice of kernels reads.
graph::AttentionProblem problem_of(const CacheVariant& variant, int size) {
  graph::AttentionProblem problem;
  problem.q.type = variant.cache == DataType::kFloat16 || variant.float16_queries
                       ? DataType::kFloat16
                       : DataType::kBFloat16;
  problem.q.dims = {variant.batch, 32, variant.queries, size};
  problem.k.type = variant.cache;
  problem.k.dims = {2, 8, variant.page_size > 0 ? variant.page_size : 4096, size};
  if (variant.page_size > 0) {
    problem.k.page_table.emplace();
    problem.paged_extent = 4096;
  }
  problem.v = problem.k;
  problem.kv_lengths.emplace();
  problem.window_right = 0;
  if (variant.every_score_term) {
    problem.bias.emplace().type = DataType::kFloat32;
    problem.softcap = 30;
    problem.alibi_slopes.emplace();
    problem.sinks.emplace();
  }
  return problem;
}

std::vector<int> sizes_of(const CacheVariant& variant) {
  if (!shipped::wants_more_kernels())
    return variant.size > 0 ? std::vector{variant.size} : std::vector<int>();
  if (!shipped::wants_all_kernels()) return {64, 128, 192, 256};
  std::vector<int> sizes;
  const int step = 16 / size_of(variant.cache);
  for (int size = step; size <= 256; size += step) sizes.push_back(size);
  return sizes;
}

class ShippedCacheKernels : public testing::TestWithParam<CacheVariant> {};

TEST_P(ShippedCacheKernels, CompileWithoutFaults) {
  for (const int size : sizes_of(GetParam())) {
    const graph::AttentionProblem problem = problem_of(GetParam(), size);
    const auto check = [&](const runtime::KernelRequest& request) {
      shipped::expect_no_faults(support::concat(request.source.entry, " D=", size), request.source);
    };
    Knobs none;
    if (problem.q_extent() > most_decode_tokens(problem)) {
      const attention::ForwardConfig config = choose_config(problem, none);
      check(forward_kernel(config));
      if (config.may_copy()) check(dense_copy_kernel(config));
      if (shipped::wants_more_kernels()) check(forward_kernel(that_cuts(config)));
    } else {
      for (const auto& request : decode_kernels(choose_decode_layout(problem, 132, none))) {
        check(request);
      }
    }
  }
}

TEST_P(ShippedCacheKernels, HaveALayoutAtEveryShape) {
  graph::AttentionProblem problem = problem_of(GetParam(), 0);
  for (problem.q.dims[3] = 16; problem.q.dims[3] <= 256; problem.q.dims[3] += 16) {
    for (problem.v.dims[3] = 16; problem.v.dims[3] <= 256; problem.v.dims[3] += 16) {
      for (const int batch : {1, 60, 1000}) {
        for (const int queries : {1, 4, 8, 16}) {
          problem.q.dims = {batch, 64, queries, problem.qk_size()};
          Knobs none;
          ASSERT_NO_THROW(choose_decode_layout(problem, 132, none))
              << "D" << problem.qk_size() << '/' << problem.v_size() << " B" << batch << " Q"
              << queries;
        }
      }
    }
  }
}

TEST(ShippedPageTableKernel, CompilesWithoutFaults) {
  shipped::expect_no_faults("ragged page table", unpack_source(90));
}

INSTANTIATE_TEST_SUITE_P(Sm90, ShippedCacheKernels, testing::ValuesIn(kVariants),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace treadle::engines::sm90
