#include "engines/attention/sm90_short.h"

#include <algorithm>

#include "engines/attention/batch_layout.h"
#include "engines/attention/bias_sums.h"
#include "engines/attention/sm90_backward_rows.h"
#include "engines/attention/sm90_common.h"
#include "engines/attention/sm90_short_config.h"
#include "engines/attention/tile_cuts.h"
#include "engines/knobs.h"

namespace treadle::engines::sm90 {
namespace {

using graph::AttentionBackwardProblem;
using graph::AttentionProblem;

tile::Divisor divisor_of(std::int64_t value) { return tile::Divisor::of(static_cast<int>(value)); }

// The workspace holds the table, and then the sums of dBias.
template <class Problem, class Description>
class ShortPass : public Executable {
 public:
  /// It asks for no less workspace than the other route, which a smaller batch would take.
  ShortPass(Problem problem, const ShortPlan& plan, std::size_t other_bytes, int device)
      : problem_(std::move(problem)),
        config_(plan.config),
        warps_(plan.warps),
        table_bytes_(plan.has_table
                         ? tile::round_up<std::size_t>((graph::forward_of(problem_).batch() +
                                                        (problem_.fill_unused_rows ? 2 : 0)) *
                                                           sizeof(Description),
                                                       16)
                         : 0),
        other_bytes_(other_bytes),
        kernels_(runtime::load_kernels(plan.kernels, device)) {}

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return std::max(other_bytes_, table_bytes_);
  }

  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    return alignment_of(problem_, operand);
  }

  [[nodiscard]] std::string details() const override {
    return "  a block holds all the keys of a short sequence\n";
  }

 protected:
  [[nodiscard]] Description* table(const Execution& execution) const {
    return table_bytes_ > 0 ? static_cast<Description*>(execution.workspace) : nullptr;
  }

  template <class Parameters>
  void launch(const Parameters& p, const Execution& execution) const {
    const auto sequences = static_cast<unsigned>(p.layout.sequence_count());
    const bool has_table = p.table != nullptr;
    if (has_table) {
      constexpr unsigned kThreads = attention::kShortTableThreads;
      kernels_[1]->launch({.blocks = tile::ceil_div(sequences, kThreads), .threads = kThreads}, &p,
                          execution.stream);
    }
    kernels_[0]->launch({.blocks = sequences * p.units.value,
                         .threads = static_cast<unsigned>(32 * warps_),
                         .overlaps_previous = has_table,
                         .shared_bytes = p.at.bytes},
                        &p, execution.stream);
  }

  Problem problem_;
  attention::ShortConfig config_;
  int warps_;
  std::size_t table_bytes_, other_bytes_;
  std::vector<const runtime::Kernel*> kernels_;
};

class ShortForward final : public ShortPass<AttentionProblem, attention::Sequence> {
 public:
  using ShortPass::ShortPass;

  void run(const Execution& execution) const override {
    const auto& at = execution.addresses;
    const std::int64_t heads = problem_.heads();
    const int key_strips =
        tile::ceil_div(static_cast<int>(problem_.kv_extent()), attention::kStripRows);
    const attention::ShortForwardParameters p = {
        .q = at[problem_.q.id],
        .k = at[problem_.k.id],
        .v = at[problem_.v.id],
        .output = at[problem_.output.id],
        .lse = address_of<float>(problem_.lse, execution),
        .layout = aligned_layout(problem_, execution),
        .table = table(execution),
        .band = band_of(problem_),
        .score = score_parameters(problem_, execution),
        .at = attention::ShortForwardLayout::of(config_, key_strips, warps_),
        .warps = warps_,
        .group = divisor_of(problem_.sharing_heads()),
        .units = divisor_of(heads / problem_.sharing_heads()),
        .heads_per_k = divisor_of(heads / problem_.k.dims[1]),
        .heads_per_v = divisor_of(heads / problem_.v.dims[1])};
    launch(p, execution);
  }
};

class ShortBackward final
    : public ShortPass<AttentionBackwardProblem, attention::BackwardSequence> {
 public:
  using ShortPass::ShortPass;

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return std::max(other_bytes_, table_bytes_ + (bias_ ? bias_->workspace_bytes() : 0));
  }

  void run(const Execution& execution) const override {
    const AttentionProblem& forward = problem_.forward;
    void* const sums = in_workspace<char>(execution, table_bytes_);
    const auto& at = execution.addresses;
    const attention::ShortBackwardParameters p = {
        .q = at[forward.q.id],
        .k = at[forward.k.id],
        .v = at[forward.v.id],
        .output = at[forward.output.id],
        .output_gradient = at[problem_.output_gradient.id],
        .lse = address_of<float>(forward.lse, execution),
        .lse_gradient = address_of<float>(problem_.lse_gradient, execution),
        .q_gradient = at[problem_.q_gradient.id],
        .k_gradient = at[problem_.k_gradient.id],
        .v_gradient = at[problem_.v_gradient.id],
        .layout = aligned_layout(problem_, execution),
        .table = table(execution),
        .band = band_of(forward, true),
        .score = score_parameters(forward, execution, true),
        .scale = static_cast<float>(forward.scale),
        .bias_sums = bias_ ? bias_->sums(execution, sums) : attention::BiasSums{},
        .at = attention::ShortBackwardLayout::of(config_, warps_),
        .warps = warps_,
        .group = sharing_heads(forward),
        .units = divisor_of(forward.k.dims[1])};
    if (bias_) bias_->clear(*kernels_.back(), execution, sums);
    launch(p, execution);
    if (bias_) bias_->round(*kernels_.back(), execution, sums);
  }

 private:
  std::optional<BiasGradient> bias_ = BiasGradient::of(problem_, true);
};

template <class Pass, class Build, class Problem>
std::unique_ptr<Executable> choose_route(Build build, const Problem& problem, Device device,
                                         Knobs knobs) {
  const std::optional<ShortPlan> plan =
      plan_short(problem, runtime::device_facts(device.index), knobs);
  const bool fits = plan && plan->fits;
  // Other knobs are those of the other route.
  bool is_short = fits && plan->gains && knobs.empty();
  const bool is_forced = knobs.contains("short");
  take_knob(knobs, "short", is_short, 0, fits ? 1 : 0);
  if (is_short && is_forced) {
    refuse_unknown_knobs(knobs, "sm90");
    return std::make_unique<Pass>(problem, *plan, 0, device.index);
  }
  if (!is_short && !(plan && loads_ahead())) return build(problem, device, knobs);

  // Both routes are loaded, so that no other length compiles.
  std::vector<std::future<void>> compiles;
  for (const runtime::KernelRequest& request : plan->kernels)
    compiles.push_back(runtime::compile_ahead(request, device.index));
  std::unique_ptr<Executable> other = build(problem, device, knobs);
  if (is_short)
    return std::make_unique<Pass>(problem, *plan, other->workspace_bytes(), device.index);
  runtime::load_kernels(plan->kernels, device.index);
  return other;
}

}  // namespace

std::unique_ptr<Executable> build_short_or(decltype(AttentionEngine::build) build,
                                           const AttentionProblem& problem, Device device,
                                           const Knobs& knobs) {
  return choose_route<ShortForward>(build, problem, device, knobs);
}

std::unique_ptr<Executable> build_short_or(decltype(AttentionBackwardEngine::build) build,
                                           const AttentionBackwardProblem& problem, Device device,
                                           const Knobs& knobs) {
  return choose_route<ShortBackward>(build, problem, device, knobs);
}

}  // namespace treadle::engines::sm90
