#include "engines/pointwise/cuda_config.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>

#include "engines/kernel_text.h"
#include "engines/knobs.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using codegen::Access;
using codegen::Fold;
using codegen::Op;
using codegen::Region;
using pointwise::Pattern;
using std::int64_t;
using support::concat;
using Kind = RegionKernel::Kind;

// With a thousand threads on an SM, several times what hides an H100's memory latency.
constexpr int kBytesInFlight = 64;
// Of loaded values and running totals, in a thread.
constexpr int kMostRegisters = 64;
// Unrolling further only lengthens compiling: such a kernel does not wait for memory.
constexpr int kMostInstructions = 1024;
constexpr int kMostStagedBytes = 48 * 1024;
// Across fewer rows or columns than this, the cache transposes as well as a tile does.
constexpr int kLeastTileSide = 16;

/// A rough count for one element.
int instructions_of(const codegen::Expression& expression) {
  using enum Op;
  constexpr std::array kLong = {kPow, kModulo, kSin, kCos, kTan};
  constexpr std::array kMedium = {kDivide, kExp,       kExpm1, kLog,     kSqrt,    kRsqrt,
                                  kErf,    kNormalCdf, kTanh,  kSigmoid, kSoftplus};
  int count = 0;
  for (const codegen::Term& term : expression.terms()) {
    const int scale = size_of(term.type) == 8 ? 4 : 1;
    count += scale * (std::ranges::count(kLong, term.op) > 0     ? 64
                      : std::ranges::count(kMedium, term.op) > 0 ? 12
                                                                 : 1);
  }
  return count;
}

Kind kind_of(const Loops& loops) {
  if (loops.reduces) return Kind::kReduce;
  const bool is_tiled =
      loops.is_transposed && std::min(loops.columns.size, loops.kept.back().size) >= kLeastTileSide;
  return is_tiled ? Kind::kTranspose : Kind::kMap;
}

DeviceProgram program_of(const Region& region, const Loops& loops) {
  std::vector<Loop> nest;
  const auto add_group = [&](const std::vector<Loop>& group, bool is_reduced) {
    if (loops.columns.is_reduced == is_reduced) nest.push_back(loops.columns);
    std::copy_if(group.rbegin(), group.rend(), std::back_inserter(nest),
                 [](const Loop& loop) { return loop.size != 1; });
    return static_cast<int>(nest.size());
  };
  const int kept = add_group(loops.kept, false);
  const int all = add_group(loops.reduced, true);
  DeviceProgram program(region, std::move(nest));
  program.config.kept_loops = kept;
  program.config.reduced_loops = all - kept;
  program.config.columns_are_reduced = loops.columns.is_reduced;
  return program;
}

/// Whether every position has an element of its own, so that the access is paid for in full.
bool is_streamed(const DeviceProgram& program, std::size_t i) {
  return program.accesses[i].source == Access::Source::kMemory &&
         program.accesses[i].fold == Fold::kNone &&
         std::ranges::all_of(program.loops, [i](const Loop& loop) {
           return loop.strides[i] != 0 || loop.size == 1;
         });
}

bool is_linear(const DeviceProgram& program, std::size_t i) {
  int64_t dense = 1;
  for (const Loop& loop : program.loops) {
    if (loop.size != 1 && loop.strides[i] != dense) return false;
    dense *= loop.size;
  }
  return true;
}

/// Sets the patterns for units of `width`. False if that would scatter a streamed access.
bool try_width(DeviceProgram& program, Kind kind, const Loop& columns, int width) {
  program.config.width = width;
  program.config.straddles = columns.size % width != 0;
  bool is_good = kind == Kind::kMap || !program.config.straddles;
  for (std::size_t i = 0; i < program.accesses.size(); ++i) {
    const Access& access = program.accesses[i];
    if (access.source != Access::Source::kMemory || access.fold != Fold::kNone) continue;
    Pattern& pattern = program.configs[i].pattern;
    if (kind == Kind::kMap && is_linear(program, i) && access.offset % width == 0) {
      pattern = Pattern::kLinear;
    } else if (takes_vectors(program, i, width)) {
      pattern = Pattern::kVector;
    } else if (!is_streamed(program, i) &&
               (program.configs[i].loop_mask == 0 ||
                (columns.strides[i] == 0 && !program.config.straddles))) {
      pattern = Pattern::kUniform;
    } else {
      pattern = Pattern::kScattered;
      is_good = is_good && !is_streamed(program, i);
    }
  }
  return is_good || width == 1;
}

/// What one unit costs a thread.
struct UnitCost {
  int streamed_bytes = 0;
  int registers = 0;
  int total_registers = 0;
  int instructions = 0;

  UnitCost(const Region& region, const DeviceProgram& program) {
    const int width = program.config.width;
    instructions = width * instructions_of(region.expression);
    for (std::size_t i = 0; i < region.inputs.size(); ++i) {
      const int bytes = size_of(region.inputs[i].type);
      const Pattern pattern = program.configs[i].pattern;
      if (is_streamed(program, i)) streamed_bytes += width * bytes;
      if (pattern == Pattern::kLinear || pattern == Pattern::kVector) {
        registers += tile::ceil_div(width * bytes, 4);
      } else if (pattern != Pattern::kHost) {
        registers += (pattern == Pattern::kUniform ? 1 : width) * tile::ceil_div(bytes, 4);
      }
    }
    for (const Access& output : region.outputs) {
      if (output.fold == Fold::kNone) continue;
      total_registers += program.config.columns_are_reduced ? 2 : 2 * width;
    }
  }

