#include "engines/attention/sm90_gather.h"

#include <algorithm>
#include <bit>

#include "engines/attention/sm90_common.h"
#include "engines/kernel_text.h"
#include "engines/knobs.h"
#include "support/text.h"

namespace treadle::engines::sm90 {
namespace {

using attention::kCopyRun;
using graph::AttentionProblem;
using graph::SequenceOperand;
using std::int64_t;

// The copy may always take this much, and more if Q and O together do.
constexpr int64_t kCopyBytes = 256 << 20;
// The kernel counts a head's runs in 32 bits.
constexpr int64_t kMostCopiedRows = 1 << 28;

// The stride of a dim of one element may be anything.
int64_t stride_of(const SequenceOperand& cache, int dim) {
  return cache.dims[dim] > 1 && (dim > 0 || cache.page_table) ? cache.strides[dim] : 0;
}

// In elements: the greatest power of two that divides the strides.
int64_t step_of(const SequenceOperand& cache) {
  const auto strides = static_cast<std::uint64_t>(stride_of(cache, 0) | stride_of(cache, 2));
  return int64_t{1} << std::countr_zero(strides | 1 << 30);
}

// Rows of queries that must read a key before one copy costs less than a gather for each tile. From
// an H200, on 4 x 8192 keys with heads of 64, 128 and 256.
int64_t break_even_rows(const attention::ForwardConfig& config) {
  if (config.widens()) return 256;
  return config.qk_size <= 128 ? 1024 : 2048;
}

// As many as the sequences that gain could have, within the limit on bytes.
int64_t rows_to_copy(const AttentionProblem& problem, int64_t least_readers) {
  int64_t queries = problem.batch() * problem.q_extent();
  if (problem.q.ragged) queries = std::min(queries, problem.q.ragged->total_rows.value_or(queries));
  int64_t keys = problem.kv_extent();
  if (problem.window_left && problem.window_right) {
    const attention::Band band = band_of(problem);
    const int64_t window = int64_t{band.left} + band.right + 1;
    if (window < least_readers) return 0;
    keys = std::min(keys, window + problem.q_extent() + kCopyRun);
  }
  if (problem.q_extent() < least_readers) return 0;
  const int64_t sequences = std::min(problem.batch(), queries / least_readers);
  int64_t rows = sequences * tile::round_up<int64_t>(keys, kCopyRun);
  // Shared pages could make it more, but the copy should not outgrow the cache.
  const SequenceOperand& k = problem.k;
  const int64_t held = k.ragged ? k.ragged->total_rows.value_or(rows) : k.dims[0] * k.dims[2];
  rows = std::min(rows, held + sequences * kCopyRun);

  const double of_queries =
      2.0 * static_cast<double>(queries) *
      static_cast<double>(problem.heads() * (problem.qk_size() + problem.v_size()));
  const int64_t row_bytes =
      2 * (k.dims[1] * problem.qk_size() + problem.v.dims[1] * problem.v_size());
  const double most = std::max<double>(kCopyBytes, of_queries) / static_cast<double>(row_bytes);
  return static_cast<int64_t>(std::min(static_cast<double>(rows), most));
}

RowWindowMap map_of_copy(const SequenceOperand& cache, int rows, int key_block) {
  SequenceOperand copy;
  copy.type = DataType::kFloat16;
  copy.dims = {1, cache.dims[1], rows, cache.dims[3]};
  copy.strides = {0, rows * cache.dims[3], cache.dims[3], 1};
  return {copy, {cache.dims[3], key_block}, 1};
}

}  // namespace

std::optional<std::string> decline_gather(const AttentionProblem& problem) {
  for (const SequenceOperand* cache : {&problem.k, &problem.v}) {
    const double span =
        static_cast<double>(cache->dims[0] - 1) * static_cast<double>(stride_of(*cache, 0)) +
        static_cast<double>((cache->dims[2] - 1) * stride_of(*cache, 2));
    if (const int64_t step = step_of(*cache); span >= 0x1p32 * static_cast<double>(step)) {
      return support::concat("the cache's rows are gathered, and span 2^32 steps of ", step,
                             " elements; give its strides a greater power of two as a factor");
    }
  }
  return std::nullopt;
}

attention::RowSteps row_steps(const SequenceOperand& cache) {
  const int64_t step = step_of(cache);
  return {.page = static_cast<unsigned>(stride_of(cache, 0) / step),
          .row = static_cast<unsigned>(stride_of(cache, 2) / step),
          .bytes = static_cast<unsigned>(step * size_of(cache.type))};
}

runtime::KernelRequest dense_copy_kernel(const attention::ForwardConfig& config) {
  std::string types;
  for (const auto type : {config.score.cache, config.score.element, config.weight()})
    types += "ScalarType<" + text_of(type) + ">::Type, ";
  const std::string body = support::concat("write_dense_copy<", types, config.qk_size, ", ",
                                           config.v_size, ">(parameters);");
  return {sm90_source({.entry = "attention_copy_cache",
                       .header = "attention/dense_copy.cuh",
                       .name_space = "treadle::attention",
                       .parameter_type = "DenseCopyParameters",
                       .launch_bounds = "kCopyThreads, kCopyBlocksPerSm",
                       .body = body}),
          attention::kCopySharedBytes};
}

std::optional<DenseCopier> DenseCopier::plan(const AttentionProblem& problem,
                                             const attention::ForwardConfig& config, int sm_count,
                                             Knobs& knobs) {
  // Sequences with fewer queries may go to the decode kernel, which reads no copy.
  int64_t readers =
      std::max<int64_t>(break_even_rows(config) / std::max(sharing_heads(problem), 1), 32);
  take_knob(knobs, "copy_readers", readers, 1, 1 << 30);
  int64_t rows = rows_to_copy(problem, readers);
  take_knob(knobs, "copy_rows", rows, 0, kMostCopiedRows, kCopyRun);
  rows = std::min(rows, kMostCopiedRows / std::max<int64_t>(problem.heads(), 1));
  rows -= rows % kCopyRun;
  if (rows == 0 || problem.batch() * problem.kv_extent() == 0) return std::nullopt;
  return DenseCopier(problem, config.key_block, static_cast<int>(rows), static_cast<int>(readers),
                     sm_count);
}

DenseCopier::DenseCopier(const AttentionProblem& problem, int key_block, int rows,
                         int least_readers, int sm_count)
    : table_bytes_(
          tile::round_up<std::size_t>(problem.batch() * sizeof(attention::CopiedKeys), 256)),
      k_bytes_(2 * problem.k.dims[1] * rows * problem.qk_size()),
      v_bytes_(2 * problem.v.dims[1] * rows * problem.v_size()),
      k_map_(map_of_copy(problem.k, rows, key_block)),
      v_map_(map_of_copy(problem.v, rows, key_block)) {
  parameters_.band = band_of(problem);
  parameters_.k.heads = static_cast<int>(problem.k.dims[1]);
  parameters_.v.heads = static_cast<int>(problem.v.dims[1]);
  parameters_.copy.rows = rows;
  parameters_.least_readers = least_readers;
  const int threads = rows * (parameters_.k.heads + parameters_.v.heads);
  blocks_ = std::min(tile::ceil_div(threads, attention::kCopyThreads),
                     attention::kCopyBlocksPerSm * sm_count);
}

std::string DenseCopier::details() const {
  return support::concat("  first copies up to ", parameters_.copy.rows, " keys that ",
                         parameters_.least_readers,
                         " queries or more read, given a spare workspace\n");
}

void DenseCopier::run(const runtime::Kernel& kernel, const attention::BatchLayout& layout,
                      char* space, attention::ForwardParameters& forward, void* stream) const {
  attention::DenseCopyParameters p = parameters_;
  p.layout = layout;
  p.copy.sequences = reinterpret_cast<attention::CopiedKeys*>(space);
  p.k = {forward.k_cache, forward.k_data, space + table_bytes_, p.k.heads};
  p.v = {forward.v_cache, forward.v_data, space + table_bytes_ + k_bytes_, p.v.heads};
  k_map_.encode(p.k.to, forward.k_map);
  v_map_.encode(p.v.to, forward.v_map);
  forward.copy = p.copy;
  kernel.launch({.blocks = blocks_, .threads = attention::kCopyThreads, .overlaps_previous = true},
                &p, stream);
}

}  // namespace treadle::engines::sm90
