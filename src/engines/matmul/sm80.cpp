// The portable matmul engine: its kernel, between the steps that prepare for it and finish after
// it.
#include <algorithm>

#include "engines/knobs.h"
#include "engines/matmul/engines.h"
#include "engines/matmul/folds.h"
#include "engines/matmul/group_table.h"
#include "engines/matmul/quantization.h"
#include "engines/matmul/sm80_launch.h"
#include "engines/matmul/sm80_operands.h"
#include "engines/pointwise/engines.h"
#include "matmul_sm80/parameters.h"

namespace treadle::engines {
namespace {

using codegen::Region;
using graph::MatmulProblem;
using matmul_sm80::Grouped;
using matmul_sm80::Matrix;
using matmul_sm80::Side;
using std::int64_t;

constexpr std::size_t kOffered = 12;

Matrix matrix_of(const sm80::Factor& factor, const Side& side) {
  const std::vector<int64_t>& strides = factor.operand.strides;
  const int bytes = size_of(factor.type);
  Matrix matrix = {};
  matrix.row_stride = strides[side.along_depth ? factor.line_axis : factor.depth_axis] * bytes;
  matrix.view_stride = (factor.offsets.back() - factor.offsets[0]) * bytes;
  std::transform(strides.rbegin() + 2, strides.rend(), matrix.batch_strides,
                 [bytes](int64_t stride) { return stride * bytes; });
  matrix.lines = static_cast<int>(factor.operand.dims[factor.line_axis]);
  matrix.tiles = tile::ceil_div(matrix.lines, side.span());
  return matrix;
}

class Sm80Matmul final : public Executable {
 public:
  Sm80Matmul(const MatmulProblem& problem, const sm80::Tiling& tiling, int device,
             const sm80::ImageWindows* windows)
      : has_windows_(windows != nullptr) {
    const int capability = runtime::device_facts(device).capability;
    const sm80::MatmulKernel kernel(problem, tiling, capability, windows);
    const matmul_sm80::Config& config = kernel.config;
    programs_ = kernel.programs;
    kernel_ = &runtime::load_kernel(kernel.request.source, kernel.request.shared_bytes, device);

    if (has_windows_) parameters_.windows = windows->parameters;
    Launch& p = parameters_.product;
    const auto add = [&](Matrix Launch::*place, const Side& side, const sm80::Factor& factor) {
      p.*place = matrix_of(factor, side);
      if (side.is_computed || problem.depth() == 0) return;
      sources_.push_back(
          {factor.operand.id, factor.offsets[0] * size_of(factor.type), factor.gather, place});
    };
    add(&Launch::left, config.left, {problem, tiling.swapped});
    add(&Launch::right, config.right, {problem, !tiling.swapped});
    auto matrices = static_cast<unsigned>(problem.batch());
    if (problem.groups) {
      groups_.emplace(problem, (tiling.swapped ? config.right : config.left).span(), device);
      scatter_ = problem.groups->scatter;
      if (config.grouped != Grouped::kDepth) {
        (tiling.swapped ? p.right : p.left).tiles = groups_->most_runs();
        matrices = 1;
      }
    }
    p.depth = static_cast<int>(problem.depth());
    p.part_depth = tile::round_up(tile::ceil_div(p.depth, tiling.parts), config.depth());
    p.band_tiles =
        tile::ceil_div(p.left.tiles, tile::ceil_div<unsigned>(p.left.tiles, tiling.band_tiles));
    std::copy(problem.a.dims.rbegin() + 2, problem.a.dims.rend(), p.batch);
    for (std::span<pointwise::Operand> rest = p.operands; const DeviceProgram& one : programs_) {
      one.describe(rest);
      rest = rest.subspan(one.accesses.size());
    }

    shape_ = {.blocks = matrices * p.left.tiles * p.right.tiles,
              .threads = static_cast<unsigned>(config.threads()),
              .overlaps_previous = capability >= 90};
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return groups_ ? groups_->workspace_bytes() : 0;
  }

  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    if (std::ranges::count(sources_, operand.id, &Source::id) > 0) return 16;
    int elements = 1;
    for (const DeviceProgram& program : programs_) {
      for (std::size_t i = 0; i < program.accesses.size(); ++i) {
        if (program.accesses[i].id == operand.id &&
            program.configs[i].pattern == pointwise::Pattern::kVector) {
          elements = std::max(elements, program.config.width);
        }
      }
    }
    return std::min(elements * size_of(operand.type), 16);
  }

