// Runs a chain whose rows no team can hold, or that lie across memory, in strips.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engines/norm/cuda_program.h"
#include "norm/parameters.h"
#include "runtime/device.h"

namespace treadle::engines {

class StripKernel {
 public:
  /// Takes its own knobs out of `knobs`.
  StripKernel(const codegen::RowChain& chain, const runtime::DeviceFacts& facts, Knobs& knobs);

  /// `capability` is 90 for compute capability 9.0.
  [[nodiscard]] runtime::KernelRequest request(int capability) const;

  /// Why the kernel cannot run the chain. If it is set, what follows means nothing.
  std::optional<std::string> obstacle;
  ChainProgram program;
  norm::StripConfig config = {};
  pointwise::Nest nest = {};

 private:
  void choose_patterns();
  void share_strips(int sm_count, Knobs& knobs);
  void lay_out_ring(int shared_limit, Knobs& knobs);
  /// What a unit takes of the ring.
  [[nodiscard]] int unit_bytes() const;

  /// With its rows' values.
  codegen::RowChain chain_;
  /// A block of each launch fits an SM.
  int resident_blocks_ = 2;
  int shared_bytes_ = 0;
};

std::unique_ptr<Executable> build_strips(const codegen::RowChain& chain, Device device,
                                         Knobs knobs);
std::vector<Knobs> offer_strips(const codegen::RowChain& chain, Device device);

}  // namespace treadle::engines
