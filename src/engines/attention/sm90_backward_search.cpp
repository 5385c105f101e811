#include "engines/attention/sm90_backward_search.h"

#include <algorithm>
#include <array>
#include <vector>

#include "engines/attention/sm90_common.h"

namespace treadle::engines::sm90 {
namespace {

// Checked against a sweep of every choice on 60 seeded shapes, on an H200.
constexpr double kLongestSeconds = 70e-6;
constexpr std::array kPartCounts = {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64};
// Two passes give the same bits in every run, which is worth a little time.
constexpr double kSinglePassHandicap = 1.03;

struct Option {
  int parts;
  LaunchEstimate launch;
};

std::vector<Option> options_of(const Workload& work, bool may_cut) {
  std::vector<Option> options;
  for (const int parts : kPartCounts) {
    const std::optional<LaunchEstimate> launch = estimate_launch(work, parts);
    if (!launch || (parts > 1 && !may_cut)) break;
    options.push_back({parts, *launch});
  }
  return options;
}

// The pass by queries runs in waves on the SMs that the other leaves, or else after it. Short
// blocks make room sooner, which brings that part of the way to a perfect balance.
double both_seconds(const LaunchEstimate& by_keys, const LaunchEstimate& by_queries, int sm_count) {
  double seconds = by_keys.seconds + by_queries.seconds;
  if (const std::int64_t idle = sm_count - by_keys.blocks; idle > 0) {
    const auto waves = static_cast<double>(tile::ceil_div(by_queries.blocks, idle));
    seconds = std::clamp(waves * by_queries.seconds, by_keys.seconds, seconds);
  }
  const double balanced = std::max(
      {by_keys.seconds, by_queries.seconds, by_keys.mean_seconds + by_queries.mean_seconds});
  return 0.7 * seconds + 0.3 * std::min(balanced, seconds);
}

class Search {
 public:
  Search(const graph::AttentionBackwardProblem& problem,
         std::span<const attention::BackwardConfig> passes, const runtime::DeviceFacts& facts)
      : problem_(problem), passes_(passes), facts_(facts) {}

  void weigh(bool single_pass, int unit_heads) {
    const Knobs choice = {{"single_pass", single_pass}, {"unit_heads", unit_heads}};
    Knobs unused = choice;
    const BackwardPlan plan = plan_backward(problem_, passes_, facts_, unused);
    const Workload keys = work_of(plan, single_pass ? passes_.back() : passes_[1]);
    const auto sum_bytes = static_cast<double>(4 * problem_.forward.heads() * plan.query_rows *
                                               plan.query_sum_columns);
    const std::vector<Option> by_queries = single_pass
                                               ? std::vector<Option>{{1, {0, 0, 0, sum_bytes}}}
                                               : options_of(work_of(plan, passes_[0]), true);
    // Splitting heads gives more turns at any length, and cutting does not.
    const bool may_cut = !plan.has_parts && (unit_heads == 1 || !is_padded(problem_.forward));
    for (Option by_keys : options_of(keys, may_cut)) {
      if (plan.has_parts) add_split_heads(by_keys.launch, keys);
      for (const Option& other : by_queries) {
        const double bytes = by_keys.launch.part_bytes + other.launch.part_bytes;
        const double seconds = (both_seconds(by_keys.launch, other.launch, facts_.sm_count) +
                                (bytes > 0 ? merge_seconds(bytes) : 0)) *
                               (single_pass ? kSinglePassHandicap : 1);
        if (seconds >= least_) continue;
        least_ = seconds;
        best_ = choice;
        if (!plan.has_parts) best_.insert({{"dk_parts", by_keys.parts}, {"dk_least_steps", 1}});
        if (!single_pass) best_.insert({{"dq_parts", other.parts}, {"dq_least_steps", 1}});
      }
    }
  }

  [[nodiscard]] const Knobs& best() const { return best_; }

 private:
  [[nodiscard]] Workload work_of(const BackwardPlan& plan,
                                 const attention::BackwardConfig& pass) const {
    return workload_of(problem_.forward, plan, pass, pass.by_keys ? plan.by_keys : plan.by_queries,
                       facts_.sm_count);
  }

  // Every tile then leaves a part.
  static void add_split_heads(LaunchEstimate& launch, const Workload& work) {
    const std::int64_t tiles = tiles_of(work);
    launch.seconds +=
        store_seconds(work) * static_cast<double>(tile::ceil_div<std::int64_t>(tiles, work.blocks));
    launch.part_bytes = static_cast<double>(tiles * work.slot_bytes);
  }

  const graph::AttentionBackwardProblem& problem_;
  std::span<const attention::BackwardConfig> passes_;
  const runtime::DeviceFacts& facts_;
  double least_ = kLongestSeconds;
  Knobs best_;
};

}  // namespace

Knobs search_small_backward(const graph::AttentionBackwardProblem& problem,
                            std::span<const attention::BackwardConfig> passes,
                            const runtime::DeviceFacts& facts) {
  if (!passes[1].may_cut()) return {};
  // Under a narrow window one pass gains nothing for the memory that its sums take.
  const bool is_narrow =
      problem.forward.window_left && choose_single_pass(problem) == SinglePass::kNever;
  const bool may_sum_queries =
      passes.back().sums_queries && !is_narrow && !has_direct_bias_gradient(problem);
  Search search(problem, passes, facts);
  const int sharing = sharing_heads(problem.forward);
  for (int heads = sharing; heads >= 1; --heads) {
    if (sharing % heads != 0) continue;
    search.weigh(false, heads);
    if (may_sum_queries) search.weigh(true, heads);
  }
  return search.best();
}

}  // namespace treadle::engines::sm90
