// Launches the Hopper backward kernels: the tables if lengths are on the device, each query's
// statistics, the passes, and whatever sums remain.
#include "engines/attention/sm90_backward.h"

#include <algorithm>
#include <array>
#include <numbers>
#include <vector>

#include "engines/attention/batch_layout.h"
#include "engines/attention/sm90_backward_config.h"
#include "engines/attention/sm90_backward_plan.h"
#include "engines/attention/sm90_common.h"
#include "engines/attention/sm90_support.h"
#include "engines/knobs.h"
#include "engines/row_window_map.h"

namespace treadle::engines {
namespace {

using attention::BackwardConfig;
using attention::BackwardParameters;
using attention::BiasSums;
using graph::AttentionBackwardProblem;
using sm90::BackwardHelper;
using sm90::rows_of;

// A map of tile/row_window.h, with a box of 16 rows of one panel.
void encode_query_sums_map(const attention::QuerySums& sums, tile::TensorMap& map) {
  const auto columns = static_cast<std::uint64_t>(sums.columns);
  runtime::encode_tensor_map({.type = DataType::kFloat32,
                              .rank = 5,
                              .extents = {columns, 1, 16, tile::kOffsetSteps, tile::kOffsetSteps},
                              .strides = {0, columns * sizeof(float), tile::kFineStepBytes,
                                          tile::kOffsetSteps * tile::kFineStepBytes},
                              .box = {attention::QuerySums::kPanelColumns, 1, 16, 1, 1},
                              .swizzle_bytes = 128},
                             sums.data, map);
}

class Sm90Backward final : public Executable {
 public:
  Sm90Backward(const AttentionBackwardProblem& problem, std::vector<BackwardConfig> passes,
               const sm90::BackwardPlan& plan, int device)
      : problem_(problem),
        function_(problem.forward, sm90::ScoreFunction::Pass::kBackward),
        passes_(std::move(passes)),
        plan_(plan) {
    std::vector<BackwardHelper> helpers = {BackwardHelper::kStatistics};
    if (passes_[0].device_lengths) helpers.push_back(BackwardHelper::kTables);
    // What other lengths would need is loaded too, so that none of them compiles.
    if (std::min(forward().k.dims[1], forward().v.dims[1]) < forward().heads()) {
      helpers.push_back(BackwardHelper::kParts);
    }
    if (passes_.back().sums_queries) helpers.push_back(BackwardHelper::kQuerySums);
    if (problem.sinks_gradient) helpers.push_back(BackwardHelper::kSinks);
    if (problem.bias_gradient) helpers.push_back(BackwardHelper::kBias);

    std::vector<runtime::KernelRequest> requests;
    requests.reserve(passes_.size() + helpers.size());
    for (const BackwardConfig& pass : passes_)
      requests.push_back(sm90::pass_kernel(pass, function_));
    for (const BackwardHelper helper : helpers) requests.push_back(sm90::helper_kernel(helper));
    kernels_ = runtime::load_kernels(requests, device);
    for (std::size_t i = 0; i < helpers.size(); ++i) {
      helpers_[static_cast<int>(helpers[i])] = kernels_[passes_.size() + i];
    }
    for (const BackwardConfig& pass : passes_) {
      const int heads = pass.by_keys ? 1 : plan.by_queries.unit_heads;
      const auto tensors = tensors_of(pass);
      for (int i = 0; i < 4; ++i) {
        maps_.emplace_back(*tensors[i],
                           rows_of(*tensors[i], i < 2 ? 64 / heads : pass.block).window,
                           i < 2 ? heads : 1);
      }
    }
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return plan_.at.end; }

  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    const std::array tiled = {forward().q.id,
                              forward().k.id,
                              forward().v.id,
                              forward().output.id,
                              problem_.output_gradient.id,
                              problem_.q_gradient.id,
                              problem_.k_gradient.id,
                              problem_.v_gradient.id};
    return std::ranges::count(tiled, operand.id) > 0 ? 16 : size_of(operand.type);
  }

  void run(const Execution& execution) const override {
    if (order(execution, false).table.count > 0) {
      const attention::BackwardTableParameters tables = {
          sm90::aligned_layout(problem_, execution),
          plan_.packing,
          {order(execution, false), order(execution, true)}};
      launch(BackwardHelper::kTables, {.blocks = 2, .threads = attention::kTableThreads}, tables,
             execution);
    }
    write_statistics(execution);
    if (plan_.single_pass) {
      run_pass(execution, 2);
      round_query_sums(execution);
    } else {
      run_pass(execution, 1);
      clear_or_round_bias_sums(execution, false);
      if (plan_.bias_sums.mode == BiasSums::Mode::kFixedPoint) run_pass(execution, 0, true);
      run_pass(execution, 0);
      clear_or_round_bias_sums(execution, true);
    }
    if (plan_.has_parts) sum_parts(execution);
    write_sink_gradient(execution);
  }

 private:
  [[nodiscard]] const graph::AttentionProblem& forward() const { return problem_.forward; }

