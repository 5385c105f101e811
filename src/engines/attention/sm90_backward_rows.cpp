#include "engines/attention/sm90_backward_rows.h"

#include <algorithm>
#include <numbers>

#include "engines/attention/batch_layout.h"
#include "engines/attention/bias_sums.h"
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
  if (plan_.by_queries.order.table.count > 0) helpers.push_back(BackwardHelper::kTables);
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
  if (plan_.single_pass) round_query_sums(execution, factor);
  if (plan_.has_parts) sum_parts(execution);
  write_sink_gradient(execution);
}

attention::TileOrder<attention::PassSequence> BackwardRows::order(const Execution& execution,
                                                                  bool by_keys) const {
  auto order = (by_keys ? plan_.by_keys : plan_.by_queries).order;
  if (order.table.count > 0) {
    place_table(order.table, in_workspace<char>(execution, plan_.at.tables[by_keys ? 1 : 0]));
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
  attention::BiasSums sums = plan_.bias_sums;
  sums.data = in_workspace<char>(execution, plan_.at.bias_sums);
  sums.largest = in_workspace<unsigned>(execution, plan_.at.largest_bias_term);
  return sums;
}

std::array<const graph::SequenceOperand*, 4> BackwardRows::tensors_of(bool by_keys) const {
  if (by_keys) return {&forward().k, &forward().v, &forward().q, &problem_.output_gradient};
  return {&forward().q, &problem_.output_gradient, &forward().k, &forward().v};
}

// A run that only measures dBias's terms claims its tiles from a counter of its own.
void BackwardRows::describe_pass(attention::BackwardParameters& p, const Execution& execution,
                                 bool by_keys, bool measures) const {
  if (by_keys) {
    p.first = key_gradient(execution, 0);
    p.second = key_gradient(execution, 1);
  } else {
    p.first = query_gradient(execution);
  }
  p.bias_sums = bias_sums(execution);
  if (measures) p.bias_sums.mode = attention::BiasSums::Mode::kFindLargest;
  p.key_rows = plan_.key_rows;
  p.score = score_parameters(forward(), execution, by_keys);
  p.mask = planned_mask(forward(), execution, by_keys);
  p.rounding = {address_of<float>(forward().weight_scale, execution),
                address_of<float>(problem_.score_gradient_scale, execution),
                address_of<attention::u32>(problem_.score_gradient_amax, execution), 0};
  p.statistics = statistics(execution);
  p.order = order(execution, by_keys);
  if (p.order.table.count > 0 && measures) ++p.order.table.claimed_tiles;
  const PassTiles& tiles = by_keys ? plan_.by_keys : plan_.by_queries;
  if (tiles.cut && execution.spare != nullptr) {
    p.order.cuts = tiles.cut.cuts;
    p.first.parts = static_cast<float*>(execution.spare);
    if (by_keys) {
      p.second.parts =
          p.first.parts + forward().qk_size() * p.order.shape.tokens * p.order.cuts.slots();
    }
  }
  p.unit_heads = tiles.unit_heads;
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
  p.order = order(execution, false);
  launch(BackwardHelper::kStatistics,
         {.blocks = plan_.by_queries.row_blocks,
          .threads = attention::kRowThreads,
          .overlaps_previous = overlaps()},
         p, execution);
}

void BackwardRows::clear_query_sums(const Execution& execution) const {
  const attention::ClearingParameters p = {
      query_sums(execution).data, forward().heads() * plan_.query_rows * plan_.query_sum_columns};
  launch(BackwardHelper::kClearing,
         {.blocks = plan_.by_queries.row_blocks,
          .threads = attention::kRowThreads,
          .overlaps_previous = overlaps()},
         p, execution);
}

void BackwardRows::round_query_sums(const Execution& execution, float factor) const {
  const attention::QuerySumsParameters p = {
      .sums = query_sums(execution),
      .query_rows = plan_.query_rows,
      .gradient = query_gradient(execution),
      .element = score_.element,
      .qk_size = static_cast<int>(forward().qk_size()),
      .pack_shift = pack_shift(forward()),
      .scale = problem_.score_gradient_rounding ? 1 : gradient_scale() * factor,
      .order = order(execution, false)};
  launch(BackwardHelper::kQuerySums,
         {.blocks = plan_.by_queries.row_blocks, .threads = attention::kRowThreads}, p, execution);
}

void BackwardRows::sum_cut_tiles(const attention::BackwardParameters& pass,
                                 const Execution& execution, bool by_keys) const {
  const CutPlan& cut = (by_keys ? plan_.by_keys : plan_.by_queries).cut;
  const attention::CutSumsParameters p = {
      .gradients = {pass.first, pass.second},
      .sizes = {static_cast<int>(forward().qk_size()), static_cast<int>(forward().v_size())},
      .element = score_.element,
      .by_keys = by_keys,
      .unit_heads = pass.unit_heads,
      .pack_shift = by_keys ? 0 : pass.pack_shift,
      .order = pass.order,
      .blocks_per_tile = cut.merging_blocks};
  launch(BackwardHelper::kCutSums, cut.merging_shape(), p, execution);
}

void BackwardRows::sum_parts(const Execution& execution) const {
  const attention::PartsParameters p = {
      .gradients = {key_gradient(execution, 0), key_gradient(execution, 1)},
      .sizes = {static_cast<int>(forward().qk_size()), static_cast<int>(forward().v_size())},
      .key_rows = plan_.key_rows,
      .element = score_.element,
      .unit_heads = plan_.by_keys.unit_heads,
      .order = order(execution, true)};
  launch(BackwardHelper::kParts,
         {.blocks = plan_.by_keys.row_blocks, .threads = attention::kRowThreads}, p, execution);
}

void BackwardRows::clear_or_round_bias_sums(const Execution& execution, bool round) const {
  const auto& gradient = problem_.bias_gradient;
  if (!gradient) return;
  launch_on_bias_sums(*helpers_[static_cast<int>(BackwardHelper::kBias)], bias_sums(execution),
                      *gradient, round, execution);
}

void BackwardRows::write_sink_gradient(const Execution& execution) const {
  const auto& gradient = problem_.sinks_gradient;
  if (!gradient) return;
  const attention::SinkParameters p = {.layout = aligned_layout(problem_, execution),
                                       .workspace = plan_.packing,
                                       .statistics = statistics(execution),
                                       .lse_scale = lse_scale(),
                                       .sinks = score_parameters(forward(), execution).sinks,
                                       .gradient = execution.addresses[gradient->id],
                                       .gradient_stride = gradient->strides[0]};
  launch(BackwardHelper::kSinks,
         {.blocks = static_cast<unsigned>(forward().heads()), .threads = attention::kRowThreads}, p,
         execution);
}

}  // namespace treadle::engines::sm90