  [[nodiscard]] bool fits(int unroll) const {
    return unroll * registers + total_registers <= kMostRegisters &&
           unroll * instructions <= kMostInstructions;
  }
};

void choose_width(const Region& region, DeviceProgram& program, Kind kind, const Loop& columns,
                  int most) {
  // A lane that took more than 16 bytes of one tensor would split its warp's accesses.
  int widest = 1;
  for (std::size_t i = 0; i < program.accesses.size(); ++i) {
    if (is_streamed(program, i)) widest = std::max(widest, size_of(program.accesses[i].type));
  }
  int width = kind == Kind::kTranspose ? 1 : std::min(16 / widest, most);
  while (!try_width(program, kind, columns, width) ||
         (width > 1 && !UnitCost(region, program).fits(1))) {
    width /= 2;
  }
}

/// How many units a thread can count on having.
int64_t units_at_hand(Kind kind, const Loops& loops, const pointwise::Config& config) {
  if (kind == Kind::kMap) return kMostUnroll;
  if (kind == Kind::kTranspose) {
    return std::min<int64_t>(loops.kept.back().size, pointwise::kTileSide) * pointwise::kTileSide /
           config.threads;
  }
  return loops.reduced_elements() / (config.columns_are_reduced ? config.width * kLanesInLine : 1);
}

int default_unroll(const UnitCost& cost, int64_t most) {
  int unroll = 1;
  while (2 * unroll <= std::min<int64_t>(most, kMostUnroll) && cost.fits(2 * unroll) &&
         unroll * std::max(cost.streamed_bytes, 4) < kBytesInFlight) {
    unroll *= 2;
  }
  return unroll;
}

/// Returns the bytes of shared memory.
int stage_inputs(const Region& region, DeviceProgram& program) {
  int used = 0;
  for (std::size_t i = 0; i < region.inputs.size(); ++i) {
    const int element = size_of(region.inputs[i].type);
    const int bytes = pointwise::kTileSide * pointwise::staged_pitch(element) * element;
    if (region.inputs[i].source == Access::Source::kMemory && used + bytes <= kMostStagedBytes &&
        std::abs(program.loops[0].strides[i]) > 1 && std::abs(program.loops[1].strides[i]) == 1) {
      program.configs[i].pattern = Pattern::kStaged;
      program.configs[i].shared_offset = used;
      used += bytes;
    }
  }
  return used;
}

void take_power_of_two(Knobs& knobs, const char* name, int& value, int least, int most) {
  take_knob(knobs, name, value, least, most);
  if (!std::has_single_bit(static_cast<unsigned>(value))) {
    support::refuse("knob ", name, " is ", value, "; it must be a power of two");
  }
}

}  // namespace

RegionKernel::RegionKernel(const Region& region, Knobs& knobs) {
  const Loops loops(region);
  kind = kind_of(loops);
  program = program_of(region, loops);
  pointwise::Config& config = program.config;

  int most_width = 16;
  take_power_of_two(knobs, "width", most_width, 1, 16);
  choose_width(region, program, kind, loops.columns, most_width);
  if (kind == Kind::kTranspose) shared_bytes = stage_inputs(region, program);

  config.threads = kind == Kind::kMap ? 128 : 256;
  take_power_of_two(knobs, "threads", config.threads, 64, 512);
  take_knob(knobs, "resident_blocks", resident_blocks, 1, 2048 / config.threads);
  // A reduction of single elements is slower with 16.
  const int64_t most = std::min<int64_t>(units_at_hand(kind, loops, config),
                                         kind == Kind::kReduce ? 8 : kMostUnroll);
  config.unroll = default_unroll(UnitCost(region, program), most);
  take_power_of_two(knobs, "unroll", config.unroll, 1, kMostUnroll);
  int index_bits = 32;
  take_knob(knobs, "index_bits", index_bits, 32, 64, 32);
  config.is_large = index_bits == 64 || program.is_large();
  if (kind == Kind::kReduce) {
    shared_bytes = 8 * config.threads * (config.columns_are_reduced ? 1 : config.width);
  }
}

runtime::KernelRequest RegionKernel::request(const Region& region, int capability) const {
  const std::string name = std::array{"map", "transpose", "reduce"}[static_cast<int>(kind)];
  const KernelText text = {.entry = "treadle_pointwise_" + name,
                           .header = "pointwise/" + name + ".cuh",
                           .name_space = "treadle::pointwise",
                           .parameter_type = concat("Parameters<", program.accesses.size(), '>'),
                           .declarations = program.text(region, "Program"),
                           .launch_bounds = concat(program.config.threads, ", ", resident_blocks),
                           .body = name + "<Program>(parameters.nest, parameters.operands);"};
  return {portable_source(text, capability), shared_bytes};
}

}  // namespace treadle::engines
