#include "engines/norm/cuda_config.h"

#include <algorithm>
#include <array>
#include <bit>

#include "engines/kernel_text.h"
#include "engines/knobs.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using pointwise::Pattern;
using std::int64_t;
using support::concat;
using tile::ceil_div;

static_assert(norm::kMostTotals == codegen::kMostTotals);

// The choices here come from counting registers, bytes and instructions.
constexpr int kMostUnits = 32;
constexpr int kMostSlots = 8;
// These leave a thread 128 registers.
constexpr int kMostLanes = 512;
constexpr int kPersistentThreads = 512;
// Beyond so many, an SM has too few blocks for one's loads to cover another's arithmetic.
constexpr int kMostLanesForOneRow = 256;
constexpr int kThreadsForOneRow = 128;
constexpr int kBytesInThread = 64;
// For carried outputs in a thread. The second is for a chain that does not fit with the first.
constexpr std::array kCarriedRegisters = {48, 32};
// About as many as a large GPU has SMs, so that each row can have a block to itself.
constexpr int64_t kFewRows = 160;
// About what a large GPU runs at once.
constexpr int64_t kThreadsInWave = 1 << 17;
// Up to so many, a persistent grid has a thread for each. From a sweep on an H200.
constexpr int64_t kUnitsForOneEach = 56 << 10;
// Of an SM, beside the rows that it works on.
constexpr int kBytesInFlight = 64 * 1024;
// What an SM of every served GPU has room for.
constexpr int kRegistersInSm = 65536;
constexpr int kMostWarps = 48;
constexpr int kMostResidentBlocks = 16;
// For addresses and one unit's arithmetic, and for the loop over rows.
constexpr int kWorkingRegisters = 32;
constexpr int kLoopRegisters = 12;

int words_in(int bytes) { return ceil_div(bytes, 4); }

std::string text_of(const norm::Config& config) {
  std::string stages = "{";
  for (const int stage : config.stage_of) stages += concat(stage, ',');
  return FieldList()
      .add("threads", config.threads)
      .add("lanes", config.lanes)
      .add("units", config.units)
      .add("group_loops", config.group_loops)
      .add("is_persistent", config.is_persistent)
      .add("totals", config.totals)
      .add("stage_of", stages + '}')
      .add("carries_scalars", config.carries_scalars)
      .add("fixed_inputs", config.fixed_inputs)
      .add("late_inputs", config.late_inputs)
      .add("staged_inputs", config.staged_inputs)
      .add("slots", config.slots)
      .add("slot_bytes", config.slot_bytes)
      .text();
}

}  // namespace

ChainKernel::ChainKernel(const codegen::RowChain& chain, int shared_limit, Knobs& knobs)
    : rows(chain), obstacle(rows.obstacle), inputs_(static_cast<int>(chain.region.inputs.size())) {
  if (obstacle) return;
  config.totals = static_cast<int>(chain.stages.size());
  std::ranges::copy(chain.stages, config.stage_of);
  config.group_loops = rows.group_loops;
  config.carries_scalars = rows.carries_scalars;
  for (const int access : rows.carried) {
    carried_registers_ += words_in(size_of(held_type_of(chain.region, access)));
  }
  std::vector<Loop> loops = rows.loops;
  loops.push_back(rows.columns);
  program = {chain, DeviceProgram(chain.region, std::move(loops))};
  program.config.kept_loops = static_cast<int>(rows.loops.size());
  program.config.reduced_loops = 1;
  program.config.columns_are_reduced = true;

  if (!program.choose_width(chain)) {
    obstacle = "its bits are not in whole units";
    return;
  }
  if (rows.columns.size / program.config.width > int64_t{kMostUnits} * kMostLanes ||
      iterations(rows.loops) > graph::kDimLimit) {
    obstacle = concat("it cannot hold ", iterations(rows.loops), " rows of ", rows.columns.size);
    return;
  }
  const ChainKernel start = *this;
  const Knobs given = knobs;
  for (const int carried_limit : kCarriedRegisters) {
    *this = start;
    knobs = given;
    share_rows(carried_limit, knobs);
    place_inputs(shared_limit, knobs);
    if (!obstacle) break;
  }
}

bool ChainKernel::has_moving_weights() const {
  for (int i = config.totals; i < inputs_; ++i) {
    const pointwise::AccessConfig& access = program.configs[i];
    const bool moves = access.loop_mask % (1 << config.group_loops) != 0;
    if (moves && access.pattern == Pattern::kVector && !program.is_streamed(i)) return true;
  }
  return false;
}

