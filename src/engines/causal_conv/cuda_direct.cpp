// Chooses the patches and the kernels of every form but the FFT's.
#include <algorithm>
#include <array>
#include <bit>

#include "engines/causal_conv/cuda_plan.h"
#include "engines/knobs.h"
#include "support/text.h"

namespace treadle::engines::conv {
namespace {

using enum graph::CausalConv::Role;
using Form = graph::CausalConv::Form;
using causal_conv::kMostTaps;
using causal_conv::kWarpThreads;
using std::int64_t;
using support::concat;
using tile::ceil_div;

constexpr int kSmallBlock = 128;

class Planner {
 public:
  Planner(const Problem& problem, const runtime::DeviceFacts& device)
      : problem_(problem), device_(device), p_(plan_.parameters) {
    const auto narrow = [](int64_t dim) { return static_cast<int>(dim); };
    p_.batch = narrow(problem.batch);
    p_.channels = narrow(problem.channels);
    p_.tokens = narrow(problem.tokens);
    p_.width = narrow(problem.width);
    p_.mixer_width = narrow(problem.mixer_width);
    p_.sequences = narrow(problem.has(kState) ? problem[kState].dims[0] : problem.sequences);
    p_.state_length = narrow(problem.state_length);
    p_.silu = problem.silu;
    p_.has_offsets = problem.has(kOffsets);
  }

  DirectPlan run(Knobs knobs) {
    if (problem_.form == Form::kUpdate) {
      add_update();
    } else {
      choose_patch(knobs);
      deal_patches(knobs);
      if (config_.marked) add_marks();
      problem_.is_backward() ? add_backward() : add_forward();
    }
    refuse_unknown_knobs(knobs, "cuda");
    return std::move(plan_);
  }

 private:
  [[nodiscard]] bool is_fused() const { return problem_.form == Form::kBackToBack; }
  [[nodiscard]] bool is_wide() const { return p_.width > kMostTaps; }
  [[nodiscard]] int vector_elements() const { return 16 / size_of(problem_[kX].type); }

  /// The tensor whose layout the patches follow: a scattered store costs more than such a load.
  [[nodiscard]] const graph::Operand& model() const {
    const Role result = problem_.is_backward() ? kXGradient : kOutput;
    return problem_[problem_.has(result) ? result : kX];
  }

  [[nodiscard]] bool all_take_vectors_of(int channels) const {
    const auto takes = [&](Role role) {
      if (!problem_.has(role)) return true;
      const auto& strides = problem_[role].strides;
      return strides[1] == 1 && (strides[0] | strides[2] | p_.channels) % channels == 0;
    };
    return channels == 1 ||
           std::ranges::all_of(std::array{kX, kOutput, kOutputGradient, kXGradient}, takes);
  }

  void choose_patch(Knobs& knobs) {
    const auto& strides = model().strides;
    const bool backward = problem_.is_backward();
    const int vector = vector_elements();
    config_.along_tokens = strides[2] == 1 || (strides[2] > 0 && strides[2] < strides[1]);
    config_.width = is_wide() ? 0 : p_.width;
    config_.mixer_width = p_.mixer_width;
    config_.silu = p_.silu;
    const auto& taps = problem_[kWeight].strides;
    config_.dense_weight = taps[1] == p_.width && (taps[2] == 1 || p_.width == 1) &&
                           problem_.channels * p_.width < graph::kDimLimit;
    config_.marked = problem_.has(kIds) || problem_.has(kOffsets) || has_head_slopes();

    const bool is_plain = !is_wide() && !is_fused();
    if (config_.along_tokens) {
      config_.tokens = is_plain ? vector : 8;
      if (is_plain) config_.patches = backward ? 2 : 4;
      p_.deal.shifts = strides[0] % vector != 0 || strides[1] % vector != 0;
    } else if (is_plain) {
      // Whole vectors hold so many filters that too few warps fit. On an H200, B4 T8192 D4096 W4 in
      // bfloat16 takes 133 and 251 us, against 143 and 310 with twice the channels and 8 tokens.
      // Forward, 16 tokens take 136 us.
      config_.channels = vector / (backward ? 4 : 2);
      while (!all_take_vectors_of(config_.channels)) config_.channels /= 2;
      config_.tokens = backward ? 16 : 12;
      take_knob(knobs, "channels", config_.channels, 1, vector);
      config_.channels = static_cast<int>(std::bit_floor<unsigned>(config_.channels));
    } else if (is_wide()) {
      config_.tokens = 16;
    }
    // Left to itself, ptxas would spill a few of this one's registers.
    if (is_fused() && backward) blocks_per_sm_ = 1;
    const int step = config_.along_tokens ? vector : 1;
    take_knob(knobs, "tokens", config_.tokens, step, 16, step);
    take_knob(knobs, "patches", config_.patches, 1, is_wide() ? 1 : 8);
    take_knob(knobs, "threads", config_.threads, kWarpThreads, 1024, kWarpThreads);
    take_knob(knobs, "blocks", blocks_per_sm_, 0, 16);
  }

