#include "engines/norm/cuda_strips.h"

#include <algorithm>
#include <bit>

#include "codegen/row_values.h"
#include "engines/knobs.h"
#include "engines/pointwise/cuda_config.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using codegen::Fold;
using codegen::RowChain;
using pointwise::Pattern;
using std::int64_t;
using support::concat;
using tile::ceil_div;
using Parameters = norm::StripParameters<kMostChainOperands>;

constexpr int kThreads = 256;
// For the totals and the values of an item's rows.
constexpr int kMostHeldRegisters = 96;
constexpr int kMostUnits = 4;
constexpr int kMostAcross = 16;
constexpr int kMostSlots = 32;
// What it costs to start and end a block, in units of each thread.
constexpr int64_t kOverheadUnits = 8;
// A block with this many units for each share that it joins hardly notices the shares.
constexpr int64_t kUnitsForShare = 8;
// A block reads this much in the time that a second launch adds.
constexpr int64_t kBytesForLaunch = int64_t{96} * 1024;
constexpr const char* kTooManyValues = "a row has too many values of its own";

/// A bit for each.
int inputs_of_totals(const RowChain& chain) {
  const codegen::Expression& expression = chain.region.expression;
  int inputs = 0;
  for (const int index : expression.reach({expression.results().data(), chain.stages.size()})) {
    const codegen::Term& term = expression.terms()[index];
    if (term.op == codegen::Op::kInput) inputs |= 1 << term.detail;
  }
  return inputs;
}

class CudaStrips final : public Executable {
 public:
  CudaStrips(const RowChain& chain, Device device, Knobs knobs)
      : choice_(chain, runtime::device_facts(device.index), knobs) {
    if (choice_.obstacle) support::refuse("with these knobs, ", *choice_.obstacle);
    refuse_unknown_knobs(knobs, "cuda");
    parameters_.nest = choice_.nest;
    choice_.program.describe(parameters_.operands);
    const int capability = runtime::device_facts(device.index).capability;
    const runtime::KernelRequest request = choice_.request(capability);
    kernel_ = &runtime::load_kernel(request.source, request.shared_bytes, device.index);
    overlaps_previous_ = capability >= 90;
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    const int64_t columns =
        int64_t{choice_.config.across} * norm::item_width(choice_.program.config);
    return has_parts() ? 8 * columns * choice_.nest.blocks * choice_.config.totals : 0;
  }

  void run(const Execution& execution) const override {
    Parameters parameters = parameters_;
    const bool is_aligned = choice_.program.bind(parameters.operands, execution);
    parameters.nest.pass = is_aligned ? pointwise::Pass::kUnits : pointwise::Pass::kElements;
    parameters.nest.part_totals = static_cast<tile::u64*>(execution.workspace);
    const runtime::LaunchShape shape = {.blocks = static_cast<unsigned>(parameters.nest.blocks),
                                        .threads = static_cast<unsigned>(choice_.config.threads),
                                        .overlaps_previous = overlaps_previous_};
    kernel_->launch(shape, &parameters, execution.stream);
    parameters.joins = true;
    if (has_parts()) kernel_->launch(shape, &parameters, execution.stream);
  }

 private:
  [[nodiscard]] bool has_parts() const { return choice_.nest.sharing.parts > 1; }

  StripKernel choice_;
  Parameters parameters_ = {};
  const runtime::Kernel* kernel_ = nullptr;
  bool overlaps_previous_ = false;
};

}  // namespace

StripKernel::StripKernel(const RowChain& chain, const runtime::DeviceFacts& facts, Knobs& knobs)
    : chain_(codegen::with_row_values(chain)) {
  if (std::ssize(chain_.region.inputs) + std::ssize(chain_.region.outputs) > kMostChainOperands) {
    obstacle = kTooManyValues;
    return;
  }
  program = {chain_, program_of(chain_.region, Loops(chain_.region))};
  config.first_value_input = static_cast<int>(chain.region.inputs.size());
  config.first_value_output = static_cast<int>(chain.region.outputs.size());
  config.totals = static_cast<int>(chain.stages.size());
  if (chain.stages.back() > 0) obstacle = "strips have one stage of totals";
  nest.kept = nest.reduced = 1;
  for (int i = 0; const Loop& loop : program.loops) {
    nest.loops[i++] = extent_of(loop.size);
    (loop.is_reduced ? nest.reduced : nest.kept) *= loop.size;
  }
  if (!obstacle) choose_patterns();
  if (!obstacle) share_strips(facts.sm_count, knobs);
  if (!obstacle) lay_out_ring(facts.shared_bytes_per_block, knobs);
}

