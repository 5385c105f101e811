// Runs a region on any GPU. Sizes, strides and addresses come with each launch.
#include <algorithm>
#include <bit>

#include "engines/knobs.h"
#include "engines/pointwise/cuda_config.h"
#include "engines/pointwise/engines.h"
#include "runtime/device.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using codegen::Region;
using pointwise::Nest;
using pointwise::Pass;
using std::int64_t;
using tile::ceil_div;
using Kind = RegionKernel::Kind;
using Parameters = pointwise::Parameters<codegen::kMostInputs + codegen::kMostOutputs>;

static_assert(pointwise::kMostLoops == graph::kMaxRank);

constexpr int64_t kMostBlocks = 1 << 30;
constexpr int kWarpBits = 5;
// Work for fewer parts is over sooner than a second launch would be.
constexpr int64_t kLeastParts = 4;
constexpr int64_t kMostParts = 4096;
// Threads share the items of a reduction until it has about so many for each SM.
constexpr int64_t kThreadsPerSm = 4096;
// Less work than this many rounds of loads does not repay combining a thread's totals.
constexpr int64_t kLeastRounds = 2;
constexpr int64_t kFewTiles = 4;

/// The least n for which 2^n is at least `count`.
int bits_for(int64_t count) {
  return std::bit_width(static_cast<std::uint64_t>(std::max<int64_t>(count, 1) - 1));
}

class CudaRegion final : public Executable {
 public:
  CudaRegion(const Region& region, Device device, Knobs knobs)
      : choice_(region, knobs), outputs_(static_cast<int64_t>(region.outputs.size())) {
    const runtime::DeviceFacts& facts = runtime::device_facts(device.index);
    int64_t parts = 0;
    take_knob(knobs, "parts", parts, 1, kMostParts);
    refuse_unknown_knobs(knobs, "cuda");

    describe_loops();
    choice_.program.describe(parameters_.operands);
    overlaps_previous_ = facts.capability >= 90;
    if (choice_.kind == Kind::kMap) plan_map();
    if (choice_.kind == Kind::kTranspose) plan_transposition();
    if (choice_.kind == Kind::kReduce) plan_reduction(facts.sm_count, parts);
    const runtime::KernelRequest request = choice_.request(region, facts.capability);
    kernel_ = &runtime::load_kernel(request.source, request.shared_bytes, device.index);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    const Nest& nest = parameters_.nest;
    return nest.sharing.parts > 1 ? outputs_ * nest.sharing.parts * nest.kept * 8 : 0;
  }

  void run(const Execution& execution) const override {
    if (parameters_.nest.kept == 0) return;
    Parameters parameters = parameters_;
    const bool is_aligned = choice_.program.bind(parameters.operands, execution);
    const auto launch = [&](const Nest& nest) {
      parameters.nest = nest;
      parameters.nest.part_totals = static_cast<tile::u64*>(execution.workspace);
      kernel_->launch({.blocks = static_cast<unsigned>(std::min<int64_t>(nest.blocks, kMostBlocks)),
                       .threads = static_cast<unsigned>(config().threads),
                       .overlaps_previous = overlaps_previous_},
                      &parameters, execution.stream);
    };
    launch(is_aligned || (config().width == 1 && config().staged_width <= 1) ? parameters_.nest
                                                                             : by_elements_);
    if (parameters_.nest.sharing.parts > 1) launch(join_);
  }

 private:
  [[nodiscard]] const pointwise::Config& config() const { return choice_.program.config; }

  void describe_loops() {
    Nest& nest = parameters_.nest;
    nest.kept = nest.reduced = 1;
    for (int i = 0; const Loop& loop : choice_.program.loops) {
      nest.loops[i++] = extent_of(loop.size);
      (loop.is_reduced ? nest.reduced : nest.kept) *= loop.size;
    }
  }

  void plan_map() {
    Nest& nest = parameters_.nest;
    nest.blocks = ceil_div<int64_t>(nest.kept, config().threads * config().width * config().unroll);
    if (const int64_t period = choice_.period; period > 0) {
      nest.period = extent_of(period);
      nest.blocks =
          ceil_div<int64_t>(ceil_div<int64_t>(nest.kept, period * config().unroll) * period,
                            config().threads * config().width);
    }
    by_elements_ = nest;
    by_elements_.pass = Pass::kElements;
  }

