// Append and merge on any GPU. Only types and the pairing are compiled in; each launch decides from
// its strides and addresses whether it can use vectors.
#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "engines/kernel_text.h"
#include "engines/knobs.h"
#include "engines/rowwise/engines.h"
#include "engines/rowwise/parameters.h"
#include "runtime/device.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using graph::AppendProblem;
using graph::MergeProblem;
using graph::Operand;
using graph::SequenceOperand;
using rowwise::kBlockThreads;
using rowwise::kVectorColumns;
using rowwise::kWarpThreads;
using std::int64_t;
using support::concat;

std::string type_text(DataType type) {
  switch (type) {
    case DataType::kFloat16:
      return "Float16";
    case DataType::kBFloat16:
      return "BFloat16";
    case DataType::kFloat8E4M3:
      return "Float8E4M3";
    case DataType::kFloat8E5M2:
      return "Float8E5M2";
    default:
      return "float";
  }
}

/// `blocks` on an SM fixes the registers. Left to choose them, ptxas spills a few.
runtime::KernelSource source_of(const std::string& name, const std::string& type,
                                const std::string& arguments, int blocks, int capability) {
  return portable_source({.entry = "treadle_" + name,
                          .header = "rowwise/" + name + ".cuh",
                          .name_space = "treadle::rowwise",
                          .parameter_type = type + "Parameters",
                          .launch_bounds = concat(kBlockThreads, ", ", blocks),
                          .body = type + "<" + arguments + ">::run(parameters);"},
                         capability);
}

template <class Problem>
std::optional<std::string> decline(const Problem& problem, Device device) {
  if (device.kind != Device::Kind::kCuda) return "it needs tensors on a CUDA device";
  const int capability = runtime::device_facts(device.index).capability;
  for (const auto& [role, operand] : graph::operands_of(problem)) {
    if (operand->type == DataType::kFloat64) {
      return concat(role, " has type float64; it must be float16, bfloat16 or float32");
    }
    // The conversion instructions came with these.
    if (const int least = graph::is_float8(operand->type) ? 89 : 80; capability < least) {
      return concat(role, " has type ", name_of(operand->type), " on compute capability ",
                    capability / 10, '.', capability % 10, "; it needs ", least / 10, '.',
                    least % 10, " or later");
    }
    if (operand->dims.size() == 4 && operand->dims[1] * operand->dims[3] >= graph::kDimLimit) {
      return concat(role, " has dims ", operand->dims, "; heads times size must be below 2^30");
    }
  }
  return std::nullopt;
}

/// Whether each kVectorColumns of the tensor can go in aligned accesses.
bool takes_vectors(const Operand& tensor, const Execution& execution) {
  const auto whole = [](int64_t elements) { return elements % kVectorColumns == 0; };
  const auto address = reinterpret_cast<std::uintptr_t>(execution.addresses[tensor.id]);
  return whole(tensor.dims.back()) && tensor.strides.back() == 1 &&
         std::all_of(tensor.strides.begin(), tensor.strides.end() - 1, whole) &&
         address % std::min(16, kVectorColumns * size_of(tensor.type)) == 0;
}

bool takes_vectors(const SequenceOperand& tensor, const Execution& execution) {
  return takes_vectors(static_cast<const Operand&>(tensor), execution) &&
         (!tensor.ragged || tensor.ragged->multiplier % kVectorColumns == 0);
}

/// A kernel, and how its work is spread over one GPU.
class Launcher {
 public:
  Launcher(const runtime::KernelSource& source, Device device, Knobs knobs)
      : sms_(runtime::device_facts(device.index).sm_count), most_blocks_(sms_ * kBlocksPerSm) {
    take_knob(knobs, "blocks", most_blocks_, 1, 1 << 20);
    take_knob(knobs, "passes", passes_, 1, kMostPasses);
    refuse_unknown_knobs(knobs, "cuda");
    kernel_ = &runtime::load_kernel(source, 0, device.index);
  }

  /// A warp makes several passes over a row only once every SM is full, to find the row less often.
  [[nodiscard]] rowwise::Slabs slabs(int64_t rows, int64_t heads, int64_t head_columns,
                                     bool vectors) const {
    const auto head_units = static_cast<int>(head_columns / (vectors ? kVectorColumns : 1));
    const auto row_units = static_cast<int>(heads * head_units);
    const int64_t passes =
        std::clamp<int64_t>(rows * row_units / (sms_ * kThreadsPerSm), 1, kMostPasses);
    const int slab_units = kWarpThreads * (passes_ > 0 ? passes_ : static_cast<int>(passes));
    const int per_row = tile::ceil_div(row_units, slab_units);
    return {tile::Divisor::of(head_units), row_units, slab_units, per_row, rows * per_row};
  }

