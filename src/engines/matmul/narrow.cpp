// Launches the kernel for few rows by 4- and 8-bit weights, after whatever makes A readable.
#include "engines/matmul/narrow.h"

#include <algorithm>
#include <array>

#include "engines/hopper.h"
#include "engines/kernel_text.h"
#include "engines/knobs.h"
#include "engines/matmul/engines.h"
#include "engines/matmul/folds.h"
#include "engines/matmul/group_table.h"
#include "engines/matmul/narrow_operands.h"
#include "engines/matmul/operand_copies.h"
#include "engines/matmul/prologues.h"
#include "engines/matmul/quantization.h"
#include "engines/pointwise/engines.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using graph::MatmulProblem;
using narrow::Config;
using pointwise::Pattern;
using support::concat;

constexpr std::size_t kOffered = 8;
/// Beyond these it is faster to widen B once, as measured on an H200 for N = 14336 and K = 4096.
constexpr std::int64_t kMostMmaRows = 160;
constexpr std::int64_t kMostWgmmaRows = 384;

std::string text_of(const Config& config) {
  return FieldList()
      .add("weights", concat("Weights{", static_cast<int>(config.weights), "}"))
      .add("scales", concat("Scales{", static_cast<int>(config.scales), "}"))
      .add("is_bfloat16", config.is_bfloat16)
      .add("scales_are_swizzled", config.scales_are_swizzled)
      .add("scales_are_ragged", config.scales_are_ragged)
      .add("scales_are_long", config.scales_are_long)
      .add("scale_copy_bytes", config.scale_copy_bytes)
      .add("products", config.products)
      .add("is_split", config.is_split)
      .add("is_joined", config.is_joined)
      .add("is_grouped", config.is_grouped)
      .add("gathers", config.gathers)
      .add("scatters", config.scatters)
      .add("reads_once", config.reads_once)
      .add("uses_wgmma", config.uses_wgmma)
      .add("row_blocks", config.row_blocks)
      .add("tiles", config.tiles)
      .add("teams", config.teams)
      .add("stages", config.stages)
      .add("round_blocks", config.round_blocks)
      .add("loads_early", config.loads_early)
      .text();
}

class NarrowMatmul final : public Executable {
 public:
  NarrowMatmul(const MatmulProblem& problem, const NarrowTiling& tiling, int device)
      : weight_map_(weight_map_of(problem, tiling.config.columns())),
        row_map_(row_map_of(problem, static_cast<int>(std::clamp<std::int64_t>(
                                         problem.rows(), 1, tiling.config.rows())))),
        a_(problem.a.id),
        b_(problem.b.id),
        scales_(problem.b_scales ? problem.b_scales->scales.id : -1),
        groups_(problem.groups) {
    const Config& config = tiling.config;
    const NarrowKernel kernel(problem, config);
    program_ = kernel.program;
    kernel_ = &runtime::load_kernel(kernel.request.source, kernel.request.shared_bytes, device);

    const auto divisor = [](std::int64_t value) {
      return tile::Divisor::of(static_cast<int>(value));
    };
    Launch& p = parameters_;
    p.rows = static_cast<int>(problem.rows());
    p.columns = static_cast<int>(problem.columns());
    p.depth = static_cast<int>(problem.depth());
    p.part_depth = tile::round_up(tile::ceil_div(p.depth, tiling.parts), config.stage_depth());
    p.row_items = divisor(tile::ceil_div(p.rows, config.rows()));
    p.column_items = divisor(tile::ceil_div(p.columns, config.columns()));
    std::transform(problem.a.dims.rbegin() + 2, problem.a.dims.rend(), p.batch, divisor);
    if (groups_) table_.emplace(problem, config.rows(), device);
    p.items =
        static_cast<int>(p.column_items.value *
                         (table_ ? table_->most_runs() : p.row_items.value * problem.batch()));
    const int cluster = tiling.cluster();
    p.parts = divisor(cluster);
    p.items *= cluster;
    p.a = activations_of(problem);
    p.a.box_rows = row_map_.box_rows();
    p.b = weight_lines_of(problem);
    p.scales = scale_lines_of(problem);
    program_.describe(p.operands);
    shape_ = {
        .blocks = static_cast<unsigned>(
            config.is_joined ? p.items : std::min(p.items, runtime::device_facts(device).sm_count)),
        .threads = static_cast<unsigned>(config.threads()),
        .cluster = static_cast<unsigned>(cluster),
        .overlaps_previous = true};
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return table_ ? table_->workspace_bytes() : 0;
  }

  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    int bytes = operand.id == a_ || operand.id == b_ || operand.id == scales_ ? 16 : 1;
    for (std::size_t i = 0; i < program_.accesses.size(); ++i) {
      if (program_.accesses[i].id == operand.id &&
          program_.configs[i].pattern == Pattern::kVector) {
        bytes = std::max(bytes, program_.config.width * size_of(operand.type));
      }
    }
    return std::max(bytes, size_of(operand.type));
  }

  void run(const Execution& execution) const override {
    Launch p = parameters_;
    weight_map_.encode(execution.addresses[b_], p.weight_map);
    row_map_.encode(execution.addresses[a_], p.row_map);
    p.a.address = static_cast<const tile::u8*>(execution.addresses[a_]);
    if (scales_ >= 0) p.scales.address = static_cast<const tile::u8*>(execution.addresses[scales_]);
    program_.bind(p.operands, execution);
    if (groups_ && table_) {
      p.gather = bind_indices(groups_->gather_a, execution);
      p.scatter = bind_indices(groups_->scatter, execution);
      p.table = table_->run(execution);
    }
    kernel_->launch(shape_, &p, execution.stream);
  }

 private:
  using Launch = narrow::Launch<codegen::kMostInputs + codegen::kMostOutputs>;

  Launch parameters_ = {};
  RowWindowMap weight_map_, row_map_;
  int a_, b_, scales_;
  std::optional<graph::Groups> groups_;
  std::optional<GroupTableLaunch> table_;
  DeviceProgram program_;
  const runtime::Kernel* kernel_;
  runtime::LaunchShape shape_;
};

