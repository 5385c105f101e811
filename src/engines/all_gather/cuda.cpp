#include <array>
#include <memory>
#include <string>
#include <utility>

#include "all_gather/parameters.h"
#include "engines/all_gather/engines.h"
#include "engines/kernel_text.h"
#include "engines/knobs.h"
#include "runtime/device.h"
#include "runtime/driver.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using graph::AllGatherProblem;

int device_holding(const void* address) {
  namespace cu = runtime::cu;
  int device = 0;
  runtime::check(runtime::driver().pointer_attribute(&device, cu::PointerAttribute::kDeviceOrdinal,
                                                     reinterpret_cast<cu::Address>(address)),
                 "finding the GPU that holds a mailbox");
  return device;
}

class Exchange final : public Executable {
 public:
  Exchange(AllGatherProblem problem, const runtime::Kernel& kernel, int device)
      : problem_(std::move(problem)), kernel_(&kernel), device_(device) {}

  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    const bool is_mailbox = operand.id != problem_.x.id && operand.id != problem_.gathered.id;
    return is_mailbox ? int{sizeof(tile::u64)} : size_of(operand.type);
  }

  void run(const Execution& execution) const override {
    const auto& [x, mailboxes, gathered] = problem_;
    if (x.dims[0] == 0) return;
    all_gather::Parameters parameters = {
        .x = static_cast<const float*>(execution.addresses[x.id]),
        .gathered = static_cast<float*>(execution.addresses[gathered.id]),
        .mailboxes = {},
        .count = x.dims[0],
        .x_stride = x.strides[0],
        .gathered_strides = {gathered.strides[0], gathered.strides[1]},
        .rank = own_rank(execution),
        .ranks = static_cast<int>(mailboxes.size())};
    for (int rank = 0; rank < parameters.ranks; ++rank) {
      parameters.mailboxes[rank] = static_cast<tile::u64*>(execution.addresses[mailboxes[rank].id]);
    }
    kernel_->launch({.threads = all_gather::kBlockThreads}, &parameters, execution.stream);
  }

 private:
  [[nodiscard]] int own_rank(const Execution& execution) const {
    int rank = 0;
    for (const graph::Operand& mailbox : problem_.mailboxes) {
      if (device_holding(execution.addresses[mailbox.id]) == device_) return rank;
      ++rank;
    }
    support::refuse("no mailbox is in the memory of GPU ", device_, ", which runs the plan");
  }

  AllGatherProblem problem_;
  const runtime::Kernel* kernel_;
  int device_;
};

std::optional<std::string> decline_exchange(const AllGatherProblem& problem, Device device) {
  if (device.kind != Device::Kind::kCuda) return "it needs tensors on a CUDA device";
  if (std::cmp_greater(problem.mailboxes.size(), all_gather::kMostRanks)) {
    return "it serves at most " + std::to_string(all_gather::kMostRanks) + " GPUs";
  }
  return std::nullopt;
}

std::unique_ptr<Executable> build_exchange(const AllGatherProblem& problem, Device device,
                                           const Knobs& knobs) {
  refuse_unknown_knobs(knobs, "cuda");
  const runtime::KernelSource source =
      all_gather_source(runtime::device_facts(device.index).capability);
  return std::make_unique<Exchange>(problem, runtime::load_kernel(source, 0, device.index),
                                    device.index);
}

}  // namespace

runtime::KernelSource all_gather_source(int capability) {
  return portable_source({.entry = "treadle_all_gather",
                          .header = "all_gather/exchange.cuh",
                          .name_space = "treadle::all_gather",
                          .parameter_type = "Parameters",
                          .launch_bounds = std::to_string(all_gather::kBlockThreads),
                          .body = "exchange(parameters);"},
                         capability);
}

std::span<const Engine<AllGatherProblem>* const> engines_for(const AllGatherProblem& /*problem*/) {
  static constexpr Engine<AllGatherProblem> kCuda = {"cuda", decline_exchange, build_exchange};
  static constexpr std::array kEngines = {&kCuda};
  return kEngines;
}

}  // namespace treadle::engines
