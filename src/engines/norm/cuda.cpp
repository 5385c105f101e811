// Runs a row chain on any GPU: by teams that hold rows if it can, and else in strips. If it carries
// outputs, a region then joins the blocks' shares.
#include <algorithm>

#include "engines/knobs.h"
#include "engines/norm/cuda_config.h"
#include "engines/norm/cuda_strips.h"
#include "engines/norm/engines.h"
#include "engines/pointwise/engines.h"
#include "runtime/device.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using codegen::RowChain;
using std::int64_t;
using tile::ceil_div;
using Parameters = norm::Parameters<kMostChainOperands>;

// What it costs to start and end a persistent block, counted in rows for each team.
constexpr int64_t kOverheadRows = 2;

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
    overlaps_previous_ = facts.capability >= 90;
    // Each column has few shares, which one launch joins sooner than two.
    const Knobs one_launch = choice_.config.is_persistent ? Knobs{{"parts", 1}} : Knobs{};
    join_ = {chain.region, choice_.rows, parameters_.parts.size, device, one_launch};
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return join_.workspace_bytes(); }

  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    const ChainProgram& program = choice_.program;
    if (program.holds_bits(operand)) return 1;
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
    for (std::size_t i = 0; i < choice_.rows.carried.size(); ++i) {
      parameters.operands[choice_.rows.carried[i]].address = join_.shares(execution, i);
    }
    kernel_->launch({.blocks = static_cast<unsigned>(parameters.nest.blocks),
                     .threads = static_cast<unsigned>(choice_.config.threads),
                     .overlaps_previous = overlaps_previous_},
                    &parameters, execution.stream);
    join_.run(execution);
  }

 private:
  void plan_grid(int sm_count, Knobs& knobs) {
    const norm::Config& config = choice_.config;
    const ChainRows& rows = choice_.rows;
    std::ranges::transform(rows.loops, parameters_.nest.loops, extent_of, &Loop::size);
    parameters_.group_rows = rows.group_rows;
    const int64_t rounds = ceil_div<int64_t>(parameters_.group_rows, config.threads / config.lanes);
    int64_t parts = rounds;
    if (config.is_persistent) {
      int64_t waves = 1;
      take_knob(knobs, "waves", waves, 1, 64);
      parts =
          std::min(waves * best_parts(rows.groups, rounds,
                                      int64_t{sm_count} * choice_.resident_blocks, kOverheadRows),
                   rounds);
    }
    parameters_.parts = extent_of(parts);
    parameters_.nest.blocks = rows.groups * parts;
    if (!rows.carried.empty()) {
      // Behind a full grid, the blocks of a large join would crowd onto the first SMs to fall idle.
      parameters_.joins_early =
          rows.carries_scalars ||
          (config.units == 1 && parts == rounds ? 1 : 2) * parameters_.nest.blocks <= sm_count;
      take_knob(knobs, "early_join", parameters_.joins_early, 0, 1);
    }
    parameters_.nest.reduced = rows.columns.size;
  }

  ChainKernel choice_;
  Parameters parameters_ = {};
  const runtime::Kernel* kernel_ = nullptr;
  bool overlaps_previous_ = false;
  ShareJoin join_;
};

ChainKernel kernel_for(const RowChain& chain, Device device, Knobs knobs) {
  return {chain, runtime::device_facts(device.index).shared_bytes_per_block, knobs};
}

std::optional<std::string> decline(const RowChain& chain, Device device) {
  if (auto reason = kCudaRegion.decline(chain.region, device)) return reason;
  const auto obstacle = kernel_for(chain, device, {}).obstacle;
  if (!obstacle) return std::nullopt;
  Knobs none;
  const auto other = StripKernel(chain, runtime::device_facts(device.index), none).obstacle;
  return other ? std::optional(*obstacle + ", and " + *other) : std::nullopt;
}

std::unique_ptr<Executable> build(const RowChain& chain, Device device, const Knobs& knobs) {
  if (kernel_for(chain, device, {}).obstacle) return build_strips(chain, device, knobs);
  return std::make_unique<CudaChain>(chain, device, knobs);
}

std::vector<Knobs> offer(const RowChain& chain, Device device) {
  const ChainKernel usual = kernel_for(chain, device, {});
  if (usual.obstacle) return offer_strips(chain, device);
  const norm::Config& config = usual.config;
  std::vector<Knobs> others = {{{"persistent", config.is_persistent ? 0 : 1}}};
  if (config.units % 2 == 0) others.push_back({{"units", config.units / 2}});
  if (config.units <= 4 && config.lanes > 1) others.push_back({{"units", config.units * 2}});
  std::erase_if(others, [&](const Knobs& knobs) {
    return kernel_for(chain, device, knobs).obstacle.has_value();
  });
  others.emplace(others.begin());
  return others;
}

}  // namespace

const ChainEngine kCudaChain = {.name = "cuda", .decline = decline, .build = build, .offer = offer};

}  // namespace treadle::engines
