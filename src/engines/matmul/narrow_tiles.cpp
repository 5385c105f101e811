#include "engines/matmul/narrow_tiles.h"

#include <algorithm>
#include <cmath>

#include "engines/knobs.h"
#include "engines/matmul/clusters.h"
#include "engines/matmul/narrow_operands.h"
#include "engines/matmul/stages.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using graph::MatmulProblem;
using narrow::Config;
using narrow::Weights;
using std::int64_t;

constexpr int kSharedBytes = 227 * 1024;
constexpr int kMostRowBlocks = 8;
constexpr int kMostTiles = 16;
constexpr int kMostTeams = 3;
constexpr int kMostParts = 8;

// Fitted on an H200. Bytes in a cycle:
constexpr double kMemoryRate = 2300;
constexpr double kCacheRate = 3000;
constexpr double kRateIntoOneSm = 56;
// Cycles. Little else issues while mma.sync runs.
constexpr double kInstructionTime = 1.15;
constexpr double kMmaTime = 8;
constexpr double kWgmmaTime = 3;
constexpr double kInstructionTimeWithWgmma = 1.32;
constexpr double kSecondKernelTime = 2200;

/// More weights in flight only delay the first stage.
constexpr int kBytesInFlight = 72 * 1024;

int most_stages(Config config) {
  config.stages = 0;
  return std::min((kSharedBytes - config.shared_bytes()) / config.stage_bytes(),
                  narrow::kMostStages);
}

/// A cluster joins its parts where the stages were.
int least_stages(const NarrowTiling& tiling) {
  const Config& config = tiling.config;
  const int received = config.is_joined ? config.join().received_bytes(tiling.parts) : 0;
  return std::max(tile::ceil_div(received, config.stage_bytes()), 2);
}

/// False if too few stages fit.
bool lay_out(Config& config) {
  config.round_blocks =
      std::clamp((config.uses_wgmma ? 512 : 256) / config.lines(), 1, config.row_blocks);
  config.stages = std::min(most_stages(config), std::max(kBytesInFlight / config.rows_at(), 4));
  return config.stages >= 2;
}

/// Instructions that widen one pair of weights.
double pair_work(const Config& config) {
  switch (config.weights) {
    case Weights::kE2M1:
      return config.scales == narrow::Scales::kE8M0 && config.uses_wgmma ? 4.75 : 3.75;
    case Weights::kInt4:
      return 3;
    case Weights::kE4M3:
    case Weights::kE5M2:
      return config.is_bfloat16 ? 4 : 1;
    case Weights::kInt8:
    case Weights::kUInt8:
      break;
  }
  return config.is_bfloat16 ? 4.5 : 2.5;
}

/// Of one scheduler, which has a warp of the loaders and of each team.
double stage_work(const Config& config) {
  const int runs = config.stage_depth() / 128;
  const int blocks = config.row_blocks;
  const double widening = 8 * runs * pair_work(config) + (config.scale_size() > 0 ? 8 : 2);
  const int products = 2 * runs * blocks;
  const int tiles = config.products * config.tiles;
  const int scale_copies = tiles * config.scale_words() * 4 / config.scale_copy_bytes;
  const double loading = 35 + (config.gathers ? 6 * runs * blocks : 0) + scale_copies;
  if (config.uses_wgmma && !config.is_packed())
    return 257 + 34 * blocks + tiles * (59 + 4.25 * blocks);
  if (config.uses_wgmma) {
    const double tile = widening + 16;
    const double all = tiles * tile + 20 * config.teams + loading + 20 + 12 * blocks;
    return std::max(all * kInstructionTimeWithWgmma + tiles * products * kWgmmaTime,
                    8 * tile + 60 * blocks + 50);
  }
  const double tile = widening + (config.scales_sums() ? 2 * products : 0);
  const double each_warp = blocks * (config.is_packed() ? 10 : 1) + 20;
  const auto time = [&](int count, double rest) {
    return (count * tile + rest) * kInstructionTime + count * products * kMmaTime;
  };
  return std::max(
      time(tiles, config.teams * each_warp + loading),
      time(config.warp_tiles(), each_warp) * 1.15 + (config.scales_are_long ? 314 : 150));
}

