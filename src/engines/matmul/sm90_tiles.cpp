#include "engines/matmul/sm90_tiles.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "engines/attention/sm90_common.h"
#include "engines/knobs.h"
#include "engines/matmul/sm90_operands.h"
#include "engines/matmul/stages.h"
#include "support/text.h"

namespace treadle::engines::sm90 {
namespace {

using graph::MatmulProblem;
using matmul::Config;
using matmul::kDepth;
using matmul::Share;
using std::int64_t;
using tile::ceil_div;

constexpr int kMostStages = 8;
constexpr int kMostParts = 8;

/// Each comes with every multiple of 16 columns up to the most.
struct Shape {
  int consumers, row_blocks, most_columns;
};
constexpr Shape kShapes[] = {{2, 1, 256}, {2, 2, 192}, {3, 1, 192}, {1, 1, 256}, {1, 2, 64}};

std::vector<Config> every_tile() {
  std::vector<Config> all;
  Config config = {};
  for (const bool swapped : {false, true}) {
    for (const Shape& shape : kShapes) {
      for (const Share share : {Share::kNothing, Share::kRight, Share::kLeft}) {
        config.swapped = swapped;
        config.consumers = shape.consumers;
        config.row_blocks = shape.row_blocks;
        config.share = share;
        for (config.columns = shape.most_columns; config.columns > 0; config.columns -= 16) {
          all.push_back(config);
        }
      }
    }
  }
  return all;
}

bool is_possible(const MatmulProblem& problem, const Config& config) {
  const matmul::Side right = config.right();
  if (config.swapped && config.products > 1 && config.row_blocks != 2) return false;
  // One product reads both slabs, so the second must begin where the first ends.
  if (right.is_paired && right.lines % (right.along_depth ? 16 : tile::kPanelColumns) != 0) {
    return false;
  }
  if (config.is_float8() && config.spare_registers() - config.float8_columns() / 2 < 32)
    return false;
  // The widest tiles leave no registers for an epilogue's inputs.
  return config.spare_registers() >= 64 || std::ssize(problem.epilogue.inputs) == config.products;
}

/// Like the greatest, but more where several are close, as they then hold each other up.
double slowest(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += time * time * time * time * time * time;
  return std::cbrt(std::sqrt(sum));
}

/// In nanoseconds. The factors are fitted to timings on an H200.
double estimate(const MatmulProblem& problem, const Sides& sides, const Tiling& tiling,
                int sm_count) {
  const Config& c = tiling.config;
  const auto m = static_cast<double>(problem.rows());
  const auto n = static_cast<double>(problem.columns() * c.products);
  const auto k = static_cast<double>(depth_in_halves(problem));
  const auto batch = static_cast<double>(problem.batch());
  const TileCounts counts = count_tiles(problem, c);
  const double blocks =
      batch * static_cast<double>(counts.rows * counts.columns) * tiling.parts * c.cluster();
  const double waves = std::ceil(blocks / sm_count);
  const double steps = std::ceil(k / kDepth / tiling.parts);
  const double row_blocks = c.consumers * c.row_blocks;

  // Bytes from L2 in a step. A line that starts within one of L2's costs two.
  const auto fetched = [](const matmul::Side& side, const MatrixView& view, double lines) {
    const double real = lines / std::ceil(lines / (side.slabs * side.lines));
    return real * tile::kPanelRowBytes / (side.is_shared ? 2 : 1) *
           (view.has_whole_lines() ? 1 : 2.7);
  };
  const double from_l2 = fetched(c.left(), sides.left, c.swapped ? n : m) +
                         fetched(c.right(), sides.right, c.swapped ? m : n);
  // The tensor cores wait while FP8's sums are added, unless other consumers have work for them.
  const double waiting = c.consumers == 1 ? 1 : 16.0 / c.float8_columns() / (c.consumers - 1);
  const double busy = c.is_float8() ? 1 / (1 + waiting + (c.cluster() == 1 ? 0.05 : 0)) : 1;
  const double step =
      slowest({1.25 * row_blocks * c.columns / busy,
               0.38 * (row_blocks * (64 + c.columns) + c.stage_bytes() / 128.0),
               4.6e-05 * from_l2 * blocks / waves, 0.0089 * c.stage_bytes(), 120.0});
  const double memory = 0.00022 * 2 * batch * (m * k + n * k + m * n);
  const double epilogue = row_blocks * c.columns * (c.staged_slot < 0 ? 6.0 : 1.8);
  const double start = 0.0084 * c.stage_bytes() + (c.cluster() > 1 ? 460 : 0);
  const double join = c.is_split ? 1200 + 0.00018 * 4 * batch * m * n * tiling.parts : 0;
  return start + slowest({waves * steps * step, memory}) + waves * epilogue + join;
}

void complete(Tiling& tiling, const MatmulProblem& problem, const Sides& sides, int stageable) {
  Config& config = tiling.config;
  config.left_format = sides.left.format;
  config.right_format = sides.right.format;
  config.left_along_depth = sides.left.along_depth;
  config.right_along_depth = sides.right.along_depth;
  config.products = problem.products();
  config.is_split = tiling.parts > 1;
  const bool fills_boxes = config.right().span() >= tile::kPanelColumns;
  config.staged_slot = fills_boxes && !config.is_split ? stageable : -1;
  config.stages = kMostStages;
  while (config.shared_bytes() > kSharedBytes) --config.stages;

  const TileCounts counts = count_tiles(problem, config);
  const auto reads_once = [](const MatrixView& view, int64_t across) {
    return across == 1 && !view.is_broadcast && view.has_whole_lines();
  };
  config.left_reads_once = reads_once(sides.left, counts.columns);
  config.right_reads_once = reads_once(sides.right, counts.rows);
  const int rows = config.left().span() * (config.share == Share::kRight ? 2 : 1);
  tiling.band_rows = std::max(2048 / rows, 1);
}

}  // namespace

Knobs Tiling::knobs() const {
  return {{"swapped", config.swapped ? 1 : 0},       {"consumers", config.consumers},
          {"row_blocks", config.row_blocks},         {"columns", config.columns},
          {"share", static_cast<int>(config.share)}, {"parts", parts}};
}

TileCounts count_tiles(const MatmulProblem& problem, const Config& config) {
  const int64_t rows = config.swapped ? problem.columns() : problem.rows();
  const int64_t columns = config.swapped ? problem.rows() : problem.columns();
  return {
      ceil_div<int64_t>(rows, config.left().span() << (config.share == Share::kRight ? 1 : 0)),
      ceil_div<int64_t>(columns, config.right().span() << (config.share == Share::kLeft ? 1 : 0))};
}

std::vector<Tiling> rank_tilings(const MatmulProblem& problem, int sm_count) {
  const int64_t steps = ceil_div<int64_t>(depth_in_halves(problem), kDepth);
  const Sides both[] = {sides_of(problem, false), sides_of(problem, true)};
  const int stageable = stageable_output(problem);
  std::vector<std::pair<double, Tiling>> found;
  for (const Config& config : every_tile()) {
    for (int parts = 1; parts <= std::min(kMostParts, most_parts(problem)); ++parts) {
      const Sides& sides = both[config.swapped ? 1 : 0];
      Tiling tiling = {.config = config, .parts = parts, .band_rows = 1};
      complete(tiling, problem, sides, stageable);
      // Every part must have some of the depth.
      if ((parts - 1) * ceil_div<int64_t>(steps, parts) < steps &&
          is_possible(problem, tiling.config)) {
        found.emplace_back(estimate(problem, sides, tiling, sm_count), tiling);
      }
    }
  }
  std::ranges::stable_sort(found, {}, &std::pair<double, Tiling>::first);
  std::vector<Tiling> ranked;
  ranked.reserve(found.size());
  for (const auto& [time, tiling] : found) ranked.push_back(tiling);
  return ranked;
}

Tiling choose_tiling(const MatmulProblem& problem, int sm_count, Knobs& knobs) {
  const std::vector<Tiling> ranked = rank_tilings(problem, sm_count);
  Knobs wanted;
  for (const auto& [name, value] : ranked[0].knobs()) wanted.insert(knobs.extract(name));
  const auto agreeing = std::ranges::find_if(
      ranked, [&wanted](const Tiling& one) { return std::ranges::includes(one.knobs(), wanted); });
  if (agreeing == ranked.end()) {
    support::refuse("no tiling of this matmul has these knobs; see Graph::candidates");
  }
  Tiling tiling = *agreeing;
  take_knob(knobs, "stages", tiling.config.stages, 2, tiling.config.stages);
  take_knob(knobs, "band_rows", tiling.band_rows, 1, 1024);
  return tiling;
}

}  // namespace treadle::engines::sm90
