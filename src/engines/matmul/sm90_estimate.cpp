#include "engines/matmul/sm90_estimate.h"

#include <algorithm>
#include <cmath>

namespace treadle::engines::sm90 {
namespace {

using graph::MatmulProblem;
using matmul::Config;
using matmul::kDepth;

/// Like the greatest, but more where several are close, as they then hold each other up.
double slowest(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += time * time * time * time * time * time;
  return std::cbrt(std::sqrt(sum));
}

/// For each 64 sums, when two consumers work at once.
double epilogue_time(const MatmulProblem& problem, const Config& c) {
  const codegen::Region& epilogue = problem.epilogue;
  const auto count = [](const auto& all) { return static_cast<double>(all.size()); };
  const auto is_stored = [](const codegen::Access& output) {
    return output.fold == codegen::Fold::kNone && output.id != graph::kUnstored;
  };
  const auto is_matrix = [](const codegen::Access& input) {
    return input.strides.back() != 0 && input.strides.end()[-2] != 0;
  };
  if (c.is_split) return 6;
  const auto direct =
      static_cast<double>(std::ranges::count_if(epilogue.outputs, is_stored) - c.staged);
  const auto matrices = static_cast<double>(std::ranges::count_if(epilogue.inputs, is_matrix));
  const double operations = count(epilogue.expression.reach(epilogue.expression.results())) -
                            count(epilogue.inputs) - count(epilogue.outputs);
  return 1.2 + (0.6 * c.staged + 4.8 * direct + 0.5 * std::max(operations, 0.0) +
                (c.swapped ? 16 : 4) * matrices + (c.quantization.block > 0 ? 3 : 0)) /
                   c.products;
}

}  // namespace

ExpectedTiles expect_tiles(const MatmulProblem& problem, const Config& config) {
  const TileCounts counts = count_tiles(problem, config);
  ExpectedTiles tiles = {static_cast<double>(problem.batch()), static_cast<double>(problem.rows()),
                         static_cast<double>(depth_in_halves(problem)),
                         static_cast<double>(counts.rows), static_cast<double>(counts.columns)};
  if (!problem.groups) return tiles;
  const auto groups = static_cast<double>(problem.groups->count);
  if (problem.groups->along_depth) {
    tiles.depth = tiles.depth / groups + kDepth / 2.0;
    return tiles;
  }
  tiles.matrices = groups * -std::expm1(-tiles.m / groups);
  tiles.m /= tiles.matrices;
  const int span = config.swapped ? config.cluster_columns() : config.cluster_rows();
  constexpr int kSamples = 8;
  double runs = 0;
  for (int i = 0; i < kSamples; ++i)
    runs += std::ceil(tiles.m * (0.5 + (i + 0.5) / kSamples) / span);
  (config.swapped ? tiles.columns : tiles.rows) = runs / kSamples;
  return tiles;
}

// The factors are fitted to timings on an H200.
double estimate(const MatmulProblem& problem, const Sides& sides, const Tiling& tiling,
                int sm_count) {
  const Config& c = tiling.config;
  const auto [batch, m, k, rows, columns] = expect_tiles(problem, c);
  const auto n = static_cast<double>(problem.columns() * c.products);
  const double blocks = batch * rows * columns * tiling.parts * c.cluster();
  // Groups are claimed as blocks come free, so their last wave is half empty on average.
  const double waves =
      problem.groups ? std::max(blocks / sm_count + 0.5, 1.0) : std::ceil(blocks / sm_count);
  const double steps = std::ceil(k / kDepth / tiling.parts);
  const double row_blocks = c.consumers_of_tile() * c.row_blocks;

  // Bytes from L2 in a step. A line that starts within one of L2's costs two.
  const auto fetched = [](const matmul::Side& side, const MatrixView& view, double lines) {
    const double real = lines / std::ceil(lines / (side.slabs * side.lines));
    return real * tile::kPanelRowBytes / (side.is_shared ? 2 : 1) *
           (view.has_whole_lines() ? 1 : 2.7);
  };
  const double of_left = fetched(c.left(), sides.left, c.swapped ? n : m);
  const double of_right = fetched(c.right(), sides.right, c.swapped ? m : n);
  const double from_l2 = of_left + of_right;
  // No two blocks ask for the same windows at once, so those come at the rate of L2 itself. In
  // memory, though, the taps share their pixels.
  const bool has_rows = c.windows == matmul::Windows::kRows;
  const bool has_depth = c.windows == matmul::Windows::kDepth;
  const double of_image = c.left_is_image() ? of_left : of_right;
  const double streamed = has_rows ? of_image : has_depth ? (from_l2 + of_image) / 2 : 0;
  const auto pixel = static_cast<double>((has_rows ? problem.a : problem.b).strides.end()[-2]);
  const double in_memory =
      m * (has_rows ? std::min(k, pixel) : k) + (has_depth ? std::min(n, pixel) : n) * k;
  // The tensor cores wait while FP8's sums are added, unless other consumers have work for them.
  const double waiting = c.consumers == 1 ? 1 : 16.0 / c.float8_columns() / (c.consumers - 1);
  const double busy = c.is_float8() ? 1 / (1 + waiting + (c.cluster() == 1 ? 0.05 : 0)) : 1;
  // The copiers are slower than TMA, and take more power.
  double gathered = 0;
  for (const matmul::Side& side : {c.left(), c.right()}) {
    if (side.is_gathered) gathered += side.slabs * side.lines;
  }
  const double copying = gathered * (c.grouping == matmul::Grouping::kRows ? 3.1 : 2.2);
  const double scaling =
      0.4 * c.left().scales() + (c.right_scale_run == 1 ? 0.5 * row_blocks * c.columns : 0);
  // A consumer whose rows are past the group's end does nothing.
  const bool skips = c.grouping == matmul::Grouping::kRows && !c.swapped && !c.takes_turns;
  const double used =
      skips ? std::min((m + 32 * c.row_blocks) / (rows * c.cluster_rows()), 1.0) : 1;
  // In a long kernel the card's power bounds the products, and whatever else draws on it slows
  // them.
  const double step =
      slowest({1.25 * row_blocks * c.columns * used / busy + (c.stages < 4 ? 0.5 : 0.3) * gathered +
                   scaling + (waves > 2 ? 0.0008 * from_l2 : 0),
               copying, 0.38 * (row_blocks * (64 + c.columns) + c.stage_bytes() / 128.0),
               std::max(4.6e-05 * from_l2, 1.4e-04 * streamed) * blocks / waves,
               0.0089 * c.stage_bytes(), 120.0});
  const double memory = 0.00022 * 2 * batch * (in_memory + m * n);
  const double epilogue = row_blocks * c.columns * epilogue_time(problem, c);
  const double start = 0.0084 * c.stage_bytes() + (c.cluster() > 1 ? 460 : 0);
  const double join = c.is_split ? 1200 + 0.00018 * 4 * batch * m * n * tiling.parts : 0;
  if (c.takes_turns) {
    // A lone consumer's epilogue takes longer, and each has every second tile.
    const double turn = (steps * step + 4 * epilogue) / 2;
    return start + slowest({waves * steps * step, memory, (waves - 1) * turn}) + 2 * epilogue +
           join;
  }
  return start + slowest({waves * steps * step, memory}) + waves * epilogue + join;
}

}  // namespace treadle::engines::sm90
