// Runs a row chain on any GPU. If it carries outputs, a region then joins the blocks' shares.
#include <algorithm>
#include <array>

#include "engines/knobs.h"
#include "engines/norm/cuda_config.h"
#include "engines/pointwise/engines.h"
#include "runtime/device.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using codegen::Access;
using codegen::Region;
using codegen::RowChain;
using std::int64_t;
using tile::ceil_div;
using Parameters =
    norm::Parameters<codegen::kMostInputs + codegen::kMostOutputs + 2 * codegen::kMostTotals>;

// What it costs to start and end a persistent block, counted in rows for each team.
constexpr int64_t kOverheadRows = 2;

/// The blocks for each group that finish soonest, where `resident` run at once.
int64_t best_parts(int64_t groups, int64_t rounds, int64_t resident) {
  const auto time = [&](int64_t parts) {
    return ceil_div(groups * parts, resident) * (ceil_div(rounds, parts) + kOverheadRows);
  };
  int64_t best = 1;
  for (int64_t parts = 2; parts <= std::min(rounds, resident); ++parts) {
    if (time(parts) < time(best)) best = parts;
  }
  return best;
}

class CudaChain final : public Executable {
 public:
  CudaChain(const RowChain& chain, Device device, Knobs knobs)
      : choice_(chain, runtime::device_facts(device.index).shared_bytes_per_block, knobs) {
    if (choice_.obstacle) support::refuse("with these knobs, ", *choice_.obstacle);
    const runtime::DeviceFacts& facts = runtime::device_facts(device.index);
    plan_grid(facts.sm_count, knobs);
    refuse_unknown_knobs(knobs, "cuda");
    choice_.program.describe(parameters_.operands);
    const runtime::KernelRequest request = choice_.request(chain, facts.capability);
    kernel_ = &runtime::load_kernel(request.source, request.shared_bytes, device.index);
    if (choice_.carried.empty()) return;
    // Each column has few shares, which one launch joins sooner than two.
    const Knobs one_launch = choice_.config.is_persistent ? Knobs{{"parts", 1}} : Knobs{};
    join_ = kCudaRegion.build(join_region(chain.region), device, one_launch);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return join_ ? share_offsets_.back() + join_->workspace_bytes() : 0;
  }

  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    const DeviceProgram& program = choice_.program;
    for (std::size_t i = 0; i < program.accesses.size(); ++i) {
      if (program.accesses[i].id == operand.id &&
          program.configs[i].pattern == pointwise::Pattern::kVector) {
        return std::min(program.config.width * size_of(operand.type), 16);
      }
    }
    return size_of(operand.type);
  }

  void run(const Execution& execution) const override {
    Parameters parameters = parameters_;
    choice_.program.bind(parameters.operands, execution);
    auto* const workspace = static_cast<char*>(execution.workspace);
    std::array<void*, 2 * std::size_t{codegen::kMostOutputs}> joined = {};
    for (std::size_t i = 0; i < choice_.carried.size(); ++i) {
      const int access = choice_.carried[i];
      joined[2 * i] = parameters.operands[access].address = workspace + share_offsets_[i];
      joined[2 * i + 1] = execution.addresses[choice_.program.accesses[access].id];
    }
    kernel_->launch({.blocks = static_cast<unsigned>(parameters.nest.blocks),
                     .threads = static_cast<unsigned>(choice_.config.threads)},
                    &parameters, execution.stream);
    if (join_) join_->run({joined, workspace + share_offsets_.back(), execution.stream});
  }

 private:
  void plan_grid(int sm_count, Knobs& knobs) {
    const norm::Config& config = choice_.config;
    const std::vector<Loop>& loops = choice_.program.loops;
    tile::i64 groups = 1;
    parameters_.group_rows = 1;
    for (int i = 0; i + 1 < std::ssize(loops); ++i) {
      parameters_.nest.loops[i] = extent_of(loops[i].size);
      (i < config.group_loops ? parameters_.group_rows : groups) *= loops[i].size;
    }
    const int64_t rounds = ceil_div<int64_t>(parameters_.group_rows, config.threads / config.lanes);
    int64_t parts = rounds;
    if (config.is_persistent) {
      int64_t waves = 1;
      take_knob(knobs, "waves", waves, 1, 64);
      parts = std::min(
          waves * best_parts(groups, rounds, int64_t{sm_count} * choice_.resident_blocks), rounds);
    }
    parameters_.parts = extent_of(parts);
    parameters_.nest.blocks = groups * parts;
    parameters_.nest.reduced = loops.back().size;
  }

  /// Over (the groups' loops, parts, columns or 1). Tensor 2i has the shares of carried output i,
  /// and tensor 2i + 1 is that output.
  Region join_region(const Region& chain) {
    const std::vector<Loop>& all = choice_.program.loops;
    std::vector<Loop> loops(all.rbegin() + 1, all.rend() - choice_.config.group_loops);
    loops.push_back({parameters_.parts.size, true, std::vector<int64_t>(all[0].strides.size())});
    if (!choice_.config.carries_scalars)
      loops.push_back({all.back().size, false, all.back().strides});

    Region region;
    std::vector<int64_t> dense;
    int64_t count = iterations(loops);
    for (const Loop& loop : loops) {
      region.dims.push_back(loop.size);
      region.reduced.push_back(loop.is_reduced);
      dense.push_back(count /= loop.size);
    }
    for (int i = 0; const int access : choice_.carried) {
      const int result = chain.expression.results()[choice_.program.configs[access].slot];
      const DataType type = graph::held_as(chain.expression.terms()[result].type);
      region.inputs.push_back({{2 * i, type, region.dims, dense}});
      region.expression.add_result(region.expression.input(i, type));
      Access& output = region.outputs.emplace_back(choice_.program.accesses[access]);
      output.id = 2 * i++ + 1;
      output.dims = region.dims;
      output.strides.clear();
      for (const Loop& loop : loops) output.strides.push_back(loop.strides[access]);
      share_offsets_.push_back(share_offsets_.back() +
                               tile::round_up<int64_t>(iterations(loops) * size_of(type), 16));
    }
    return region;
  }

  ChainKernel choice_;
  Parameters parameters_ = {};
  const runtime::Kernel* kernel_ = nullptr;
  /// In the workspace: the shares of each carried output, and then what the join needs.
  std::vector<int64_t> share_offsets_ = {0};
  std::unique_ptr<Executable> join_;
};

