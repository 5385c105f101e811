// Causal convolutions on any GPU since Ampere: binds the addresses, and launches a plan's kernels.
#include <array>
#include <limits>
#include <memory>

#include "engines/causal_conv/cuda_plan.h"
#include "support/text.h"

namespace treadle::engines::conv {
namespace {

using enum graph::CausalConv::Role;
using Form = graph::CausalConv::Form;
using causal_conv::Type;
using causal_conv::View;
using support::concat;

Type kernel_type(DataType type) {
  switch (type) {
    case DataType::kFloat16:
      return Type::kFloat16;
    case DataType::kBFloat16:
      return Type::kBFloat16;
    case DataType::kInt32:
      return Type::kInt32;
    case DataType::kInt64:
      return Type::kInt64;
    default:
      return Type::kFloat32;
  }
}

template <class T>
T* piece_of(const Execution& execution, std::optional<std::size_t> offset) {
  return offset ? reinterpret_cast<T*>(static_cast<char*>(execution.workspace) + *offset) : nullptr;
}

template <class Plan>
class CudaConv : public Executable {
 public:
  CudaConv(Problem problem, Plan plan, int device)
      : problem_(std::move(problem)), plan_(std::move(plan)) {
    std::vector<runtime::KernelRequest> requests;
    for (const Launch& launch : plan_.launches) {
      if (launch.blocks > std::numeric_limits<int>::max()) {
        throw Unsupported("this convolution needs over 2^31 blocks; split its batch");
      }
      requests.push_back(launch.kernel);
    }
    kernels_ = runtime::load_kernels(requests, device);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return plan_.workspace.bytes; }

  void run(const Execution& execution) const override { launch_all(plan_, execution); }

 private:
  [[nodiscard]] View view(Role role, const Execution& execution) const {
    if (!problem_.has(role)) return {};
    const graph::Operand& operand = problem_[role];
    const auto& strides = operand.strides;
    return {execution.addresses[operand.id], strides.front(), strides[strides.size() / 2],
            strides.back(), kernel_type(operand.type)};
  }

  void launch(std::size_t index, const void* parameters, const Execution& execution) const {
    const Launch& shape = plan_.launches[index];
    kernels_[index]->launch({.blocks = static_cast<unsigned>(shape.blocks),
                             .threads = static_cast<unsigned>(shape.threads)},
                            parameters, execution.stream);
  }

  void launch_all(const DirectPlan& plan, const Execution& execution) const {
    causal_conv::Parameters p = plan.parameters;
    const std::array<View*, Role::kRoleCount> views = {&p.x,
                                                       &p.weight,
                                                       &p.bias,
                                                       &p.mixer,
                                                       &p.state,
                                                       &p.indices,
                                                       &p.indices,
                                                       &p.indices,
                                                       &p.output_gradient,
                                                       &p.final_state_gradient,
                                                       &p.output,
                                                       &p.final_state,
                                                       &p.x_gradient,
                                                       &p.weight_gradient,
                                                       &p.bias_gradient,
                                                       &p.mixer_gradient,
                                                       &p.state_gradient};
    for (int index = 0; index < Role::kRoleCount; ++index) {
      const auto role = static_cast<Role>(index);
      if (problem_.has(role)) *views[role] = view(role, execution);
    }
    p.marks = piece_of<causal_conv::Marks>(execution, plan.marks);
    p.partials = piece_of<float>(execution, plan.partials);
    p.slopes.data = piece_of<float>(execution, plan.slopes);
    p.head_slopes = piece_of<float>(execution, plan.head_slopes);
    for (std::size_t i = 0; i < kernels_.size(); ++i) launch(i, &p, execution);
  }

  void launch_all(const FftPlan& plan, const Execution& execution) const {
    const auto bound = [&](const FftPlan::Source& planned) {
      causal_conv::FftSource source = planned.source;
      source.view = view(planned.role, execution);
      source.spectra = piece_of<float>(execution, planned.spectra);
      return source;
    };
    for (std::size_t i = 0; i < kernels_.size(); ++i) {
      const FftPlan::Step& step = plan.steps[i];
      causal_conv::FftParameters p = step.parameters;
      p.signal = bound(step.signal);
      p.filter = bound(step.filter);
      if (step.result) p.result = view(*step.result, execution);
      launch(i, &p, execution);
    }
  }

  Problem problem_;
  Plan plan_;
  std::vector<const runtime::Kernel*> kernels_;
};

std::optional<std::string> decline(const Problem& problem, Device device) {
  if (device.kind != Device::Kind::kCuda) return "it needs tensors on a CUDA device";
  for (const auto& [role, operand] : graph::operands_of(problem)) {
    if (operand->type == DataType::kFloat64) {
      return concat(role, " has type float64; it must be float16, bfloat16 or float32");
    }
  }
  if (problem.has(kMixer) &&
      std::max(problem.width, problem.mixer_width) > causal_conv::kMostTaps) {
    return concat("the filters have widths ", problem.width, " and ", problem.mixer_width,
                  "; it fuses those of at most ", causal_conv::kMostTaps,
                  ", so compose the block from causal_conv1d");
  }
  return std::nullopt;
}

std::unique_ptr<Executable> build(const Problem& problem, Device device, const Knobs& knobs) {
  const runtime::DeviceFacts& facts = runtime::device_facts(device.index);
  if (problem.form == Form::kFft) {
    return std::make_unique<CudaConv<FftPlan>>(problem, plan_fft(problem, facts, knobs),
                                               device.index);
  }
  return std::make_unique<CudaConv<DirectPlan>>(problem, plan_direct(problem, facts, knobs),
                                                device.index);
}

constexpr CausalConvEngine kCuda = {.name = "cuda", .decline = decline, .build = build};

}  // namespace
}  // namespace treadle::engines::conv

namespace treadle::engines {

std::span<const CausalConvEngine* const> engines_for(const graph::CausalConvProblem& /*problem*/) {
  static constexpr std::array kEngines = {&conv::kCuda, &kCpuCausalConv};
  return kEngines;
}

}  // namespace treadle::engines
