#include "engines/attention/sm90_backward_plan.h"

#include <algorithm>
#include <cmath>

#include "engines/attention/batch_layout.h"
#include "engines/attention/sm90_common.h"
#include "engines/knobs.h"
#include "support/text.h"

namespace treadle::engines::sm90 {
namespace {

using graph::AttentionBackwardProblem;
using graph::AttentionProblem;

bool is_packed(const graph::SequenceOperand& gradient) {
  return gradient.ragged && gradient.ragged->total_rows;
}

std::int64_t workspace_rows(const graph::SequenceOperand& gradient) {
  const std::int64_t dense = gradient.dims[0] * gradient.dims[2];
  return gradient.ragged ? gradient.ragged->total_rows.value_or(dense) : dense;
}

// One more launch, and a trip through memory.
double parts_seconds(double floats) { return 3e-6 + 8 * floats / 2e12; }

PassShape shape_of(const attention::BackwardConfig& pass) {
  return {64 * pass.row_groups(), pass.blocks_per_sm()};
}

// Fewer heads in a unit give more tiles to share out, but their parts then go through memory.
// Picks the count with the least estimated time.
int choose_unit_heads(const AttentionProblem& problem, const BackwardPlan& plan,
                      const BackwardShape& shape) {
  const int tile_keys = shape.by_keys.rows;
  const auto batch = static_cast<double>(std::max<std::int64_t>(problem.batch(), 1));
  const auto columns = static_cast<double>(problem.qk_size() + problem.v_size());
  const double tiles_per_unit =
      batch * std::ceil(static_cast<double>(plan.key_rows) / batch / tile_keys);
  const double queries = static_cast<double>(plan.query_rows) / batch;
  const auto window = static_cast<double>(problem.window_left.value_or(INT32_MAX) +
                                          problem.window_right.value_or(INT32_MAX) + tile_keys);
  // Under a causal mask the mean tile costs half the dearest. Packed lengths vary more still.
  const bool is_uneven = problem.mask || (problem.window_right && window > queries);
  const double spread = (is_uneven ? 2 : 1) * (plan.packing.packed_keys ? 2 : 1);
  // A long window is cut short for the last keys, and padded sequences mostly fall short of their
  // extent.
  const bool has_long_window = !is_uneven && window <= queries && 4 * window > queries;
  const double filled =
      (has_long_window ? 1 - window / queries / 2 : 1) * (is_padded(problem) ? 0.6 : 1);
  const double dearest_queries = std::min(queries * (plan.packing.packed_keys ? 2 : 1), window);

  const int sharing = sharing_heads(problem);
  int best = sharing;
  double least = HUGE_VAL;
  for (int heads = sharing; heads >= 1; --heads) {
    if (sharing % heads != 0) continue;
    const double tiles = tiles_per_unit * static_cast<double>(problem.heads()) / heads;
    const double dearest = 4 * dearest_queries * heads * tile_keys * columns / shape.flops_per_tile;
    double rounds = spread == 1 ? std::ceil(tiles / shape.tiles_at_once)
                                : std::max(tiles / shape.tiles_at_once / spread, 1.0) + 0.1;
    // Half of the last round is then empty.
    if (shape.has_spare && filled < 1)
      rounds = std::max(filled * tiles / shape.tiles_at_once / spread + 0.5, 1.0);
    const double parts = parts_seconds(tiles * tile_keys * columns);
    const double seconds = dearest * rounds + (heads < sharing ? parts : 0);
    if (seconds < least) {
      least = seconds;
      best = heads;
    }
  }
  return best;
}

attention::PassSequence dense_sequence(const AttentionBackwardProblem& problem, bool by_keys) {
  attention::BackwardLayout layout = backward_layout(problem, {});
  layout.forward.batch = 2;
  return attention::describe_pass(layout, {}, 1, by_keys);
}

// The tables keep their place in the workspace, whose size then never falls as the batch grows.
void drop_tables(BackwardPlan& plan, AttentionBackwardProblem problem) {
  problem.forward = without_lengths(problem.forward);
  const AttentionProblem& forward = problem.forward;
  for (const bool by_keys : {false, true}) {
    PassTiles& tiles = by_keys ? plan.by_keys : plan.by_queries;
    tiles.order.table.count = 0;
    tiles.order.dense = dense_sequence(problem, by_keys);
    share_out(tiles.order, forward.batch(), by_keys ? forward.kv_extent() : forward.q_extent(),
              tiles.blocks);
  }
}

PassTiles plan_tiles(const AttentionBackwardProblem& problem, const PassShape& pass, bool by_keys,
                     int unit_heads, const BiasOrder& bias, const runtime::DeviceFacts& facts) {
  const AttentionProblem& forward = problem.forward;
  PassTiles tiles = {.unit_heads = unit_heads};
  auto& order = tiles.order;
  const bool has_blocks = forward.mask && forward.mask->block_size > 0;
  order.band = band_of(forward, by_keys);
  order.shape = {.tokens = pass.rows / (by_keys ? 1 : unit_heads),
                 .units = static_cast<int>(forward.heads()) / unit_heads,
                 .sharing_units = by_keys ? 1 : sharing_heads(forward) / unit_heads,
                 // By keys, tiles are so few and large that their balance matters more than L2. But
                 // tiles with lists of their own do not stream the same rows at the same time.
                 .section_rows = by_keys && !has_blocks ? INT32_MAX / 2
                                                        : section_rows(forward, facts.l2_bytes)};
  if (has_device_lengths(problem)) {
    order.table.count = static_cast<int>(forward.batch()) + (problem.fill_unused_rows ? 2 : 0);
  } else {
    order.dense = dense_sequence(problem, by_keys);
    bias.apply(order);
  }
  const std::int64_t rows = by_keys ? forward.kv_extent() : forward.q_extent();
  tiles.row_blocks = share_out(order, forward.batch(), rows, std::int64_t{32} * facts.sm_count);
  tiles.row_slices = std::max<int>(
      attention::kRowBlocksPerSm * facts.sm_count / std::max(tiles.row_blocks, 1U), 1);
  tiles.blocks =
      share_out(order, forward.batch(), rows, std::int64_t{pass.blocks_per_sm} * facts.sm_count);
  return tiles;
}

void lay_out_workspace(const AttentionBackwardProblem& problem, BackwardPlan& plan) {
  const AttentionProblem& forward = problem.forward;
  auto& at = plan.at;
  // Never empty, since it also stands in for empty tensors.
  at.end = 16;
  // Rows of sums then start on a line of L2, if the workspace does.
  const auto take = [&at](std::size_t bytes) {
    const std::size_t start = tile::round_up<std::size_t>(at.end, 128);
    at.end = start + bytes;
    return start;
  };
  if (const int sequences = plan.by_queries.order.table.count; sequences > 0) {
    for (std::size_t& table : at.tables)
      table = take(table_bytes<attention::PassSequence>(sequences));
  }
  const std::size_t queries = forward.heads() * plan.query_rows;
  at.statistics = take(forward.lse ? queries * sizeof(attention::QueryStatistics) : 0);
  at.dropout = take(forward.dropout ? queries * sizeof(attention::DropoutRow) : 0);
  at.query_sums = take(queries * plan.query_sum_columns * sizeof(float));
  const std::size_t part_rows = plan.has_parts ? plan.by_keys.order.shape.units * plan.key_rows : 0;
  at.parts[0] = take(part_rows * forward.qk_size() * sizeof(float));
  at.parts[1] = take(part_rows * forward.v_size() * sizeof(float));
  if (plan.bias) at.bias_sums = take(plan.bias->workspace_bytes());
}

}  // namespace

Workload workload_of(const AttentionProblem& problem, const BackwardPlan& plan,
                     const attention::BackwardConfig& pass, const PassTiles& tiles, int sm_count) {
  const std::int64_t batch = std::max<std::int64_t>(problem.batch(), 1);
  const std::int64_t queries = std::min(tile::ceil_div(plan.query_rows, batch), problem.q_extent());
  const std::int64_t keys = std::min(tile::ceil_div(plan.key_rows, batch), problem.kv_extent());
  const int rows = 64 * pass.row_groups();
  const bool is_packed = pass.by_keys ? plan.packing.packed_keys : plan.packing.packed_queries;
  const int summed = pass.qk_size + (pass.by_keys ? pass.v_size : 0);
  const int depth = summed + pass.qk_size * (pass.sums_queries ? 2 : 1) + pass.v_size;
  return {
      .band = tiles.order.band,
      .shape = tiles.order.shape,
      .sequences = problem.batch(),
      .rows = pass.by_keys ? keys : queries,
      .columns = pass.by_keys ? queries : keys,
      .device_lengths = pass.device_lengths,
      .most_tiles = most_tiles_of(
          tiles.order.shape, pass.device_lengths, problem.batch(),
          pass.by_keys ? problem.kv_extent() : problem.q_extent(),
          is_packed ? std::optional(pass.by_keys ? plan.key_rows : plan.query_rows) : std::nullopt),
      .blocks = sm_count * pass.blocks_per_sm(),
      .cluster = 1,
      .block = pass.block,
      .step_flops = score_flops(pass.score, depth) * rows * pass.block *
                    (pass.by_keys ? tiles.unit_heads : 1),
      .slot_bytes = sizeof(float) * rows * summed};
}

bool has_device_lengths(const AttentionBackwardProblem& problem) {
  return problem.forward.mask || has_device_lengths(problem.forward) ||
         has_ragged_gradient(problem);
}

bool has_ragged_gradient(const AttentionBackwardProblem& problem) {
  return problem.output_gradient.ragged || problem.q_gradient.ragged || problem.k_gradient.ragged ||
         problem.v_gradient.ragged || (problem.lse_gradient && problem.lse_gradient->ragged);
}

// One pass saves two of seven products, but clears and rounds fp32 sums of dQ, and drains at the
// end of each tile. That pays when a query sees many keys, and sooner where each pass would repeat
// the work of a feature. With very few queries it pays by reading K and V only once. The limits are
// from an H200, at D64 and D128 with 40 to 4096 queries.
SinglePass choose_single_pass(const AttentionBackwardProblem& whole) {
  // Only the pass by queries spares dBias its sums.
  if (has_direct_bias_gradient(whole)) return SinglePass::kNever;
  const AttentionProblem& problem = whole.forward;
  const std::int64_t batch = std::max<std::int64_t>(problem.batch(), 1);
  const std::int64_t keys = workspace_rows(whole.k_gradient) / batch;
  const std::int64_t queries = workspace_rows(whole.q_gradient) / batch;
  const std::int64_t window =
      problem.window_left.value_or(keys) + problem.window_right.value_or(keys);
  const std::int64_t length = std::min(keys, queries * sharing_heads(problem));
  const std::int64_t seen =
      std::min(problem.window_right || problem.mask ? length / 2 : length, window);
  const bool is_narrow = problem.qk_size() <= 64;
  const bool has_features =
      problem.bias || problem.dropout || problem.alibi_slopes || problem.score_function;
  if (!has_features && seen >= (is_narrow ? 1000 : 3000)) return SinglePass::kAlways;
  const bool has_few_queries = length <= 64 && std::min(keys, window) >= 512 && !problem.mask;
  const bool gains = has_few_queries ? has_features || !is_narrow
                                     : has_features && seen >= (is_narrow ? 200 : 640);
  return gains ? SinglePass::kGivenSpare : SinglePass::kNever;
}

BackwardPlan plan_backward(const AttentionBackwardProblem& problem,
                           std::span<const attention::BackwardConfig> passes,
                           const runtime::DeviceFacts& facts, Knobs& knobs, bool has_spare) {
  bool single_pass =
      passes.back().sums_queries && choose_single_pass(problem) != SinglePass::kNever;
  take_knob(knobs, "single_pass", single_pass, 0, passes.back().sums_queries ? 1 : 0);
  const attention::BackwardConfig& by_keys = single_pass ? passes.back() : passes[1];
  return plan_backward(problem,
                       {.by_queries = shape_of(passes[0]),
                        .by_keys = shape_of(by_keys),
                        .single_pass = single_pass,
                        .tiles_at_once = facts.sm_count,
                        .flops_per_tile = 5e12,
                        .has_spare = has_spare},
                       facts, knobs);
}

BackwardPlan plan_backward(const AttentionBackwardProblem& problem, const BackwardShape& shape,
                           const runtime::DeviceFacts& facts, Knobs& knobs) {
  const AttentionProblem& forward = problem.forward;
  BackwardPlan plan;
  plan.packing = {is_packed(problem.q_gradient), is_packed(problem.k_gradient)};
  plan.query_rows = workspace_rows(problem.q_gradient);
  plan.key_rows = workspace_rows(problem.k_gradient);

  plan.single_pass = shape.single_pass;
  if (plan.single_pass) {
    plan.query_sum_columns =
        tile::round_up(static_cast<int>(forward.qk_size()), attention::QuerySums::kPanelColumns);
  }

  const int sharing = sharing_heads(forward);
  int unit_heads = choose_unit_heads(forward, plan, shape);
  take_knob(knobs, "unit_heads", unit_heads, 1, sharing);
  if (sharing % unit_heads != 0) {
    throw InvalidArgument(
        support::concat("knob unit_heads is ", unit_heads, "; it must divide ", sharing));
  }
  plan.has_parts = unit_heads * std::min(forward.k.dims[1], forward.v.dims[1]) != forward.heads();
  plan.bias_order = BiasOrder::of(forward, facts.l2_bytes, knobs);
  plan.by_queries = plan_tiles(problem, shape.by_queries, false, 1 << pack_shift(forward),
                               plan.bias_order, facts);
  plan.by_keys = plan_tiles(problem, shape.by_keys, true, unit_heads, plan.bias_order, facts);
  plan.loads_tables = plan.by_queries.order.table.count > 0;
  plan.bias = BiasGradient::of(problem, !plan.single_pass);
  lay_out_workspace(problem, plan);
  return plan;
}

// Cutting tiles by keys and splitting their heads both give more turns. It keeps the faster.
BackwardPlan with_cuts(BackwardPlan plan, const AttentionBackwardProblem& problem,
                       std::span<const attention::BackwardConfig> passes, bool may_join_heads,
                       const runtime::DeviceFacts& facts, Knobs& knobs) {
  const attention::BackwardConfig& by_queries = passes[0];
  const attention::BackwardConfig& by_keys = plan.single_pass ? passes.back() : passes[1];
  if (!by_keys.may_cut()) return plan;
  const AttentionProblem& forward = problem.forward;
  const auto work = [&](const attention::BackwardConfig& pass, const PassTiles& tiles) {
    return workload_of(forward, plan, pass, tiles, facts.sm_count);
  };
  if (!plan.single_pass)
    plan.by_queries.cut = plan_cuts(work(by_queries, plan.by_queries), knobs, "dq_");
  if (!plan.has_parts) {
    plan.by_keys.cut = plan_cuts(work(by_keys, plan.by_keys), knobs, "dk_");
  } else if (may_join_heads && !is_padded(forward) && forward.k.dims[1] == forward.v.dims[1]) {
    PassTiles joined = plan_tiles(problem, shape_of(by_keys), true, sharing_heads(forward),
                                  plan.bias_order, facts);
    joined.cut = plan_cuts(work(by_keys, joined), knobs, "dk_");
    const auto part_floats = static_cast<double>(plan.by_keys.order.shape.units * plan.key_rows *
                                                 (forward.qk_size() + forward.v_size()));
    const double split = uncut_seconds(work(by_keys, plan.by_keys)) + parts_seconds(part_floats);
    // The estimate flatters many parts of uneven cost.
    if (joined.cut && joined.cut.seconds < 0.95 * split) {
      plan.by_keys = joined;
      plan.has_parts = false;
      lay_out_workspace(problem, plan);
    }
  }
  if (has_device_lengths(problem) && !is_ragged(forward) && !has_ragged_gradient(problem) &&
      !problem.fill_unused_rows) {
    bool has_table = !suits_no_table(work(by_keys, plan.by_keys)) ||
                     !(plan.single_pass || suits_no_table(work(by_queries, plan.by_queries)));
    take_knob(knobs, "table", has_table, 0, 1);
    if (!has_table) drop_tables(plan, problem);
  }
  plan.loads_cuts = plan.by_keys.cut || plan.by_queries.cut || loads_ahead();
  return plan;
}

}  // namespace treadle::engines::sm90