void ChainKernel::share_rows(int carried_limit, Knobs& knobs) {
  const auto in_row = static_cast<int>(rows.columns.size / program.config.width);
  int streamed_bytes = 0;
  for (int i = 0; i < inputs_; ++i) {
    if (program.is_streamed(i) && !program.is_bits(i)) streamed_bytes += program.pack_bytes(i);
  }
  int units = std::clamp(kBytesInThread / std::max(streamed_bytes, 1), 1, kMostUnits / 2);
  // Copies into the ring move 4 bytes at least.
  const bool is_wide = in_row > units * kMostLanesForOneRow && streamed_bytes >= 4;
  config.is_persistent = !rows.carried.empty() || is_wide;
  if (!rows.carries_scalars) {
    // Registers keep such a block alone on its SM, so it is the instructions of a row that count.
    const int room = carried_limit / (carried_registers_ * program.config.width);
    units = std::clamp(room, 1, std::min(2 * units, kMostUnits / 2));
    // A team that has the block to itself should fill it.
    if (units > 1 && units <= 4 && 2 * in_row > units * kPersistentThreads &&
        in_row <= (units - 1) * kPersistentThreads)
      --units;
    // Copies into the ring are quicker in whole cache lines.
    units = std::min(units, std::max(ceil_div(in_row, 8), 2));
  } else if (!config.is_persistent && in_row <= 32 * (units + units / 4)) {
    // A second warp would be mostly idle.
    units = std::max(units, ceil_div(in_row, 32));
  }
  const bool may_spread = !rows.carried.empty() && carried_limit == kCarriedRegisters[0];
  const bool spreads = may_spread && iterations(rows.loops) <= kFewRows;
  const int64_t all_units = iterations(rows.loops) * in_row;
  // A block's last sums take two barriers for each unit, which few rows do not repay.
  const bool is_small = may_spread && !rows.carries_scalars && all_units <= 12 * kThreadsInWave;
  if (is_small) units = std::min(units, 2);
  if (spreads || (is_small && all_units <= kUnitsForOneEach)) units = 1;
  // That gained 12% on an H200, at 8 x 4096 rows of 1152 and of 1280.
  if (has_moving_weights() && in_row >= 64 && all_units > 16 * kThreadsInWave)
    config.is_persistent = true;
  take_knob(knobs, "persistent", config.is_persistent, 0, 1);

  // Fewer than 4 lanes would leave parts of their sectors to later loads.
  units = std::max(std::min(units, ceil_div(in_row, 4)), ceil_div(in_row, kMostLanes));
  take_knob(knobs, "units", units, ceil_div(in_row, 1024), kMostUnits);
  const int lanes = ceil_div(in_row, units);
  config.lanes = lanes > 32 ? tile::round_up(lanes, 32)
                            : static_cast<int>(std::bit_ceil(static_cast<unsigned>(lanes)));
  config.units = ceil_div(in_row, config.lanes);

  // Teams of several warps take all 16 of a block's barriers, and an SM then holds few blocks.
  const int few_threads = config.lanes > 32 ? config.lanes : kThreadsForOneRow;
  int threads = config.is_persistent && !spreads ? kPersistentThreads : few_threads;
  take_knob(knobs, "threads", threads, 32, 1024, 32);
  // There are 15 named barriers.
  const int teams = std::clamp(threads / config.lanes, 1, config.lanes > 32 ? 15 : threads);
  config.threads = teams * config.lanes;
}

void ChainKernel::stage_inputs() {
  for (int i = 0; i < inputs_; ++i) {
    pointwise::AccessConfig& access = program.configs[i];
    const bool is_uniform = access.pattern == Pattern::kUniform;
    const bool is_vector = access.pattern == Pattern::kVector && program.is_streamed(i);
    if ((config.fixed_inputs >> i & 1) != 0 || (!is_uniform && !is_vector) ||
        program.pack_bytes(i) < 4) {
      continue;
    }
    config.staged_inputs |= 1 << i;
    access.shared_offset = config.slot_bytes;
    config.slot_bytes += program.pack_bytes(i) * config.threads * (is_uniform ? 1 : config.units);
  }
}

