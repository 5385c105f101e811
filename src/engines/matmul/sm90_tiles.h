// Chooses the Hopper matmul's tiles, by a model of how long each choice takes.
#pragma once

#include <functional>
#include <vector>

#include "engines/matmul/folds.h"
#include "matmul/config.h"
#include "treadle/plan.h"

namespace treadle::engines::sm90 {

struct Tiling {
  /// Complete but for what the epilogue decides.
  matmul::Config config;
  int parts;
  /// In tiles of a cluster. Of groups of rows, it counts runs.
  int band_rows;
  /// See `Source::reads_once`.
  bool left_reads_once = false, right_reads_once = false;

  [[nodiscard]] int cluster() const { return config.is_joined ? parts : config.cluster(); }
  [[nodiscard]] Knobs knobs() const;
};

/// How many tiles of a cluster cover one matrix of the result.
struct TileCounts {
  std::int64_t rows, columns;
};
TileCounts count_tiles(const graph::MatmulProblem& problem, const matmul::Config& config);

/// What one warp has of a tile.
inline Strip strip_of(const matmul::Config& config) {
  return config.swapped ? Strip{config.right().span(), 16} : Strip{16, config.right().span()};
}

/// The best guess first. Both operands must be readable by TMA, and nothing may be empty.
/// It may leave out tilings that disagree with the knobs.
std::vector<Tiling> rank_tilings(const graph::MatmulProblem& problem, int sm_count,
                                 const Knobs& knobs = {});

/// The same. `parts_for` says into how many parts a tile's depth may be split, and may give the
/// tile windows.
std::vector<Tiling> rank_tilings(const graph::MatmulProblem& problem, int sm_count,
                                 const std::function<std::vector<int>(matmul::Config&)>& parts_for);

/// The best tiling that agrees with the knobs. Takes those that it knows.
Tiling choose_tiling(const std::vector<Tiling>& ranked, Knobs& knobs);

}  // namespace treadle::engines::sm90
