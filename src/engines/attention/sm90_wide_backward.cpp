// Launches the Hopper backward kernels for heads above 256: each query's statistics, the schedule,
// the two kernels of each round, and whatever sums remain.
#include "engines/attention/sm90_wide_backward.h"

#include <algorithm>

#include "attention_wide/backward_parameters.h"
#include "engines/attention/sm90_backward_rows.h"
#include "engines/attention/sm90_common.h"
#include "engines/attention/sm90_support.h"
#include "engines/attention/sm90_wide_backward_plan.h"
#include "engines/knobs.h"
#include "engines/row_window_map.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

namespace wide = attention::wide_backward;
using graph::AttentionBackwardProblem;
using sm90::in_workspace;
using ScoresParameters = attention::WithFunction<wide::ScoresParameters>;

constexpr int kWidestSize = 576;

// A tensor that a kernel loads in boxes of some rows.
class InputMap {
 public:
  InputMap(const graph::SequenceOperand& tensor, std::int64_t heads, int box_rows)
      : tensor_(tensor),
        heads_per_head_(heads / tensor.dims[1]),
        map_(tensor, sm90::rows_of(tensor, box_rows).window, 1) {}

  void bind(const Execution& execution, wide::Input& input) const {
    map_.encode(sm90::map_base(tensor_, execution, execution.workspace), input.map);
    input.rows = sm90::rows_of(tensor_, map_.box_rows());
    input.heads_per_head = heads_per_head_;
  }

 private:
  const graph::SequenceOperand& tensor_;
  unsigned heads_per_head_;
  RowWindowMap map_;
};

// P and dS in the workspace. See `wide::Matrix`.
runtime::PreparedTensorMap matrices_map(DataType type, std::int64_t blocks, unsigned box_rows) {
  constexpr std::uint64_t kPanelBytes = tile::tile_bytes(wide::kTileRows, wide::kStep);
  const std::uint64_t panels = blocks * wide::kBlockPanels;
  return runtime::PreparedTensorMap({.type = type,
                                     .rank = 5,
                                     .extents = {wide::kStep, wide::kTileRows, panels, 2, 1},
                                     .strides = {tile::kPanelRowBytes, kPanelBytes,
                                                 panels * kPanelBytes, 2 * panels * kPanelBytes},
                                     .box = {wide::kStep, box_rows, 1, 1, 1},
                                     .swizzle_bytes = tile::kPanelRowBytes,
                                     .footprint = 2 * panels * kPanelBytes});
}

class WideBackward final : public Executable {
 public:
  WideBackward(AttentionBackwardProblem problem, const sm90::WideBackwardPlan& plan, int device)
      : problem_(std::move(problem)),
        function_(forward(), sm90::ScoreFunction::Pass::kBackward),
        config_(sm90::wide_backward_config(problem_, function_)),
        plan_(plan),
        rows_(problem_, plan_.rows, config_.score),
        kernels_(rows_.load_with(sm90::wide_backward_kernels(config_, function_), false, device)) {}

