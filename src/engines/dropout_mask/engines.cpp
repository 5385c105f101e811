// The mask serves to check dropout, so neither engine is tuned.
#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "dropout_mask/mask.h"
#include "engines/attention/batch_layout.h"
#include "engines/kernel_text.h"
#include "engines/knobs.h"
#include "rowwise/rows.h"
#include "runtime/device.h"

namespace treadle::engines {
namespace {

using graph::DropoutMaskProblem;

class MaskWriter final : public Executable {
 public:
  /// Without a kernel it runs on the host.
  MaskWriter(DropoutMaskProblem problem, const runtime::Kernel* kernel)
      : problem_(std::move(problem)), kernel_(kernel) {}

  void run(const Execution& execution) const override {
    const graph::Operand& mask = problem_.mask;
    if (std::ranges::count(mask.dims, 0) > 0) return;
    dropout_mask::MaskParameters parameters = {dropout_parameters(problem_.dropout, execution),
                                               static_cast<float*>(execution.addresses[mask.id]),
                                               {},
                                               {}};
    std::ranges::copy(mask.dims, parameters.dims);
    std::ranges::copy(mask.strides, parameters.strides);
    if (kernel_ == nullptr) {
      for (tile::i64 row = 0; row < parameters.rows(); ++row) parameters.write_row(row, 0, 1);
      return;
    }
    constexpr tile::i64 kMostBlocks = 1 << 16;
    const auto blocks = tile::ceil_div<tile::i64>(parameters.rows(),
                                                  rowwise::kBlockThreads / rowwise::kWarpThreads);
    kernel_->launch({.blocks = static_cast<unsigned>(std::min(blocks, kMostBlocks)),
                     .threads = rowwise::kBlockThreads},
                    &parameters, execution.stream);
  }

 private:
  DropoutMaskProblem problem_;
  const runtime::Kernel* kernel_;
};

template <Device::Kind kKind>
std::optional<std::string> decline_elsewhere(const DropoutMaskProblem& /*problem*/, Device device) {
  if (device.kind == kKind) return std::nullopt;
  return kKind == Device::Kind::kCuda ? "it needs tensors on a CUDA device"
                                      : "it needs tensors in host memory";
}

std::unique_ptr<Executable> build_writer(const DropoutMaskProblem& problem, Device device,
                                         const Knobs& knobs) {
  const bool is_on_cpu = device.kind == Device::Kind::kCpu;
  refuse_unknown_knobs(knobs, is_on_cpu ? "cpu" : "cuda");
  if (is_on_cpu) return std::make_unique<MaskWriter>(problem, nullptr);
  const runtime::KernelSource source =
      portable_source({.entry = "treadle_dropout_mask",
                       .header = "dropout_mask/mask.cuh",
                       .name_space = "treadle::dropout_mask",
                       .parameter_type = "MaskParameters",
                       .launch_bounds = std::to_string(rowwise::kBlockThreads),
                       .body = "write_mask(parameters);"},
                      runtime::device_facts(device.index).capability);
  return std::make_unique<MaskWriter>(problem, &runtime::load_kernel(source, 0, device.index));
}

}  // namespace

std::span<const DropoutMaskEngine* const> engines_for(const DropoutMaskProblem& /*problem*/) {
  static constexpr DropoutMaskEngine kCuda = {"cuda", decline_elsewhere<Device::Kind::kCuda>,
                                              build_writer};
  static constexpr DropoutMaskEngine kCpu = {"cpu", decline_elsewhere<Device::Kind::kCpu>,
                                             build_writer};
  static constexpr std::array kEngines = {&kCuda, &kCpu};
  return kEngines;
}

}  // namespace treadle::engines
