#include "engines/attention/sm80_backward_config.h"

#include <algorithm>
#include <array>
#include <bit>

#include "engines/attention/sm90_backward_plan.h"
#include "engines/attention/sm90_common.h"
#include "engines/knobs.h"
#include "engines/mask_plan/engines.h"
#include "support/text.h"

namespace treadle::engines::sm80 {
namespace {

/// Of a thread's 255. The rest hold a piece of the scores and of dP, operands and addresses.
constexpr int kMostGradientRegisters = 128;

int backward_bytes(const BackwardConfig& config) { return shared_layout(config).bytes; }

/// The most scores in a piece that leave the features room, going by what ptxas spills.
int most_piece_scores(const BackwardConfig& config) {
  if (config.gradient_registers() <= 64) return config.element_bytes() == 4 ? 512 : 1024;
  const attention::ScoreConfig& score = config.score;
  const std::array features = {score.bias != attention::Scalar::kNone,
                               score.alibi,
                               score.softcap,
                               score.function.present,
                               score.function.is_placed,
                               score.rounding.any(),
                               config.planned(),
                               config.element_bytes() == 4};
  const auto count = std::ranges::count(features, true);
  if (count == 0) return 1024;
  return count > 1 || score.dropout ? 256 : 512;
}

/// The largest pieces that give each warp one.
void choose_pieces(BackwardConfig& config) {
  const int most = most_piece_scores(config);
  const int area = std::clamp(config.rows * config.block / config.warps, 256, most);
  config.piece_rows =
      std::max(std::min(area == 1024 ? 32 : 16, config.rows), config.rows / config.warps);
  config.piece_columns = std::clamp(area / config.piece_rows, 16, config.block);
}

/// On an H200 the time follows the traffic to shared memory and L2. More held rows mean fewer loads
/// and fewer additions to dQ; a wider block means squarer pieces and fewer barriers.
void choose_backward_tiles(BackwardConfig& config, int most_rows,
                           const runtime::DeviceFacts& facts) {
  const auto fits = [&](const BackwardConfig& c, int blocks) {
    return c.gradient_registers() <= kMostGradientRegisters &&
           backward_bytes(c) <= (facts.shared_bytes_per_block + 1024) / blocks - 1024;
  };
  const auto try_tiles = [&](int warps, int rows, int block) {
    config.warps = warps;
    config.rows = rows;
    config.block = block;
    for (config.stages = 2; config.stages > 0; --config.stages) {
      if (fits(config, 8 / warps)) return true;
    }
    return false;
  };
  // Two blocks on an SM fill each other's barriers and exponentials.
  if (try_tiles(4, most_rows, 64) && most_piece_scores(config) >= 16 * most_rows / 4) return;
  for (int rows = most_rows; rows >= 16; rows /= 2) {
    // A second stage matters little where the next rows can arrive under the product for dQ.
    const bool is_wide = config.sums_queries && rows >= 64 && !config.planned();
    for (int block = is_wide ? 128 : 64; block >= std::max(rows / 4, 16); block /= 2) {
      if (try_tiles(8, rows, block)) return;
    }
  }
  config.stages = 1;
}

void apply_backward_knobs(BackwardConfig& config, Knobs& knobs) {
  const auto take = [&](const char* name, int& value, int least, int most) {
    const std::string knob = (config.by_keys ? "dk_" : "dq_") + std::string(name);
    take_knob(knobs, knob.c_str(), value, least, most);
    if (!std::has_single_bit(static_cast<unsigned>(value))) {
      support::refuse("knob ", knob, " is ", value, "; it must be a power of 2");
    }
  };
  take("warps", config.warps, 4, 8);
  take("rows", config.rows, 16, config.planned() || !config.by_keys ? 128 : 32 * config.warps);
  take("block", config.block, 16, config.planned() ? attention::kCell : 128);
  take("stages", config.stages, 1, 2);
  choose_pieces(config);
  take("piece_rows", config.piece_rows, std::max(config.rows / config.warps, 16),
       std::min(config.rows, 64));
  take("piece_columns", config.piece_columns, 16, std::min(config.block, 64));
}

void require_backward_resources(const BackwardConfig& config, const runtime::DeviceFacts& facts) {
  if (backward_bytes(config) > facts.shared_bytes_per_block) {
    support::refuse("the knobs need ", backward_bytes(config), " bytes of shared memory, of ",
                    facts.shared_bytes_per_block, "; use fewer rows or stages, or a smaller block");
  }
  const int registers = config.gradient_registers() + config.piece_rows * config.piece_columns / 16;
  if (registers > 224) {
    support::refuse("the knobs need ", registers,
                    " registers for tiles alone; use fewer rows or a smaller piece");
  }
}

BackwardConfig untiled_config(const graph::AttentionBackwardProblem& problem) {
  BackwardConfig config = {};
  config.score = sm90::backward_score_config(problem);
  config.qk_size = static_cast<int>(problem.forward.qk_size());
  config.v_size = static_cast<int>(problem.forward.v_size());
  config.device_lengths = sm90::has_device_lengths(problem);
  if (const auto& plan = problem.forward.mask) config.mask = mask_form(*plan);
  return config;
}

}  // namespace

int least_backward_bytes(const graph::AttentionBackwardProblem& problem) {
  BackwardConfig config = untiled_config(problem);
  config.by_keys = true;
  config.rows = config.block = 16;
  config.stages = 1;
  return backward_bytes(config);
}

std::vector<BackwardConfig> choose_backward_passes(const graph::AttentionBackwardProblem& problem,
                                                   const runtime::DeviceFacts& facts,
                                                   Knobs& knobs) {
  bool since_hopper = facts.capability >= 90;
  take_knob(knobs, "since_hopper", since_hopper, 0, since_hopper ? 1 : 0);
  const bool may_sum = !problem.deterministic && !problem.bias_gradient;
  const auto tiled = [&](bool by_keys) {
    BackwardConfig config = untiled_config(problem);
    config.by_keys = by_keys;
    config.since_hopper = since_hopper;
    config.sums_queries = by_keys && may_sum;
    config.bias_gradient = !by_keys && problem.bias_gradient;
    // Rows with different lists would each pay for the others' blocks.
    const bool is_narrow = sm90::has_narrow_blocks(problem.forward) &&
                           (by_keys || sm90::pack_shift(problem.forward) == 0);
    choose_backward_tiles(config, is_narrow ? attention::kCell : 128, facts);
    apply_backward_knobs(config, knobs);
    require_backward_resources(config, facts);
    return config;
  };
  BackwardConfig by_keys = tiled(true);
  // With fewer keys in a tile, the additions take longer than computing the scores again.
  by_keys.sums_queries = may_sum && by_keys.rows >= 64;
  take_knob(knobs, "single_pass", by_keys.sums_queries, 0, may_sum ? 1 : 0);
  if (!by_keys.sums_queries) return {by_keys, tiled(false)};
  return {by_keys};
}

int blocks_per_sm(const BackwardConfig& config, const runtime::DeviceFacts& facts) {
  // The driver keeps 1 KB for each block.
  return std::min(8 / config.warps,
                  (facts.shared_bytes_per_block + 1024) / (backward_bytes(config) + 1024));
}

runtime::KernelRequest backward_kernel(const BackwardConfig& config, int capability,
                                       const sm90::ScoreFunction& function) {
  FieldList fields;
  fields.add("score", sm90::text_of(config.score))
      .add("qk_size", config.qk_size)
      .add("v_size", config.v_size)
      .add("device_lengths", config.device_lengths)
      .add("mask", sm90::text_of(config.mask))
      .add("by_keys", config.by_keys)
      .add("bias_gradient", config.bias_gradient)
      .add("sums_queries", config.sums_queries)
      .add("since_hopper", config.since_hopper)
      .add("warps", config.warps)
      .add("rows", config.rows)
      .add("block", config.block)
      .add("stages", config.stages)
      .add("piece_rows", config.piece_rows)
      .add("piece_columns", config.piece_columns);
  const KernelText text = {
      .entry =
          config.by_keys ? "attention_backward_by_keys_sm80" : "attention_backward_by_queries_sm80",
      .header = "attention_sm80/backward.cuh",
      .name_space = "treadle::attention",
      .parameter_type = "sm80_backward::Parameters",
      .declarations = "constexpr sm80_backward::Config kConfig = " + fields.text() + ";",
      .launch_bounds = "kConfig.threads(), 8 / kConfig.warps",
      .body = "sm80_backward::backward<kConfig>(parameters);"};
  return {portable_source(function.added_to(text), capability), backward_bytes(config)};
}

sm90::HelperTarget helper_target(const BackwardConfig& by_keys, int capability) {
  return {capability, by_keys.element_bytes() == 4,
          by_keys.since_hopper ? sm90::QuerySumsOrder::kSm80Fours : sm90::QuerySumsOrder::kSm80};
}

}  // namespace treadle::engines::sm80