  void run(const Execution& execution) const override {
    auto all = parameters_;
    Launch& p = all.product;
    for (const Source& source : sources_) {
      Matrix& matrix = p.*source.place;
      matrix.address = static_cast<const tile::u8*>(execution.addresses[source.id]) + source.offset;
      matrix.gather = bind_indices(source.gather, execution);
    }
    for (std::span<pointwise::Operand> rest = p.operands; const DeviceProgram& one : programs_) {
      one.bind(rest, execution);
      rest = rest.subspan(one.accesses.size());
    }
    p.scatter = bind_indices(scatter_, execution);
    if (groups_) p.groups = groups_->run(execution);
    kernel_->launch(shape_, has_windows_ ? static_cast<void*>(&all) : &p, execution.stream);
  }

 private:
  static constexpr int kMostOperands =
      codegen::kMostInputs + codegen::kMostOutputs + 2 * (sm80::kMostPrologueInputs + 1);
  using Launch = matmul_sm80::Launch<kMostOperands>;
  /// An operand that is read with cp.async.
  struct Source {
    int id;
    /// In bytes.
    int64_t offset;
    std::optional<graph::RowIndices> gather;
    Matrix Launch::*place;
  };

  matmul_sm80::WindowLaunch<kMostOperands> parameters_ = {};
  bool has_windows_;
  std::vector<DeviceProgram> programs_;
  std::vector<Source> sources_;
  std::optional<GroupTableLaunch> groups_;
  std::optional<graph::RowIndices> scatter_;
  const runtime::Kernel* kernel_;
  runtime::LaunchShape shape_;
};

std::optional<std::string> decline(const MatmulProblem& problem, Device device) {
  // It runs where the pointwise kernels do.
  if (auto reason = kCudaRegion.decline(problem.epilogue, device)) return reason;
  // Blocks are counted in 31 bits, with up to 16 parts for each tile.
  const auto tiles = [](int64_t lines) { return static_cast<double>(lines) / 16 + 1; };
  const double rows = problem.groups_rows()
                          ? tiles(problem.rows()) + static_cast<double>(problem.groups->count)
                          : tiles(problem.rows()) * static_cast<double>(problem.batch());
  if (rows * tiles(problem.columns()) >= 0x1p27) {
    return "the product has too many tiles; split the batch so there are under 2^27 of 16 by 16";
  }
  return std::nullopt;
}

std::unique_ptr<Executable> build(const MatmulProblem& given, Device device, const Knobs& knobs) {
  MatmulProblem problem = given;
  auto stages = std::make_unique<MatmulStages>(problem);
  peel_quantization(problem, *stages, device);
  const auto add_region = [&](const Region& region) {
    stages->add(kCudaRegion.build(region, device, {}));
  };
  if (!needs_kernel(problem)) {
    if (!problem.groups_rows()) add_region(stages->defer_epilogue(problem, 0));
    return stages;
  }
  Knobs unused = knobs;
  const sm80::Tiling tiling =
      sm80::choose_tiling(problem, runtime::device_facts(device.index), unused);
  refuse_unknown_knobs(unused, "sm80");
  std::ranges::for_each(
      sm80::make_readable(problem, tiling.computes_a(), tiling.computes_b(), *stages), add_region);
  const std::optional<Region> rest = tiling.parts > 1
                                         ? stages->defer_epilogue(problem, tiling.parts)
                                         : peel_folds(problem, *stages);
  stages->add(sm80::launch_matmul(problem, tiling, device.index));
  if (rest) add_region(*rest);
  return stages;
}

std::vector<Knobs> offer(const MatmulProblem& given, Device device) {
  const MatmulProblem problem = without_quantization(given);
  std::vector<Knobs> offers = {{}};
  if (!needs_kernel(problem)) return offers;
  const auto ranked = sm80::rank_tilings(problem, runtime::device_facts(device.index));
  while (offers.size() < std::min(kOffered, ranked.size())) {
    offers.push_back(ranked[offers.size()].knobs());
  }
  return offers;
}

}  // namespace

std::unique_ptr<Executable> sm80::launch_matmul(const MatmulProblem& problem, const Tiling& tiling,
                                                int device, const ImageWindows* windows) {
  return std::make_unique<Sm80Matmul>(problem, tiling, device, windows);
}

const MatmulEngine kSm80Matmul = {"sm80", decline, build, offer};

}  // namespace treadle::engines
