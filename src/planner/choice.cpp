#include "planner/choice.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "engines/all_gather/engines.h"
#include "engines/causal_conv/engines.h"
#include "engines/conv/engines.h"
#include "engines/delta_rule/engines.h"
#include "engines/mask_plan/engines.h"
#include "engines/quantization/engines.h"
#include "engines/selection/engines.h"
#include "engines/sparse_attention/engines.h"
#include "support/text.h"

namespace treadle::planner {
namespace {

using support::concat;

/// An engine, asked about one step.
struct Bid {
  std::string_view engine;
  std::optional<std::string> reason_to_decline;
  std::function<std::vector<Knobs>()> offer;
  std::function<std::unique_ptr<engines::Executable>(const Knobs&)> build;
};

template <class Problem>
std::vector<Bid> bids_for(const Problem& problem, Device device) {
  std::vector<Bid> bids;
  for (const auto* engine : engines::engines_for(problem)) {
    const auto offer = [&problem, engine, device] {
      return engine->offer != nullptr ? engine->offer(problem, device) : std::vector{Knobs{}};
    };
    const auto build = [&problem, engine, device](const Knobs& knobs) {
      return engine->build(problem, device, knobs);
    };
    bids.push_back({engine->name, engine->decline(problem, device), offer, build});
  }
  return bids;
}

/// Every engine's answer for every step.
class Auction {
 public:
  Auction(const std::vector<Step>& steps, Device device) : steps_(steps), device_(device) {
    for (const Step& step : steps) {
      bids_.push_back(
          std::visit([&](const auto& problem) { return bids_for(problem, device); }, step.problem));
    }
  }

  [[nodiscard]] const std::vector<Bid>& bids(std::size_t step) const { return bids_[step]; }

  [[nodiscard]] bool has(std::size_t step, std::string_view engine) const {
    return std::ranges::count(bids_[step], engine, &Bid::engine) > 0;
  }

  /// Null if none of the engines that the name allows accepts.
  [[nodiscard]] const Bid* winner(std::size_t step, std::string_view engine) const {
    const bool is_named = has(step, engine);
    for (const Bid& bid : bids_[step]) {
      if (!bid.reason_to_decline && (!is_named || bid.engine == engine)) return &bid;
    }
    return nullptr;
  }

  [[nodiscard]] std::vector<const Bid*> winners(std::string_view engine) const {
    std::vector<const Bid*> all(steps_.size());
    for (std::size_t step = 0; step < all.size(); ++step) all[step] = winner(step, engine);
    return all;
  }

  /// The steps that get the caller's knobs.
  [[nodiscard]] std::vector<std::size_t> tuned_steps(std::string_view engine) const {
    std::vector<std::size_t> operations;
    std::vector<std::size_t> regions;
    for (std::size_t step = 0; step < steps_.size(); ++step) {
      if (!engine.empty() && !has(step, engine)) continue;
      (steps_[step].is_region() ? regions : operations).push_back(step);
    }
    return operations.empty() ? regions : operations;
  }

  /// The engines of those steps, each once, in the order of their lists.
  [[nodiscard]] std::vector<std::string_view> names(const std::vector<std::size_t>& steps) const {
    std::vector<std::string_view> all;
    for (const std::size_t step : steps) {
      for (const Bid& bid : bids_[step]) {
        if (std::ranges::count(all, bid.engine) == 0) all.push_back(bid.engine);
      }
    }
    return all;
  }

  void require_support(std::string_view engine) const {
    if (tuned_steps(engine).empty()) refuse_name(engine);
    for (std::size_t step = 0; step < steps_.size(); ++step) {
      if (winner(step, engine) == nullptr) refuse_step(step, engine);
    }
  }

 private:
  [[noreturn]] void refuse_name(std::string_view engine) const {
    std::vector<std::size_t> steps(steps_.size());
    std::iota(steps.begin(), steps.end(), 0);
    std::string known;
    for (const std::string_view name : names(steps)) known += concat('"', name, "\", ");
    support::refuse("engine is \"", engine, "\"; it must be one of ", known,
                    "or empty for the best");
  }

  [[noreturn]] void refuse_step(std::size_t step, std::string_view engine) const {
    std::string text =
        concat("no engine serves this ", steps_[step].name(), " on ",
               device_.kind == Device::Kind::kCpu ? "the CPU" : concat("cuda:", device_.index));
    for (const Bid& bid : bids_[step]) {
      if (has(step, engine) && bid.engine != engine) continue;
      text += concat("\n  ", bid.engine, ": ", *bid.reason_to_decline);
    }
    throw Unsupported(text);
  }

  const std::vector<Step>& steps_;
  Device device_;
  std::vector<std::vector<Bid>> bids_;
};

/// The knob sets that every tuned step offers.
std::vector<Knobs> common_offers(const Auction& auction, std::string_view engine) {
  std::optional<std::vector<Knobs>> common;
  for (const std::size_t step : auction.tuned_steps(engine)) {
    const std::vector<Knobs> offers = auction.winner(step, engine)->offer();
    if (!common) common = offers;
    std::erase_if(*common, [&](const Knobs& set) { return std::ranges::count(offers, set) == 0; });
  }
  return *common;
}

}  // namespace

std::vector<Choice> choose_engines(const std::vector<Step>& steps, const PlanOptions& options) {
  const Auction auction(steps, options.device);
  auction.require_support(options.engine);
  std::vector<Choice> choices;
  for (const Bid* winner : auction.winners(options.engine)) {
    std::string others;
    for (const Bid& bid : auction.bids(choices.size())) {
      if (&bid == winner) continue;
      others.append("  not ").append(bid.engine).append(": ");
      others += bid.reason_to_decline.value_or(&bid < winner ? "another engine was asked for"
                                                             : "it accepts, but ranks lower");
      others += '\n';
    }
    choices.push_back({winner->engine, {}, std::move(others), winner->build});
  }
  for (const std::size_t step : auction.tuned_steps(options.engine)) {
    choices[step].knobs = options.knobs;
  }
  return choices;
}

std::vector<PlanOptions> list_candidates(const std::vector<Step>& steps, Device device) {
  const Auction auction(steps, device);
  auction.require_support({});
  const std::vector<const Bid*> best = auction.winners({});
  std::vector<PlanOptions> candidates;
  std::vector<std::vector<const Bid*>> listed;
  for (const std::string_view engine : auction.names(auction.tuned_steps({}))) {
    const std::vector<const Bid*> winners = auction.winners(engine);
    if (std::ranges::count(winners, nullptr) > 0) continue;
    std::vector<Knobs> offers = common_offers(auction, engine);
    if (offers.empty()) continue;
    // Where no one name gives the default plan, the empty name does.
    if (listed.empty() && winners != best) candidates.push_back({device, {}, {}});
    for (Knobs& knobs : offers) {
      if (knobs.empty() && std::ranges::count(listed, winners) > 0) continue;
      candidates.push_back({device, std::string(engine), std::move(knobs)});
    }
    listed.insert(listed.end(), {best, winners});
  }
  if (candidates.empty()) candidates.push_back({device, {}, {}});
  return candidates;
}

}  // namespace treadle::planner
