#include "engines/attention/sm90_wide_backward_plan.h"

#include <algorithm>
#include <array>

#include "engines/attention/sm90_common.h"
#include "engines/kernel_text.h"
#include "engines/knobs.h"

namespace treadle::engines::sm90 {
namespace {

namespace wide = attention::wide_backward;
using graph::AttentionBackwardProblem;
using graph::AttentionProblem;
using std::int64_t;
using wide::kTileRows;

// 288 MiB. Each round ends with idle SMs twice, so smaller ones are slower.
constexpr int64_t kRoundBlocks = 2304;
// A third of a round's second kernel is dQ, whose tiles should fill a third of the SMs.
constexpr int64_t kLeastRoundStrips = 24;

int64_t sequence_count(const AttentionBackwardProblem& problem) {
  return problem.forward.batch() + (problem.fill_unused_rows ? 2 : 0);
}

int64_t rows_in_all(const graph::SequenceOperand& gradient) {
  const int64_t dense = gradient.dims[0] * gradient.dims[2];
  return gradient.ragged ? gradient.ragged->total_rows.value_or(dense) : dense;
}

// What the rows of one tile see between them, of `extent` columns.
int64_t most_seen(const AttentionProblem& problem, int64_t extent) {
  const attention::Band band = band_of(problem);
  return std::min(extent, int64_t{band.left} + band.right + kTileRows);
}

// One head of a sequence.
struct Head {
  int64_t strips, blocks;
};

Head head_of(const AttentionProblem& problem, int64_t queries, int64_t keys) {
  const attention::Band band = band_of(problem);
  const auto visibility =
      attention::Visibility::of(band, static_cast<int>(queries), static_cast<int>(keys));
  Head head = {tile::ceil_div<int64_t>(std::max<int64_t>(queries, 1), kTileRows), 0};
  for (int strip = 0; strip < head.strips; ++strip) {
    head.blocks += wide::StripKeys::of(band, visibility, strip).blocks;
  }
  return head;
}

// The most heads whose tiles of keys take no longer than an SM's share of a round. With fewer than
// share K and V, their parts go through memory.
int choose_unit_heads(const AttentionBackwardProblem& problem, int64_t round_blocks, int sm_count) {
  const AttentionProblem& forward = problem.forward;
  const int64_t batch = std::max<int64_t>(forward.batch(), 1);
  const int64_t queries = std::min(rows_in_all(problem.q_gradient) / batch, forward.q_extent());
  const Head mean = head_of(forward, queries,
                            std::min(rows_in_all(problem.k_gradient) / batch, forward.kv_extent()));
  const int64_t blocks = std::min(round_blocks, batch * forward.heads() * mean.blocks);
  const wide::Config config = wide_backward_config(problem);
  const int pieces = 2 * config.qk_pieces().count() + config.v_pieces().count();
  const int64_t share = std::max<int64_t>(blocks * wide::kBlockPanels * pieces / sm_count, 16);
  const int64_t round_steps = blocks * mean.strips / mean.blocks * (kTileRows / wide::kStep);
  const auto head_steps = tile::ceil_div<int64_t>(most_seen(forward, queries), wide::kStep);

  const int sharing = sharing_heads(forward);
  for (int heads = sharing; heads > 1; --heads) {
    if (sharing % heads == 0 && 4 * std::min(heads * head_steps, round_steps) <= 5 * share) {
      return heads;
    }
  }
  return 1;
}

BackwardPlan plan_rows(const AttentionBackwardProblem& problem, int64_t round_blocks,
                       const runtime::DeviceFacts& facts, Knobs& knobs) {
  knobs.try_emplace("unit_heads", choose_unit_heads(problem, round_blocks, facts.sm_count));
  // Only the shape of these passes' tiles counts.
  std::array<attention::BackwardConfig, 2> passes = {};
  for (attention::BackwardConfig& pass : passes) pass.consumers = 2;
  return plan_backward(problem, passes, facts, knobs);
}

// Returns whether a round may end within a unit.
bool cut_into_rounds(const AttentionBackwardProblem& problem, int64_t round_blocks,
                     WideBackwardPlan& plan) {
  const int64_t total = std::max<int64_t>(plan.extent.blocks, 1);
  const int64_t units = problem.forward.batch() * plan.schedule.heads / plan.schedule.unit_heads;
  bool cuts_units = false;
  if (total <= round_blocks) {
    round_blocks = total;
  } else if (!has_device_lengths(problem) && total / units <= round_blocks) {
    const int64_t rounds = tile::ceil_div(units, round_blocks / (total / units));
    round_blocks = tile::ceil_div(units, rounds) * (total / units);
  } else {
    round_blocks =
        std::max(tile::ceil_div(total, tile::ceil_div(total, round_blocks)), plan.extent.widest);
    cuts_units = true;
  }
  plan.capacity = round_blocks + (cuts_units ? plan.extent.widest - 1 : 0);
  plan.schedule.round_blocks = static_cast<int>(round_blocks);
  plan.schedule.rounds = static_cast<int>(tile::ceil_div(plan.extent.blocks, round_blocks));
  return cuts_units;
}

void lay_out_workspace(const AttentionProblem& problem, bool carries, WideBackwardPlan& plan) {
  auto& at = plan.at;
  at.end = plan.rows.at.end;
  const auto take = [&at](std::size_t bytes) {
    const std::size_t start = tile::round_up<std::size_t>(at.end, 128);
    at.end = start + bytes;
    return start;
  };
  at.entries = take((plan.schedule.sequences + 1) * sizeof(wide::SequenceEntry));
  at.strip_starts = take(plan.extent.strips * sizeof(int));
  at.boundaries = take((plan.schedule.rounds + 1) * sizeof(wide::Boundary));
  at.matrices = take(plan.capacity * wide::kBlockBytes);
  const int64_t keys = carries ? tile::round_up<int64_t>(problem.kv_extent(), kTileRows) : 0;
  for (std::size_t& carried : at.carried) {
    carried = take(keys * (problem.qk_size() + problem.v_size()) * sizeof(float));
  }
}

}  // namespace

wide::Config wide_backward_config(const AttentionBackwardProblem& problem,
                                  const ScoreFunction& function) {
  return {.score = score_config(problem.forward, function.config()),
          .qk_size = static_cast<int>(problem.forward.qk_size()),
          .v_size = static_cast<int>(problem.forward.v_size()),
          .bias_gradient = problem.bias_gradient.has_value()};
}

std::vector<runtime::KernelRequest> wide_backward_kernels(const wide::Config& config,
                                                          const ScoreFunction& function) {
  const auto text = [](const std::string& name, const std::string& type, const wide::Config& c) {
    const FieldList fields = FieldList()
                                 .add("score", text_of(c.score))
                                 .add("qk_size", c.qk_size)
                                 .add("v_size", c.v_size)
                                 .add("bias_gradient", c.bias_gradient);
    return KernelText{
        .entry = "attention_wide_backward_" + name,
        .header = "attention_wide/backward_" + name + ".cuh",
        .name_space = "treadle::attention",
        .parameter_type = "wide_backward::" + type + "Parameters",
        .declarations = "constexpr wide_backward::Config kConfig = " + fields.text() + ";",
        .launch_bounds = "wide_backward::kThreads, 1",
        .body = "wide_backward::" + type + "Kernel<kConfig>(parameters).run();"};
  };
  // One kernel for the gradients serves every kind of score.
  wide::Config sizes = {{}, config.qk_size, config.v_size, false};
  sizes.score.element = config.score.element;
  return {{sm90_source({.entry = "attention_wide_backward_schedule",
                        .header = "attention_wide/backward_plan.cuh",
                        .name_space = "treadle::attention::wide_backward",
                        .parameter_type = "PlanParameters",
                        .launch_bounds = "kPlanThreads, 1",
                        .body = "write_schedule(parameters);"}),
           wide::kPlanThreads / 32 * 4},
          {sm90_source(function.added_to(text("scores", "Scores", config))), wide::kSharedBytes},
          {sm90_source(text("gradients", "Gradients", sizes)), wide::kSharedBytes}};
}

WideBackwardExtent wide_backward_extent(const AttentionBackwardProblem& problem) {
  const AttentionProblem& forward = problem.forward;
  const int64_t keys = std::max(rows_in_all(problem.k_gradient), rows_in_all(problem.v_gradient));
  // A strip's first block may start most of a tile early.
  const int64_t span =
      std::min(most_seen(forward, forward.kv_extent()) + kTileRows, forward.kv_extent());
  // Where dK and dV are packed differently, a sequence has the tiles of the longer.
  const int64_t packings = problem.fill_unused_rows ? 2 : 1;
  WideBackwardExtent extent = {};
  extent.strips = rows_in_all(problem.q_gradient) / kTileRows + sequence_count(problem);
  extent.key_tiles = packings * keys / kTileRows + sequence_count(problem);
  extent.widest = tile::ceil_div<int64_t>(std::max<int64_t>(span, 1), wide::kBlockKeys);
  // Each sequence's keys meet no more strips than the longest has.
  const int64_t by_keys = tile::ceil_div<int64_t>(forward.q_extent(), kTileRows) *
                          std::min<int64_t>(keys / wide::kBlockKeys + forward.batch(), INT32_MAX);
  const int64_t head_blocks =
      has_device_lengths(problem)
          ? std::min(std::min<int64_t>(extent.strips, INT32_MAX) * extent.widest,
                     by_keys + extent.strips)
          : forward.batch() * head_of(forward, forward.q_extent(), forward.kv_extent()).blocks;
  extent.blocks = std::min<int64_t>(head_blocks, INT32_MAX) * forward.heads();
  return extent;
}

WideBackwardPlan plan_wide_backward(const AttentionBackwardProblem& problem,
                                    const runtime::DeviceFacts& facts, Knobs& knobs) {
  const AttentionProblem& forward = problem.forward;
  WideBackwardPlan plan;
  plan.extent = wide_backward_extent(problem);
  int64_t round_blocks = std::max(kRoundBlocks, kLeastRoundStrips * plan.extent.widest);
  take_knob(knobs, "round_blocks", round_blocks, 1, 1 << 20);
  plan.rows = plan_rows(problem, round_blocks, facts, knobs);
  plan.schedule.sequences = static_cast<int>(sequence_count(problem));
  plan.schedule.heads = static_cast<int>(forward.heads());
  plan.schedule.unit_heads = plan.rows.by_keys.unit_heads;
  plan.schedule.band = band_of(forward);
  lay_out_workspace(forward, cut_into_rounds(problem, round_blocks, plan), plan);

  const wide::Config config = wide_backward_config(problem);
  const int64_t tiles = forward.heads() * (plan.extent.strips + plan.extent.key_tiles) *
                        (config.qk_pieces().count() + config.v_pieces().count());
  plan.scores_blocks = std::min<int64_t>(facts.sm_count, plan.capacity);
  plan.gradients_blocks = std::min<int64_t>(facts.sm_count, tiles);
  return plan;
}

}  // namespace treadle::engines::sm90
