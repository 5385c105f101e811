#include "engines/matmul/sm90_tiles.h"

#include <algorithm>
#include <numeric>

#include "engines/attention/sm90_common.h"
#include "engines/knobs.h"
#include "engines/matmul/sm90_estimate.h"
#include "engines/matmul/sm90_quantization.h"
#include "engines/matmul/stages.h"
#include "engines/matmul/tilings.h"

namespace treadle::engines::sm90 {
namespace {

using graph::MatmulProblem;
using matmul::Config;
using matmul::Grouping;
using matmul::kDepth;
using matmul::Share;
using std::int64_t;
using tile::ceil_div;

constexpr int kMostStages = 8;
constexpr int kMostPlainStages = 16;
constexpr int kMostParts = 8;
constexpr int64_t kMostSplitWaves = 4;

/// Each comes with every multiple of 16 columns up to the most.
struct Shape {
  int consumers, row_blocks, most_columns;
  bool takes_turns = false;
};
constexpr Shape kShapes[] = {{2, 1, 256}, {2, 2, 192},       {3, 1, 192},      {1, 1, 256},
                             {1, 2, 64},  {2, 2, 192, true}, {2, 1, 256, true}};
/// Fewer columns than this to a scale are no cheaper than one.
constexpr int kLeastScaleRun = 32;

std::vector<Config> every_tile() {
  std::vector<Config> all;
  Config config = {};
  for (const bool swapped : {false, true}) {
    for (const Shape& shape : kShapes) {
      for (const Share share : {Share::kNothing, Share::kRight, Share::kLeft, Share::kBoth,
                                Share::kRightByFour, Share::kLeftByFour}) {
        config.swapped = swapped;
        config.consumers = shape.consumers;
        config.row_blocks = shape.row_blocks;
        config.takes_turns = shape.takes_turns;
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
  for (const matmul::Side& side : {config.left(), right}) {
    if (side.is_gathered && (side.sharers > 1 || side.is_paired)) return false;
    // The swizzle repeats every 8 rows.
    if (side.box_rows() % 8 != 0) return false;
  }
  if (config.cluster() > 2 && !config.is_plain()) return false;
  const int block = config.quantization.block;
  if (block > 0 && (config.swapped || config.is_split ||
                    right.span() % std::max(block, tile::kPanelColumns) != 0))
    return false;
  // FP8's consumers already take turns, within a tile.
  if (config.is_float8() && config.takes_turns) return false;
  if (config.is_float8() &&
      config.spare_registers() - config.float8_columns() / 2 < (config.scale_bytes() > 0 ? 40 : 32))
    return false;
  // The widest tiles leave no registers for an epilogue's inputs.
  const bool is_light = std::ssize(problem.epilogue.inputs) == config.products &&
                        problem.epilogue.reduced.empty() && block == 0;
  if (is_light) return config.epilogue_registers() >= 40;
  // A last panel that overlaps keeps its sums for longer.
  const bool overlaps = !config.swapped && right.span() % 32 != 0 && config.row_blocks > 1;
  return config.epilogue_registers() >= (overlaps ? 96 : 64);
}

bool has_room_to_join(const Tiling& tiling) {
  const Config& config = tiling.config;
  return !config.is_joined || config.join().received_bytes(tiling.parts) <= config.output_at();
}

int scale_run_of(const MatrixView& right, const Config& config) {
  if (!right.scales) return 0;
  const graph::BlockScales& scales = *right.scales;
  const int64_t step = scales.line_step;
  // A group's tiles start where it does, which may be within a block.
  const bool starts_anywhere = config.grouping == Grouping::kRows && config.swapped;
  if (starts_anywhere || scales.block_lines % step != 0) return 1;
  int64_t run = std::gcd(config.right().lines, config.float8_columns());
  run = std::gcd(run, scales.block_lines / step);
  for (const int64_t first : scales.first_lines) run = std::gcd(run, first / step);
  return run >= kLeastScaleRun && run % 8 == 0 ? static_cast<int>(run) : 1;
}

void fit_stages(Config& config) {
  config.stages = config.is_plain() ? kMostPlainStages : kMostStages;
  while (config.shared_bytes() > kSharedBytes) --config.stages;
}

void complete(Tiling& tiling, const MatmulProblem& problem, const Sides& sides,
              const std::vector<int>& stageable) {
  Config& config = tiling.config;
  config.left_format = sides.left.format;
  config.right_format = sides.right.format;
  config.left_along_depth = sides.left.along_depth;
  config.right_along_depth = sides.right.along_depth;
  config.is_split = tiling.parts > 1 && !config.is_joined;
  if (problem.groups) {
    config.grouping = problem.groups->along_depth ? Grouping::kDepth : Grouping::kRows;
    config.scatters = problem.groups->scatter.has_value();
  }
  config.left_is_gathered = sides.left.gather.has_value();
  config.right_is_gathered = sides.right.gather.has_value();
  for (const MatrixView* view : {&sides.left, &sides.right}) {
    config.cuts_chunks |=
        view->gather && view->operand.dims.end()[view->is_row_major ? -1 : -2] % 8 != 0;
  }
  config.has_short_rows = !config.right_along_depth && config.columns <= 32 && config.is_plain() &&
                          !config.right().is_paired;
  if (problem.quantized) config.quantization = form_of(*problem.quantized);
  config.left_scale_run = sides.left.scales ? 1 : 0;
  config.right_scale_run = scale_run_of(sides.right, config);
  if (config.right().span() >= tile::kPanelColumns && !config.is_split) {
    config.staged = static_cast<int>(stageable.size());
    std::ranges::copy(stageable, config.staged_slots);
  }
  config.buffers = matmul::kOutputBuffers;
  fit_stages(config);

  const ExpectedTiles counts = expect_tiles(problem, config);
  const auto reads_once = [](const MatrixView& view, double across) {
    return across == 1 && !view.is_broadcast && view.has_whole_lines();
  };
  tiling.left_reads_once = reads_once(sides.left, counts.columns);
  tiling.right_reads_once = reads_once(sides.right, counts.rows);
  const bool runs_are_columns = config.grouping == Grouping::kRows && config.swapped;
  tiling.band_rows = 2048 / (runs_are_columns ? config.cluster_columns() : config.cluster_rows());
}

}  // namespace

Knobs Tiling::knobs() const {
  return {{"swapped", config.swapped ? 1 : 0},       {"consumers", config.consumers},
          {"row_blocks", config.row_blocks},         {"columns", config.columns},
          {"share", static_cast<int>(config.share)}, {"parts", parts},
          {"turns", config.takes_turns ? 1 : 0},     {"joins", config.is_joined ? 1 : 0}};
}

TileCounts count_tiles(const MatmulProblem& problem, const Config& config) {
  const int64_t rows = config.swapped ? problem.columns() : problem.rows();
  const int64_t columns = config.swapped ? problem.rows() : problem.columns();
  return {ceil_div<int64_t>(rows, config.cluster_rows()),
          ceil_div<int64_t>(columns, config.cluster_columns())};
}

std::vector<Tiling> rank_tilings(const MatmulProblem& problem, int sm_count, const Knobs& knobs) {
  const int most = problem.groups ? 1 : std::min(kMostParts, most_parts(problem));
  const auto columns = knobs.find("columns");
  return rank_tilings(problem, sm_count, [&](const Config& config) {
    const TileCounts counts = count_tiles(problem, config);
    const int64_t blocks = counts.rows * counts.columns * problem.batch() * config.cluster();
    // Planning takes milliseconds, and parts gain nothing once the blocks come in many waves.
    const int64_t useful = knobs.empty() ? kMostSplitWaves * sm_count / blocks : most;
    const bool is_wanted = columns == knobs.end() || columns->second == config.columns;
    std::vector<int> parts(is_wanted ? std::clamp<int64_t>(useful, 1, most) : 0);
    std::iota(parts.begin(), parts.end(), 1);
    return parts;
  });
}

std::vector<Tiling> rank_tilings(const MatmulProblem& problem, int sm_count,
                                 const std::function<std::vector<int>(Config&)>& parts_for) {
  const int64_t steps = ceil_div<int64_t>(depth_in_halves(problem), kDepth);
  const Sides both[] = {sides_of(problem, false), sides_of(problem, true)};
  const std::vector<int> stageable = stageable_outputs(problem);
  std::vector<std::pair<double, Tiling>> found;
  for (Config config : every_tile()) {
    config.products = problem.products();
    const Sides& sides = both[config.swapped ? 1 : 0];
    const auto add = [&](int parts, bool is_joined) {
      Tiling tiling = {.config = config, .parts = parts, .band_rows = 1};
      tiling.config.is_joined = is_joined;
      complete(tiling, problem, sides, stageable);
      const ExpectedTiles tiles = expect_tiles(problem, tiling.config);
      // Every part must have some of the depth.
      if (tiles.matrices * tiles.rows * tiles.columns * parts < 0x1p30 &&
          (parts - 1) * ceil_div<int64_t>(steps, parts) < steps &&
          is_possible(problem, tiling.config) && has_room_to_join(tiling)) {
        found.emplace_back(estimate(problem, sides, tiling, sm_count), tiling);
      }
    };
    for (const int parts : parts_for(config)) {
      add(parts, false);
      if (parts > 1 && config.windows == matmul::Windows::kNone && config.cluster() == 1 &&
          !config.takes_turns)
        add(parts, true);
    }
  }
  std::ranges::stable_sort(found, {}, &std::pair<double, Tiling>::first);
  std::vector<Tiling> ranked;
  ranked.reserve(found.size());
  for (const auto& [time, tiling] : found) ranked.push_back(tiling);
  return ranked;
}

Tiling choose_tiling(const std::vector<Tiling>& ranked, Knobs& knobs) {
  // Stored knobs may be older than this one.
  if (knobs.contains("parts")) knobs.try_emplace("joins", 0);
  Tiling tiling = take_tiling(ranked, knobs);
  take_knob(knobs, "buffers", tiling.config.buffers, 2, tiling.config.staged == 1 ? 4 : 2);
  fit_stages(tiling.config);
  Tiling least = tiling;
  for (least.config.stages = 2; !has_room_to_join(least);) ++least.config.stages;
  take_knob(knobs, "stages", tiling.config.stages, least.config.stages, tiling.config.stages);
  take_knob(knobs, "band_rows", tiling.band_rows, 1, 1024);
  return tiling;
}

}  // namespace treadle::engines::sm90
