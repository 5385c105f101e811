// Launches the portable matmul kernel, between the copies and the sum of parts that it may need.
#include "engines/matmul/sm80.h"

#include <algorithm>
#include <array>

#include "engines/kernel_text.h"
#include "engines/knobs.h"
#include "engines/matmul/engines.h"
#include "engines/matmul/folds.h"
#include "engines/matmul/operand_copies.h"
#include "engines/matmul/prologues.h"
#include "engines/matmul/quantization.h"
#include "engines/pointwise/engines.h"
#include "matmul_sm80/parameters.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using codegen::Region;
using graph::MatmulProblem;
using matmul_sm80::Config;
using matmul_sm80::Side;
using pointwise::Pattern;
using std::int64_t;
using support::concat;

constexpr std::size_t kOffered = 12;

/// A or B.
struct Factor {
  const graph::Operand& operand;
  std::vector<int64_t> offsets;
  std::size_t depth_axis, line_axis;

  Factor(const MatmulProblem& problem, bool is_b)
      : operand(is_b ? problem.b : problem.a),
        offsets(is_b ? problem.b_offsets : std::vector<int64_t>{0}),
        depth_axis(problem.batch_rank() + (is_b ? 0 : 1)),
        line_axis(problem.batch_rank() + (is_b ? 1 : 0)) {}

  void describe(Side& side) const {
    side.along_depth = has_lines_along(operand, offsets, depth_axis);
    const int64_t row = operand.dims[side.along_depth ? depth_axis : line_axis];
    side.is_ragged = row * size_of(operand.type) % matmul_sm80::kChunkBytes != 0;
  }

  [[nodiscard]] matmul_sm80::Matrix matrix(const Side& side) const {
    const int bytes = size_of(operand.type);
    matmul_sm80::Matrix matrix = {};
    matrix.row_stride = operand.strides[side.along_depth ? line_axis : depth_axis] * bytes;
    matrix.view_stride = (offsets.back() - offsets[0]) * bytes;
    std::transform(operand.strides.rbegin() + 2, operand.strides.rend(), matrix.batch_strides,
                   [bytes](int64_t stride) { return stride * bytes; });
    matrix.lines = static_cast<int>(operand.dims[line_axis]);
    matrix.tiles = tile::ceil_div(matrix.lines, side.span());
    return matrix;
  }
};

std::string text_of(const Side& side) {
  return FieldList()
      .add("format", concat("Format{", static_cast<int>(side.format), "}"))
      .add("lines", side.lines)
      .add("warps", side.warps)
      .add("views", side.views)
      .add("along_depth", side.along_depth)
      .add("is_ragged", side.is_ragged)
      .text();
}

std::string text_of(const Config& config) {
  return FieldList()
      .add("left", text_of(config.left))
      .add("right", text_of(config.right))
      .add("depth_bytes", config.depth_bytes)
      .add("stages", config.stages)
      .add("is_split", config.is_split)
      .add("stores_along_left", config.stores_along_left)
      .add("unroll", config.unroll)
      .text();
}

Region with_last_axes_swapped(Region region) {
  const auto swap = [](std::vector<int64_t>& all) { std::swap(all.end()[-2], all.back()); };
  swap(region.dims);
  for (auto* accesses : {&region.inputs, &region.outputs}) {
    for (codegen::Access& access : *accesses) {
      swap(access.dims);
      swap(access.strides);
    }
  }
  return region;
}

class Sm80Matmul final : public Executable {
 public:
  Sm80Matmul(const MatmulProblem& problem, const sm80::Tiling& tiling, int device) {
    const int capability = runtime::device_facts(device).capability;
    const sm80::MatmulKernel kernel(problem, tiling, capability);
    const Config& config = kernel.config;
    epilogue_ = kernel.epilogue;
    kernel_ = &runtime::load_kernel(kernel.request.source, kernel.request.shared_bytes, device);

    Launch& p = parameters_;
    for (const bool is_left : {true, false}) {
      const Factor factor(problem, is_left == tiling.swapped);
      const auto place = is_left ? &Launch::left : &Launch::right;
      p.*place = factor.matrix(is_left ? config.left : config.right);
      sources_.push_back(
          {factor.operand.id, factor.offsets[0] * size_of(factor.operand.type), place});
    }
    p.depth = static_cast<int>(problem.depth());
    p.part_depth = tile::round_up(tile::ceil_div(p.depth, tiling.parts), config.depth());
    p.band_tiles =
        tile::ceil_div(p.left.tiles, tile::ceil_div<unsigned>(p.left.tiles, tiling.band_tiles));
    std::copy(problem.a.dims.rbegin() + 2, problem.a.dims.rend(), p.batch);
    epilogue_.describe(p.operands);

    shape_ = {.blocks = static_cast<unsigned>(problem.batch()) * p.left.tiles * p.right.tiles,
              .threads = static_cast<unsigned>(config.threads()),
              .overlaps_previous = capability >= 90};
  }

  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    if (std::ranges::count(sources_, operand.id, &Source::id) > 0) return 16;
    for (std::size_t i = 0; i < epilogue_.accesses.size(); ++i) {
      if (epilogue_.accesses[i].id == operand.id &&
          epilogue_.configs[i].pattern == Pattern::kVector) {
        return std::min(epilogue_.config.width * size_of(operand.type), 16);
      }
    }
    return size_of(operand.type);
  }

  void run(const Execution& execution) const override {
    Launch p = parameters_;
    for (const Source& source : sources_) {
      (p.*source.place).address =
          static_cast<const tile::u8*>(execution.addresses[source.id]) + source.offset;
    }
    epilogue_.bind(p.operands, execution);
    kernel_->launch(shape_, &p, execution.stream);
  }

 private:
  using Launch = matmul_sm80::Launch<codegen::kMostInputs + codegen::kMostOutputs>;
  struct Source {
    int id;
    /// In bytes.
    int64_t offset;
    matmul_sm80::Matrix Launch::*place;
  };

  Launch parameters_ = {};
  DeviceProgram epilogue_;
  std::vector<Source> sources_;
  const runtime::Kernel* kernel_;
  runtime::LaunchShape shape_;
};

