// Which kernels a convolution launches on a GPU. Planning needs no driver.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "causal_conv/fft_parameters.h"
#include "causal_conv/parameters.h"
#include "engines/causal_conv/engines.h"
#include "engines/kernel_text.h"
#include "runtime/device.h"

namespace treadle::engines::conv {

using Problem = graph::CausalConvProblem;
using Role = graph::CausalConv::Role;

struct Launch {
  runtime::KernelRequest kernel;
  std::int64_t blocks = 0;
  int threads = 0;
};

/// Hands out pieces of the workspace.
struct WorkspaceLayout {
  std::size_t bytes = 0;

  std::size_t take(std::int64_t count, std::size_t size) {
    return std::exchange(bytes, tile::round_up<std::size_t>(bytes + count * size, 256));
  }
};

/// Every form but the FFT's. All its kernels take the same parameters.
struct DirectPlan {
  std::vector<Launch> launches;
  /// Without addresses.
  causal_conv::Parameters parameters = {};
  WorkspaceLayout workspace;
  std::optional<std::size_t> marks, partials, slopes, head_slopes;
};

struct FftPlan {
  struct Source {
    Role role;
    causal_conv::FftSource source;
    std::optional<std::size_t> spectra;
  };
  /// One that has no result keeps the spectra of its signal.
  struct Step {
    Source signal, filter;
    std::optional<Role> result;
    causal_conv::FftParameters parameters;
  };

  std::vector<Launch> launches;
  /// One for each launch.
  std::vector<Step> steps;
  WorkspaceLayout workspace;
};

DirectPlan plan_direct(const Problem& problem, const runtime::DeviceFacts& device, Knobs knobs);
FftPlan plan_fft(const Problem& problem, const runtime::DeviceFacts& device, Knobs knobs);

inline std::string type_text(DataType type) {
  if (type == DataType::kFloat32) return "float";
  return type == DataType::kFloat16 ? "Float16" : "BFloat16";
}

}  // namespace treadle::engines::conv