void StripKernel::choose_patterns() {
  if (!program.choose_width(chain_)) obstacle = "its bits are not in whole units";
  const auto inputs = static_cast<int>(chain_.region.inputs.size());
  int registers = 0;
  int streamed_inputs = 0;
  int streamed_outputs = 0;
  for (int i = 0; i < std::ssize(program.accesses); ++i) {
    Pattern& pattern = program.configs[i].pattern;
    const bool moves = program.configs[i].loop_mask >> program.config.kept_loops != 0;
    const bool is_staged = moves && pattern == Pattern::kVector && program.pack_bytes(i) >= 4;
    if (program.accesses[i].fold != Fold::kNone && program.accesses[i].id >= 0) {
      obstacle = "strips carry no output from row to row";
    }
    if (i >= inputs && moves) {
      ++streamed_outputs;
    } else if (moves && program.is_streamed(i)) {
      ++streamed_inputs;
      if (!is_staged) obstacle = "the units of a strip must have 4 adjacent bytes";
    } else if (pattern == Pattern::kVector && !is_staged) {
      pattern = Pattern::kScattered;
    }
    if (i < inputs && is_staged) config.staged_inputs |= 1 << i;
    if (i < inputs && pattern == Pattern::kRegister) {
      registers +=
          norm::item_width(program.config) * ceil_div(size_of(program.accesses[i].type), 4);
    }
  }
  config.summed_inputs = config.staged_inputs & inputs_of_totals(chain_);
  if (streamed_inputs == 0 || streamed_outputs == 0) obstacle = "it does not read and write rows";
  if (registers > kMostHeldRegisters) obstacle = kTooManyValues;
}

int StripKernel::unit_bytes() const {
  int bytes = 0;
  for (int i = 0; i < config.first_value_input; ++i) {
    if (program.configs[i].pattern == Pattern::kVector) bytes += program.pack_bytes(i);
  }
  return bytes;
}

void StripKernel::share_strips(int sm_count, Knobs& knobs) {
  const int item_width = norm::item_width(program.config);
  const int64_t items = nest.kept / item_width;
  const int64_t steps = nest.reduced / (program.config.width / item_width);
  config.threads = kThreads;
  take_knob(knobs, "threads", config.threads, kThreads, 2 * kThreads, kThreads);
  // A longer round would leave the ring of several inputs too few slots.
  config.units = unit_bytes() <= 16 ? kMostUnits : unit_bytes() <= 48 ? 2 : 1;
  take_knob(knobs, "units", config.units, 1, kMostUnits);

  // Wide strips read longer runs of memory, but have more parts to join. Eight units are a
  // line of L2.
  config.across = 1;
  const int64_t most_shares =
      std::max<int64_t>(norm::kSharesAtOnce, items * steps / sm_count / kUnitsForShare);
  const auto has_few_shares = [&](int64_t across) {
    return sm_count / ceil_div(items, across) * across * item_width * config.totals <= most_shares;
  };
  while (!program.config.columns_are_reduced &&
         config.across < std::min<int64_t>(items, kMostAcross) &&
         (config.across < 8 || has_few_shares(int64_t{2} * config.across))) {
    config.across *= 2;
  }
  take_knob(knobs, "across", config.across, 1,
            program.config.columns_are_reduced ? 1 : kMostAcross);
  config.across = static_cast<int>(std::bit_floor(static_cast<unsigned>(config.across)));

  const int64_t strips = ceil_div<int64_t>(items, config.across);
  const int64_t units = ceil_div<int64_t>(steps, config.threads / config.across);
  int64_t parts = best_parts(strips, units, sm_count, kOverheadUnits);
  if (strips >= sm_count || units * config.threads * 16 <= kBytesForLaunch) parts = 1;
  take_knob(knobs, "parts", parts, 1, 4096);
  parts = std::min(parts, ceil_div<int64_t>(units, config.units));
  nest.sharing = {.low_bit = 0, .high_bit = 0, .groups = extent_of(strips), .parts = parts};
  nest.blocks = strips * parts;
  if ((strips > int64_t{4} * resident_blocks_ * sm_count && units < kOverheadUnits) ||
      std::max<int64_t>(nest.blocks, units) > graph::kDimLimit) {
    obstacle = concat("it has ", strips, " strips of ", steps, " steps");
  }
}

