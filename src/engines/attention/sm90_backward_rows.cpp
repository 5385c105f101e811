#include "engines/attention/sm90_backward_rows.h"

#include <algorithm>
#include <numbers>

#include "engines/attention/batch_layout.h"
#include "engines/attention/sm90_common.h"
#include "engines/mask_plan/engines.h"

namespace treadle::engines::sm90 {

int alignment_of(const graph::AttentionBackwardProblem& problem, const graph::Operand& operand) {
  const std::array gradients = {problem.output_gradient.id, problem.q_gradient.id,
                                problem.k_gradient.id, problem.v_gradient.id};
  return std::ranges::count(gradients, operand.id) > 0 ? 16
                                                       : alignment_of(problem.forward, operand);
}

std::vector<const runtime::Kernel*> BackwardRows::load_with(
    std::vector<runtime::KernelRequest> requested, bool may_sum_queries, int device) {
  std::vector<BackwardHelper> helpers = {forward().lse ? BackwardHelper::kStatistics
                                                       : BackwardHelper::kClearing};
  if (plan_.loads_tables) helpers.push_back(BackwardHelper::kTables);
  if (std::min(forward().k.dims[1], forward().v.dims[1]) < forward().heads()) {
    helpers.push_back(BackwardHelper::kParts);
  }
  if (plan_.loads_cuts) helpers.push_back(BackwardHelper::kCutSums);
  if (may_sum_queries) helpers.push_back(BackwardHelper::kQuerySums);
  if (problem_.sinks_gradient) helpers.push_back(BackwardHelper::kSinks);
  if (problem_.bias_gradient) helpers.push_back(BackwardHelper::kBias);

  const std::size_t others = requested.size();
  for (const BackwardHelper helper : helpers) requested.push_back(helper_kernel(helper, target_));
  std::vector<const runtime::Kernel*> kernels = runtime::load_kernels(requested, device);
  for (std::size_t i = 0; i < helpers.size(); ++i) {
    helpers_[static_cast<int>(helpers[i])] = kernels[others + i];
  }
  kernels.resize(others);
  return kernels;
}

void BackwardRows::prepare(const Execution& execution) const {
  if (plan_.by_queries.order.table.count > 0) {
    const attention::BackwardTableParameters tables = {
        aligned_layout(problem_, execution),
        plan_.packing,
        {order(execution, false), order(execution, true)}};
    launch(BackwardHelper::kTables, {.blocks = 2, .threads = attention::kTableThreads}, tables,
           execution);
  }
  if (forward().lse) {
    write_statistics(execution);
  } else if (plan_.single_pass) {
    clear_query_sums(execution);
  }
}

void BackwardRows::finish(const Execution& execution, float factor) const {
  bool is_beside = false;
  if (plan_.has_parts) sum_parts(execution, is_beside);
  for (const bool by_keys : {true, false}) {
    if (cuts(execution, by_keys)) sum_cut_tiles(execution, by_keys, is_beside);
  }
  if (plan_.single_pass) round_query_sums(execution, factor, is_beside);
  write_sink_gradient(execution, is_beside);
  if (plan_.bias) {
    plan_.bias->round(helper(BackwardHelper::kBias), execution,
                      in_workspace<char>(execution, plan_.at.bias_sums));
  }
}

attention::RowTiles BackwardRows::row_tiles(const Execution& execution, bool by_keys,
                                            std::int64_t items, int kinds) const {
  const int room = (by_keys ? plan_.by_keys : plan_.by_queries).row_slices / kinds;
  const auto useful = static_cast<int>(tile::ceil_div<std::int64_t>(items, attention::kRowThreads));
  attention::RowTiles tiles = {order(execution, by_keys),
                               tile::Divisor::of(kinds * std::max(std::min(room, useful), 1))};
  // Neighbouring heads often share lines of memory.
  tiles.inner_batch = 0;
  return tiles;
}

int BackwardRows::tile_queries() const {
  return plan_.by_queries.order.shape.tokens << pack_shift(forward());
}

attention::TileOrder<attention::PassSequence> BackwardRows::order(const Execution& execution,
                                                                  bool by_keys) const {
  auto order = (by_keys ? plan_.by_keys : plan_.by_queries).order;
  if (order.table.count > 0) {
    place_table(order.table, in_workspace<char>(execution, plan_.at.tables[by_keys ? 1 : 0]));
  } else {
    bind_lengths(order.lengths, forward(), execution, by_keys);
  }
  return order;
}

attention::Statistics BackwardRows::statistics(const Execution& execution) const {
  return {in_workspace<attention::QueryStatistics>(execution, plan_.at.statistics),
          forward().dropout ? in_workspace<attention::DropoutRow>(execution, plan_.at.dropout)
                            : nullptr,
          plan_.query_rows};
}

float BackwardRows::gradient_scale() const {
  const auto& divisor = forward().silu_divisor;
  return static_cast<float>(forward().scale / (divisor ? 2 * *divisor : 1));
}

float BackwardRows::lse_scale() const {
  return score_.natural() ? 1 : std::numbers::log2e_v<float>;
}

attention::Gradient BackwardRows::key_gradient(const Execution& execution, int part) const {
  const graph::Operand& gradient = part == 0 ? problem_.k_gradient : problem_.v_gradient;
  return {execution.addresses[gradient.id], rows_of(gradient),
          static_cast<unsigned>(forward().heads() / gradient.dims[1]),
          plan_.has_parts ? in_workspace<float>(execution, plan_.at.parts[part]) : nullptr};
}

attention::Gradient BackwardRows::query_gradient(const Execution& execution) const {
  return {execution.addresses[problem_.q_gradient.id], rows_of(problem_.q_gradient), 1, nullptr};
}

attention::QuerySums BackwardRows::query_sums(const Execution& execution) const {
  return {plan_.single_pass ? in_workspace<float>(execution, plan_.at.query_sums) : nullptr,
          plan_.query_sum_columns};
}

attention::BiasSums BackwardRows::bias_sums(const Execution& execution) const {
  if (!plan_.bias) return {};
  return plan_.bias->sums(execution, in_workspace<char>(execution, plan_.at.bias_sums));
}

std::array<const graph::SequenceOperand*, 4> BackwardRows::tensors_of(bool by_keys) const {
  if (by_keys) return {&forward().k, &forward().v, &forward().q, &problem_.output_gradient};
  return {&forward().q, &problem_.output_gradient, &forward().k, &forward().v};
}

void BackwardRows::describe_results(attention::TileOrder<attention::PassSequence>& tiles,
                                    attention::Gradient& first, attention::Gradient& second,
                                    const Execution& execution, bool by_keys) const {
  tiles = order(execution, by_keys);
  first = by_keys ? key_gradient(execution, 0) : query_gradient(execution);
  if (by_keys) second = key_gradient(execution, 1);
  if (!cuts(execution, by_keys)) return;
  tiles.cuts = (by_keys ? plan_.by_keys : plan_.by_queries).cut.cuts;
  first.parts = static_cast<float*>(execution.spare) +
                (by_keys ? 0 : plan_.by_keys.cut.spare_bytes / sizeof(float));
  if (by_keys)
    second.parts = first.parts + forward().qk_size() * tiles.shape.tokens * tiles.cuts.slots();
}

// A run that only measures dBias's terms claims its tiles from a counter of its own.
void BackwardRows::describe_pass(attention::BackwardParameters& p, const Execution& execution,
                                 bool by_keys, bool measures) const {
  describe_results(p.order, p.first, p.second, execution, by_keys);
  p.bias_sums = bias_sums(execution);
  if (measures) p.bias_sums.mode = attention::BiasSums::Mode::kFindLargest;
  p.key_rows = plan_.key_rows;
  p.score = score_parameters(forward(), execution, by_keys);
  p.mask = planned_mask(forward(), execution, by_keys);
  p.rounding = {address_of<float>(forward().weight_scale, execution),
                address_of<float>(problem_.score_gradient_scale, execution),
                address_of<attention::u32>(problem_.score_gradient_amax, execution), 0};
  p.statistics = statistics(execution);
  if (p.order.table.count > 0 && measures) ++p.order.table.claimed_tiles;
  p.unit_heads = (by_keys ? plan_.by_keys : plan_.by_queries).unit_heads;
  p.pack_shift = pack_shift(forward());
  p.heads_per_k = forward().heads() / forward().k.dims[1];
  p.heads_per_v = forward().heads() / forward().v.dims[1];
}

void BackwardRows::set_gradient_scale(attention::BackwardParameters& p, float factor) const {
  p.rounding.score_gradient_factor = gradient_scale() * factor;
  // Rounded score gradients have taken the scale in.
  p.scale = problem_.score_gradient_rounding ? 1 : p.rounding.score_gradient_factor;
}

void BackwardRows::write_statistics(const Execution& execution) const {
  attention::StatisticsParameters p = {};
  p.output = execution.addresses[forward().output.id];
  p.output_rows = rows_of(forward().output);
  p.output_gradient = execution.addresses[problem_.output_gradient.id];
  p.output_gradient_rows = rows_of(problem_.output_gradient);
  if (const auto& lse = forward().lse) {
    p.lse = static_cast<const float*>(execution.addresses[lse->id]);
    p.lse_rows = rows_of(*lse);
  }
  if (const auto& gradient = problem_.lse_gradient) {
    p.lse_gradient = static_cast<const float*>(execution.addresses[gradient->id]);
    p.lse_gradient_rows = rows_of(*gradient);
  }
  p.element = score_.element;
  p.v_size = static_cast<int>(forward().v_size());
  p.pack_shift = pack_shift(forward());
  p.heads = static_cast<int>(forward().heads());
  p.lse_scale = lse_scale();
  if (const auto& dropout = forward().dropout) p.dropout = dropout_parameters(*dropout, execution);
  p.statistics = statistics(execution);
  p.query_sums = query_sums(execution);
  p.order = row_tiles(execution, false, std::int64_t{4} * tile_queries());
  launch(BackwardHelper::kStatistics, row_shape(plan_.by_queries.row_blocks * p.order.slices.value),
         p, execution);
}

void BackwardRows::clear_query_sums(const Execution& execution) const {
  const attention::ClearingParameters p = {
      query_sums(execution).data, forward().heads() * plan_.query_rows * plan_.query_sum_columns};
  launch(BackwardHelper::kClearing, row_shape(plan_.by_queries.row_blocks), p, execution);
}

void BackwardRows::round_query_sums(const Execution& execution, float factor,
                                    bool& is_beside) const {
  const attention::QuerySumsParameters p = {
      .sums = query_sums(execution),
      .query_rows = plan_.query_rows,
      .gradient = query_gradient(execution),
      .element = score_.element,
      .qk_size = static_cast<int>(forward().qk_size()),
      .pack_shift = pack_shift(forward()),
      .scale = problem_.score_gradient_rounding ? 1 : gradient_scale() * factor,
      .order = row_tiles(execution, false, tile_queries() * forward().qk_size() / 8)};
  launch_after_passes(BackwardHelper::kQuerySums,
                      plan_.by_queries.row_blocks * p.order.slices.value, p, execution, is_beside);
}

void BackwardRows::sum_cut_tiles(const Execution& execution, bool by_keys, bool& is_beside) const {
  const PassTiles& tiles = by_keys ? plan_.by_keys : plan_.by_queries;
  attention::CutSumsParameters p = {};
  describe_results(p.order, p.gradients[0], p.gradients[1], execution, by_keys);
  p.sizes[0] = static_cast<int>(forward().qk_size());
  p.sizes[1] = static_cast<int>(forward().v_size());
  p.element = score_.element;
  p.by_keys = by_keys;
  p.unit_heads = tiles.unit_heads;
  p.pack_shift = by_keys ? 0 : pack_shift(forward());
  p.blocks_per_tile = tiles.cut.merging_blocks;
  launch_after_passes(BackwardHelper::kCutSums, tiles.cut.merging_shape().blocks, p, execution,
                      is_beside);
}

void BackwardRows::sum_parts(const Execution& execution, bool& is_beside) const {
  const PassTiles& tiles = plan_.by_keys;
  const std::int64_t items =
      tiles.order.shape.tokens * std::max(forward().qk_size(), forward().v_size()) / 4;
  const attention::PartsParameters p = {
      .gradients = {key_gradient(execution, 0), key_gradient(execution, 1)},
      .sizes = {static_cast<int>(forward().qk_size()), static_cast<int>(forward().v_size())},
      .key_rows = plan_.key_rows,
      .element = score_.element,
      .unit_heads = tiles.unit_heads,
      .order = row_tiles(execution, true, items * tiles.unit_heads / sharing_heads(forward()), 2)};
  launch_after_passes(BackwardHelper::kParts, tiles.row_blocks * p.order.slices.value, p, execution,
                      is_beside);
}

void BackwardRows::clear_bias_sums(const Execution& execution) const {
  if (!plan_.bias) return;
  plan_.bias->clear(helper(BackwardHelper::kBias), execution,
                    in_workspace<char>(execution, plan_.at.bias_sums));
}

void BackwardRows::write_sink_gradient(const Execution& execution, bool& is_beside) const {
  const auto& gradient = problem_.sinks_gradient;
  if (!gradient) return;
  const attention::SinkParameters p = {.layout = aligned_layout(problem_, execution),
                                       .workspace = plan_.packing,
                                       .statistics = statistics(execution),
                                       .lse_scale = lse_scale(),
                                       .sinks = score_parameters(forward(), execution).sinks,
                                       .gradient = execution.addresses[gradient->id],
                                       .gradient_stride = gradient->strides[0]};
  launch_after_passes(BackwardHelper::kSinks, static_cast<unsigned>(forward().heads()), p,
                      execution, is_beside);
}

}  // namespace treadle::engines::sm90
