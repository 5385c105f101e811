#include "engines/attention/sm80_config.h"

#include <algorithm>
#include <array>
#include <bit>

#include "engines/attention/sm90_common.h"
#include "engines/attention/sm90_decode.h"
#include "engines/knobs.h"
#include "engines/mask_plan/engines.h"
#include "support/text.h"

namespace treadle::engines::sm80 {
namespace {

using attention::Scalar;
using attention::WarpForwardConfig;
using graph::AttentionProblem;

struct ForwardShape {
  int warps, strips, key_block, blocks_per_sm;
};

// The best first. Two strips halve the reads of shared memory, and two blocks hide each other's
// softmax and barriers. From sweeps on an H200.
constexpr auto kForwardShapes = std::to_array<ForwardShape>({{4, 2, 64, 3},
                                                             {4, 2, 32, 3},
                                                             {4, 2, 64, 2},
                                                             {4, 2, 32, 2},
                                                             {8, 1, 64, 1},
                                                             {4, 1, 64, 2},
                                                             {8, 1, 32, 1},
                                                             {4, 1, 32, 2},
                                                             {2, 1, 32, 2},
                                                             {8, 1, 16, 1},
                                                             {4, 1, 32, 1},
                                                             {4, 1, 16, 1},
                                                             {2, 1, 32, 1},
                                                             {2, 1, 16, 1}});

// O, the scores and perhaps Q.
int registers_of_tiles(const WarpForwardConfig& config) {
  const int queries = config.q_in_registers ? config.columns(config.qk_size) / 4 : 0;
  return config.strips * (config.part_size() / 2 + config.key_block / 2 + queries);
}

// Found by trial: what keeps these kernels from spilling.
int registers_of_features(const WarpForwardConfig& config, bool may_copy_rows) {
  const attention::ScoreConfig& score = config.score;
  int each_strip = score.function.reads_matrix ? 16 : 0;
  for (const bool used : {score.bias != Scalar::kNone, score.alibi, score.dropout, score.silu,
                          score.function.is_placed, score.rounding.any(), config.planned()}) {
    if (used) each_strip += 8;
  }
  if (score.element == Scalar::kFloat32) each_strip += config.key_block / 2 + 16;
  return config.strips * each_strip + (may_copy_rows ? 8 : 0) + (config.splits_keys ? 16 : 0);
}

// Negative if the kernel would spill. A third block leaves a thread 168, and no room for features.
int spare_registers(const WarpForwardConfig& config, bool may_copy_rows) {
  const int features = registers_of_features(config, may_copy_rows);
  if (config.blocks_per_sm > 2) {
    const bool is_small = features == 0 && std::max(config.qk_size, config.v_size) <= 64;
    return is_small ? 128 - registers_of_tiles(config) : -1;
  }
  // One strip has half as many fragments and peaks.
  const bool is_lean = features == 0 && config.strips == 1 && config.key_block == 32;
  return (is_lean ? 208 : 192) - registers_of_tiles(config) - features;
}

// The driver keeps 1 KB for each block.
int blocks_that_fit(const WarpForwardConfig& config, const runtime::DeviceFacts& facts) {
  return (facts.shared_bytes_per_block + 1024) / (config.shared_bytes() + 1024);
}

// The merge kernel writes only 16 bits.
bool gains_from_splitting(const AttentionProblem& problem) {
  return !suits_decode_kernel(problem) && size_of(problem.q.type) == 2 &&
         !problem.batch_invariant && !problem.weight_rounding && !sm90::decline_as_decode(problem);
}

WarpForwardConfig forward_features(const AttentionProblem& problem) {
  const attention::DecodeConfig features = sm90::decode_features(problem);
  WarpForwardConfig config = {};
  config.score = features.score;
  config.qk_size = features.qk_size;
  config.v_size = features.v_size;
  config.latent = problem.qv.has_value();
  config.splits_keys = gains_from_splitting(problem);
  config.device_lengths = !config.splits_keys && (sm90::has_device_lengths(problem) ||
                                                  problem.kv_starts || problem.batch_invariant);
  config.paged = features.paged;
  if (problem.mask) config.mask = mask_form(*problem.mask);
  return config;
}

}  // namespace

bool suits_decode_kernel(const AttentionProblem& problem) {
  return size_of(problem.q.type) == 2 && !problem.qv && !problem.weight_rounding &&
         std::max(problem.qk_size(), problem.v_size()) <= 256;
}

std::optional<WarpForwardConfig> choose_forward(const AttentionProblem& problem,
                                                const runtime::DeviceFacts& facts) {
  WarpForwardConfig config = forward_features(problem);
  // Invariance must not let the pages decide the blocks of keys.
  const bool may_copy_rows =
      config.paged || is_float8(config.score.cache) || problem.batch_invariant;
  // Short blocks waste less at a window's edges.
  const bool is_narrow =
      problem.window_left.value_or(256) + problem.window_right.value_or(256) < 256;
  std::int64_t most_rows = 256;
  if (config.splits_keys) {
    const std::int64_t rows = sm90::expected_tokens(problem) * problem.sharing_heads();
    most_rows = std::max(2 * rows - 1, std::int64_t{32} / config.parts());
  } else if (sm90::has_narrow_blocks(problem) && sm90::pack_shift(problem) == 0) {
    // Rows with different lists would each wait out the other's blocks.
    most_rows = attention::kCell;
  }

  const auto fits = [&](const WarpForwardConfig& candidate) {
    return spare_registers(candidate, may_copy_rows) >= 0 &&
           blocks_that_fit(candidate, facts) >= candidate.blocks_per_sm;
  };
  for (const ForwardShape& shape : kForwardShapes) {
    config.row_warps = shape.warps / config.parts();
    config.strips = shape.strips;
    config.key_block = shape.key_block;
    config.blocks_per_sm = shape.blocks_per_sm;
    config.stages = config.latent ? 2 : 1;
    if (shape.blocks_per_sm > 2 && is_narrow != (shape.key_block == 32)) continue;
    if (config.rows() > most_rows || !fits(config)) continue;
    const auto try_to = sm90::changer_of(config, fits);
    try_to([](WarpForwardConfig& c) { c.stages = 2; });
    const bool has_room = config.blocks_per_sm <= 2 && spare_registers(config, may_copy_rows) > 0;
    if (config.score.element != Scalar::kFloat32) {
      try_to([](WarpForwardConfig& c) { c.q_in_registers = true; });
      // Shared memory bounds one strip, which gains more from holding Q than from long blocks.
      if (!config.q_in_registers && config.strips == 1 && config.key_block > 32) {
        try_to([](WarpForwardConfig& c) {
          c.key_block = 32;
          c.stages = 2;
          c.q_in_registers = true;
        });
      }
      config.interleaves = config.stages == 2 && has_room;
    }
    return config;
  }
  return std::nullopt;
}

void apply_forward_knobs(WarpForwardConfig& config, const runtime::DeviceFacts& facts,
                         Knobs& knobs) {
  take_knob(knobs, "row_warps", config.row_warps, 2 / config.parts(), 8 / config.parts());
  // The merge kernel has room for 128 rows.
  take_knob(knobs, "strips", config.strips, 1, config.splits_keys && config.row_warps > 4 ? 1 : 2);
  take_knob(knobs, "key_block", config.key_block, 16, config.planned() ? attention::kCell : 128);
  take_knob(knobs, "stages", config.stages, config.latent ? 2 : 1, 2);
  config.interleaves &= config.stages == 2;
  take_knob(knobs, "interleaves", config.interleaves, 0, config.stages - 1);
  take_knob(knobs, "q_in_registers", config.q_in_registers, 0, 1);
  const int most_warps = config.blocks_per_sm > 2 && registers_of_tiles(config) <= 128 ? 12 : 8;
  config.blocks_per_sm =
      std::clamp(blocks_that_fit(config, facts), 1, std::clamp(most_warps / config.warps(), 1, 4));
  take_knob(knobs, "resident_blocks", config.blocks_per_sm, 1, 4);
  if (!std::has_single_bit(static_cast<unsigned>(config.row_warps * config.key_block)) ||
      config.key_block > 32 * config.warps() || registers_of_tiles(config) > 224 ||
      blocks_that_fit(config, facts) == 0) {
    support::refuse(
        "the knobs do not fit: row_warps and key_block must be powers of two that give a warp at "
        "most 32 keys, and the tiles take ",
        registers_of_tiles(config), " of 224 registers and ", config.shared_bytes(), " of ",
        facts.shared_bytes_per_block, " bytes of shared memory");
  }
}

sm90::DecodeLayout pieces_of(const AttentionProblem& problem, const WarpForwardConfig& config,
                             const runtime::DeviceFacts& facts) {
  sm90::DecodeLayout layout = {.config = sm90::decode_features(problem),
                               .teams = 1,
                               .blocks_per_sm = config.blocks_per_sm,
                               .group = sm90::sharing_heads(problem),
                               .portable = &facts};
  layout.config.loader = attention::Loader::kRows;
  layout.config.team_warps = config.rows() / 16;
  layout.config.key_block = config.key_block;
  return layout;
}

runtime::KernelRequest forward_kernel(const AttentionProblem& problem,
                                      const WarpForwardConfig& config,
                                      const runtime::DeviceFacts& facts) {
  FieldList fields;
  fields.add("score", sm90::text_of(config.score))
      .add("qk_size", config.qk_size)
      .add("v_size", config.v_size)
      .add("latent", config.latent)
      .add("device_lengths", config.device_lengths)
      .add("splits_keys", config.splits_keys)
      .add("paged", config.paged)
      .add("mask", sm90::text_of(config.mask))
      .add("row_warps", config.row_warps)
      .add("strips", config.strips)
      .add("key_block", config.key_block)
      .add("stages", config.stages)
      .add("interleaves", config.interleaves)
      .add("q_in_registers", config.q_in_registers)
      .add("blocks_per_sm", config.blocks_per_sm);
  KernelText text = {.entry = "attention_forward_sm80",
                     .header = "attention_sm80/forward.cuh",
                     .name_space = "treadle::attention",
                     .parameter_type = "WarpForwardParameters",
                     .declarations = "constexpr WarpForwardConfig kConfig = " + fields.text() + ";",
                     .launch_bounds = "kConfig.threads(), kConfig.blocks_per_sm",
                     .body = "forward_sm80<kConfig>(parameters);"};
  if (config.splits_keys) {
    text.declarations += "\nconstexpr PieceConfig kPieces = " +
                         sm90::text_of(sm90::decode_features(problem).search) + ";";
    text.body = "forward_in_pieces<kConfig, kPieces>(parameters);";
  }
  const sm90::ScoreFunction function(problem, sm90::ScoreFunction::Pass::kForward);
  return {portable_source(function.added_to(text), facts.capability), config.shared_bytes()};
}

}  // namespace treadle::engines::sm80
