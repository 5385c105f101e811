// Launches the Hopper backward kernels: the tables if lengths are on the device, each query's
// statistics, the passes, and whatever sums remain.
#include "engines/attention/sm90_backward.h"

#include <algorithm>
#include <array>
#include <vector>

#include "engines/attention/batch_layout.h"
#include "engines/attention/sm90_backward_config.h"
#include "engines/attention/sm90_backward_plan.h"
#include "engines/attention/sm90_backward_rows.h"
#include "engines/attention/sm90_backward_search.h"
#include "engines/attention/sm90_common.h"
#include "engines/attention/sm90_short.h"
#include "engines/attention/sm90_support.h"
#include "engines/given_spare.h"
#include "engines/knobs.h"
#include "engines/row_window_map.h"

namespace treadle::engines {
namespace {

using attention::BackwardConfig;
using attention::BackwardParameters;
using graph::AttentionBackwardProblem;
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
        plan_(plan),
        rows_(problem_, plan_, passes_[0].score) {
    std::vector<runtime::KernelRequest> requests;
    requests.reserve(2 * passes_.size());
    for (const BackwardConfig& pass : passes_)
      requests.push_back(sm90::pass_kernel(pass, function_));
    for (const BackwardConfig& pass : passes_) {
      if (plan.loads_cuts) requests.push_back(sm90::pass_kernel(sm90::that_cuts(pass), function_));
    }
    kernels_ = rows_.load_with(std::move(requests), passes_.back().sums_queries, device);
    for (const BackwardConfig& pass : passes_) {
      const int heads = pass.by_keys ? 1 : plan.by_queries.unit_heads;
      const auto tensors = rows_.tensors_of(pass.by_keys);
      for (int i = 0; i < 4; ++i) {
        maps_.emplace_back(*tensors[i],
                           rows_of(*tensors[i], i < 2 ? 64 / heads : pass.block).window,
                           i < 2 ? heads : 1);
      }
    }
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return plan_.at.end; }

  [[nodiscard]] std::size_t spare_bytes() const override { return plan_.spare_bytes(); }

  [[nodiscard]] std::string details() const override {
    return plan_.by_keys.cut.details("queries") + plan_.by_queries.cut.details("keys");
  }

  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    return sm90::alignment_of(problem_, operand);
  }

  void run(const Execution& execution) const override {
    rows_.run<BackwardParameters>(execution, function_, [&](BackwardParameters& p, bool by_keys) {
      launch_pass(p, execution, plan_.single_pass ? passes_.size() - 1 : (by_keys ? 1 : 0));
    });
  }

 private:
  void launch_pass(BackwardParameters& p, const Execution& execution, std::size_t index) const {
    const BackwardConfig& pass = passes_[index];
    const sm90::PassTiles& tiles = pass.by_keys ? plan_.by_keys : plan_.by_queries;
    const auto tensors = rows_.tensors_of(pass.by_keys);
    const std::array maps = {&p.held_qk_map, &p.held_v_map, &p.streamed_qk_map, &p.streamed_v_map};
    const std::array rows = {&p.held_qk, &p.held_v, &p.streamed_qk, &p.streamed_v};
    for (int i = 0; i < 4; ++i) {
      const RowWindowMap& map = maps_[4 * index + i];
      map.encode(sm90::map_base(*tensors[i], execution, execution.workspace), *maps[i]);
      *rows[i] = rows_of(*tensors[i], map.box_rows());
    }
    if (pass.sums_queries) encode_query_sums_map(rows_.query_sums(execution), p.query_sums_map);
    const bool cuts = p.order.cuts.count > 0;
    kernels_[cuts ? passes_.size() + index : index]->launch(
        {.blocks = cuts ? tiles.cut.blocks : tiles.blocks,
         .threads = static_cast<unsigned>(pass.threads()),
         .overlaps_previous = true},
        &p, execution.stream);
  }

  AttentionBackwardProblem problem_;
  sm90::ScoreFunction function_;
  std::vector<BackwardConfig> passes_;
  sm90::BackwardPlan plan_;
  sm90::BackwardRows rows_;
  // Those of the passes, and then perhaps their twins that cut.
  std::vector<const runtime::Kernel*> kernels_;
  // Four for each pass.
  std::vector<RowWindowMap> maps_;
};

// The plan that sets the least workspace does not follow the estimates for cuts and small problems.
std::unique_ptr<Executable> build(const AttentionBackwardProblem& problem, Device device,
                                  const Knobs& knobs) {
  const runtime::DeviceFacts& facts = runtime::device_facts(device.index);
  Knobs unused = knobs;
  const std::vector<BackwardConfig> passes = sm90::choose_passes(problem, unused);
  Knobs for_frugal = unused;
  const sm90::SinglePass route = sm90::choose_single_pass(problem);
  if (route != sm90::SinglePass::kAlways) for_frugal.try_emplace("single_pass", 0);
  const sm90::BackwardPlan frugal = sm90::plan_backward(problem, passes, facts, for_frugal);

  if (knobs.empty()) unused = sm90::search_small_backward(problem, passes, facts);
  const bool may_join_heads = !unused.contains("unit_heads");
  const sm90::BackwardPlan whole =
      sm90::plan_backward(problem, passes, facts, unused, /*has_spare=*/true);
  const sm90::BackwardPlan fast =
      sm90::with_cuts(whole, problem, passes, may_join_heads, facts, unused);
  refuse_unknown_knobs(unused, "sm90");

  const auto executable_of = [&](const sm90::BackwardPlan& plan) {
    std::vector<BackwardConfig> loaded = passes;
    if (!sm90::loads_ahead())
      std::erase_if(loaded,
                    [&](const auto& pass) { return pass.sums_queries != plan.single_pass; });
    return std::make_unique<Sm90Backward>(problem, std::move(loaded), plan, device.index);
  };
  std::unique_ptr<Executable> best = executable_of(fast);
  // Callers of these may count on any size from the least up, whatever the search finds.
  const bool is_large = passes.back().sums_queries && route == sm90::SinglePass::kGivenSpare &&
                        !knobs.contains("single_pass");
  if (!is_large && fast.single_pass == frugal.single_pass &&
      fast.by_keys.unit_heads == frugal.by_keys.unit_heads)
    return best;
  return std::make_unique<GivenSpare>(std::move(best), executable_of(frugal), is_large);
}

}  // namespace

const AttentionBackwardEngine kSm90AttentionBackward = {"sm90", sm90::decline_backward,
                                                        sm90::with_short_route<build>};

}  // namespace treadle::engines
