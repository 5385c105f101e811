// Sparse attention's forward pass on Hopper, by the kernel for wide heads.
#include <algorithm>

#include "engines/attention/sm90_decode.h"
#include "engines/attention/sm90_support.h"
#include "engines/attention/sm90_wide.h"
#include "engines/attention/sm90_wide_config.h"
#include "engines/hopper.h"
#include "engines/sparse_attention/engines.h"
#include "engines/sparse_attention/launch.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using graph::Operand;
using graph::SparseAttentionProblem;
using support::concat;

// Adds a dim of 1 at `dim`.
Operand widened(Operand operand, int dim) {
  operand.dims.insert(operand.dims.begin() + dim, 1);
  operand.strides.insert(operand.strides.begin() + dim, 0);
  return operand;
}

std::vector<Operand> statistics_of(const SparseAttentionProblem& problem) {
  std::vector<Operand> statistics;
  for (const auto& statistic : {problem.lse, problem.row_max, problem.indexer_lse}) {
    if (statistic) statistics.push_back(*statistic);
  }
  return statistics;
}

// See `sm90::build_selecting`.
graph::AttentionProblem as_paged(const SparseAttentionProblem& problem) {
  graph::AttentionProblem paged;
  paged.q = {widened(problem.q, 2), {}};
  paged.output = {widened(problem.output, 2), {}};
  paged.k = paged.v = {widened(widened(problem.kv, 1), 1), {}, problem.indices};
  paged.k.dims[3] = problem.qk_size();
  paged.v.dims[3] = problem.v_size();
  paged.paged_extent = problem.keys() > 0 ? problem.slots() : 0;
  if (const auto statistics = statistics_of(problem); !statistics.empty()) {
    paged.lse = {widened(statistics.front(), 2), {}};
  }
  paged.kv_lengths = problem.lengths;
  paged.sinks = problem.sinks;
  paged.scale = problem.scale;
  return paged;
}

std::optional<std::string> decline_float8(const SparseAttentionProblem& problem) {
  const std::int64_t stored = problem.kv.dims[1];
  if (const auto& tail = problem.kv_tail) {
    if (stored % tile::kPanelColumns != 0 || problem.v_size() % tile::kPanelColumns != 0) {
      return concat("kv has ", stored, " columns and v_size is ", problem.v_size(),
                    "; with kv_tail both must be multiples of ", tile::kPanelColumns);
    }
    if (problem.keys() > 0 && (tail->strides[1] != 1 || tail->strides[0] % 8 != 0)) {
      return concat("kv_tail has strides ", tail->strides, "; they must be a multiple of 8, and 1");
    }
  }
  if (const auto& scales = problem.kv_scales;
      scales && stored / scales->dims[1] % tile::kPanelColumns != 0) {
    return concat("each of kv_scales covers ", stored / scales->dims[1],
                  " columns; that must be a multiple of ", tile::kPanelColumns);
  }
  return std::nullopt;
}

std::optional<std::string> decline(const SparseAttentionProblem& problem, Device device) {
  if (auto reason = sm90::decline_device(device)) return reason;
  return decline_sparse_forward(problem);
}

std::unique_ptr<Executable> build(const SparseAttentionProblem& problem, Device device,
                                  const Knobs& knobs) {
  return sm90::build_selecting(problem, as_paged(problem), device.index, knobs);
}

}  // namespace

std::optional<std::string> decline_sparse_forward(const SparseAttentionProblem& problem) {
  if (size_of(problem.q.type) != 2) {
    return concat("q has type ", name_of(problem.q.type), "; it must be float16 or bfloat16");
  }
  const graph::AttentionProblem paged = as_paged(problem);
  if (auto reason = sm90::decline_but_for_type(paged, sm90::kWidestKeys)) return reason;
  if (problem.v_size() > sm90::kWidestValues ||
      problem.qk_size() - problem.v_size() > tile::kPanelColumns) {
    return concat("v_size is ", problem.v_size(), "; it must be at most ", sm90::kWidestValues,
                  ", and within ", tile::kPanelColumns, " of the head size, ", problem.qk_size());
  }
  for (const auto& rows : {std::optional(problem.kv), problem.kv_scales, problem.kv_tail}) {
    if (rows && std::ranges::max(rows->strides) > UINT32_MAX) {
      return concat("kv or a part of it has strides ", rows->strides, "; they must be below 2^32");
    }
  }
  const std::vector<Operand> statistics = statistics_of(problem);
  for (const Operand& statistic : statistics) {
    if (statistic.strides != statistics.front().strides) {
      return "the statistics have different strides; give them one layout";
    }
  }
  if (auto reason = decline_float8(problem)) return reason;
  return sm90::decline_decode_count(paged);
}

const SparseAttentionEngine kSm90SparseForward = {"sm90", decline, build};

}  // namespace treadle::engines
