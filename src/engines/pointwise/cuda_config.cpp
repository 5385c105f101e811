#include "engines/pointwise/cuda_config.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <numeric>
#include <optional>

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
// In a thread: for what its units load, and for that with what it holds and its running totals.
constexpr int kMostLoadedRegisters = 64;
constexpr int kMostRegisters = 96;
constexpr int kManyHeldRegisters = 16;
// For addresses and the arithmetic of a region with at most so many instructions and loops.
constexpr int kWorkingRegisters = 32;
constexpr int kFewInstructions = 24, kFewLoops = 3;
constexpr int kRegistersInSm = 65536;
// Leaves room for `kMostUnroll` of them past the end of a 32-bit count.
constexpr int64_t kLongestPeriod = 1 << 17;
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

/// Whether a reduction's full-sized tensors have dense rows that all start equally far from a
/// multiple of `width`, which is not always 0 or is not where they end.
bool has_ragged_rows(const DeviceProgram& program, const Loop& columns, int width) {
  if (!columns.is_reduced || program.config.reduced_loops > 1 ||
      columns.size < kLanesInLine * width) {
    return false;
  }
  bool is_ragged = false;
  std::optional<std::size_t> leader;
  for (std::size_t i = 0; i < program.accesses.size(); ++i) {
    if (!is_streamed(program, i)) continue;
    if (!leader) leader = i;
    const auto agrees = [&](const Loop& loop) {
      return (loop.strides[i] - loop.strides[*leader]) % width == 0;
    };
    if (columns.strides[i] != 1 || program.accesses[i].offset % width != 0 ||
        !std::ranges::all_of(program.loops, agrees)) {
      return false;
    }
    is_ragged = is_ragged || !takes_vectors(program, i, width);
  }
  return is_ragged;
}