  void launch(int64_t warps, const void* parameters, void* stream) const {
    const int64_t blocks = tile::ceil_div<int64_t>(warps, kBlockThreads / kWarpThreads);
    if (blocks == 0) return;
    kernel_->launch(
        {.blocks = static_cast<unsigned>(std::min(blocks, most_blocks_)), .threads = kBlockThreads},
        parameters, stream);
  }

 private:
  static constexpr int kThreadsPerSm = 2048;
  /// Many more than fit at once, so that the last to finish leave little idle.
  static constexpr int kBlocksPerSm = 256;
  static constexpr int kMostPasses = 8;

  int64_t sms_;
  int64_t most_blocks_;
  /// 0 leaves it to the size of the problem.
  int passes_ = 0;
  const runtime::Kernel* kernel_ = nullptr;
};

class CudaAppend final : public Executable {
 public:
  CudaAppend(AppendProblem problem, Launcher launcher)
      : problem_(std::move(problem)), launcher_(launcher) {}

  void run(const Execution& execution) const override {
    rowwise::AppendParameters parameters = parameters_of(problem_, execution);
    parameters.vectors = all_take_vectors(execution);
    const auto share_out = [&](rowwise::Transfer& transfer, const graph::Transfer& operands) {
      const auto& dims = operands.from.dims;
      // A unit that rotates takes both columns of its pairs.
      const int64_t columns = dims[3] - (operands.positions ? parameters.pairs : 0);
      transfer.slabs =
          launcher_.slabs(transfer.numbers.count, dims[1], columns, parameters.vectors);
      return transfer.slabs.count;
    };
    const int64_t warps = share_out(parameters.k, problem_.k) +
                          share_out(parameters.v, problem_.v) +
                          (problem_.q ? share_out(parameters.q, *problem_.q) : 0);
    const int64_t lengths = problem_.new_lengths ? parameters.k.numbers.batch : 0;
    launcher_.launch(std::max(warps, tile::ceil_div<int64_t>(lengths, kWarpThreads)), &parameters,
                     execution.stream);
  }

 private:
  [[nodiscard]] bool all_take_vectors(const Execution& execution) const {
    const auto both = [&](const auto& first, const auto& second) {
      return takes_vectors(first, execution) && takes_vectors(second, execution);
    };
    return both(problem_.k.from, problem_.k.to) && both(problem_.v.from, problem_.v.to) &&
           (!problem_.q || both(problem_.q->from, problem_.q->to)) &&
           (!problem_.rotary || both(problem_.rotary->cos, problem_.rotary->sin));
  }

  AppendProblem problem_;
  Launcher launcher_;
};

class CudaMerge final : public Executable {
 public:
  CudaMerge(MergeProblem problem, Launcher launcher)
      : problem_(std::move(problem)), launcher_(launcher) {}

  void run(const Execution& execution) const override {
    rowwise::MergeParameters parameters = parameters_of(problem_, execution);
    parameters.vectors = takes_vectors(problem_.output, execution) &&
                         std::ranges::all_of(problem_.parts, [&](const auto& part) {
                           return takes_vectors(part.output, execution);
                         });
    const auto& dims = problem_.output.dims;
    parameters.slabs =
        launcher_.slabs(parameters.numbers.count, dims[1], dims[3], parameters.vectors);
    launcher_.launch(parameters.slabs.count, &parameters, execution.stream);
  }

 private:
  MergeProblem problem_;
  Launcher launcher_;
};

template <class Step, class Problem>
std::unique_ptr<Executable> build(const Problem& problem, Device device, const Knobs& knobs) {
  const int capability = runtime::device_facts(device.index).capability;
  return std::make_unique<Step>(problem, Launcher(cuda_source(problem, capability), device, knobs));
}

}  // namespace

runtime::KernelSource cuda_source(const AppendProblem& problem, int capability) {
  const auto& rotary = problem.rotary;
  const char* pairing = "kNone";
  if (rotary) pairing = rotary->interleaved ? "kInterleaved" : "kHalves";
  return source_of("append", "Append",
                   concat(type_text(problem.k.from.type), ", ", type_text(problem.k.to.type), ", ",
                          rotary ? type_text(rotary->cos.type) : "float", ", Pairing::", pairing),
                   graph::is_float8(problem.k.to.type) ? 6 : 7, capability);
}

runtime::KernelSource cuda_source(const MergeProblem& problem, int capability) {
  std::string types = type_text(problem.output.type);
  for (const auto& part : problem.parts) types += ", " + type_text(part.output.type);
  const int blocks = std::max(16 / static_cast<int>(problem.parts.size()), 2);
  return source_of("merge", "Merge", types, blocks, capability);
}

const AppendEngine kCudaAppend = {.name = "cuda", .decline = decline, .build = build<CudaAppend>};
const MergeEngine kCudaMerge = {.name = "cuda", .decline = decline, .build = build<CudaMerge>};

}  // namespace treadle::engines
