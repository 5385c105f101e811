#include "engines/matmul/sm90_kernel.h"

#include <array>

#include "engines/kernel_text.h"
#include "engines/quantization/kernels.h"
#include "support/text.h"

namespace treadle::engines::sm90 {
namespace {

using matmul::Config;
using pointwise::Pattern;
using support::concat;

template <class Enum>
std::string text_of(const char* type, Enum value) {
  return concat(type, '{', static_cast<int>(value), '}');
}

std::string text_of(const matmul::Quantization& form) {
  return concat('{', form.block, ", ", form.slot, ", treadle::quantization::kRecipe, ",
                form.is_swizzled ? "true}" : "false}");
}

std::string text_of(const Config& config) {
  const auto& [first, second, third] = config.staged_slots;
  return FieldList()
      .add("left_format", text_of("Format", config.left_format))
      .add("right_format", text_of("Format", config.right_format))
      .add("swapped", config.swapped)
      .add("left_along_depth", config.left_along_depth)
      .add("right_along_depth", config.right_along_depth)
      .add("products", config.products)
      .add("is_split", config.is_split)
      .add("is_joined", config.is_joined)
      .add("grouping", text_of("Grouping", config.grouping))
      .add("left_is_gathered", config.left_is_gathered)
      .add("right_is_gathered", config.right_is_gathered)
      .add("scatters", config.scatters)
      .add("cuts_chunks", config.cuts_chunks)
      .add("has_short_rows", config.has_short_rows)
      .add("left_scale_run", config.left_scale_run)
      .add("right_scale_run", config.right_scale_run)
      .add("windows", text_of("Windows", config.windows))
      .add("window_rank", config.window_rank)
      .add("consumers", config.consumers)
      .add("row_blocks", config.row_blocks)
      .add("columns", config.columns)
      .add("takes_turns", config.takes_turns)
      .add("stages", config.stages)
      .add("share", text_of("Share", config.share))
      .add("staged", config.staged)
      .add("staged_slots", concat('{', first, ", ", second, ", ", third, '}'))
      .add("buffers", config.buffers)
      .add("folds_rows", config.folds_rows)
      .add("folds_columns", config.folds_columns)
      .add("quantization", text_of(config.quantization))
      .add("load_run", config.load_run)
      .add("wide_inputs", config.wide_inputs)
      .text();
}

/// As many columns as leave room in the registers for their inputs.
int load_run_of(const Config& config, const DeviceProgram& program, std::size_t inputs) {
  // Of the inputs of a thread's two columns in one row.
  int registers = 0;
  for (std::size_t i = 0; i < inputs; ++i) {
    const Pattern pattern = program.configs[i].pattern;
    const int bytes = size_of(program.accesses[i].type);
    if (pattern == Pattern::kVector || pattern == Pattern::kScattered) {
      const bool in_pairs = pattern == Pattern::kVector && program.config.width == 2;
      registers += in_pairs ? tile::ceil_div(bytes, 2) : 4;
    }
  }
  const bool whole_panels = config.staged > 0 && !config.swapped;
  const int chunk = whole_panels ? tile::kPanelColumns : config.right().span();
  int run = whole_panels && config.epilogue_registers() >= 96 ? 64 : 32;
  while (run > 16 && (chunk % run != 0 || registers * run / 4 > config.epilogue_registers() / 3)) {
    run /= 2;
  }
  return run;
}

}  // namespace

MatmulKernel::MatmulKernel(const graph::MatmulProblem& problem, const Config& tiles)
    : config(tiles) {
  const codegen::Region& epilogue = problem.epilogue;
  // A thread has two neighbouring columns of the tile.
  const int width = !config.swapped && problem.columns() % 2 == 0 ? 2 : 1;
  program = embedded_program(epilogue, std::array{graph::kSums, graph::kUnstored}, width);
  for (int i = 0; i < config.staged; ++i) {
    program.configs[epilogue.inputs.size() + config.staged_slots[i]].pattern = Pattern::kRegister;
  }
  if (!epilogue.reduced.empty()) {
    config.folds_rows = epilogue.reduced.end()[config.swapped ? -1 : -2];
    config.folds_columns = epilogue.reduced.end()[config.swapped ? -2 : -1];
  }
  config.load_run = load_run_of(config, program, epilogue.inputs.size());
  for (std::size_t i = 0; i < epilogue.inputs.size(); ++i) {
    pointwise::AccessConfig& input = program.configs[i];
    if (input.pattern == Pattern::kVector && width == 2 && (input.loop_mask & 2) != 0 &&
        size_of(epilogue.inputs[i].type) == 2 && takes_vectors(program, i, 8) &&
        config.load_run >= 32 && config.right().span() % 32 == 0) {
      config.wide_inputs |= 1 << i;
    }
  }
  // The next run's are in flight too.
  if (config.wide_inputs != 0) config.load_run = 32;

  const bool is_conv = config.windows != matmul::Windows::kNone;
  request = {sm90_source({.entry = is_conv ? "conv_sm90" : "matmul_sm90",
                          .header = "matmul/sm90.cuh",
                          .name_space = "treadle::matmul",
                          .parameter_type = concat("Launch<", program.accesses.size(),
                                                   is_conv ? ", ConvParameters>" : ">"),
                          .declarations = concat(
                              program.text(epilogue, "Program"),
                              "namespace treadle::quantization { constexpr Recipe kRecipe = ",
                              engines::text_of(config.quantization.recipe),
                              "; }\nconstexpr Config kConfig = ", text_of(config), ";"),
                          .launch_bounds = "kConfig.threads(), 1",
                          .body = "multiply_tiles<kConfig, Program>(parameters);"}),
             config.shared_bytes()};
}

}  // namespace treadle::engines::sm90