/// Returns the copies that it takes.
std::vector<Region> make_readable(MatmulProblem& problem, MatmulStages& stages) {
  std::vector<Region> copies;
  std::vector<int64_t> whole = {0};
  const std::array types = {sm80::element_type(problem, problem.a.type),
                            sm80::element_type(problem, problem.b.type)};
  for (const bool is_b : {false, true}) {
    const DataType type = types[is_b ? 1 : 0];
    // ldmatrix cannot transpose bytes.
    std::optional<std::size_t> axis;
    if (size_of(type) == 1) axis = Factor(problem, is_b).depth_axis;
    copy_if_needed(is_b ? problem.b : problem.a, is_b ? problem.b_offsets : whole, type, axis,
                   stages, copies);
  }
  return copies;
}

std::optional<std::string> decline(const MatmulProblem& problem, Device device) {
  // It runs where the pointwise kernels do.
  if (auto reason = kCudaRegion.decline(problem.epilogue, device)) return reason;
  if (problem.groups) return "it has no groups";
  // Blocks are counted in 31 bits, with up to 16 parts for each tile.
  const auto tiles = [](int64_t lines) { return static_cast<double>(lines) / 16 + 1; };
  if (tiles(problem.rows()) * tiles(problem.columns()) * static_cast<double>(problem.batch()) >=
      0x1p27) {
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
  if (!problem.has_sums()) {
    add_region(stages->defer_epilogue(problem, 0));
    return stages;
  }
  Knobs unused = knobs;
  const sm80::Tiling tiling =
      sm80::choose_tiling(problem, runtime::device_facts(device.index), unused);
  refuse_unknown_knobs(unused, "sm80");
  std::ranges::for_each(peel_prologues(problem, *stages), add_region);
  std::ranges::for_each(make_readable(problem, *stages), add_region);
  const std::optional<Region> rest = tiling.parts > 1
                                         ? stages->defer_epilogue(problem, tiling.parts)
                                         : peel_folds(problem, *stages);
  stages->add(std::make_unique<Sm80Matmul>(problem, tiling, device.index));
  if (rest) add_region(*rest);
  return stages;
}

std::vector<Knobs> offer(const MatmulProblem& given, Device device) {
  const MatmulProblem problem = without_quantization(given);
  std::vector<Knobs> offers = {{}};
  if (!problem.has_sums()) return offers;
  const auto ranked = sm80::rank_tilings(problem, runtime::device_facts(device.index));
  while (offers.size() < std::min(kOffered, ranked.size())) {
    offers.push_back(ranked[offers.size()].knobs());
  }
  return offers;
}

}  // namespace

sm80::MatmulKernel::MatmulKernel(const MatmulProblem& problem, const Tiling& tiling, int capability)
    : config(tiling.config) {
  Factor(problem, tiling.swapped).describe(config.left);
  Factor(problem, !tiling.swapped).describe(config.right);

  const std::vector<int64_t>& strides = problem.epilogue.outputs[0].strides;
  const bool by_columns = strides.end()[-2] == 1 && strides.back() != 1 && problem.rows() > 1;
  config.stores_along_left = by_columns != tiling.swapped;
  const Region region = by_columns ? with_last_axes_swapped(problem.epilogue) : problem.epilogue;
  const int width = region.dims.back() % 4 == 0 ? 4 : region.dims.back() % 2 == 0 ? 2 : 1;
  epilogue = embedded_program(region, std::array{graph::kSums}, width);
  const bool is_small = region.inputs.size() <= 4 && region.expression.terms().size() <= 32;
  config.unroll = is_small ? 4 : 1;

  request = {
      portable_source(
          {.entry = "matmul_sm80",
           .header = "matmul_sm80/kernel.cuh",
           .name_space = "treadle::matmul_sm80",
           .parameter_type = concat("Launch<", epilogue.accesses.size(), ">"),
           .declarations = concat(epilogue.text(region, "Epilogue"),
                                  "constexpr Config kConfig = ", text_of(config), ";"),
           .launch_bounds = "kConfig.threads(), 1",
           .body = concat("multiply_tile<kConfig, ", codegen::device_type(problem.sum_type()),
                          ", Epilogue>(parameters);")},
          capability),
      config.shared_bytes()};
}

const MatmulEngine kSm80Matmul = {"sm80", decline, build, offer};

}  // namespace treadle::engines