/// The matrices of B that are read, the rows of items, and the rows of A in them all.
struct Demand {
  double matrices, row_items, rows;
};

Demand demand_of(const MatmulProblem& problem, int item_rows) {
  const auto rows = static_cast<double>(problem.rows());
  if (!problem.groups) {
    const auto batch = static_cast<double>(problem.batch());
    return {batch, batch * std::ceil(rows / item_rows), batch * rows};
  }
  // The groups' sizes are on the device. Routers are uneven, so take them to fall off
  // geometrically.
  const auto groups = static_cast<double>(problem.groups->count);
  const double goes_on = rows / (rows + groups);
  return {groups * goes_on, groups * goes_on / (1 - std::pow(goes_on, item_rows)), rows};
}

double time_of(const MatmulProblem& problem, const NarrowTiling& tiling, int sm_count) {
  const Config& config = tiling.config;
  const auto count = [](int64_t total, int64_t each) {
    return static_cast<double>(tile::ceil_div(total, each));
  };
  const Demand demand = demand_of(problem, config.rows());
  const double items = demand.row_items * count(problem.columns(), config.columns()) * tiling.parts;
  const double steps = count(problem.depth(), int64_t{config.stage_depth()} * tiling.parts);
  const double rows = demand.rows / demand.row_items;

  const double line_bytes =
      narrow::kLineBytes + (config.scale_size() == 1 ? 4 * config.scale_words() : 0);
  const double rate = std::min(kRateIntoOneSm, kCacheRate / std::min<double>(items, sm_count));
  const double work = stage_work(config);
  const double loads = (config.lines() * line_bytes + rows * config.row_bytes()) / rate;
  const double latency = 1500.0 / (config.stages - 1);
  const double epilogue =
      200 * count(config.row_blocks, config.round_blocks) + config.lines() * rows / 3;
  const int at_once = clusters_at_once(sm_count, tiling.cluster()) * tiling.cluster();
  const double turns =
      problem.groups ? std::max(items / sm_count + 0.5, 1.0) : std::ceil(items / at_once);
  const double busy = turns * (steps * std::max({work, loads, latency}) + epilogue);
  const double columns = static_cast<double>(problem.columns() * config.products);
  const double memory = demand.matrices * columns * count(problem.depth(), config.stage_depth()) *
                            line_bytes / kMemoryRate +
                        epilogue;
  const double parts = columns * demand.rows * tiling.parts * 8 / kCacheRate;
  // The two bounds overlap imperfectly.
  const double time = std::max(busy, memory) + 0.2 * std::min(busy, memory) + work;
  if (config.is_split) return time + kSecondKernelTime + parts;
  if (!config.is_joined) return time;
  if (!is_sure_of_cluster(sm_count, tiling.parts)) return time + 1e18;
  return time +
         turns * (460 + 129 * tiling.parts + config.join().received_bytes(tiling.parts) / 38.0);
}

bool is_broadcast(const graph::Operand& operand) {
  for (std::size_t axis = 0; axis + 2 < operand.dims.size(); ++axis) {
    if (operand.dims[axis] > 1 && operand.strides[axis] == 0) return true;
  }
  return false;
}

std::vector<int> part_counts(const MatmulProblem& problem, const Config& config) {
  const int64_t steps = tile::ceil_div<int64_t>(problem.depth(), config.stage_depth());
  std::vector<int> counts = {1};
  if (problem.groups) return counts;
  for (int parts = 2; parts <= std::min(kMostParts, most_parts(problem)); ++parts) {
    if ((parts - 1) * tile::ceil_div<int64_t>(steps, parts) < steps) counts.push_back(parts);
  }
  return counts;
}

}  // namespace