  void deal_patches(Knobs& knobs) {
    causal_conv::Deal& deal = p_.deal;
    const int tokens = p_.tokens + (deal.shifts ? vector_elements() - 1 : 0);
    const int turns = std::max(ceil_div(tokens, config_.tokens * config_.patches), 1);
    if (config_.along_tokens) {
      deal.lane_bits = std::countr_zero(std::bit_ceil<unsigned>(std::min(turns, kWarpThreads)));
    }
    deal.channel_groups = ceil_div(p_.channels, config_.channels);
    const int team_turns = ceil_div(turns, 1 << deal.lane_bits);
    const int64_t threads_per_run = int64_t{p_.batch} * deal.channel_groups << deal.lane_bits;

    // Longer runs load the filters, and leave partial sums, less often. Short ones fill the GPU.
    int run_tokens = config_.along_tokens ? 128 : 32;
    if (problem_.is_backward()) run_tokens = std::max(128, 16 * std::min(p_.width, 1 << 12));
    const int longest = std::max(run_tokens / (config_.tokens * config_.patches), 1);
    int steps = static_cast<int>(
        std::clamp<int64_t>(threads_per_run * team_turns / (int64_t{device_.sm_count} * 1024), 1,
                            std::min(longest, 1 << 12)));
    take_knob(knobs, "steps", steps, 1, 1 << 12);
    deal.runs = ceil_div(team_turns, steps);
    deal.steps = ceil_div(team_turns, deal.runs);
    patch_threads_ = threads_per_run * deal.runs;
  }

  [[nodiscard]] bool has_head_slopes() const {
    return problem_.is_backward() && problem_.has(kState);
  }

  void add(const std::string& name, const std::string& header, const std::string& body,
           int64_t threads, int block_threads, int blocks_per_sm = 0, int shared_bytes = 0) {
    const KernelText text = {.entry = "treadle_conv_" + name,
                             .header = "causal_conv/" + header + ".cuh",
                             .name_space = "treadle::causal_conv",
                             .parameter_type = "Parameters",
                             .launch_bounds = blocks_per_sm > 0
                                                  ? concat(block_threads, ", ", blocks_per_sm)
                                                  : concat(block_threads),
                             .body = body};
    if (threads == 0) return;
    plan_.launches.push_back({{portable_source(text, device_.capability), shared_bytes},
                              ceil_div<int64_t>(threads, block_threads),
                              block_threads});
  }

  void add_patches(const std::string& pass) {
    const std::string config = FieldList()
                                   .add("along_tokens", config_.along_tokens)
                                   .add("channels", config_.channels)
                                   .add("tokens", config_.tokens)
                                   .add("patches", config_.patches)
                                   .add("width", config_.width)
                                   .add("mixer_width", config_.mixer_width)
                                   .add("silu", config_.silu)
                                   .add("marked", config_.marked)
                                   .add("threads", config_.threads)
                                   .add("dense_weight", config_.dense_weight)
                                   .text();
    std::string types = type_text(problem_[kX].type) + ", " + type_text(problem_[kWeight].type);
    std::array<std::string, 2> names = {"short", "Short"};
    if (is_fused()) {
      names = {"back_to_back", "BackToBack"};
    } else if (is_wide()) {
      names = {"wide", "Wide"};
    } else {
      types += ", " + type_text(problem_[problem_.has(kBias) ? kBias : kWeight].type);
    }
    add(pass, names[0],
        concat(names[1], '<', types, ", Config", config, ">::", pass, "(parameters);"),
        patch_threads_, config_.threads, blocks_per_sm_);
  }