int ChainKernel::registers() const {
  const int width = program.config.width;
  int count = kWorkingRegisters + (config.is_persistent ? kLoopRegisters : 0) +
              carried_registers_ * (config.carries_scalars ? 1 : config.units * width);
  for (int i = config.totals; i < inputs_; ++i) {
    const Pattern pattern = program.configs[i].pattern;
    if (pattern == Pattern::kUniform || pattern == Pattern::kHost ||
        ((config.staged_inputs | config.late_inputs) >> i & 1) != 0) {
      continue;
    }
    // What several stages use, ptxas keeps unpacked.
    const bool is_packed = pattern == Pattern::kVector &&
                           (!program.is_streamed(i) || config.stage_of[config.totals - 1] == 0);
    count += config.units * (is_packed ? words_in(program.pack_bytes(i))
                                       : width * words_in(size_of(program.accesses[i].type)));
  }
  return count;
}

int ChainKernel::shared_bytes() const {
  const int scratch = rows.carried.empty() ? 0 : 8 * config.threads * program.config.width;
  return norm::kExchangeBytes + std::max(config.slots * config.slot_bytes, scratch);
}

void ChainKernel::place_inputs(int shared_limit, Knobs& knobs) {
  int reusable = 0;
  for (int i = config.totals; i < inputs_; ++i) {
    const pointwise::AccessConfig& access = program.configs[i];
    if (access.loop_mask % (1 << config.group_loops) == 0) config.fixed_inputs |= 1 << i;
    if (!program.is_streamed(i) && access.pattern != Pattern::kUniform) reusable |= 1 << i;
  }
  // Only a single row has its x among these, and that may as well be staged.
  for (int i = 0; i < inputs_; ++i) config.fixed_inputs &= ~(int{program.is_streamed(i)} << i);
  int slots = -1;
  take_knob(knobs, "slots", slots, 0, config.is_persistent ? kMostSlots : 1);
  if (slots > 0 || (slots < 0 && config.is_persistent)) stage_inputs();

  const int most_registers =
      std::min(kRegistersInSm / tile::round_up(config.threads, 128) / 8 * 8, 248);
  // After the first wave a weight waits in L1, and its registers are better spent on more rows.
  const bool has_waves =
      !config.is_persistent && iterations(rows.loops) * config.lanes > kThreadsInWave;
  bool is_late = has_waves || registers() > most_registers;
  take_knob(knobs, "late", is_late, 0, 1);
  config.late_inputs = is_late ? reusable : 0;
  config.fixed_inputs &= ~config.late_inputs;

  const int ring_limit = shared_limit - 2 * norm::kExchangeBytes - 1024;
  // Without a bound, ptxas unpacks everything early, into twice the registers.
  const int warps = kRegistersInSm / 128 / tile::round_up(registers(), 8) * 4;
  resident_blocks = std::min(warps, kMostWarps) * 32 / config.threads;
  if (config.is_persistent) {
    resident_blocks = std::min({resident_blocks, ring_limit / std::max(2 * config.slot_bytes, 1),
                                2 * kPersistentThreads / config.threads});
  }
  resident_blocks = std::clamp(resident_blocks, 1, kMostResidentBlocks);
  take_knob(knobs, "resident_blocks", resident_blocks, 1, 2048 / config.threads);
  if (const int bytes = resident_blocks * config.slot_bytes; bytes > 0) {
    const int wanted = std::min(ceil_div(kBytesInFlight, bytes) + 1, kMostSlots);
    config.slots = slots > 0 ? slots : std::clamp(ring_limit / bytes, 1, wanted);
  }
  if (registers() > most_registers || shared_bytes() > shared_limit) {
    obstacle = concat("a block cannot hold a row of ", rows.columns.size, ", for which it needs ",
                      registers(), " registers and ", shared_bytes(), " bytes of shared memory");
  }
}

runtime::KernelRequest ChainKernel::request(const codegen::RowChain& chain, int capability) const {
  const KernelText text = {
      .entry = "treadle_norm",
      .header = "norm/chain.cuh",
      .name_space = "treadle::norm",
      .parameter_type = concat("Parameters<", program.accesses.size(), '>'),
      .declarations = program.declarations(chain),
      .launch_bounds = concat(config.threads, ", ", resident_blocks),
      .body = "run_chain<Program, Config" + text_of(config) + ">(parameters);"};
  return {portable_source(text, capability), shared_bytes()};
}

}  // namespace treadle::engines