/// Sets the patterns for units of `width`. False if that would scatter a streamed access.
bool try_width(DeviceProgram& program, Kind kind, const Loop& columns, int width) {
  program.config.width = width;
  const bool is_ragged = program.config.has_ragged_rows = has_ragged_rows(program, columns, width);
  program.config.straddles = columns.size % width != 0 && !is_ragged;
  bool is_good = kind == Kind::kMap || !program.config.straddles;
  for (std::size_t i = 0; i < program.accesses.size(); ++i) {
    const Access& access = program.accesses[i];
    if (access.source != Access::Source::kMemory || access.fold != Fold::kNone) continue;
    Pattern& pattern = program.configs[i].pattern;
    if (pattern == Pattern::kStaged) continue;
    if (kind == Kind::kMap && is_linear(program, i) && access.offset % width == 0) {
      pattern = Pattern::kLinear;
    } else if (is_ragged ? is_streamed(program, i) : takes_vectors(program, i, width)) {
      pattern = Pattern::kVector;
    } else if (!is_streamed(program, i) &&
               (program.configs[i].loop_mask == 0 ||
                (columns.strides[i] == 0 && !program.config.straddles))) {
      pattern = Pattern::kUniform;
    } else if (!is_streamed(program, i) && columns.strides[i] == 0 && columns.size >= width) {
      pattern = Pattern::kByRow;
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
  /// These two are paid once for all of a thread's units.
  int held_registers = 0, total_registers = 0;
  int instructions = 0;

  UnitCost(const Region& region, const DeviceProgram& program) {
    const pointwise::Config& config = program.config;
    const int width = config.width;
    instructions = width * instructions_of(region.expression);
    for (std::size_t i = 0; i < region.inputs.size(); ++i) {
      const int bytes = size_of(region.inputs[i].type);
      const Pattern pattern = program.configs[i].pattern;
      const bool is_held =
          config.held_loops != 0 && (program.configs[i].loop_mask & ~config.held_loops) == 0;
      int& count = is_held ? held_registers : registers;
      if (is_streamed(program, i)) streamed_bytes += width * bytes;
      if (pattern == Pattern::kLinear || pattern == Pattern::kVector) {
        count += tile::ceil_div(width * bytes, 4);
      } else if (pattern != Pattern::kHost) {
        const int elements = pattern == Pattern::kByRow ? 2 : width;
        count += (pattern == Pattern::kUniform ? 1 : elements) * tile::ceil_div(bytes, 4);
      }
    }
    for (std::size_t i = 0; i < region.outputs.size(); ++i) {
      if (region.outputs[i].fold == Fold::kNone) continue;
      const DataType type = region.expression.terms()[region.expression.results()[i]].type;
      total_registers +=
          tile::ceil_div(size_of(type), 4) * (config.columns_are_reduced ? 1 : width);
    }
  }

  [[nodiscard]] int all_registers(int unroll) const {
    return unroll * registers + held_registers + total_registers;
  }

  [[nodiscard]] bool fits(int unroll) const {
    return unroll * registers <= kMostLoadedRegisters && all_registers(unroll) <= kMostRegisters &&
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
  int width = std::min(16 / widest, most);
  while (!try_width(program, kind, columns, width) ||
         (width > 1 && !UnitCost(region, program).fits(1))) {
    width /= 2;
  }
  const bool is_widest = width * widest == 16;
  // Half a unit that stays in its row costs less than choosing between two rows' elements.
  if (is_widest && width > 1 && columns.size % (width / 2) == 0 &&
      std::ranges::count(program.configs, Pattern::kByRow, &pointwise::AccessConfig::pattern) > 0) {
    try_width(program, kind, columns, width / 2);
  }
  // A tile that writes parts of sectors was measured to be slower with vectors on either side.
  if (kind == Kind::kTranspose && !is_widest) {
    try_width(program, kind, columns, 1);
    program.config.staged_width = 1;
  }
}

/// The period of a map that is better off with its columns held, or else 0.
int64_t period_of(const Region& region, DeviceProgram& program) {
  pointwise::Config& config = program.config;
  // Whole rows, and whole cache lines.
  const int64_t least = std::lcm(program.loops[0].size, kLanesInLine * config.width);
  if (config.kept_loops == 1 || least == 0 || least > kLongestPeriod) return 0;
  config.held_loops = 1;
  const UnitCost cost(region, program);
  if (4 * cost.held_registers > cost.streamed_bytes) {
    return tile::round_up<int64_t>(config.threads * config.width, least);
  }
  config.held_loops = 0;
  return 0;
}

/// How many units a thread can count on having.
int64_t units_at_hand(Kind kind, const Loops& loops, const pointwise::Config& config) {
  if (kind == Kind::kMap) return kMostUnroll;
  if (kind == Kind::kTranspose) {
    return std::min<int64_t>(loops.kept.back().size, pointwise::kTileSide) * pointwise::kTileSide /
           (config.threads * config.width);
  }
  return loops.reduced_elements() / (config.columns_are_reduced ? config.width * kLanesInLine : 1);
}

int default_unroll(const UnitCost& cost, int64_t most) {
  // The more that a thread holds, the fewer an SM has, and the more it costs to start one.
  const int wanted_bytes = kBytesInFlight * (cost.held_registers >= kManyHeldRegisters ? 2 : 1);
  int unroll = 1;
  while (2 * unroll <= std::min<int64_t>(most, kMostUnroll) && cost.fits(2 * unroll) &&
         unroll * std::max(cost.streamed_bytes, 4) < wanted_bytes) {
    unroll *= 2;
  }
  return unroll;
}

/// Returns the bytes of shared memory.
int stage_inputs(const Region& region, DeviceProgram& program, int most_width) {
  int used = 0;
  const Loop& rows = program.loops[1];
  int64_t width = std::gcd(most_width, rows.size);
  int narrowest = 16;
  for (std::size_t i = 0; i < region.inputs.size(); ++i) {
    const int element = size_of(region.inputs[i].type);
    const int bytes = pointwise::kTileSide * pointwise::staged_pitch(element) * element;
    if (region.inputs[i].source == Access::Source::kMemory && used + bytes <= kMostStagedBytes &&
        std::abs(program.loops[0].strides[i]) > 1 && std::abs(program.loops[1].strides[i]) == 1) {
      program.configs[i].pattern = Pattern::kStaged;
      program.configs[i].shared_offset = used;
      used += bytes;
      narrowest = std::min(narrowest, element);
      width = rows.strides[i] == 1 ? std::gcd(width, region.inputs[i].offset) : 1;
      for (const Loop& loop : program.loops) {
        if (&loop != &rows) width = std::gcd(width, loop.strides[i]);
      }
    }
  }
  program.config.staged_width = std::min(static_cast<int>(width), 16 / narrowest);
  return used;
}

void take_power_of_two(Knobs& knobs, const char* name, int& value, int least, int most) {
  take_knob(knobs, name, value, least, most);
  if (!std::has_single_bit(static_cast<unsigned>(value))) {
    support::refuse("knob ", name, " is ", value, "; it must be a power of two");
  }
}

}  // namespace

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

RegionKernel::RegionKernel(const Region& region, Knobs& knobs) {
  const Loops loops(region);
  kind = kind_of(loops);
  program = program_of(region, loops);
  pointwise::Config& config = program.config;

  int most_width = 16;
  take_power_of_two(knobs, "width", most_width, 1, 16);
  if (kind == Kind::kTranspose) shared_bytes = stage_inputs(region, program, most_width);
  if (kind == Kind::kReduce) config.held_loops = (1 << config.kept_loops) - 1;
  choose_width(region, program, kind, loops.columns, most_width);

  config.threads = kind == Kind::kMap ? 128 : 256;
  take_power_of_two(knobs, "threads", config.threads, 64, 512);
  if (kind == Kind::kMap) period = period_of(region, program);
  // A reduction of single elements is slower with 16.
  const int64_t most = std::min<int64_t>(units_at_hand(kind, loops, config),
                                         kind == Kind::kReduce ? 8 : kMostUnroll);
  const UnitCost cost(region, program);
  config.unroll = default_unroll(cost, most);
  take_power_of_two(knobs, "unroll", config.unroll, 1, kMostUnroll);
  int index_bits = 32;
  take_knob(knobs, "index_bits", index_bits, 32, 64, 32);
  config.is_large = index_bits == 64 || program.is_large();
  if (kind == Kind::kReduce) {
    shared_bytes = 8 * config.threads * (config.columns_are_reduced ? 1 : config.width);
    // Only single elements need more than 1024 threads to keep memory busy.
    const int most_threads = config.width > 1 ? 1024 : 1536;
    const bool is_simple = cost.instructions <= kFewInstructions * config.width &&
                           std::ssize(program.loops) <= kFewLoops && !config.is_large;
    const int registers =
        kWorkingRegisters * (is_simple ? 1 : 2) + cost.all_registers(config.unroll);
    blocks_in_sm = std::max(std::min(kRegistersInSm / registers, most_threads) / config.threads, 1);
    if (is_simple) resident_blocks = blocks_in_sm;
  }
  take_knob(knobs, "resident_blocks", resident_blocks, 1, 2048 / config.threads);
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
