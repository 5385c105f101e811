#include "engines/attention/sm90_short_config.h"

#include <algorithm>
#include <array>

#include "engines/attention/sm90_backward_config.h"
#include "engines/attention/sm90_backward_plan.h"
#include "engines/attention/sm90_common.h"
#include "engines/kernel_text.h"
#include "engines/knobs.h"

namespace treadle::engines::sm90 {
namespace {

using attention::kMostShortWarps;
using attention::kStripRows;
using attention::ShortConfig;
using graph::AttentionProblem;

bool has_short_features(const AttentionProblem& problem) {
  return std::max(problem.qk_size(), problem.v_size()) <= 128 && !has_cache_options(problem) &&
         !problem.mask && !problem.silu_divisor && !problem.score_function &&
         !problem.weight_rounding && !problem.batch_invariant && !problem.row_max &&
         !problem.row_sum;
}

// A block counts the rows of all its heads in 32 bits.
bool has_few_rows(const graph::SequenceOperand& result, std::int64_t group) {
  const std::int64_t total = result.ragged ? result.ragged->total_rows.value_or(0) : 0;
  return std::max(total, result.dims[2]) < (1 << 29) / group;
}

int strips_of(std::int64_t rows) {
  return static_cast<int>(tile::ceil_div<std::int64_t>(rows, kStripRows));
}

ShortConfig short_features(const AttentionProblem& problem) {
  return {.score = score_config(problem, {}),
          .qk_size = static_cast<int>(problem.qk_size()),
          .v_size = static_cast<int>(problem.v_size())};
}

int count_features(const ShortConfig& config) {
  const attention::ScoreConfig& score = config.score;
  return int{score.bias != attention::Scalar::kNone} + int{score.softcap} + int{score.alibi} +
         int{score.dropout};
}

// `widest` has the most columns of Q and V with which four, three and two blocks do not spill.
int blocks_for(int columns, const std::array<int, 3>& widest) {
  return 1 + static_cast<int>(
                 std::ranges::count_if(widest, [columns](int most) { return columns <= most; }));
}

void name_kernels(ShortPlan& plan, const std::string& pass, const std::string& parameter_type) {
  const ShortConfig& config = plan.config;
  FieldList fields;
  fields.add("score", text_of(config.score))
      .add("qk_size", config.qk_size)
      .add("v_size", config.v_size)
      .add("blocks_per_sm", config.blocks_per_sm)
      .add("bias_gradient", config.bias_gradient);
  plan.kernels.push_back(
      {sm90_source({.entry = "attention_short_" + pass,
                    .header = "attention_short/" + pass + ".cuh",
                    .name_space = "treadle::attention",
                    .parameter_type = parameter_type,
                    .declarations = "constexpr ShortConfig kConfig = " + fields.text() + ";",
                    .launch_bounds = "32 * kMostShortWarps, kConfig.blocks_per_sm",
                    .body = "short_" + pass + "<kConfig>(parameters);"}),
       kSharedBytes});
  if (plan.has_table) {
    plan.kernels.push_back({sm90_source({.entry = "attention_short_" + pass + "_table",
                                         .header = "attention_short/sequences.cuh",
                                         .name_space = "treadle::attention",
                                         .parameter_type = parameter_type,
                                         .launch_bounds = "kShortTableThreads",
                                         .body = "write_short_table(parameters);"})});
  }
  if (config.bias_gradient) plan.kernels.push_back(helper_kernel(BackwardHelper::kBias, {}));
}

// The limits below are from an H200, with heads of 32, 64 and 128 and 16 to 320 tokens. A packed
// buffer's unused rows rule the route out, since a single block would clear those of a head.

// Few heads are better spread over the GPU by the other route, unless they have few rows too.
bool fills_the_gpu(std::int64_t units, std::int64_t rows, const runtime::DeviceFacts& facts) {
  return units >= (rows <= kMostShortWarps * kStripRows ? 64 : 2 * facts.sm_count);
}

// Lengths on the device mostly fall short of their extent, which only this route gains from.
std::int64_t likely(const AttentionProblem& problem, std::int64_t extent) {
  return has_device_lengths(problem) ? extent * 3 / 4 : extent;
}

// Nanoseconds of an SM on either route, fitted on an H200 to heads of 32 to 128.
bool is_faster_forward(const AttentionProblem& problem, std::int64_t rows, int columns) {
  const std::int64_t keys = problem.kv_extent();
  const double strip =
      55 + 0.85 * columns + strips_of(likely(problem, keys)) * (4 + 0.21 * columns);
  const auto half_blocks = static_cast<double>(tile::ceil_div<std::int64_t>(keys, 64));
  const double tile = 1250 + columns + half_blocks * (330 + 1.9 * columns);
  const auto tiles =
      static_cast<double>(tile::ceil_div<std::int64_t>(rows, columns <= 128 ? 192 : 128));
  return keys <= 224 && strips_of(likely(problem, rows)) * strip < 0.9 * tiles * tile;
}

// The other route's time hardly depends on lengths within a tile, but features double in it.
int most_backward_keys(const ShortConfig& config, std::int64_t rows) {
  const int columns = config.qk_size + config.v_size;
  if (columns <= 64 || rows <= 64 || (columns <= 128 && !config.score.plain())) return 128;
  return columns <= 128 ? 96 : 64;
}

}  // namespace

std::optional<ShortPlan> plan_short(const AttentionProblem& problem,
                                    const runtime::DeviceFacts& facts, Knobs& knobs) {
  if (!has_short_features(problem)) return std::nullopt;
  ShortPlan plan = {.config = short_features(problem)};
  const int columns = plan.config.qk_size + plan.config.v_size;
  const int features = count_features(plan.config);
  plan.config.blocks_per_sm = blocks_for(
      columns, features > 1 ? std::array{0, 0, 192} : std::array{features == 0 ? 64 : 0, 128, 256});
  plan.has_table = is_ragged(problem);
  name_kernels(plan, "forward", "ShortForwardParameters");

  const std::int64_t group = problem.sharing_heads();
  const std::int64_t units = problem.batch() * problem.heads() / group;
  if (!has_few_rows(problem.output, group) || problem.kv_extent() > 1024) return plan;
  const std::int64_t rows = problem.q_extent() * group;
  const int strips = std::max(strips_of(rows), 1);
  plan.warps = tile::ceil_div(strips, tile::ceil_div(strips, kMostShortWarps));
  take_knob(knobs, "short_warps", plan.warps, 1, kMostShortWarps);
  const int bytes =
      attention::ShortForwardLayout::of(plan.config, strips_of(problem.kv_extent()), plan.warps)
          .bytes;
  plan.fits = bytes <= kSharedBytes && units + 2 * problem.heads() < INT32_MAX;
  plan.gains = !problem.fill_unused_rows && fills_the_gpu(units, rows, facts) &&
               is_faster_forward(problem, rows, columns);
  return plan;
}

std::optional<ShortPlan> plan_short(const graph::AttentionBackwardProblem& problem,
                                    const runtime::DeviceFacts& facts, Knobs& /*knobs*/) {
  const AttentionProblem& forward = problem.forward;
  const auto& bias = problem.bias_gradient;
  if (!has_short_features(forward) || forward.k.dims[1] != forward.v.dims[1] ||
      problem.sinks_gradient || problem.score_gradient_rounding || problem.score_gradient_amax ||
      (bias && problem.deterministic)) {
    return std::nullopt;
  }
  ShortPlan plan = {.config = short_features(forward)};
  plan.config.bias_gradient = bias.has_value();
  const int columns = plan.config.qk_size + plan.config.v_size;
  const int features = count_features(plan.config);
  plan.config.blocks_per_sm =
      blocks_for(columns, {0, features == 0 ? 64 : 0, features <= 2 ? 128 : 96});
  plan.has_table = is_ragged(forward) || has_ragged_gradient(problem);
  name_kernels(plan, "backward", "ShortBackwardParameters");

  const std::int64_t units = forward.batch() * forward.k.dims[1];
  plan.warps = std::max(strips_of(forward.kv_extent()), 1);
  plan.fits = plan.warps <= kMostShortWarps && units + 2 * forward.heads() < INT32_MAX;
  const std::int64_t rows = forward.q_extent() * forward.sharing_heads();
  plan.gains = !problem.fill_unused_rows && fills_the_gpu(units, rows, facts) &&
               likely(forward, forward.kv_extent()) <= most_backward_keys(plan.config, rows);
  return plan;
}

}  // namespace treadle::engines::sm90