  void add_marks() {
    const int64_t words = int64_t{p_.batch} * p_.words();
    plan_.marks = plan_.workspace.take(words, sizeof(causal_conv::Marks));
    add("marks", "marks", concat("write_marks(parameters, ", kSmallBlock, ");"),
        words * kWarpThreads, kSmallBlock);
  }

  void add_states(const std::string& pass) {
    // Left to choose the registers, ptxas spills a few.
    constexpr int kBlocks = 6;
    add("states_" + pass, "states",
        concat("Sequence<", config_.width, ">(parameters, ", kSmallBlock, ").", pass, "();"),
        int64_t{p_.sequences} * p_.channels, kSmallBlock, kBlocks);
  }

  void add_forward() {
    if (problem_.has(kOutput)) add_patches("forward");
    if (problem_.has(kState) || problem_.has(kFinalState)) add_states("forward");
  }

  void add_backward() {
    const bool has_sums = problem_.has(kWeightGradient) || problem_.has(kBiasGradient) ||
                          problem_.has(kMixerGradient);
    const int64_t columns = int64_t{p_.sums()} * p_.channels;
    p_.partial_rows = int64_t{p_.batch} * p_.deal.runs + (problem_.has(kState) ? p_.sequences : 0);
    if (has_sums) plan_.partials = plan_.workspace.take(p_.partial_rows * columns, sizeof(float));
    if (has_head_slopes()) {
      plan_.head_slopes =
          plan_.workspace.take(int64_t{p_.sequences} * p_.channels * (p_.width - 1), sizeof(float));
    }
    if (is_wide()) {
      const int64_t row = int64_t{p_.channels} * p_.tokens;
      plan_.slopes = plan_.workspace.take(p_.batch * row, sizeof(float));
      p_.slopes = {nullptr, row, config_.along_tokens ? p_.tokens : 1,
                   config_.along_tokens ? 1 : p_.channels, causal_conv::Type::kFloat32};
      add_patches("slopes");
      if (problem_.has(kXGradient)) add_patches("x_gradient");
      if (has_sums) add_patches("weight_gradient");
    } else {
      add_patches("backward");
    }
    if (problem_.has(kState) || problem_.has(kFinalStateGradient)) add_states("backward");
    if (!has_sums) return;
    constexpr int kThreads = causal_conv::kTotalsThreads;
    add("totals", "totals", "write_totals(parameters);",
        ceil_div<int64_t>(columns, kWarpThreads) * kThreads, kThreads, 0, kThreads * sizeof(float));
  }

  void add_update() {
    const bool is_short = p_.state_length <= 2 * kMostTaps;
    add("update", "update",
        concat("update<", type_text(problem_[kWeight].type), ", ", type_text(problem_[kState].type),
               ", 4, ", is_short ? p_.width : 0, ", ", is_short ? p_.state_length : 0,
               ">(parameters, ", kSmallBlock, ");"),
        int64_t{p_.batch} * p_.channels, kSmallBlock);
  }

  const Problem& problem_;
  const runtime::DeviceFacts& device_;
  DirectPlan plan_;
  causal_conv::Parameters& p_;
  causal_conv::Config config_;
  /// 0 leaves the registers to ptxas.
  int blocks_per_sm_ = 0;
  int64_t patch_threads_ = 0;
};

}  // namespace

DirectPlan plan_direct(const Problem& problem, const runtime::DeviceFacts& device, Knobs knobs) {
  return Planner(problem, device).run(std::move(knobs));
}

}  // namespace treadle::engines::conv