std::optional<std::string> decline(const MatmulProblem& problem, Device device) {
  if (auto reason = sm90::decline_device(device)) return reason;
  if (!problem.has_sums()) return "the product has no terms";
  if (auto reason = decline_narrow_weights(problem)) return reason;
  if (problem.groups) {
    const auto is_empty = [](const auto& indices) { return indices && indices->rows == 0; };
    if (problem.groups->along_depth || problem.groups->count == 0 ||
        is_empty(problem.groups->gather_a) || is_empty(problem.groups->scatter)) {
      return "it takes groups along the rows alone, and only of tensors that have some";
    }
  }
  if (problem.sum_type() != DataType::kFloat32 ||
      (!is_half(problem.a.type) && size_of(problem.a.type) > 1)) {
    return concat("a has type ", name_of(problem.a.type),
                  "; it must have at most 16 bits, with sums in float32");
  }
  const bool has_byte_scales = problem.b_scales && size_of(problem.b_scales->scales.type) == 1;
  if (bits_in(problem.a.type) == 8 && bits_in(problem.b.type) == 8 && !has_byte_scales) {
    return "a and b both have 8 bits, and need no widening";
  }
  const std::int64_t groups = problem.groups ? problem.groups->count : 1;
  const std::int64_t most_rows =
      narrow_formats(problem).scales_weights() ? kMostWgmmaRows : kMostMmaRows;
  if (problem.rows() > most_rows * groups) {
    return concat("a has ", problem.rows(), " rows; it must have at most ", most_rows,
                  problem.groups ? " for each group" : "");
  }
  // Items are counted in 31 bits, with up to 8 parts each.
  const auto tiles = [](std::int64_t lines) { return static_cast<double>(lines) / 8 + 1; };
  const double row_tiles = problem.groups
                               ? tiles(problem.rows() + 8 * groups)
                               : tiles(problem.rows()) * static_cast<double>(problem.batch());
  if (row_tiles * tiles(problem.columns()) >= 0x1p27 || problem.a.strides.end()[-2] >> 30 > 0 ||
      problem.depth() >> 29 > 0) {
    return "it takes fewer than 2^27 tiles of 8 by 8, and rows of a that are less than 1 GiB apart";
  }
  return std::nullopt;
}