Knobs NarrowTiling::knobs() const {
  return {{"rows", config.rows()}, {"columns", config.columns()},
          {"teams", config.teams}, {"wgmma", config.uses_wgmma ? 1 : 0},
          {"parts", parts},        {"joins", config.is_joined ? 1 : 0}};
}

std::vector<NarrowTiling> rank_narrow_tilings(const MatmulProblem& problem, int sm_count) {
  std::vector<NarrowTiling> tilings;
  Config config = narrow_formats(problem);
  const std::vector<int> counts = part_counts(problem, config);
  const auto add = [&](int teams, bool uses_wgmma) {
    config.teams = teams;
    config.uses_wgmma = uses_wgmma;
    if (config.spare_registers() < 0 || !lay_out(config)) return;
    for (const int parts : counts) {
      for (const bool is_joined : {false, true}) {
        NarrowTiling tiling = {config, parts};
        tiling.config.is_joined = is_joined;
        tiling.config.is_split = parts > 1 && !is_joined;
        const bool has_room =
            least_stages(tiling) <= config.stages && tiling.config.shared_bytes() <= kSharedBytes;
        if (is_joined && (parts == 1 || !has_room)) continue;
        tiling.time = time_of(problem, tiling, sm_count);
        tilings.push_back(tiling);
      }
    }
  };
  for (config.row_blocks = 1; config.row_blocks <= kMostRowBlocks; ++config.row_blocks) {
    config.reads_once =
        problem.rows() <= config.rows() * (problem.groups ? problem.groups->count : 1) &&
        !is_broadcast(problem.b);
    for (config.tiles = 1; config.tiles * config.products <= kMostTiles; ++config.tiles) {
      const int tiles = config.tiles * config.products;
      for (int teams = 1; teams <= std::min(kMostTeams, tiles); ++teams) add(teams, false);
      if (config.may_use_wgmma() && tiles % narrow::kSlices == 0 &&
          tiles <= narrow::kSlices * kMostTeams)
        add(tiles / narrow::kSlices, true);
    }
  }
  std::ranges::stable_sort(tilings, {}, &NarrowTiling::time);
  return tilings;
}

NarrowTiling choose_narrow_tiling(const MatmulProblem& problem, int sm_count, Knobs& knobs) {
  int rows = 0;
  int columns = 0;
  int teams = 0;
  int parts = 0;
  int wgmma = -1;
  take_knob(knobs, "rows", rows, narrow::kBlockRows, narrow::kBlockRows * kMostRowBlocks,
            narrow::kBlockRows);
  take_knob(knobs, "columns", columns, narrow::kTileLines,
            narrow::kTileLines * kMostTiles / problem.products(), narrow::kTileLines);
  take_knob(knobs, "teams", teams, 1, kMostTeams);
  take_knob(knobs, "parts", parts, 1, kMostParts);
  take_knob(knobs, "wgmma", wgmma, 0, 1);
  // Stored knobs may be older than this one.
  int joins = parts == 0 ? -1 : 0;
  take_knob(knobs, "joins", joins, 0, 1);
  const auto agrees = [](int wanted, int value) { return wanted == 0 || wanted == value; };
  for (NarrowTiling& tiling : rank_narrow_tilings(problem, sm_count)) {
    Config& config = tiling.config;
    if (agrees(rows, config.rows()) && agrees(columns, config.columns()) &&
        agrees(teams, config.teams) && agrees(parts, tiling.parts) &&
        agrees(wgmma + 1, config.uses_wgmma ? 2 : 1) &&
        agrees(joins + 1, config.is_joined ? 2 : 1)) {
      take_knob(knobs, "stages", config.stages, least_stages(tiling), most_stages(config));
      return tiling;
    }
  }
  support::refuse(
      "the narrow engine has no tiling with these knobs: rows by columns must fit the teams' "
      "registers, each team needs 16 columns, or just 64 for wgmma, and each part needs some of "
      "the depth");
}

}  // namespace treadle::engines
