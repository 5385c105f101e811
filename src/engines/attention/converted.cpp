#include "engines/attention/converted.h"

#include <algorithm>
#include <array>
#include <utility>

#include "engines/attention/conversion.h"
#include "engines/attention/ragged_tables.h"
#include "engines/knobs.h"
#include "graph/attention_precision.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using graph::AttentionBackwardProblem;
using graph::AttentionProblem;
using support::concat;

bool rounds(const AttentionProblem& problem) { return problem.weight_rounding.has_value(); }
bool rounds(const AttentionBackwardProblem& problem) {
  return rounds(problem.forward) || problem.score_gradient_rounding || problem.score_gradient_amax;
}

/// The best engine for an inner pass. If there is none, `reasons` says why.
template <class Problem>
const Engine<Problem>* inner_engine(const Problem& problem, Device device, std::string& reasons) {
  for (const Engine<Problem>* engine : engines_for(problem)) {
    const bool can_round =
        engine->name == "sm90" || engine->name == "sm80" || engine->name == "cpu";
    if (engine->name == kConvertedAttention.name || (rounds(problem) && !can_round)) continue;
    const auto reason = engine->decline(problem, device);
    if (!reason) return engine;
    reasons += concat("\n    ", engine->name, ": ", *reason);
  }
  return nullptr;
}

std::optional<std::string> decline_route(const Route& route, Device device) {
  std::string reasons;
  const auto is_served = [&](const auto& pass) {
    reasons.clear();
    return inner_engine(pass, device, reasons) != nullptr;
  };
  if (std::ranges::all_of(route.forwards, is_served) &&
      (!route.backward || is_served(*route.backward))) {
    return std::nullopt;
  }
  return "no engine takes the converted tensors" + reasons;
}

/// On an H200 at 8192 rows, an FP8 cache that each tile of queries widens anew takes 2.6 times as
/// long. But a copy of a pool, or of a cache far longer than the queries, could be very large.
bool gains_from_widening(const AttentionProblem& problem, Device device) {
  return device.kind == Device::Kind::kCuda && !problem.paged_extent && !problem.batch_invariant &&
         problem.q_extent() >= std::max<std::int64_t>(256, problem.kv_extent() / 8);
}

Route choose_route(const AttentionProblem& problem, Device device, Knobs& knobs) {
  const bool must_widen = graph::needs_conversion(problem) ||
                          decline_route(route_for(problem, device, false), device).has_value();
  bool widens_cache = must_widen || gains_from_widening(problem, device);
  take_knob(knobs, "widens_cache", widens_cache, must_widen ? 1 : 0, 1);
  return route_for(problem, device, widens_cache);
}

Route choose_route(const AttentionBackwardProblem& problem, Device device, Knobs& /*knobs*/) {
  return route_for(problem, device);
}

std::string text_of(const Conversion& conversion) {
  if (!conversion.to) return concat("  measures ", conversion.role, '\n');
  if (conversion.transform == attention::Transform::kRoundToNvfp4) {
    return concat("  rounds ", conversion.role, " to NVFP4\n");
  }
  return concat("  converts ", conversion.role, " from ", name_of(conversion.from.type), " to ",
                name_of(conversion.to->type), '\n');
}

/// The route's tensors lie at the start of the workspace. Its passes take turns with the rest.
class Converted final : public Executable {
 public:
  /// The knobs are for the last pass.
  Converted(Route route, Device device, const Knobs& knobs) : route_(std::move(route)) {
    if (route_.prepares()) steps_.push_back(build_preparation(route_, device));
    add_conversions(route_.before, device);
    for (const AttentionProblem& pass : route_.forwards) {
      const bool is_last = &pass == &route_.forwards.back() && !route_.backward;
      add_pass(pass, device, is_last ? knobs : Knobs{});
    }
    if (route_.backward) add_pass(*route_.backward, device, knobs);
    add_conversions(route_.after, device);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    std::size_t most = 0;
    for (const auto& step : steps_) most = std::max(most, step->workspace_bytes());
    return route_.bytes + most;
  }

  [[nodiscard]] bool has_large_spare() const override {
    return std::ranges::any_of(steps_, &Executable::has_large_spare);
  }

  [[nodiscard]] std::size_t spare_bytes() const override {
    std::size_t most = 0;
    for (const auto& step : steps_) most = std::max(most, step->spare_bytes());
    return most;
  }

  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    int most = 1;
    for (const auto& step : steps_) most = std::max(most, step->alignment(operand));
    return most;
  }

  [[nodiscard]] std::string details() const override { return details_; }

  void run(const Execution& execution) const override {
    // Kept between calls, so that they allocate nothing.
    thread_local std::vector<void*> addresses;
    addresses.assign(execution.addresses.begin(), execution.addresses.begin() + route_.first_id);
    char* const space = static_cast<char*>(execution.workspace);
    for (const std::size_t offset : route_.offsets) addresses.push_back(space + offset);
    for (const auto& step : steps_)
      step->run({addresses, space + route_.bytes, execution.stream, execution.spare});
  }

 private:
  void add_conversions(const std::vector<Conversion>& conversions, Device device) {
    for (const Conversion& conversion : conversions) {
      steps_.push_back(build_conversion(route_, conversion, device));
      details_ += text_of(conversion);
    }
  }

  template <class Problem>
  void add_pass(const Problem& pass, Device device, const Knobs& knobs) {
    std::string reasons;
    const Engine<Problem>* engine = inner_engine(pass, device, reasons);
    if (engine == nullptr) throw Unsupported(*decline_route(route_, device));
    steps_.push_back(engine->build(pass, device, knobs));
    details_ += concat("  runs ", pass.kName, " on the engine ", engine->name, '\n');
  }

  const Route route_;
  std::vector<std::unique_ptr<Executable>> steps_;
  std::string details_;
};

template <class Problem>
std::optional<std::string> decline(const Problem& problem, Device device) {
  const AttentionProblem& forward = graph::forward_of(problem);
  if (!graph::is_float8(forward.q.type) && !forward.simulates_nvfp4) {
    return concat("q has type ", name_of(forward.q.type), "; it is for FP8 and simulated NVFP4");
  }
  const auto is_unpacked = [](const graph::SequenceOperand& x) {
    return x.ragged && !x.ragged->total_rows;
  };
  if (forward.mask && forward.mask->packed_queries &&
      (is_unpacked(forward.q) || is_unpacked(forward.k))) {
    return "the mask plan is packed; give q and k their total_rows, so that the copies are too";
  }
  Knobs none;
  return decline_route(choose_route(problem, device, none), device);
}

template <class Problem>
std::unique_ptr<Executable> build(const Problem& problem, Device device, const Knobs& knobs) {
  Knobs rest = knobs;
  Route route = choose_route(problem, device, rest);
  return std::make_unique<Converted>(std::move(route), device, rest);
}

}  // namespace

const AttentionEngine kConvertedAttention = {"converted", decline, with_ragged_tables<build>};
const AttentionBackwardEngine kConvertedAttentionBackward = {"converted", decline, build};

std::span<const AttentionEngine* const> engines_for(const AttentionProblem& problem) {
  static constexpr std::array kAlone = {&kConvertedAttention};
  return graph::needs_conversion(problem) ? kAlone : attention_engines();
}

std::span<const AttentionBackwardEngine* const> engines_for(
    const AttentionBackwardProblem& problem) {
  static constexpr std::array kAlone = {&kConvertedAttentionBackward};
  return graph::needs_conversion(problem.forward) ? kAlone : attention_backward_engines();
}

}  // namespace treadle::engines