  void plan_transposition() {
    Nest& nest = parameters_.nest;
    nest.columns = nest.loops[0].size;
    nest.rows = nest.loops[1].size;
    nest.loops[0] = extent_of(ceil_div<int64_t>(nest.columns, pointwise::kTileSide));
    nest.loops[1] = extent_of(ceil_div<int64_t>(nest.rows, pointwise::kTileSide));
    nest.blocks = nest.kept / (nest.columns * nest.rows) * nest.loops[0].size * nest.loops[1].size;
    // Neighbouring tiles share sectors, which they find in L2 if they are close in time. It matters
    // most for the sectors that they write.
    nest.goes_down = nest.loops[1].size <= kFewTiles;
    if (nest.goes_down) std::swap(nest.loops[0], nest.loops[1]);
    by_elements_ = nest;
    by_elements_.pass = Pass::kElements;
  }

  /// Gives each item enough of a block's threads to reach `wanted_threads` in all, but leaves each
  /// thread `least_steps`. The lowest `item_bits` of a thread's index go to the items whatever
  /// happens; with none, it is the steps that are adjacent in memory.
  [[nodiscard]] pointwise::Sharing share(int64_t items, int item_bits, int64_t steps,
                                         int64_t least_steps, int64_t wanted_threads) const {
    const int block_bits = bits_for(config().threads);
    int most = bits_for(ceil_div(steps, least_steps));
    int wanted = bits_for(ceil_div(wanted_threads, std::max<int64_t>(items, 1)));
    if (item_bits == 0) {
      most = std::max(most, bits_for(std::min<int64_t>(steps, kLanesInLine)));
      wanted = std::max(wanted, kWarpBits);
    }
    const int bits = std::min({wanted, most, block_bits - std::min(item_bits, bits_for(items))});
    const int low = item_bits == 0 ? 0 : block_bits - bits;
    return {low, low + bits, extent_of(ceil_div<int64_t>(items, config().threads >> bits)), 1};
  }

  void plan_reduction(int64_t sm_count, int64_t parts) {
    const int64_t wanted_threads = sm_count * kThreadsPerSm;
    Nest& nest = parameters_.nest;
    const bool along_steps = config().columns_are_reduced;
    const int step_width = along_steps ? config().width : 1;
    const int64_t steps = nest.reduced / step_width;
    const int64_t least_steps = kLeastRounds * config().unroll;
    pointwise::Sharing& sharing = nest.sharing;
    const int item_bits = along_steps ? 0 : config().width > 2 ? kWarpBits - 1 : kWarpBits;
    sharing = share(nest.kept * step_width / config().width, item_bits, steps, least_steps,
                    wanted_threads);

    const int64_t lanes = 1 << (sharing.high_bit - sharing.low_bit);
    const int64_t rounds = std::max<int64_t>(ceil_div(steps, lanes * config().unroll), 1);
    if (parts == 0 && rounds < kLeastParts * kLeastRounds) parts = 1;
    if (parts == 0) {
      parts =
          best_parts(sharing.groups.size, rounds, sm_count * choice_.blocks_in_sm, kLeastRounds);
    }
    sharing.parts = std::min(parts, rounds);
    nest.blocks = sharing.groups.size * sharing.parts;

    by_elements_ = join_ = nest;
    by_elements_.pass = Pass::kElements;
    by_elements_.sharing.groups = extent_of(ceil_div<int64_t>(nest.kept, config().threads / lanes));
    by_elements_.blocks = by_elements_.sharing.groups.size * sharing.parts;

    join_.pass = Pass::kJoin;
    join_.sharing = share(nest.kept, 1, sharing.parts, 1, wanted_threads);
    join_.sharing.parts = sharing.parts;
    join_.blocks = join_.sharing.groups.size;
  }

  RegionKernel choice_;
  int64_t outputs_;
  /// Its nest is that of `Pass::kUnits`.
  Parameters parameters_ = {};
  Nest by_elements_ = {}, join_ = {};
  bool overlaps_previous_ = false;
  const runtime::Kernel* kernel_ = nullptr;
};

std::optional<std::string> decline(const Region& /*region*/, Device device) {
  if (device.kind != Device::Kind::kCuda) return "it needs tensors on a CUDA device";
  return std::nullopt;
}

std::unique_ptr<Executable> build(const Region& region, Device device, const Knobs& knobs) {
  return std::make_unique<CudaRegion>(region, device, knobs);
}

std::vector<Knobs> offer(const Region& region, Device /*device*/) {
  Knobs none;
  const pointwise::Config config = RegionKernel(region, none).program.config;
  std::vector<Knobs> offers = {{}};
  for (const int unroll : {config.unroll / 2, config.unroll * 2}) {
    if (unroll >= 1 && unroll <= kMostUnroll) offers.push_back({{"unroll", unroll}});
  }
  for (const int threads : {128, 256, 512}) {
    if (threads != config.threads) offers.push_back({{"threads", threads}});
  }
  return offers;
}

}  // namespace

const RegionEngine kCudaRegion = {
    .name = "cuda", .decline = decline, .build = build, .offer = offer};

}  // namespace treadle::engines
