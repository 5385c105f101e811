#include "engines/attention/tile_cuts.h"

#include <algorithm>
#include <cmath>

#include "engines/knobs.h"
#include "runtime/library.h"
#include "support/text.h"

namespace treadle::engines::sm90 {
namespace {

using std::int64_t;

// Fitted to sweeps on an H200.
constexpr double kSmFlops = 5.8e12;
constexpr double kTurnSeconds = 0.7e-6;
constexpr double kSmStoreRate = 80e9;
constexpr double kMergeSeconds = 3e-6;
constexpr double kMergeRate = 2e12;
constexpr double kShortLaunchSeconds = 15e-6;
constexpr double kClaimSeconds = 2e-6;
constexpr double kLeastPartSeconds = 2.5e-6;
// Idle SMs leave power to the others, so a small gain on paper is none.
constexpr double kLeastGain = 0.01;

// The steps of the dearest, the mean and the cheapest tile.
struct Costs {
  double dearest, mean, cheapest;

  [[nodiscard]] bool is_even() const { return cheapest >= 0.9 * dearest; }
};

Costs costs_of(const Workload& work) {
  const auto visibility = attention::Visibility::of(work.band, static_cast<int>(work.rows),
                                                    static_cast<int>(work.columns));
  const auto steps_at = [&](int64_t row) {
    const int first = static_cast<int>(row) / work.shape.tokens * work.shape.tokens;
    const auto [begin, end] = visibility.any(work.band, first, work.shape.tokens);
    return static_cast<double>(tile::ceil_div(std::max(end - begin, 1), work.block));
  };
  const double first = steps_at(0);
  const double middle = steps_at(work.rows / 2);
  const double last = steps_at(work.rows - 1);
  return {std::max({first, middle, last}), (first + 2 * middle + last) / 4,
          std::min({first, middle, last})};
}

// Of `tiles` in `parts` each, dealt out from the dearest down.
double seconds_of(const Workload& work, const Costs& costs, int64_t tiles, int parts) {
  const double stores = parts > 1 ? store_seconds(work) : 0;
  const auto turn = [&](double steps) {
    return std::ceil(steps / parts) * work.step_flops / kSmFlops + kTurnSeconds + stores;
  };
  const double rounds = static_cast<double>(tiles * parts) / work.blocks;
  if (rounds <= 1) return tiles > 0 ? turn(costs.dearest) : 0;
  if (parts == 1 || work.device_lengths || costs.is_even()) {
    return std::max(turn(costs.dearest), rounds * turn(costs.mean) +
                                             (std::ceil(rounds) - rounds) * turn(costs.cheapest));
  }
  // Costs fall evenly, so the busiest block is at an end of the first round or of the last.
  const auto blocks = static_cast<unsigned>(work.blocks);
  const auto turns = static_cast<unsigned>(tiles * parts);
  const unsigned last = (turns - 1) / blocks;
  // Under a long window they fall late, and the mean is the better guide.
  double most = rounds * turn(costs.mean);
  for (const unsigned block :
       {0U, blocks - 1, attention::snake(last, (turns - 1) % blocks, blocks) % blocks}) {
    double seconds = 0;
    for (unsigned round = 0; round <= last; ++round) {
      const unsigned index = attention::snake(round, block, blocks);
      if (index < turns)
        seconds += turn(costs.dearest - (costs.dearest - costs.cheapest) * index / turns);
    }
    most = std::max(most, seconds);
  }
  return most;
}

LaunchEstimate estimate(const Workload& work, const Costs& costs, int64_t cut_tiles, int parts) {
  const int64_t whole = tiles_of(work) - cut_tiles;
  return {
      .seconds = seconds_of(work, costs, whole, 1) + seconds_of(work, costs, cut_tiles, parts),
      .mean_seconds = static_cast<double>(tiles_of(work)) * costs.mean * work.step_flops /
                          kSmFlops / work.blocks +
                      static_cast<double>(whole + cut_tiles * parts) * kTurnSeconds / work.blocks,
      .blocks = std::min<int64_t>(whole + cut_tiles * parts, work.blocks),
      .part_bytes = static_cast<double>(cut_tiles * parts * work.slot_bytes)};
}

double cut_seconds(const Workload& work, const Costs& costs, int64_t cut_tiles, int parts) {
  const LaunchEstimate launch = estimate(work, costs, cut_tiles, parts);
  return launch.seconds + merge_seconds(launch.part_bytes);
}

// Tiles of equal cost go in whole rounds, and only the rest is cut. But sequences of like cost
// come in any order, so there the same bits in every run take cutting all tiles that may exist.
int64_t tiles_to_cut(const Workload& work, const Costs& costs) {
  const int64_t tiles = tiles_of(work);
  return work.most_tiles.value_or(costs.is_even() ? tiles % work.blocks : tiles);
}

bool has_room(const Workload& work, int64_t cut_tiles, int parts) {
  // Sequences may be far shorter than they could be, and blank turns then take their time.
  const int64_t most_turns = int64_t{work.device_lengths ? 2 : 4} * work.blocks;
  const int64_t likely = std::min(cut_tiles, tiles_of(work));
  return likely > 0 && parts * likely <= most_turns &&
         parts * cut_tiles <= int64_t{4} * work.blocks;
}

}  // namespace

std::string CutPlan::details(const char* columns) const {
  if (!*this) return {};
  return support::concat("  cuts ", cuts.count, " of ", cuts.tiles, " tiles along their ", columns,
                         ", in up to ", cuts.parts.value, " parts, given a spare workspace\n");
}

int64_t tiles_of(const Workload& work) {
  return work.sequences * work.shape.units * tile::ceil_div<int64_t>(work.rows, work.shape.tokens);
}

bool loads_ahead() { return runtime::environment("TREADLE_TEST_LOAD_LATE") != "1"; }

std::optional<int64_t> most_tiles_of(const attention::TileShape& shape, bool device_lengths,
                                     int64_t batch, int64_t extent,
                                     std::optional<int64_t> packed_rows) {
  if (!device_lengths || batch == 1) return std::nullopt;
  return shape.units * (packed_rows ? *packed_rows / shape.tokens + batch
                                    : batch * tile::ceil_div<int64_t>(extent, shape.tokens));
}

// Below a head size of 80 the exponentials bound a step.
double score_flops(const attention::ScoreConfig& score, int depth) {
  const int large = int{score.bias != attention::Scalar::kNone} + int{score.dropout};
  const int small = int{score.alibi} + int{score.softcap} + int{score.function.present};
  return std::max(2 * depth, 320) + 340 * large + 90 * small;
}

double uncut_seconds(const Workload& work) {
  return tiles_of(work) > 0 ? seconds_of(work, costs_of(work), tiles_of(work), 1) : 0;
}

std::optional<LaunchEstimate> estimate_launch(const Workload& work, int parts) {
  if (tiles_of(work) == 0) return std::nullopt;
  const Costs costs = costs_of(work);
  if (parts == 1) return estimate(work, costs, 0, 1);
  const int64_t cut_tiles = tiles_to_cut(work, costs);
  if (!has_room(work, cut_tiles, parts) || parts > costs.dearest) return std::nullopt;
  return estimate(work, costs, std::min(cut_tiles, tiles_of(work)), parts);
}

double store_seconds(const Workload& work) {
  return static_cast<double>(work.slot_bytes) / work.cluster / kSmStoreRate;
}

double merge_seconds(double bytes) { return kMergeSeconds + bytes / kMergeRate; }

// In later rounds a block may get only the long sequences. That matters little if the launch is
// short, or if a tile is over before a claim would be.
bool suits_no_table(const Workload& work) {
  return tiles_of(work) <= work.blocks || uncut_seconds(work) <= kShortLaunchSeconds ||
         costs_of(work).dearest * work.step_flops / kSmFlops <= kClaimSeconds;
}

CutPlan plan_cuts(const Workload& work, Knobs& knobs, const std::string& prefix) {
  const int64_t tiles = tiles_of(work);
  const Costs costs = tiles > 0 ? costs_of(work) : Costs{};
  int64_t cut_tiles = tiles_to_cut(work, costs);
  int least_steps = static_cast<int>(std::ceil(kLeastPartSeconds * kSmFlops / work.step_flops));

  CutPlan plan = {.seconds = uncut_seconds(work)};
  int parts = 1;
  double least = plan.seconds * (1 - kLeastGain);
  const int64_t likely = std::min(cut_tiles, tiles);
  for (int count = 2; count <= attention::kMostTileParts; ++count) {
    if (!has_room(work, cut_tiles, count) || count * least_steps > costs.dearest) break;
    if (const double seconds = cut_seconds(work, costs, likely, count); seconds < least) {
      least = seconds;
      parts = count;
    }
  }
  take_knob(knobs, (prefix + "parts").c_str(), parts, 1, attention::kMostTileParts);
  take_knob(knobs, (prefix + "cut_tiles").c_str(), cut_tiles, 0, 1 << 12);
  take_knob(knobs, (prefix + "least_steps").c_str(), least_steps, 1, 1 << 12);
  cut_tiles = std::min({cut_tiles, work.most_tiles.value_or(tiles), int64_t{1} << 12});
  if (parts == 1 || cut_tiles == 0 || tiles == 0 || tiles >= 1 << 30) return plan;

  const int64_t units = work.sequences * work.shape.units;
  plan.cuts = {
      .first = static_cast<unsigned>(work.most_tiles ? 0 : tiles - cut_tiles),
      .count = static_cast<unsigned>(cut_tiles),
      .parts = tile::Divisor::of(parts),
      .least_columns = tile::Divisor::of(least_steps * work.block),
      .rounding = work.block - 1,
      .tiles = static_cast<unsigned>(work.most_tiles.value_or(tiles)),
      .section_units = static_cast<unsigned>(costs.is_even() ? work.shape.sharing_units : units)};
  // A batch on the device may have more tiles than is likely.
  const int64_t turns = work.device_lengths ? work.blocks : plan.cuts.first + plan.cuts.slots();
  plan.blocks = static_cast<unsigned>(std::min<int64_t>(turns, work.blocks));
  const auto items = static_cast<int64_t>(work.slot_bytes / sizeof(float) / 4);
  const int64_t at_once = int64_t{attention::kCutBlocksPerSm} * work.blocks * work.cluster;
  plan.merging_blocks = tile::Divisor::of(static_cast<int>(std::max<int64_t>(
      std::min(at_once / std::min(cut_tiles, tiles), items / attention::kCutThreads), 1)));
  plan.spare_bytes = plan.cuts.slots() * work.slot_bytes;
  plan.seconds = cut_seconds(work, costs, std::min(cut_tiles, tiles), parts);
  return plan;
}

}  // namespace treadle::engines::sm90