  // Held qk and v, then streamed qk and v.
  [[nodiscard]] std::array<const graph::SequenceOperand*, 4> tensors_of(
      const BackwardConfig& pass) const {
    if (pass.by_keys) return {&forward().k, &forward().v, &forward().q, &problem_.output_gradient};
    return {&forward().q, &problem_.output_gradient, &forward().k, &forward().v};
  }

  template <class T>
  static T* in_workspace(const Execution& execution, std::size_t offset) {
    return reinterpret_cast<T*>(static_cast<char*>(execution.workspace) + offset);
  }

  template <class Parameters>
  void launch(BackwardHelper helper, const runtime::LaunchShape& shape,
              const Parameters& parameters, const Execution& execution) const {
    helpers_[static_cast<int>(helper)]->launch(shape, &parameters, execution.stream);
  }

  [[nodiscard]] attention::TileOrder<attention::PassSequence> order(const Execution& execution,
                                                                    bool by_keys) const {
    auto order = (by_keys ? plan_.by_keys : plan_.by_queries).order;
    if (order.table.count > 0) {
      sm90::place_table(order.table,
                        in_workspace<char>(execution, plan_.at.tables[by_keys ? 1 : 0]));
    }
    return order;
  }

  [[nodiscard]] attention::Statistics statistics(const Execution& execution) const {
    return {in_workspace<attention::QueryStatistics>(execution, plan_.at.statistics),
            forward().dropout ? in_workspace<attention::DropoutRow>(execution, plan_.at.dropout)
                              : nullptr,
            plan_.query_rows};
  }

  [[nodiscard]] float lse_scale() const {
    return passes_[0].score.natural() ? 1 : std::numbers::log2e_v<float>;
  }

  // `part` is 0 for dK and 1 for dV.
  [[nodiscard]] attention::Gradient key_gradient(const Execution& execution, int part) const {
    const graph::Operand& gradient = part == 0 ? problem_.k_gradient : problem_.v_gradient;
    return {execution.addresses[gradient.id], rows_of(gradient),
            static_cast<unsigned>(forward().heads() / gradient.dims[1]),
            plan_.has_parts ? in_workspace<float>(execution, plan_.at.parts[part]) : nullptr};
  }

  [[nodiscard]] attention::Gradient query_gradient(const Execution& execution) const {
    return {execution.addresses[problem_.q_gradient.id], rows_of(problem_.q_gradient), 1, nullptr};
  }

  [[nodiscard]] attention::QuerySums query_sums(const Execution& execution) const {
    return {plan_.single_pass ? in_workspace<float>(execution, plan_.at.query_sums) : nullptr,
            plan_.query_sum_columns};
  }

  [[nodiscard]] BiasSums bias_sums(const Execution& execution) const {
    BiasSums sums = plan_.bias_sums;
    sums.data = in_workspace<char>(execution, plan_.at.bias_sums);
    sums.largest = in_workspace<unsigned>(execution, plan_.at.largest_bias_term);
    return sums;
  }

  void write_statistics(const Execution& execution) const {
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
    p.element = passes_[0].score.element;
    p.v_size = passes_[0].v_size;
    p.pack_shift = sm90::pack_shift(forward());
    p.heads = static_cast<int>(forward().heads());
    p.lse_scale = lse_scale();
    if (const auto& dropout = forward().dropout)
      p.dropout = dropout_parameters(*dropout, execution);
    p.statistics = statistics(execution);
    p.query_sums = query_sums(execution);
    p.order = order(execution, false);
    launch(BackwardHelper::kStatistics,
           {.blocks = plan_.by_queries.row_blocks,
            .threads = attention::kRowThreads,
            .overlaps_previous = true},
           p, execution);
  }

  // A run that only measures dBias's terms claims its tiles from a counter of its own.
  void run_pass(const Execution& execution, std::size_t index, bool measures = false) const {
    const BackwardConfig& pass = passes_[index];
    const sm90::PassTiles& tiles = pass.by_keys ? plan_.by_keys : plan_.by_queries;
    attention::WithFunction<BackwardParameters> p = {};
    const auto tensors = tensors_of(pass);
    const std::array maps = {&p.held_qk_map, &p.held_v_map, &p.streamed_qk_map, &p.streamed_v_map};
    const std::array rows = {&p.held_qk, &p.held_v, &p.streamed_qk, &p.streamed_v};
    for (int i = 0; i < 4; ++i) {
      const RowWindowMap& map = maps_[4 * index + i];
      map.encode(sm90::map_base(*tensors[i], execution, execution.workspace), *maps[i]);
      *rows[i] = rows_of(*tensors[i], map.box_rows());
    }
    if (pass.by_keys) {
      p.first = key_gradient(execution, 0);
      p.second = key_gradient(execution, 1);
    } else {
      p.first = query_gradient(execution);
      p.bias_sums = bias_sums(execution);
      if (measures) p.bias_sums.mode = BiasSums::Mode::kFindLargest;
    }
    if (pass.sums_queries) encode_query_sums_map(query_sums(execution), p.query_sums_map);
    p.key_rows = plan_.key_rows;
    p.score = sm90::score_parameters(forward(), execution, pass.by_keys);
    p.scale = static_cast<float>(forward().scale) * function_.bind(p, execution);
    p.rounding = {address_of<float>(forward().weight_scale, execution),
                  address_of<float>(problem_.score_gradient_scale, execution),
                  address_of<attention::u32>(problem_.score_gradient_amax, execution), p.scale};
    // Rounded score gradients have taken the scale in.
    if (problem_.score_gradient_rounding) p.scale = 1;
    p.statistics = statistics(execution);
    p.order = order(execution, pass.by_keys);
    if (pass.device_lengths && measures) ++p.order.table.claimed_tiles;
    p.unit_heads = tiles.unit_heads;
    p.pack_shift = sm90::pack_shift(forward());
    p.heads_per_k = forward().heads() / forward().k.dims[1];
    p.heads_per_v = forward().heads() / forward().v.dims[1];
    kernels_[index]->launch({.blocks = tiles.blocks,
                             .threads = static_cast<unsigned>(pass.threads()),
                             .overlaps_previous = true},
                            &p, execution.stream);
  }

