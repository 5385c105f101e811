#include "engines/matmul/sm80_kernel.h"

#include <array>

#include "engines/kernel_text.h"
#include "engines/matmul/sm80_operands.h"
#include "support/text.h"

namespace treadle::engines::sm80 {
namespace {

using codegen::Region;
using matmul_sm80::Config;
using matmul_sm80::Side;
using support::concat;

std::string text_of(const Side& side) {
  return FieldList()
      .add("format", concat("Format{", static_cast<int>(side.format), "}"))
      .add("lines", side.lines)
      .add("warps", side.warps)
      .add("views", side.views)
      .add("along_depth", side.along_depth)
      .add("is_ragged", side.is_ragged)
      .add("index_bytes", side.index_bytes)
      .add("is_computed", side.is_computed)
      .add("first_operand", side.first_operand)
      .add("input_bytes", side.input_bytes)
      .text();
}

std::string text_of(const Config& config) {
  return FieldList()
      .add("left", text_of(config.left))
      .add("right", text_of(config.right))
      .add("grouped", concat("Grouped{", static_cast<int>(config.grouped), "}"))
      .add("scatters", config.scatters)
      .add("depth_bytes", config.depth_bytes)
      .add("stages", config.stages)
      .add("is_split", config.is_split)
      .add("stores_along_left", config.stores_along_left)
      .add("unroll", config.unroll)
      .add("diagonal", config.diagonal)
      .text();
}

/// A group's or a phase's rows may begin anywhere, so no vector runs along those.
bool stores_by_columns(const graph::MatmulProblem& problem, const Config& config) {
  const std::vector<std::int64_t>& strides = problem.epilogue.outputs[0].strides;
  return strides.end()[-2] == 1 && strides.back() != 1 && problem.rows() > 1 &&
         !problem.groups_rows() && !config.scatters;
}

std::string arguments_for(const matmul_sm80::Windows& windows) {
  int rank = 0;
  for (int i = 2; i >= 0; --i) {
    const conv::TapAxis& axis = windows.taps.axes[i];
    const matmul_sm80::PhaseAxis& phase = windows.phases[i];
    if (axis.size > 1 || axis.windows.value > 1 || axis.taps.value > 1 || axis.steps.start != 0 ||
        phase.result_size > 1 || phase.filter_taps > 1) {
      rank = 3 - i;
    }
  }
  return concat("parameters.product, WindowWalk<", rank,
                windows.taps.count > 1 ? ", true" : ", false", ">(parameters.windows)");
}

}  // namespace

MatmulKernel::MatmulKernel(const graph::MatmulProblem& problem, const Tiling& tiling,
                           int capability, const ImageWindows* windows)
    : config(tiling.config) {
  const bool by_columns = stores_by_columns(problem, config);
  config.stores_along_left = by_columns != tiling.swapped;
  const Region epilogue = by_columns ? with_last_axes_swapped(problem.epilogue) : problem.epilogue;
  const int width = epilogue.dims.back() % 4 == 0 ? 4 : epilogue.dims.back() % 2 == 0 ? 2 : 1;
  programs = {embedded_program(epilogue, std::array{graph::kSums}, width)};
  const bool is_small = epilogue.inputs.size() <= 4 && epilogue.expression.terms().size() <= 32;
  config.unroll = is_small ? 4 : 1;
  std::string declarations = programs[0].text(epilogue, "Epilogue");
  auto operands = static_cast<int>(programs[0].accesses.size());

  const auto describe = [&](Side& side, const Factor& factor, const char* name) {
    std::optional<Prologue> prologue;
    if (side.is_computed) prologue = windows != nullptr ? windows->prologue : factor.prologue();
    if (prologue) {
      side.along_depth = prologue->along_depth;
      side.first_operand = operands;
      operands += static_cast<int>(prologue->program.accesses.size());
      programs.push_back(prologue->program);
      declarations += prologue->program.text(prologue->region, name);
      return;
    }
    side.along_depth = factor.lies_along_depth();
    const std::int64_t row =
        factor.operand.dims[side.along_depth ? factor.depth_axis : factor.line_axis];
    side.is_ragged = row * size_of(factor.type) % matmul_sm80::kChunkBytes != 0;
    declarations += concat("using ", name, " = void;\n");
  };
  describe(config.left, Factor(problem, tiling.swapped), "Left");
  describe(config.right, Factor(problem, !tiling.swapped), "Right");
  if (windows != nullptr) config.left.along_depth = windows->along_depth;

  const KernelText text = {
      .entry = windows != nullptr ? "conv_sm80" : "matmul_sm80",
      .header = "matmul_sm80/kernel.cuh",
      .name_space = "treadle::matmul_sm80",
      .parameter_type = concat(windows != nullptr ? "WindowLaunch<" : "Launch<", operands, ">"),
      .declarations = concat(declarations, "constexpr Config kConfig = ", text_of(config), ";"),
      .launch_bounds = "kConfig.threads(), 1",
      .body = concat("multiply_tile<kConfig, ", codegen::device_type(problem.sum_type()),
                     ", Left, Right, Epilogue>(",
                     windows != nullptr ? arguments_for(windows->parameters) : "parameters", ");")};
  request = {portable_source(text, capability), config.shared_bytes()};
}

}  // namespace treadle::engines::sm80
