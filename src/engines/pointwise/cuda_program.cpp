#include "engines/pointwise/cuda_program.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "engines/kernel_text.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using codegen::Access;
using codegen::Region;
using pointwise::Pattern;
using std::int64_t;
using support::concat;

// Leaves room for a block to count past the end.
constexpr int64_t kSmallLimit = (int64_t{1} << 31) - (1 << 22);

template <class Enum>
std::string enum_text(const char* type, Enum value) {
  return concat("treadle::pointwise::", type, '(', static_cast<int>(value), ')');
}

std::string text_of(const pointwise::Config& config) {
  return FieldList()
      .add("kept_loops", config.kept_loops)
      .add("reduced_loops", config.reduced_loops)
      .add("columns_are_reduced", config.columns_are_reduced)
      .add("threads", config.threads)
      .add("width", config.width)
      .add("unroll", config.unroll)
      .add("straddles", config.straddles)
      .add("is_large", config.is_large)
      .add("held_loops", config.held_loops)
      .add("has_ragged_rows", config.has_ragged_rows)
      .add("staged_width", config.staged_width)
      .text();
}

std::string text_of(DataType stored, DataType value, const pointwise::AccessConfig& config) {
  return concat("\n    treadle::pointwise::Access<", codegen::device_type(stored), ", ",
                codegen::device_type(graph::held_as(value)), ", treadle::pointwise::AccessConfig",
                FieldList()
                    .add("slot", config.slot)
                    .add("operand", config.operand)
                    .add("pattern", enum_text("Pattern", config.pattern))
                    .add("loop_mask", config.loop_mask)
                    .add("fold", enum_text("Fold", config.fold))
                    .add("shared_offset", config.shared_offset)
                    .text(),
                '>');
}

}  // namespace

DeviceProgram::DeviceProgram(const Region& region, std::vector<Loop> loops)
    : loops(std::move(loops)), accesses(accesses_of(region)) {
  const auto inputs = static_cast<int>(region.inputs.size());
  for (int i = 0; i < std::ssize(accesses); ++i) {
    Pattern pattern = Pattern::kScattered;
    if (accesses[i].source == Access::Source::kHost) pattern = Pattern::kHost;
    if (accesses[i].source == Access::Source::kPosition) pattern = Pattern::kPosition;
    int mask = 0;
    for (std::size_t loop = 0; loop < this->loops.size(); ++loop) {
      if (this->loops[loop].strides[i] != 0) mask |= 1 << loop;
    }
    configs.push_back({i < inputs ? i : i - inputs, i, pattern, mask, accesses[i].fold, 0});
  }
}

std::string DeviceProgram::text(const Region& region, const std::string& name,
                                codegen::Accuracy accuracy) const {
  const codegen::Expression& expression = region.expression;
  std::string inputs;
  std::string outputs;
  for (std::size_t i = 0; i < accesses.size(); ++i) {
    const bool is_input = i < region.inputs.size();
    const DataType value = is_input
                               ? accesses[i].type
                               : expression.terms()[expression.results()[configs[i].slot]].type;
    std::string& list = is_input ? inputs : outputs;
    if (!list.empty()) list += ',';
    list += text_of(accesses[i].type, value, configs[i]);
  }
  return concat(codegen::device_function(expression, name + "Function", accuracy), "struct ", name,
                " : ", name, "Function {\n  static constexpr treadle::pointwise::Config kConfig = ",
                text_of(config), ";\n  using Inputs = treadle::pointwise::List<", inputs,
                ">;\n  using Outputs = treadle::pointwise::List<", outputs, ">;\n};\n");
}

bool DeviceProgram::is_large() const {
  for (std::size_t i = 0; i < accesses.size(); ++i) {
    int64_t span = 0;
    for (const Loop& loop : loops) span += std::abs(loop.strides[i]) * loop.size;
    if (span >= kSmallLimit) return true;
  }
  // An empty loop must not hide the others.
  int64_t count = 1;
  for (const Loop& loop : loops) count *= std::max<int64_t>(loop.size, 1);
  return count >= kSmallLimit;
}

