// Chooses the size of the transforms, and which spectra are worth keeping.
#include <algorithm>
#include <bit>

#include "engines/causal_conv/cuda_plan.h"
#include "engines/knobs.h"
#include "support/text.h"

namespace treadle::engines::conv {
namespace {

using enum graph::CausalConv::Role;
using causal_conv::kFewestPoints;
using causal_conv::kMostPoints;
using Source = FftPlan::Source;
using std::int64_t;
using support::concat;

class FftPlanner {
 public:
  FftPlanner(const Problem& problem, int capability, int points, int blocks_per_sm)
      : problem_(problem),
        capability_(capability),
        points_(points),
        blocks_per_sm_(blocks_per_sm) {}

  FftPlan run() {
    const int64_t taps = std::min(problem_.width, problem_.tokens);
    // With one chunk of taps, each spectrum of a signal is used once in each result.
    const bool is_cut = taps > points_;
    const bool backward = problem_.is_backward();
    Source signal = source_of(backward ? kOutputGradient : kX, problem_.tokens, backward ? 0 : -1);
    if (is_cut) keep(signal, true);
    if (const Role result = backward ? kXGradient : kOutput; problem_.has(result)) {
      Source filter = source_of(kWeight, taps, 0);
      keep(filter, false);
      convolve(signal, filter, result, is_cut);
    }
    if (problem_.has(kWeightGradient)) {
      Source x = source_of(kX, problem_.tokens, 0);
      if (is_cut) keep(x, false);
      convolve(signal, x, kWeightGradient, true);
    }
    return std::move(plan_);
  }

 private:
  [[nodiscard]] Source source_of(Role role, int64_t tokens, int first_chunk) const {
    const auto count = static_cast<int>(tokens);
    const auto batch = static_cast<int>(problem_[role].dims[0]);
    return {role, {{}, count, batch, tile::ceil_div(count, points_), first_chunk, nullptr}, {}};
  }

  [[nodiscard]] std::string type_of(Role role) const { return type_text(problem_[role].type); }

  void add(const std::string& name, const std::string& body, int64_t blocks, bool sums,
           const FftPlan::Step& step) {
    if (blocks == 0) return;
    const int threads = points_ / causal_conv::kThreadPoints;
    // Without sums two of the largest blocks fit, and each hides the other's loads.
    const int fitting = sums ? std::max(384 / threads, 1) : tile::ceil_div(768, threads);
    const int blocks_per_sm = blocks_per_sm_ > 0 ? blocks_per_sm_ : fitting;
    const KernelText text = {.entry = "treadle_conv_" + name,
                             .header = "causal_conv/long.cuh",
                             .name_space = "treadle::causal_conv",
                             .parameter_type = "FftParameters",
                             .launch_bounds = concat(threads, ", ", blocks_per_sm),
                             .body = body};
    plan_.launches.push_back(
        {{portable_source(text, capability_), causal_conv::fft_shared_bytes(points_)},
         blocks,
         threads});
    plan_.steps.push_back(step);
  }

  void keep(Source& kept, bool is_window) {
    const int64_t count = problem_.channels * kept.source.batch * kept.source.chunks;
    kept.spectra = plan_.workspace.take(count * points_, 2 * sizeof(float));
    add("spectra",
        concat("Spectra<", points_, ">::keep<", type_of(kept.role), ", ", is_window,
               ">(parameters.signal);"),
        count, false, {kept, kept, {}, {}});
  }

  void convolve(const Source& signal, const Source& filter, Role result, bool sums) {
    const auto& dims = problem_[result].dims;
    causal_conv::FftParameters parameters = {};
    parameters.result_tokens = static_cast<int>(dims[2]);
    const int chunks = tile::ceil_div(parameters.result_tokens, points_);
    const int64_t blocks = dims[0] * dims[1] * chunks;
    if (blocks == 0) return;
    parameters.result_batch = tile::Divisor::of(static_cast<int>(dims[0]));
    parameters.result_chunks = tile::Divisor::of(chunks);
    parameters.summed = filter.source.batch;
    const std::string config = FieldList()
                                   .add("points", points_)
                                   .add("correlates", problem_.is_backward())
                                   .add("signal_is_kept", signal.spectra.has_value())
                                   .add("filter_is_kept", filter.spectra.has_value())
                                   .add("sums", sums)
                                   .text();
    add("fft",
        concat("convolve_long<", type_of(signal.role), ", ", type_of(filter.role), ", ",
               type_of(result), ", FftConfig", config, ">(parameters);"),
        blocks, sums, {signal, filter, result, parameters});
  }

  const Problem& problem_;
  int capability_;
  int points_;
  /// 0 chooses for each kernel.
  int blocks_per_sm_;
  FftPlan plan_;
};

}  // namespace

FftPlan plan_fft(const Problem& problem, const runtime::DeviceFacts& device, Knobs knobs) {
  auto points = static_cast<unsigned>(
      std::clamp<int64_t>(std::min(problem.width, problem.tokens), kFewestPoints, kMostPoints));
  take_knob(knobs, "points", points, kFewestPoints, kMostPoints, kFewestPoints);
  int blocks_per_sm = 0;
  take_knob(knobs, "blocks", blocks_per_sm, 0, 16);
  refuse_unknown_knobs(knobs, "cuda");
  return FftPlanner(problem, device.capability, static_cast<int>(std::bit_ceil(points)),
                    blocks_per_sm)
      .run();
}

}  // namespace treadle::engines::conv
