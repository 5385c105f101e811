#include "engines/attention/sm90_config.h"

#include "attention/tile_order.h"
#include "engines/attention/sm90_common.h"
#include "engines/attention/sm90_fp8.h"
#include "engines/kernel_text.h"
#include "engines/knobs.h"
#include "engines/mask_plan/engines.h"

namespace treadle::engines::sm90 {
namespace {

using attention::ForwardConfig;
using attention::Loader;
using attention::Scalar;

// Pages under a window come in boxes of at most this many rows, since a tile starts with a box.
constexpr int kWindowBoxRows = 16;

// Scores, weights, O and perhaps Q.
int tile_registers(const ForwardConfig& config) {
  return config.key_block * 3 / 4 + config.v_size / 2 +
         (config.q_in_registers ? config.qk_depth() / 4 : 0);
}

// Found by trial: what keeps these kernels from spilling.
int feature_registers(const attention::ScoreConfig& score) {
  int registers = score.plain() ? 0 : 16;
  for (const bool used : {score.bias != Scalar::kNone, score.alibi, score.dropout, score.softcap,
                          score.function.present, score.function.tensor_axes != 0}) {
    if (used) registers += 8;
  }
  return registers + (score.function.reads_matrix ? 24 : 0);
}

// Keys that a tile sees through a narrow window; 0 if it is not narrow.
int window_span(const graph::AttentionProblem& problem, const ForwardConfig& config) {
  constexpr std::int64_t kNarrow = 1024;
  const std::int64_t keys =
      problem.window_left.value_or(kNarrow) + problem.window_right.value_or(kNarrow);
  if (keys >= kNarrow || config.planned()) return 0;
  const int rounding = config.loader == Loader::kPages ? kWindowBoxRows - 1 : 0;
  return static_cast<int>(keys) + rounding + (64 * config.consumers >> pack_shift(problem));
}

// The choices are from sweeps on an H200; docs/kernels.md has the reasons.
void choose_tiles(ForwardConfig& config, const graph::AttentionProblem& problem) {
  // Gathering under a plan takes registers from the consumers, and invariance must allow for it.
  const bool may_copy_rows =
      (config.loader == Loader::kRows && config.planned()) || problem.batch_invariant;
  const int spare = feature_registers(config.score) + (may_copy_rows ? 8 : 0);
  const auto fits = [spare](const ForwardConfig& candidate) {
    const int registers = (candidate.consumers < 3 ? 192 : 128) - spare;
    return attention::shared_layout(candidate).bytes <=
               shared_bytes_for(candidate.blocks_per_sm()) &&
           tile_registers(candidate) <= registers;
  };
  const auto try_to = changer_of(config, fits);

  config.consumers = 2;
  config.kv_stages = 2;
  config.q_stages = 1;
  config.key_block = 128;
  while (config.key_block > 16 && !fits(config)) {
    config.key_block -= config.planned() ? config.key_block / 2 : 16;
  }
  const bool has_blocks = problem.mask && problem.mask->block_size > 0;
  if (has_narrow_blocks(problem)) {
    config.key_block = tile::lesser(config.key_block, attention::kCell);
    // Two consumers with different lists would each wait out the other's blocks.
    if (pack_shift(problem) == 0 && !may_copy_rows)
      try_to([](ForwardConfig& c) { c.consumers = 1; });
  }

  const int span = window_span(problem, config);
  const bool one_block =
      span > 0 && try_to([span](ForwardConfig& c) { c.key_block = tile::round_up(span, 16); });
  // Three leave the producers too few registers to widen FP8.
  if (!one_block && config.qk_size <= 128 && !may_copy_rows && !has_blocks && !config.widens())
    try_to([](ForwardConfig& c) { c.consumers = 3; });
  if (const int keys = window_span(problem, config); keys > 0 && !one_block) {
    config.key_block =
        tile::round_up(tile::ceil_div(keys, tile::ceil_div(keys, config.key_block)), 16);
  }
  config.overlap = config.consumers == 3 ? 32 : 16;
  const bool narrows = !one_block && config.score.bias == Scalar::kNone &&
                       (config.score.function.tensor_axes & 8) == 0 &&
                       (!config.planned() || config.key_block > attention::kCell);
  config.width_step = tile::round_up(config.key_block / (narrows ? 2 : 1), 16);

  // Both save power, which is what bounds long sequences.
  const bool long_rows = span == 0 && !config.device_lengths && config.consumers == 2;
  config.multicast = long_rows;
  if (long_rows || config.planned()) try_to([](ForwardConfig& c) { c.q_in_registers = true; });

  // What is left of shared memory, in order of use.
  if (has_blocks) try_to([](ForwardConfig& c) { c.kv_stages = 3; });
  try_to([](ForwardConfig& c) { c.staged_output = true; });
  if (!config.q_in_registers) try_to([](ForwardConfig& c) { c.q_stages = 2; });
  try_to([](ForwardConfig& c) { c.kv_stages = 3; });
  try_to([](ForwardConfig& c) { c.kv_stages = 4; });
}

void apply_knobs(ForwardConfig& config, Knobs& knobs) {
  take_knob(knobs, "consumers", config.consumers,
            config.planned() && config.loader != Loader::kRows ? 1 : 2, 3);
  take_knob(knobs, "key_block", config.key_block, 16, 256, 16);
  take_knob(knobs, "width_step", config.width_step, 16, 256, 16);
  take_knob(knobs, "kv_stages", config.kv_stages, 2, 8);
  take_knob(knobs, "q_stages", config.q_stages, 1, 3);
  take_knob(knobs, "q_in_registers", config.q_in_registers, 0, 1);
  take_knob(knobs, "staged_output", config.staged_output, 0, 1);
  take_knob(knobs, "overlap", config.overlap, 0, 256, 8);
  take_knob(knobs, "multicast", config.multicast, 0, config.device_lengths ? 0 : 1);
  config.width_step = tile::lesser(config.width_step, config.key_block);
  require_cell_blocks(config.mask, config.key_block);
  require_resources(attention::shared_layout(config).bytes, tile_registers(config),
                    config.consumers);
}

}  // namespace

bool needs_table(const graph::AttentionProblem& problem) {
  return has_device_lengths(problem) || has_cache_options(problem) || problem.batch_invariant;
}

Loader forward_loader(const graph::AttentionProblem& problem) {
  return is_float8(scalar_of(problem.k.type)) ? Loader::kRows : choose_loader(problem);
}

ForwardConfig choose_config(const graph::AttentionProblem& problem, Knobs& knobs) {
  ForwardConfig config = {};
  config.score =
      score_config(problem, ScoreFunction(problem, ScoreFunction::Pass::kForward).config());
  config.qk_size = static_cast<int>(problem.qk_size());
  config.v_size = static_cast<int>(problem.v_size());
  config.sinks = problem.sinks.has_value();
  config.softmax_terms = problem.row_max || problem.row_sum;
  if (problem.mask) config.mask = mask_form(*problem.mask);
  config.more_intervals =
      config.mask == attention::MaskForm::kIntervals && problem.mask->detail->dims[3] > 2;
  config.device_lengths = config.planned() || needs_table(problem);
  config.loader = forward_loader(problem);
  choose_tiles(config, problem);
  apply_knobs(config, knobs);
  return config;
}

std::optional<ForwardConfig> with_small_tiles(const graph::AttentionProblem& problem,
                                              ForwardConfig config) {
  if (config.consumers != 3 || config.planned() || config.all_float8() ||
      window_span(problem, config) > 0)
    return std::nullopt;
  config.consumers = 2;
  return config;
}

int page_box_rows(const graph::AttentionProblem& problem, const ForwardConfig& config) {
  return rows_within_pages(problem, problem.window_left ? kWindowBoxRows : config.key_block);
}

runtime::KernelRequest forward_kernel(const ForwardConfig& config, const ScoreFunction& function) {
  FieldList fields;
  fields.add("score", text_of(config.score))
      .add("qk_size", config.qk_size)
      .add("v_size", config.v_size)
      .add("sinks", config.sinks)
      .add("softmax_terms", config.softmax_terms)
      .add("device_lengths", config.device_lengths)
      .add("loader", text_of(config.loader))
      .add("consumers", config.consumers)
      .add("key_block", config.key_block)
      .add("width_step", config.width_step)
      .add("kv_stages", config.kv_stages)
      .add("q_stages", config.q_stages)
      .add("q_in_registers", config.q_in_registers)
      .add("staged_output", config.staged_output)
      .add("overlap", config.overlap)
      .add("multicast", config.multicast);
  if (config.all_float8()) return float8_kernel(config, fields);
  if (config.planned())
    fields.add("mask", text_of(config.mask)).add("more_intervals", config.more_intervals);
  if (config.cuts) fields.add("cuts", true);
  return {sm90_source(function.added_to(
              {.entry = "attention_forward_sm90",
               .header = "attention/forward_sm90.cuh",
               .name_space = "treadle::attention",
               .parameter_type = "ForwardParameters",
               .declarations = "constexpr ForwardConfig kConfig = " + fields.text() + ";",
               .launch_bounds = "kConfig.threads(), kConfig.blocks_per_sm()",
               .body = "forward_sm90<kConfig>(parameters);"})),
          attention::shared_layout(config).bytes};
}

runtime::KernelRequest forward_table_kernel() {
  return {sm90_source({.entry = "attention_forward_table",
                       .header = "attention/sequence_table.cuh",
                       .name_space = "treadle::attention",
                       .parameter_type = "ForwardTableParameters",
                       .launch_bounds = "kTableThreads, 1",
                       .body = "write_forward_table(parameters);"}),
          attention::kTableSharedBytes};
}

runtime::KernelRequest forward_merge_kernel() {
  return {sm90_source({.entry = "attention_merge_forward",
                       .header = "attention/forward_merge.cuh",
                       .name_space = "treadle::attention",
                       .parameter_type = "ForwardMergeParameters",
                       .launch_bounds = "kCutThreads, kCutBlocksPerSm",
                       .body = "merge_forward(parameters);"}),
          0};
}

}  // namespace treadle::engines::sm90