void DeviceProgram::describe(std::span<pointwise::Operand> operands) const {
  for (std::size_t i = 0; i < accesses.size(); ++i) {
    operands[i].bits = accesses[i].offset;
    for (std::size_t loop = 0; loop < loops.size(); ++loop) {
      operands[i].strides[loop] = loops[loop].strides[i];
    }
  }
}

bool DeviceProgram::bind(std::span<pointwise::Operand> operands, const Execution& execution) const {
  bool is_aligned = true;
  for (std::size_t i = 0; i < accesses.size(); ++i) {
    const Pattern pattern = configs[i].pattern;
    if (pattern == Pattern::kPosition || pattern == Pattern::kRegister) continue;
    auto* const data = static_cast<char*>(execution.addresses[accesses[i].id]);
    const int bytes = size_of(accesses[i].type);
    if (pattern == Pattern::kHost) {
      std::memcpy(&operands[i].bits, data, bytes);
      continue;
    }
    operands[i].address = data + accesses[i].offset * bytes;
    if (pattern == Pattern::kLinear || pattern == Pattern::kVector || pattern == Pattern::kStaged) {
      const int width = pattern == Pattern::kStaged ? config.staged_width : config.width;
      const auto address = reinterpret_cast<std::uintptr_t>(operands[i].address);
      is_aligned = is_aligned && address % std::min(width * bytes, 16) == 0;
    }
  }
  return is_aligned;
}

pointwise::Extent extent_of(int64_t size) {
  return {size, tile::Divisor::of(static_cast<int>(std::clamp<int64_t>(size, 1, INT32_MAX)))};
}

int64_t best_parts(int64_t groups, int64_t rounds, int64_t resident, int64_t overhead) {
  const auto time = [&](int64_t parts) {
    return tile::ceil_div(groups * parts, resident) * (tile::ceil_div(rounds, parts) + overhead);
  };
  int64_t best = 1;
  for (int64_t parts = 2; parts <= std::min(rounds, resident); ++parts) {
    if (time(parts) < time(best)) best = parts;
  }
  return best;
}

bool takes_vectors(const DeviceProgram& program, std::size_t i, int width) {
  const Loop& columns =
      program.loops[program.config.columns_are_reduced ? program.config.kept_loops : 0];
  const auto keeps_alignment = [&](const Loop& loop) {
    return &loop == &columns || loop.strides[i] % width == 0;
  };
  return columns.strides[i] == 1 && columns.size % width == 0 &&
         program.accesses[i].offset % width == 0 &&
         std::ranges::all_of(program.loops, keeps_alignment);
}

DeviceProgram embedded_program(const Region& region, std::span<const int> in_registers, int width) {
  std::vector<Loop> loops;
  const std::vector<Access> accesses = accesses_of(region);
  for (std::size_t axis = region.dims.size(); axis-- > 0;) {
    Loop& loop = loops.emplace_back(Loop{region.dims[axis], false, {}});
    for (const Access& access : accesses) loop.strides.push_back(access.strides[axis]);
  }
  if (loops.empty()) loops.push_back({1, false, std::vector<int64_t>(accesses.size())});

  DeviceProgram program(region, std::move(loops));
  program.config.kept_loops = static_cast<int>(program.loops.size());
  program.config.width = width;
  program.config.is_large = program.is_large();
  for (std::size_t i = 0; i < accesses.size(); ++i) {
    Pattern& pattern = program.configs[i].pattern;
    if (pattern != Pattern::kScattered) continue;
    if (std::ranges::count(in_registers, accesses[i].id) > 0) {
      pattern = Pattern::kRegister;
    } else if (takes_vectors(program, i, width)) {
      pattern = Pattern::kVector;
    } else if (i < region.inputs.size() && program.loops[0].strides[i] == 0) {
      pattern = Pattern::kUniform;
    }
  }
  return program;
}

}  // namespace treadle::engines