void StripKernel::lay_out_ring(int shared_limit, Knobs& knobs) {
  const int values = static_cast<int>(chain_.region.inputs.size()) - config.first_value_input;
  const int rows = config.across * norm::item_width(program.config);
  const int start = tile::round_up(norm::scratch_offset(config, rows, values), 128);
  for (int i = 0; i < config.first_value_input; ++i) {
    if (program.configs[i].pattern != Pattern::kVector) continue;
    program.configs[i].shared_offset = start + config.slot_bytes;
    config.slot_bytes += program.pack_bytes(i) * config.threads * config.units;
  }
  // The driver keeps 1 KiB for each block.
  take_knob(knobs, "resident_blocks", resident_blocks_, 1, 1024 / config.threads);
  const int room = (shared_limit + 1024) / resident_blocks_ - 1024 - start;
  config.slots = std::clamp(room / config.slot_bytes, 2, kMostSlots);
  take_knob(knobs, "slots", config.slots, 1, kMostSlots);
  shared_bytes_ = start + config.slots * config.slot_bytes;
  if (shared_bytes_ > shared_limit) {
    obstacle = concat("a block needs ", shared_bytes_, " bytes of shared memory");
  }
}

runtime::KernelRequest StripKernel::request(int capability) const {
  const std::string fields = FieldList()
                                 .add("threads", config.threads)
                                 .add("across", config.across)
                                 .add("units", config.units)
                                 .add("totals", config.totals)
                                 .add("first_value_input", config.first_value_input)
                                 .add("first_value_output", config.first_value_output)
                                 .add("staged_inputs", config.staged_inputs)
                                 .add("summed_inputs", config.summed_inputs)
                                 .add("slots", config.slots)
                                 .add("slot_bytes", config.slot_bytes)
                                 .text();
  const KernelText text = {
      .entry = "treadle_norm_strips",
      .header = "norm/strips.cuh",
      .name_space = "treadle::norm",
      .parameter_type = concat("StripParameters<", program.accesses.size(), '>'),
      .declarations = program.declarations(chain_),
      .launch_bounds = concat(config.threads, ", ", resident_blocks_),
      .body = "run_strips<Program, StripConfig" + fields + ">(parameters);"};
  return {portable_source(text, capability), shared_bytes_};
}

std::unique_ptr<Executable> build_strips(const RowChain& chain, Device device, Knobs knobs) {
  return std::make_unique<CudaStrips>(chain, device, std::move(knobs));
}

std::vector<Knobs> offer_strips(const RowChain& chain, Device device) {
  const auto kernel_for = [&](Knobs knobs) {
    return StripKernel(chain, runtime::device_facts(device.index), knobs);
  };
  const StripKernel usual = kernel_for({});
  std::vector<Knobs> offers = {{}, {{"units", usual.config.units == 2 ? kMostUnits : 2}}};
  for (const int across : {usual.config.across / 2, usual.config.across * 2}) {
    if (!usual.program.config.columns_are_reduced && across >= 1 && across <= kMostAcross) {
      offers.push_back({{"across", across}});
    }
  }
  std::erase_if(offers, [&](const Knobs& knobs) { return kernel_for(knobs).obstacle.has_value(); });
  return offers;
}

}  // namespace treadle::engines