  [[nodiscard]] std::size_t workspace_bytes() const override { return plan_.at.end; }

  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    return sm90::alignment_of(problem_, operand);
  }

  void run(const Execution& execution) const override {
    rows_.prepare(execution);
    const wide::Schedule schedule = write_schedule(execution);
    ScoresParameters scores = scores_parameters(schedule, execution);
    wide::GradientsParameters gradients = gradients_parameters(schedule, execution);
    gradients.scale *= function_.bind(scores, execution);
    rows_.clear_bias_sums(execution);
    if (scores.bias_sums.mode == attention::BiasSums::Mode::kFixedPoint) {
      ScoresParameters measuring = scores;
      measuring.bias_sums.mode = attention::BiasSums::Mode::kFindLargest;
      for (; measuring.round < schedule.rounds; ++measuring.round) {
        launch(1, plan_.scores_blocks, &measuring, execution);
      }
    }
    for (int round = 0; round < schedule.rounds; ++round) {
      scores.round = gradients.round = round;
      gradients.carried_in = in_workspace<float>(execution, plan_.at.carried[1 - round % 2]);
      gradients.carried_out = in_workspace<float>(execution, plan_.at.carried[round % 2]);
      launch(1, plan_.scores_blocks, &scores, execution);
      launch(2, plan_.gradients_blocks, &gradients, execution);
    }
    rows_.finish(execution);
  }

 private:
  [[nodiscard]] const graph::AttentionProblem& forward() const { return problem_.forward; }

  void launch(int kernel, unsigned blocks, const void* parameters,
              const Execution& execution) const {
    kernels_[kernel]->launch(
        {.blocks = blocks, .threads = wide::kThreads, .overlaps_previous = true}, parameters,
        execution.stream);
  }

  [[nodiscard]] wide::Schedule write_schedule(const Execution& execution) const {
    wide::PlanParameters p = {.layout = sm90::aligned_layout(problem_, execution),
                              .workspace = plan_.rows.packing,
                              .schedule = plan_.schedule,
                              .most_strips = static_cast<unsigned>(plan_.extent.strips),
                              .most_key_tiles = static_cast<unsigned>(plan_.extent.key_tiles)};
    p.schedule.entries = in_workspace<wide::SequenceEntry>(execution, plan_.at.entries);
    p.schedule.strip_starts = in_workspace<int>(execution, plan_.at.strip_starts);
    p.schedule.boundaries = in_workspace<wide::Boundary>(execution, plan_.at.boundaries);
    // It may start beside the statistics, and beside no other kernel.
    const bool follows_statistics = plan_.rows.by_queries.row_blocks > 0;
    kernels_[0]->launch({.threads = wide::kPlanThreads, .overlaps_previous = follows_statistics},
                        &p, execution.stream);
    return p.schedule;
  }

  [[nodiscard]] ScoresParameters scores_parameters(const wide::Schedule& schedule,
                                                   const Execution& execution) const {
    ScoresParameters p = {};
    strip_q_.bind(execution, p.q);
    strip_output_gradient_.bind(execution, p.output_gradient);
    block_k_.bind(execution, p.k);
    block_v_.bind(execution, p.v);
    stored_matrices_.place_at(in_workspace<char>(execution, plan_.at.matrices), p.matrices);
    p.schedule = schedule;
    p.score = sm90::score_parameters(forward(), execution);
    p.statistics = rows_.statistics(execution);
    p.bias_sums = rows_.bias_sums(execution);
    return p;
  }

  [[nodiscard]] wide::GradientsParameters gradients_parameters(const wide::Schedule& schedule,
                                                               const Execution& execution) const {
    wide::GradientsParameters p = {};
    step_q_.bind(execution, p.q);
    step_k_.bind(execution, p.k);
    step_output_gradient_.bind(execution, p.output_gradient);
    loaded_matrices_.place_at(in_workspace<char>(execution, plan_.at.matrices), p.matrices);
    p.schedule = schedule;
    p.q_gradient = rows_.query_gradient(execution);
    p.k_gradient = rows_.key_gradient(execution, 0);
    p.v_gradient = rows_.key_gradient(execution, 1);
    p.key_rows = plan_.rows.key_rows;
    p.scale = static_cast<float>(forward().scale);
    p.v_scale =
        forward().dropout ? static_cast<float>(1 / (1 - forward().dropout->probability)) : 1;
    return p;
  }

  AttentionBackwardProblem problem_;
  sm90::ScoreFunction function_;
  wide::Config config_;
  sm90::WideBackwardPlan plan_;
  sm90::BackwardRows rows_;
  std::vector<const runtime::Kernel*> kernels_;
  InputMap strip_q_{forward().q, forward().heads(), wide::kTileRows};
  InputMap strip_output_gradient_{problem_.output_gradient, forward().heads(), wide::kTileRows};
  InputMap block_k_{forward().k, forward().heads(), config_.tile_keys()};
  InputMap block_v_{forward().v, forward().heads(), config_.tile_keys()};
  InputMap step_q_{forward().q, forward().heads(), wide::kStep};
  InputMap step_k_{forward().k, forward().heads(), wide::kStep};
  InputMap step_output_gradient_{problem_.output_gradient, forward().heads(), wide::kStep};
  runtime::PreparedTensorMap stored_matrices_ = matrices_map(forward().q.type, plan_.capacity, 16);
  runtime::PreparedTensorMap loaded_matrices_ = matrices_map(forward().q.type, plan_.capacity, 64);
};

std::optional<std::string> decline(const AttentionBackwardProblem& problem, Device device) {
  const graph::AttentionProblem& forward = problem.forward;
  if (auto reason = sm90::decline_backward(problem, device, kWidestSize)) return reason;
  if (std::max(forward.qk_size(), forward.v_size()) <= 256) return "it needs a head size above 256";
  const sm90::WideBackwardExtent extent = sm90::wide_backward_extent(problem);
  const std::int64_t tiles = extent.strips + extent.key_tiles;
  if (extent.blocks >= 1 << 30 || tiles >= 1 << 23 || tiles * forward.heads() >= 1 << 27) {
    return support::concat(forward.batch(), " sequences of ", forward.heads(),
                           " heads, with up to ", forward.q_extent(), " queries and ",
                           forward.kv_extent(),
                           " keys, have too many tiles; split the batch or the heads");
  }
  return std::nullopt;
}

std::unique_ptr<Executable> build(const AttentionBackwardProblem& problem, Device device,
                                  const Knobs& knobs) {
  Knobs unused = knobs;
  const sm90::WideBackwardPlan plan =
      sm90::plan_wide_backward(problem, runtime::device_facts(device.index), unused);
  refuse_unknown_knobs(unused, "sm90_wide");
  return std::make_unique<WideBackward>(problem, plan, device.index);
}

}  // namespace

const AttentionBackwardEngine kSm90WideBackward = {"sm90_wide", decline, build};

}  // namespace treadle::engines
