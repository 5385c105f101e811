// Launches the Hopper matmul kernel, between the copies and the sum of parts that it may need.
#include "engines/matmul/sm90.h"

#include <algorithm>
#include <array>

#include "engines/hopper.h"
#include "engines/kernel_text.h"
#include "engines/knobs.h"
#include "engines/matmul/engines.h"
#include "engines/matmul/sm90_operands.h"
#include "engines/pointwise/engines.h"
#include "runtime/device.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using graph::MatmulProblem;
using matmul::Config;
using pointwise::Pattern;
using support::concat;

constexpr std::size_t kOffered = 12;

std::string text_of(const Config& config) {
  return FieldList()
      .add("left_format", concat("Format{", static_cast<int>(config.left_format), "}"))
      .add("right_format", concat("Format{", static_cast<int>(config.right_format), "}"))
      .add("swapped", config.swapped)
      .add("left_along_depth", config.left_along_depth)
      .add("right_along_depth", config.right_along_depth)
      .add("products", config.products)
      .add("is_split", config.is_split)
      .add("consumers", config.consumers)
      .add("row_blocks", config.row_blocks)
      .add("columns", config.columns)
      .add("stages", config.stages)
      .add("share", concat("Share{", static_cast<int>(config.share), "}"))
      .add("left_reads_once", config.left_reads_once)
      .add("right_reads_once", config.right_reads_once)
      .add("staged_slot", config.staged_slot)
      .add("staged_is_bfloat16", config.staged_is_bfloat16)
      .add("load_run", config.load_run)
      .text();
}

matmul::TileOrder order_of(const MatmulProblem& problem, const sm90::Tiling& tiling) {
  const auto divisor = [](std::int64_t value) {
    return tile::Divisor::of(static_cast<int>(value));
  };
  const auto [rows, columns] = sm90::count_tiles(problem, tiling.config);
  const std::int64_t bands = tile::ceil_div<std::int64_t>(rows, tiling.band_rows);
  const std::int64_t band_rows = tile::ceil_div(rows, bands);
  const std::int64_t last_band = (rows - 1) / band_rows;
  matmul::TileOrder order = {.count = static_cast<int>(rows * columns * problem.batch()),
                             .per_matrix = divisor(rows * columns),
                             .per_band = divisor(band_rows * columns),
                             .band_rows = divisor(band_rows),
                             .last_band_rows = divisor(rows - last_band * band_rows),
                             .last_band = static_cast<int>(last_band),
                             .batch = {}};
  std::transform(problem.a.dims.rbegin() + 2, problem.a.dims.rend(), order.batch, divisor);
  return order;
}

class Sm90Matmul final : public Executable {
 public:
  Sm90Matmul(const MatmulProblem& problem, const sm90::Tiling& tiling, int device) {
    const sm90::MatmulKernel kernel(problem, tiling.config);
    const Config& config = kernel.config;
    program_ = kernel.program;
    kernel_ = &runtime::load_kernel(kernel.request.source, kernel.request.shared_bytes, device);

    Launch& p = parameters_;
    const auto map = [&](const sm90::MatrixView& view, int box_rows,
                         tile::TensorMap Launch::*place) {
      maps_.push_back({view.operand.id, view.map(box_rows), place});
      return view.matrix();
    };
    const sm90::Sides sides = sm90::sides_of(problem, config.swapped);
    p.left = map(sides.left, config.left().box_rows(), &Launch::left_map);
    p.right = map(sides.right, config.right().box_rows(), &Launch::right_map);
    if (config.staged_slot >= 0) {
      const codegen::Access& output = problem.epilogue.outputs[config.staged_slot];
      p.output = map({output, {output.offset}, true, false, false}, config.swapped ? 64 : 16,
                     &Launch::output_map);
    }
    p.rows = static_cast<int>(config.swapped ? problem.columns() : problem.rows());
    p.columns = static_cast<int>(config.swapped ? problem.rows() : problem.columns());
    p.depth = static_cast<int>(sm90::depth_in_halves(problem));
    p.part_depth = tile::round_up(tile::ceil_div(p.depth, tiling.parts), matmul::kDepth);
    p.order = order_of(problem, tiling);
    program_.describe(p.operands);

    const int clusters = runtime::device_facts(device).sm_count / config.cluster();
    // Fewer blocks that take as many turns save power.
    const int turns = tile::ceil_div(p.order.count, clusters);
    shape_ = {
        .blocks = static_cast<unsigned>(tile::ceil_div(p.order.count, turns) * config.cluster()),
        .threads = static_cast<unsigned>(config.threads()),
        .cluster = static_cast<unsigned>(config.cluster()),
        .overlaps_previous = true};
  }

  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    if (std::ranges::count(maps_, operand.id, &Map::id) > 0) return 16;
    for (std::size_t i = 0; i < program_.accesses.size(); ++i) {
      if (program_.accesses[i].id == operand.id &&
          program_.configs[i].pattern == Pattern::kVector) {
        return program_.config.width * size_of(operand.type);
      }
    }
    return size_of(operand.type);
  }

  void run(const Execution& execution) const override {
    Launch p = parameters_;
    for (const Map& one : maps_) one.map.encode(execution.addresses[one.id], p.*one.place);
    program_.bind(p.operands, execution);
    kernel_->launch(shape_, &p, execution.stream);
  }

 private:
  using Launch = matmul::Launch<codegen::kMostInputs + codegen::kMostOutputs>;
  struct Map {
    int id;
    RowWindowMap map;
    tile::TensorMap Launch::*place;
  };

  Launch parameters_ = {};
  DeviceProgram program_;
  std::vector<Map> maps_;
  const runtime::Kernel* kernel_;
  runtime::LaunchShape shape_;
};

