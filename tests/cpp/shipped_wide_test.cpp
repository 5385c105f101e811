// The forward kernel for wide heads, through the real compiler. See shipped.h.
#include <gtest/gtest.h>

#include "engines/attention/sm90_common.h"
#include "engines/attention/sm90_wide_config.h"
#include "graph/sparse_attention_node.h"
#include "shipped.h"

namespace treadle::engines::sm90 {
namespace {

using attention::WideConfig;
using graph::AttentionProblem;

/// Holds only what the choice of kernels reads. A page size of 0 is a dense cache.
AttentionProblem problem_of(int qk_size, int v_size, int queries, int page_size = 0) {
  AttentionProblem problem;
  problem.q.type = problem.k.type = DataType::kBFloat16;
  problem.q.dims = {2, 16, queries, qk_size};
  problem.k.dims = {2, 1, page_size > 0 ? page_size : 4096, qk_size};
  if (page_size > 0) {
    problem.k.page_table.emplace();
    problem.kv_lengths.emplace();
    problem.paged_extent = 4096;
  }
  problem.v = problem.k;
  problem.v.dims[3] = v_size;
  return problem;
}

WideConfig completed(WideConfig config) {
  Knobs none;
  choose_wide_tiles(config, none);
  return config;
}

void check(const WideConfig& features) {
  const runtime::KernelSource source = wide_kernel(completed(features)).source;
  shipped::expect_no_faults(source.text, source);
}

void check_sparse(int size, int tokens, bool narrow, bool indexer) {
  AttentionProblem paged = problem_of(size, 512, 1, 1);
  paged.q.dims[0] = tokens;
  graph::SparseAttentionProblem problem;
  problem.kv.dims = {4096, narrow ? size - 64 : size};
  if (narrow) {
    paged.k.type = DataType::kFloat8E4M3;
    problem.kv_tail.emplace();
    problem.kv_scales.emplace().dims = {4096, size == 576 ? 4 : 7};
  }
  if (indexer) problem.indexer_lse.emplace();
  check(selecting_features(problem, paged, 132));
}

TEST(ShippedWide, CompilesWithoutFaults) {
  check(wide_features(problem_of(512, 512, 4096), false));
  check(wide_features(problem_of(576, 512, 1, 64), true));
  check_sparse(576, 4096, false, false);
  if (!shipped::wants_more_kernels()) return;
  for (const int size : {264, 320, 384, 448})
    check(wide_features(problem_of(size, size, 4096), false));
  for (const int queries : {1, 4096}) {
    for (const bool in_keys : {false, true}) {
      for (const int page_size : {0, 1, 64}) {
        check(wide_features(problem_of(576, 512, queries, page_size), in_keys));
      }
      AttentionProblem problem = problem_of(576, 512, queries, 64);
      problem.k.type = DataType::kFloat8E4M3;
      check(wide_features(problem, in_keys));
      problem = problem_of(576, 512, queries);
      problem.kv_lengths.emplace();
      check(wide_features(problem, in_keys));
      problem.softcap = 30;
      problem.bias.emplace().type = DataType::kFloat32;
      problem.alibi_slopes.emplace();
      check(wide_features(problem, in_keys));
    }
  }
  for (const int size : {512, 576}) {
    for (const bool narrow : {false, true}) {
      check_sparse(size, 2, narrow, false);
      check_sparse(size, 4096, narrow, true);
    }
  }
}

TEST(ShippedWide, HasALayoutAtEverySize) {
  for (int qk_size = 8; qk_size <= kWidestKeys; qk_size += 8) {
    for (int v_size = 8; v_size <= kWidestValues; v_size += 8) {
      AttentionProblem problem = problem_of(qk_size, v_size, 1, 1);
      // These take the most registers, and so leave the most of Q in shared memory.
      problem.alibi_slopes.emplace();
      const bool may_be_latent = qk_size >= v_size && qk_size <= v_size + tile::kPanelColumns;
      for (const bool in_keys : {false, may_be_latent}) {
        const WideConfig config = completed(wide_features(problem, in_keys));
        ASSERT_LE(attention::shared_layout(config).bytes, kSharedBytes) << qk_size << "/" << v_size;
        ASSERT_LE(config.delayed, config.value_chunks()) << qk_size << "/" << v_size;
      }
    }
  }
}

}  // namespace
}  // namespace treadle::engines::sm90
