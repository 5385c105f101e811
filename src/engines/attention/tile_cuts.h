// Chooses which tiles of a Hopper kernel to cut, from an estimate of its time.
#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "attention/score_parameters.h"
#include "attention/tile_order.h"
#include "runtime/kernel.h"
#include "treadle/plan.h"

namespace treadle::engines::sm90 {

/// A launch as the estimate sees it. Where lengths are on the device, these are the likely ones.
struct Workload {
  attention::Band band;
  attention::TileShape shape;
  std::int64_t sequences, rows, columns;
  bool device_lengths;
  /// For several sequences whose lengths are on the device, the most tiles that they can have.
  std::optional<std::int64_t> most_tiles;
  /// Tiles that the GPU runs at once, and the SMs of each.
  int blocks, cluster;
  /// The columns in a step, and its work on one SM.
  int block;
  double step_flops;
  std::size_t slot_bytes;
};

struct CutPlan {
  attention::TileCuts cuts = {};
  /// Blocks, or clusters, to launch.
  unsigned blocks = 0;
  /// Of the second kernel, for each tile.
  tile::Divisor merging_blocks = {};
  std::size_t spare_bytes = 0;
  /// The estimate, also where nothing is cut.
  double seconds = 0;

  explicit operator bool() const { return cuts.count > 0; }
  [[nodiscard]] runtime::LaunchShape merging_shape() const {
    return {.blocks = cuts.count * merging_blocks.value,
            .threads = attention::kCutThreads,
            .overlaps_previous = true};
  }
  /// For `Executable::details`.
  [[nodiscard]] std::string details(const char* columns) const;
};

/// Whether a plan also loads the kernels that only other lengths need, such as those that cut, so
/// that no length compiles. The test suite, whose time goes to compiling, turns that off.
bool loads_ahead();

template <class Config>
Config that_cuts(Config config) {
  config.cuts = true;
  return config;
}

/// The `most_tiles` of a batch with `extent` rows each, or `packed_rows` in all.
std::optional<std::int64_t> most_tiles_of(const attention::TileShape& shape, bool device_lengths,
                                          std::int64_t batch, std::int64_t extent,
                                          std::optional<std::int64_t> packed_rows);

/// What a score costs, in the tensor cores' operations, if its products have `depth` terms in all.
double score_flops(const attention::ScoreConfig& score, int depth);

std::int64_t tiles_of(const Workload& work);
double uncut_seconds(const Workload& work);

/// The estimate of one launch, without the kernel that puts its parts together.
struct LaunchEstimate {
  /// Of the busiest block, and of the mean SM.
  double seconds, mean_seconds;
  std::int64_t blocks;
  double part_bytes;
};

/// None if the tiles cannot have so many parts.
std::optional<LaunchEstimate> estimate_launch(const Workload& work, int parts);
/// To store one tile's part.
double store_seconds(const Workload& work);
double merge_seconds(double bytes);

/// Whether a padded batch is better dealt out blindly than after the launch that sorts it.
bool suits_no_table(const Workload& work);

/// Applies and removes the knobs `parts`, `cut_tiles` and `least_steps`, each after `prefix`.
CutPlan plan_cuts(const Workload& work, Knobs& knobs, const std::string& prefix = "");

}  // namespace treadle::engines::sm90