/// Returns the regions that give A aligned rows of 16-bit elements, if it lacks them.
std::vector<codegen::Region> widen_rows(MatmulProblem& problem, MatmulStages& stages) {
  std::vector<codegen::Region> copies;
  std::vector<std::int64_t> whole = {0};
  const DataType type = is_half(problem.a.type) ? problem.a.type : DataType::kBFloat16;
  const std::int64_t rows = problem.rows();
  if (problem.groups && problem.groups->gather_a)
    problem.a.dims.end()[-2] = problem.groups->gather_a->rows;
  copy_if_needed(problem.a, whole, type, problem.a.dims.size() - 1, stages, copies);
  problem.a.dims.end()[-2] = rows;
  return copies;
}

std::unique_ptr<Executable> build(const MatmulProblem& given, Device device, const Knobs& knobs) {
  MatmulProblem problem = given;
  auto stages = std::make_unique<MatmulStages>(problem);
  const auto add_region = [&](const codegen::Region& region) {
    stages->add(kCudaRegion.build(region, device, {}));
  };
  peel_a_scales(problem, *stages, device);
  peel_quantized_output(problem, *stages, device);
  std::ranges::for_each(peel_prologues(problem, *stages), add_region);
  std::ranges::for_each(widen_rows(problem, *stages), add_region);
  Knobs unused = knobs;
  const NarrowTiling tiling =
      choose_narrow_tiling(problem, runtime::device_facts(device.index).sm_count, unused);
  refuse_unknown_knobs(unused, "narrow");
  const std::optional<codegen::Region> rest = tiling.config.is_split
                                                  ? stages->defer_epilogue(problem, tiling.parts)
                                                  : peel_folds(problem, *stages);
  stages->add(std::make_unique<NarrowMatmul>(problem, tiling, device.index));
  if (rest) add_region(*rest);
  return stages;
}

std::vector<Knobs> offer(const MatmulProblem& given, Device device) {
  MatmulProblem problem = given;
  problem.a = without_quantization(given).a;
  MatmulStages stages(problem);
  widen_rows(problem, stages);
  const auto ranked = rank_narrow_tilings(problem, runtime::device_facts(device.index).sm_count);
  std::vector<Knobs> offers = {{}};
  for (const NarrowTiling& tiling : ranked) {
    const bool has_idle_rows = tiling.config.rows() >= problem.rows() + narrow::kBlockRows;
    if (&tiling != ranked.data() && !has_idle_rows && offers.size() < kOffered)
      offers.push_back(tiling.knobs());
  }
  return offers;
}

}  // namespace

NarrowKernel::NarrowKernel(const MatmulProblem& problem, Config config) {
  const codegen::Region& epilogue = problem.epilogue;
  const auto is_wide = [](const codegen::Access& access) { return size_of(access.type) > 4; };
  const bool has_wide = std::ranges::any_of(epilogue.inputs, is_wide) ||
                        std::ranges::any_of(epilogue.outputs, is_wide);
  const int width = problem.columns() % 4 == 0 && !has_wide ? 4 : 1;
  program = embedded_program(epilogue, std::array{graph::kSums}, width);

  // A scale or a bias that is first read at the end would add the memory's latency to the launch.
  int registers = 0;
  for (std::size_t i = 0; i < epilogue.inputs.size(); ++i) {
    const Pattern pattern = program.configs[i].pattern;
    if (pattern == Pattern::kVector || pattern == Pattern::kScattered) registers += width;
    if (pattern == Pattern::kUniform) ++registers;
  }
  const int units =
      tile::ceil_div(config.round_rows() * config.columns() / width, config.consumer_threads());
  config.loads_early = units <= 4 && registers * units <= std::min(config.spare_registers(), 32);

  request = {
      sm90_source({.entry = "matmul_narrow",
                   .header = "matmul_narrow/narrow.cuh",
                   .name_space = "treadle::narrow",
                   .parameter_type = concat("Launch<", program.accesses.size(), ">"),
                   .declarations = concat(program.text(epilogue, "Program"),
                                          "constexpr Config kConfig = ", text_of(config), ";"),
                   .launch_bounds = "kConfig.threads(), 1",
                   .body = "multiply<kConfig, Program>(parameters);"}),
      config.shared_bytes()};
}

const MatmulEngine kNarrowMatmul = {"narrow", decline, build, offer};

}  // namespace treadle::engines
