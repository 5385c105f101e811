// The chunked delta rule: the engines sm90 and sm80. Forward, they prepare the chunks and scan
// them. Backward, they prepare them again, scan in both directions, and take each chunk's
// gradients. That of the initial state alone needs only the reverse scan.
#include "engines/delta_rule/chunked.h"

#include <algorithm>
#include <type_traits>
#include <vector>

#include "engines/delta_rule/chunked_operands.h"
#include "engines/delta_rule/chunked_scan.h"
#include "engines/delta_rule/margins.h"
#include "engines/hopper.h"
#include "engines/knobs.h"
#include "runtime/device.h"

namespace treadle::engines {
namespace chunked {
namespace {

using delta_rule::Scan;
using graph::DeltaRuleBackwardProblem;
using graph::DeltaRuleProblem;

std::vector<ScanLaunch> scans_of(const DeltaRuleProblem& problem, const ChunkPlan& plan) {
  return {{problem,
           plan,
           problem.output ? Scan::kOutputs : Scan::kState,
           {problem.output, problem.initial_state, problem.final_state, problem.state_slots}}};
}

std::vector<ScanLaunch> scans_of(const DeltaRuleBackwardProblem& problem, const ChunkPlan& plan) {
  const ScanEnds ends = {problem.output_gradient, problem.final_state_gradient,
                         problem.gradients.initial_state};
  if (problem.needs_only_state) return {{problem, plan, Scan::kReverseState, ends}};
  return {{problem, plan, Scan::kSaves, {.first_state = problem.initial_state}},
          {problem, plan, Scan::kReverseSaves, ends}};
}

bool takes_gradients(const DeltaRuleProblem& /*problem*/) { return false; }
bool takes_gradients(const DeltaRuleBackwardProblem& problem) { return !problem.needs_only_state; }

template <class Problem>
class Chunked final : public Executable {
 public:
  Chunked(const Problem& problem, const ChunkPlan& plan, int device)
      : problem_(problem), plan_(plan), scans_(scans_of(problem, plan)) {
    std::vector<runtime::KernelRequest> requests = {prepare_kernel(plan.variant)};
    for (const ScanLaunch& scan : scans_) {
      const std::vector<runtime::KernelRequest> own = scan.requests();
      requests.insert(requests.end(), own.begin(), own.end());
      kernels_in_scan_ = own.size();
    }
    if (plan.is_backward) requests.push_back(gradient_kernel(plan.variant, plan.group));
    if (plan.has_gate_sums) requests.push_back(gate_sum_kernel(plan.variant));
    kernels_ = runtime::load_kernels(requests, device);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return plan_.workspace_at(nullptr).bytes;
  }

  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    return is_in_rows(problem_, operand) ? 16 : size_of(operand.type);
  }

  void run(const Execution& execution) const override {
    const Workspace workspace = plan_.workspace_at(execution.workspace);
    const delta_rule::PrepareParameters prepare = {bind_problem(problem_, execution),
                                                   workspace.prepared};
    kernels_[0]->launch(
        {.blocks = static_cast<unsigned>(plan_.chunks), .threads = delta_rule::kChunkThreads},
        &prepare, execution.stream);
    auto rest = std::span(kernels_).subspan(1);
    for (const ScanLaunch& scan : scans_) {
      scan.run(rest, prepare.problem, workspace, execution);
      rest = rest.subspan(kernels_in_scan_);
    }
    if constexpr (std::is_same_v<Problem, DeltaRuleBackwardProblem>) {
      if (plan_.is_backward) take_gradients(rest, prepare.problem, workspace, execution);
    }
  }

 private:
  void take_gradients(std::span<const runtime::Kernel* const> kernels,
                      const delta_rule::Problem& problem, const Workspace& workspace,
                      const Execution& execution) const {
    const delta_rule::GradientParameters parameters = {
        .problem = problem,
        .prepared = workspace.prepared,
        .forward = workspace.forward,
        .reverse = workspace.reverse,
        .output_gradient = chunked::bind(problem_.output_gradient, execution),
        .gradients = chunked::bind(problem_.gradients, execution),
        .gate_sums = workspace.gate_sums,
        .key_sums = workspace.key_sums};
    const auto groups = static_cast<unsigned>(plan_.chunks / problem.group);
    const runtime::LaunchShape shape =
        streams_gradients(plan_.variant.config)
            ? runtime::LaunchShape{std::min<unsigned>(groups, plan_.sm_count),
                                   delta_rule::kStreamThreads}
            : runtime::LaunchShape{groups, delta_rule::kChunkThreads};
    kernels[0]->launch(shape, &parameters, execution.stream);
    if (!plan_.has_gate_sums) return;
    const int blocks = plan_.value_heads * tile::ceil_div(plan_.variant.config.gate_sums(),
                                                          delta_rule::kGateSumColumns);
    kernels[1]->launch(
        {.blocks = static_cast<unsigned>(blocks), .threads = delta_rule::kGateSumThreads},
        &parameters, execution.stream);
  }

  Problem problem_;
  ChunkPlan plan_;
  std::vector<ScanLaunch> scans_;
  std::size_t kernels_in_scan_ = 0;
  std::vector<const runtime::Kernel*> kernels_;
};

template <bool kPortable>
Variant variant_on(const graph::DeltaRule& problem, Device device) {
  const runtime::DeviceFacts& facts = runtime::device_facts(device.index);
  return kPortable ? portable(variant_of(problem), facts.capability, facts.shared_bytes_per_block)
                   : variant_of(problem);
}

template <class Problem, bool kPortable>
std::optional<std::string> decline(const Problem& problem, Device device) {
  if (device.kind != Device::Kind::kCuda) return "it needs tensors on a CUDA device";
  if (auto reason = sm90::decline_device(device); reason && !kPortable) return reason;
  return decline_operands(problem, kPortable);
}

template <class Problem, bool kPortable>
std::unique_ptr<Executable> build(const Problem& problem, Device device, const Knobs& knobs) {
  Knobs unused = knobs;
  const ChunkPlan plan =
      ChunkPlan::of(problem, variant_on<kPortable>(problem, device), takes_gradients(problem),
                    runtime::device_facts(device.index).sm_count, unused);
  refuse_unknown_knobs(unused, kPortable ? "sm80" : "sm90");
  return with_margins_zeroed(problem, device,
                             std::make_unique<Chunked<Problem>>(problem, plan, device.index));
}

template <class Problem, bool kPortable>
constexpr Engine<Problem> kEngine = {kPortable ? "sm80" : "sm90", decline<Problem, kPortable>,
                                     build<Problem, kPortable>};

}  // namespace
}  // namespace chunked

const DeltaRuleEngine kSm90DeltaRule = chunked::kEngine<graph::DeltaRuleProblem, false>;
const DeltaRuleEngine kSm80DeltaRule = chunked::kEngine<graph::DeltaRuleProblem, true>;
const DeltaRuleBackwardEngine kSm90DeltaRuleBackward =
    chunked::kEngine<graph::DeltaRuleBackwardProblem, false>;
const DeltaRuleBackwardEngine kSm80DeltaRuleBackward =
    chunked::kEngine<graph::DeltaRuleBackwardProblem, true>;

}  // namespace treadle::engines