ChainKernel kernel_for(const RowChain& chain, Device device, Knobs knobs) {
  return {chain, runtime::device_facts(device.index).shared_bytes_per_block, knobs};
}

std::optional<std::string> decline(const RowChain& chain, Device device) {
  if (auto reason = kCudaRegion.decline(chain.region, device)) return reason;
  return kernel_for(chain, device, {}).obstacle;
}

std::unique_ptr<Executable> build(const RowChain& chain, Device device, const Knobs& knobs) {
  return std::make_unique<CudaChain>(chain, device, knobs);
}

std::vector<Knobs> offer(const RowChain& chain, Device device) {
  const norm::Config config = kernel_for(chain, device, {}).config;
  std::vector<Knobs> others = {{{"persistent", config.is_persistent ? 0 : 1}}};
  if (config.units % 2 == 0) others.push_back({{"units", config.units / 2}});
  if (config.units <= 4 && config.lanes > 1) others.push_back({{"units", config.units * 2}});
  std::erase_if(others, [&](const Knobs& knobs) {
    return kernel_for(chain, device, knobs).obstacle.has_value();
  });
  others.emplace(others.begin());
  return others;
}

constexpr Engine<RowChain> kCudaChain = {
    .name = "cuda", .decline = decline, .build = build, .offer = offer};

}  // namespace

// The CPU runs the regions one by one.
std::span<const Engine<RowChain>* const> engines_for(const RowChain& /*chain*/) {
  static constexpr std::array kEngines = {&kCudaChain};
  return kEngines;
}

}  // namespace treadle::engines
