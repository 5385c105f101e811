#include "engines/attention/sm90_backward_config.h"

#include "attention/backward_parameters.h"
#include "engines/attention/sm90_backward_plan.h"
#include "engines/attention/sm90_common.h"
#include "engines/kernel_text.h"
#include "engines/knobs.h"
#include "engines/mask_plan/engines.h"

namespace treadle::engines::sm90 {
namespace {

using attention::BackwardConfig;

bool fits(const BackwardConfig& config) {
  const int spare = (config.score.plain() ? 0 : 16) + (config.bias_gradient ? 32 : 0) +
                    (config.score.function.reads_matrix ? 16 : 0);
  if (config.planned() && 2 * attention::kCell % config.block != 0) return false;
  return attention::shared_layout(config).bytes <= shared_bytes_for(config.blocks_per_sm()) &&
         config.tile_registers() + spare <= (config.consumers < 3 ? 200 : 128);
}

// The choices are from sweeps on an H200; docs/kernels.md has the reasons.
void choose_tiles(BackwardConfig& config, const graph::AttentionProblem& problem) {
  const bool banded = problem.window_left.has_value();
  const int widest = has_narrow_blocks(problem) ? attention::kCell : 128;
  const auto try_to = changer_of(
      config, [widest](const BackwardConfig& c) { return c.block <= widest && fits(c); });
  config.consumers = 2;
  config.stages = 2;
  config.held_stages = 1;
  config.block = widest;
  while (config.block > 16 && !fits(config)) config.block -= 16;
  // Two consumers with different lists would each wait out the other's blocks.
  if (has_narrow_blocks(problem) && !config.split_roles &&
      (config.by_keys || pack_shift(problem) == 0)) {
    try_to([](BackwardConfig& c) { c.consumers = 1; });
  }

  if (!config.by_keys) {
    const auto third_consumer = [](BackwardConfig& c) {
      c.consumers = 3;
      c.block = 96;
    };
    const auto in_registers = [](int block) {
      return [block](BackwardConfig& c) {
        c.held_in_registers = true;
        c.block = block;
      };
    };
    if (!(banded && try_to(third_consumer)) && !try_to(in_registers(128))) try_to(in_registers(64));
  }
  // A stage is in use for two steps, so a third is worth a narrower block.
  const auto third_stage = [](int block) {
    return [block](BackwardConfig& c) {
      c.stages = 3;
      c.block = tile::lesser(c.block, block);
    };
  };
  // Rows that straddle lines of L2 arrive later still.
  const bool straddles = config.qk_size % 64 != 0 || config.v_size % 64 != 0;
  if (!try_to(third_stage(128)) && !try_to(third_stage(64)) && straddles) try_to(third_stage(48));
  if (!config.held_in_registers) try_to([](BackwardConfig& c) { c.held_stages = 2; });
  try_to([](BackwardConfig& c) { c.stages = 4; });
}

// The pass by keys that also sums dQ, where its fixed tiles fit and waste little.
std::optional<BackwardConfig> single_pass(BackwardConfig config) {
  config.sums_queries = true;
  config.consumers = 2;
  config.block = config.splits_by_queries() ? 128 : 64;
  config.stages = 3;
  config.held_stages = 1;
  const attention::ScoreConfig& score = config.score;
  if (config.qk_size > 128 || score.softcap) return std::nullopt;
  // A function fits as a feature if it keeps no slope, and no tensor varies within a head.
  constexpr int kBatchAndHead = 3;
  if (const auto& function = score.function;
      function.present &&
      (function.kept != attention::Kept::kNothing || function.tensor_axes > kBatchAndHead ||
       score.dropout || score.bias != attention::Scalar::kNone)) {
    return std::nullopt;
  }
  if (score.plain()) return fits(config) ? std::optional(config) : std::nullopt;
  // The registers just suffice for one more feature. Two spill a few words, which costs less than a
  // second pass. dBias and a wide bias spill more.
  const bool has_wide_bias =
      score.bias == attention::Scalar::kFloat32 || score.bias == attention::Scalar::kFloat64;
  const bool is_tight = config.splits_by_queries() || score.dropout;
  const bool suits = !(is_tight && (config.bias_gradient || has_wide_bias)) &&
                     !score.rounding.any() && !config.planned() && config.tile_registers() <= 192 &&
                     attention::shared_layout(config).bytes <= kSharedBytes;
  return suits ? std::optional(config) : std::nullopt;
}

void apply_knobs(BackwardConfig& config, Knobs& knobs) {
  const std::string pass = config.by_keys ? "dk_" : "dq_";
  take_knob(knobs, (pass + "block").c_str(), config.block, 16, 256, 16);
  take_knob(knobs, (pass + "stages").c_str(), config.stages, 2, 8);
  take_knob(knobs, (pass + "held_stages").c_str(), config.held_stages, 1, 2);
  take_knob(knobs, (pass + "held_in_registers").c_str(), config.held_in_registers, 0, 1);
  take_knob(knobs, (pass + "consumers").c_str(), config.consumers,
            config.planned() && !config.split_roles ? 1 : 2, config.split_roles ? 2 : 3);
  require_cell_blocks(config.mask, config.block);
}

KernelText row_kernel(const std::string& function, const std::string& parameter_type,
                      const std::string& arguments = "",
                      int blocks_per_sm = attention::kRowBlocksPerSm) {
  return {.entry = "attention_" + function,
          .header = "attention/backward_rows.cuh",
          .name_space = "treadle::attention",
          .parameter_type = parameter_type,
          .launch_bounds = "kRowThreads, " + std::to_string(blocks_per_sm),
          .body = function + arguments + "(parameters);"};
}

KernelText helper_text(BackwardHelper helper, const HelperTarget& target) {
  const std::string stored = target.float32 ? "<float>" : "";
  switch (helper) {
    case BackwardHelper::kStatistics:
      return row_kernel("write_statistics", "StatisticsParameters", stored, 3);
    case BackwardHelper::kClearing:
      return row_kernel("clear_query_sums", "ClearingParameters");
    case BackwardHelper::kParts:
      return row_kernel("sum_parts", "PartsParameters", stored);
    case BackwardHelper::kCutSums:
      return row_kernel("sum_cut_tiles", "CutSumsParameters");
    case BackwardHelper::kQuerySums: {
      if (target.sums == QuerySumsOrder::kSm90) {
        return row_kernel("round_query_sums", "QuerySumsParameters");
      }
      KernelText text =
          row_kernel("round_transposed_sums", "QuerySumsParameters",
                     std::string(target.float32 ? "<float, " : "<unsigned short, ") +
                         (target.sums == QuerySumsOrder::kSm80Fours ? "true>" : "false>"));
      text.header = "attention_sm80/backward_query_sums.cuh";
      return text;
    }
    case BackwardHelper::kSinks:
      return row_kernel("write_sink_gradient", "SinkParameters", "", 1);
    case BackwardHelper::kBias: {
      KernelText text = row_kernel("clear_or_round_bias_sums", "BiasParameters");
      text.header = "attention/bias_rows.cuh";
      return text;
    }
    case BackwardHelper::kTables:
      break;
  }
  return {.entry = "attention_backward_tables",
          .header = "attention/sequence_table.cuh",
          .name_space = "treadle::attention",
          .parameter_type = "BackwardTableParameters",
          .launch_bounds = "kTableThreads, 1",
          .body = "write_backward_tables(parameters);"};
}

}  // namespace

attention::ScoreConfig backward_score_config(const graph::AttentionBackwardProblem& problem) {
  const ScoreFunction function(problem.forward, ScoreFunction::Pass::kBackward);
  attention::ScoreConfig score = score_config(problem.forward, function.config());
  score.rounding.score_gradients = rounding_of(problem.score_gradient_rounding);
  score.rounding.measures = problem.score_gradient_amax.has_value();
  return score;
}

std::vector<BackwardConfig> choose_passes(const graph::AttentionBackwardProblem& problem,
                                          Knobs& knobs) {
  BackwardConfig by_queries = {};
  by_queries.score = backward_score_config(problem);
  by_queries.qk_size = static_cast<int>(problem.forward.qk_size());
  by_queries.v_size = static_cast<int>(problem.forward.v_size());
  if (const auto& plan = problem.forward.mask) by_queries.mask = mask_form(*plan);
  by_queries.device_lengths = has_device_lengths(problem);
  BackwardConfig by_keys = by_queries;
  by_queries.bias_gradient = problem.bias_gradient.has_value();
  by_keys.by_keys = true;

  std::vector<BackwardConfig> passes = {by_queries, by_keys};
  for (BackwardConfig& pass : passes) choose_tiles(pass, problem.forward);
  // Products on a narrower block are bound by their reads of shared memory.
  bool split_roles =
      passes[1].block < 32 || (has_narrow_blocks(problem.forward) && passes[1].consumers > 1);
  take_knob(knobs, "split_roles", split_roles, 0, 1);
  if (split_roles) {
    passes[1].split_roles = true;
    choose_tiles(passes[1], problem.forward);
  }
  for (BackwardConfig& pass : passes) {
    apply_knobs(pass, knobs);
    require_resources(attention::shared_layout(pass).bytes, pass.tile_registers(), pass.consumers);
  }
  by_keys.bias_gradient = by_queries.bias_gradient;
  if (auto single = single_pass(by_keys);
      single && !problem.deterministic && !has_narrow_blocks(problem.forward)) {
    passes.push_back(*single);
  }
  return passes;
}

runtime::KernelRequest pass_kernel(const BackwardConfig& config, const ScoreFunction& function) {
  FieldList fields;
  fields.add("score", text_of(config.score))
      .add("qk_size", config.qk_size)
      .add("v_size", config.v_size)
      .add("device_lengths", config.device_lengths)
      .add("by_keys", config.by_keys)
      .add("split_roles", config.split_roles)
      .add("bias_gradient", config.bias_gradient)
      .add("sums_queries", config.sums_queries)
      .add("consumers", config.consumers)
      .add("block", config.block)
      .add("stages", config.stages)
      .add("held_stages", config.held_stages)
      .add("held_in_registers", config.held_in_registers);
  if (config.planned()) fields.add("mask", text_of(config.mask));
  if (config.cuts) fields.add("cuts", true);
  return {sm90_source(function.added_to(
              {.entry = config.by_keys ? "attention_backward_by_keys_sm90"
                                       : "attention_backward_by_queries_sm90",
               .header = "attention/backward_sm90.cuh",
               .name_space = "treadle::attention",
               .parameter_type = "BackwardParameters",
               .declarations = "constexpr BackwardConfig kConfig = " + fields.text() + ";",
               .launch_bounds = "kConfig.threads(), kConfig.blocks_per_sm()",
               .body = "backward_sm90<kConfig>(parameters);"})),
          attention::shared_layout(config).bytes};
}

runtime::KernelRequest helper_kernel(BackwardHelper helper, const HelperTarget& target) {
  const KernelText text = helper_text(helper, target);
  const int sink_bytes = helper == BackwardHelper::kSinks ? attention::kRowThreads / 32 * 4 : 0;
  return {target.capability == 90 ? sm90_source(text) : portable_source(text, target.capability),
          helper == BackwardHelper::kTables ? attention::kTableSharedBytes : sink_bytes};
}

}  // namespace treadle::engines::sm90