std::optional<std::string> decline(const MatmulProblem& problem, Device device) {
  if (auto reason = sm90::decline_device(device)) return reason;
  if (problem.groups) return "it does not serve groups of rows";
  if (!half_type(problem)) {
    return concat("a has type ", name_of(problem.a.type), " and b has ", name_of(problem.b.type),
                  "; they must be float16 or bfloat16 alike, or 8-bit and not both integers");
  }
  // Tiles are counted in 31 bits, with up to 8 parts each.
  const auto tiles = [](std::int64_t lines) { return static_cast<double>(lines) / 16 + 1; };
  if (tiles(problem.rows()) * tiles(problem.columns()) * static_cast<double>(problem.batch()) >=
      0x1p28) {
    return "the product has too many tiles; split the batch so there are under 2^28 of 16 by 16";
  }
  return std::nullopt;
}

std::unique_ptr<Executable> build(const MatmulProblem& given, Device device, const Knobs& knobs) {
  MatmulProblem problem = given;
  auto stages = std::make_unique<MatmulStages>(problem);
  const auto add_region = [&](const codegen::Region& region) {
    stages->add(kCudaRegion.build(region, device, {}));
  };
  if (!problem.has_sums()) {
    add_region(stages->defer_epilogue(problem, 0));
    return stages;
  }
  std::ranges::for_each(sm90::make_readable(problem, *stages), add_region);
  Knobs unused = knobs;
  const sm90::Tiling tiling =
      sm90::choose_tiling(problem, runtime::device_facts(device.index).sm_count, unused);
  refuse_unknown_knobs(unused, "sm90");
  std::optional<codegen::Region> rest;
  if (tiling.parts > 1) rest = stages->defer_epilogue(problem, tiling.parts);
  stages->add(std::make_unique<Sm90Matmul>(problem, tiling, device.index));
  if (rest) add_region(*rest);
  return stages;
}

std::vector<Knobs> offer(const MatmulProblem& given, Device device) {
  std::vector<Knobs> offers = {{}};
  if (!given.has_sums()) return offers;
  MatmulProblem problem = given;
  MatmulStages stages(problem);
  sm90::make_readable(problem, stages);
  const auto ranked = sm90::rank_tilings(problem, runtime::device_facts(device.index).sm_count);
  while (offers.size() < std::min(kOffered, ranked.size()))
    offers.push_back(ranked[offers.size()].knobs());
  return offers;
}

}  // namespace

sm90::MatmulKernel::MatmulKernel(const MatmulProblem& problem, const Config& tiles)
    : config(tiles) {
  const codegen::Region& epilogue = problem.epilogue;
  // A thread has two neighbouring columns of the tile.
  const int width = !config.swapped && problem.columns() % 2 == 0 ? 2 : 1;
  program = embedded_program(epilogue, std::array{graph::kSums}, width);
  if (config.staged_slot >= 0) {
    program.configs[epilogue.inputs.size() + config.staged_slot].pattern = Pattern::kRegister;
    config.staged_is_bfloat16 = epilogue.outputs[config.staged_slot].type == DataType::kBFloat16;
  }

  // Of the inputs of a thread's two columns in one row.
  int registers = 0;
  for (std::size_t i = 0; i < epilogue.inputs.size(); ++i) {
    const Pattern pattern = program.configs[i].pattern;
    const int bytes = size_of(epilogue.inputs[i].type);
    if (pattern == Pattern::kVector || pattern == Pattern::kScattered) {
      registers += pattern == Pattern::kVector && width == 2 ? tile::ceil_div(bytes, 2) : 4;
    }
  }
  const bool whole_panels = config.staged_slot >= 0 && !config.swapped;
  const int chunk = whole_panels ? tile::kPanelColumns : config.right().span();
  config.load_run = whole_panels && config.spare_registers() >= 96 ? 64 : 32;
  while (config.load_run > 16 && (chunk % config.load_run != 0 ||
                                  registers * config.load_run / 4 > config.spare_registers() / 3)) {
    config.load_run /= 2;
  }

  request = {
      sm90_source({.entry = "matmul_sm90",
                   .header = "matmul/sm90.cuh",
                   .name_space = "treadle::matmul",
                   .parameter_type = concat("Launch<", program.accesses.size(), ">"),
                   .declarations = concat(program.text(epilogue, "Program"),
                                          "constexpr Config kConfig = ", text_of(config), ";"),
                   .launch_bounds = "kConfig.threads(), 1",
                   .body = "multiply_tiles<kConfig, Program>(parameters);"}),
      config.shared_bytes()};
}

const MatmulEngine kSm90Matmul = {"sm90", decline, build, offer};

}  // namespace treadle::engines