  void round_query_sums(const Execution& execution) const {
    const attention::QuerySumsParameters p = {
        .sums = query_sums(execution),
        .query_rows = plan_.query_rows,
        .gradient = query_gradient(execution),
        .element = passes_[0].score.element,
        .qk_size = passes_[0].qk_size,
        .pack_shift = sm90::pack_shift(forward()),
        .scale = problem_.score_gradient_rounding ? 1 : static_cast<float>(forward().scale),
        .order = order(execution, false)};
    launch(BackwardHelper::kQuerySums,
           {.blocks = plan_.by_queries.row_blocks, .threads = attention::kRowThreads}, p,
           execution);
  }

  void sum_parts(const Execution& execution) const {
    const attention::PartsParameters p = {
        .gradients = {key_gradient(execution, 0), key_gradient(execution, 1)},
        .sizes = {passes_[0].qk_size, passes_[0].v_size},
        .key_rows = plan_.key_rows,
        .element = passes_[0].score.element,
        .unit_heads = plan_.by_keys.unit_heads,
        .order = order(execution, true)};
    launch(BackwardHelper::kParts,
           {.blocks = plan_.by_keys.row_blocks, .threads = attention::kRowThreads}, p, execution);
  }

  void clear_or_round_bias_sums(const Execution& execution, bool round) const {
    const auto& gradient = problem_.bias_gradient;
    if (!gradient) return;
    attention::BiasParameters p = {};
    p.sums = bias_sums(execution);
    p.gradient = round ? execution.addresses[gradient->id] : nullptr;
    p.type = sm90::scalar_of(gradient->type);
    std::ranges::copy(gradient->dims, p.dims);
    std::ranges::copy(gradient->strides, p.strides);
    const auto blocks = tile::ceil_div<attention::i64>(
        p.dims[0] * p.dims[1] * p.dims[2] * p.dims[3], attention::kRowThreads);
    launch(BackwardHelper::kBias,
           {.blocks = static_cast<unsigned>(tile::clamp<attention::i64>(blocks, 1, 4096)),
            .threads = attention::kRowThreads},
           p, execution);
  }

  void write_sink_gradient(const Execution& execution) const {
    const auto& gradient = problem_.sinks_gradient;
    if (!gradient) return;
    const attention::SinkParameters p = {
        .layout = sm90::aligned_layout(problem_, execution),
        .workspace = plan_.packing,
        .statistics = statistics(execution),
        .lse_scale = lse_scale(),
        .sinks = sm90::score_parameters(forward(), execution).sinks,
        .gradient = execution.addresses[gradient->id],
        .gradient_stride = gradient->strides[0]};
    launch(BackwardHelper::kSinks,
           {.blocks = static_cast<unsigned>(forward().heads()), .threads = attention::kRowThreads},
           p, execution);
  }

  AttentionBackwardProblem problem_;
  sm90::ScoreFunction function_;
  std::vector<BackwardConfig> passes_;
  sm90::BackwardPlan plan_;
  // The passes' come first.
  std::vector<const runtime::Kernel*> kernels_;
  std::array<const runtime::Kernel*, 6> helpers_ = {};
  // Four for each pass.
  std::vector<RowWindowMap> maps_;
};

std::unique_ptr<Executable> build(const AttentionBackwardProblem& problem, Device device,
                                  const Knobs& knobs) {
  Knobs unused = knobs;
  std::vector<BackwardConfig> passes = sm90::choose_passes(problem, unused);
  const sm90::BackwardPlan plan =
      sm90::plan_backward(problem, passes, runtime::device_facts(device.index), unused);
  refuse_unknown_knobs(unused, "sm90");
  return std::make_unique<Sm90Backward>(problem, std::move(passes), plan, device.index);
}

}  // namespace

const AttentionBackwardEngine kSm90AttentionBackward = {"sm90", sm90::decline_backward, build};

}  // namespace treadle::engines
