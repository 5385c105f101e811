#include "engines/matmul/sm90_estimate.h"

#include <algorithm>
#include <cmath>

#include "engines/matmul/clusters.h"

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

/// What one operand of a plain product asks for in a step.
struct Traffic {
  /// Rows of boxes that a block sends for, and their cost to L2 in aligned rows of 128 bytes.
  double rows, cost;
  /// In memory, for each of the depth.
  double elements;
  /// No row straddles two of L2's lines.
  bool is_aligned;
};

Traffic traffic_of(const matmul::Side& side, const MatrixView& view, double lines) {
  const std::int64_t stride = view.operand.strides.end()[view.is_row_major ? -2 : -1];
  const int width = side.row_bytes / 2;
  const bool is_aligned = stride % width == 0 && (side.along_depth || side.span() % width == 0);
  const int panels = side.along_depth ? 1 : tile::panel_count(side.lines);
  const double rows = side.slabs * panels * side.box_rows();
  const double tile_lines = side.slabs * side.lines;
  const double real =
      side.along_depth ? lines / std::ceil(lines / tile_lines) / side.sharers : rows;
  // It is dear to start within a sector of 32 bytes, and to have every block ask for the same few
  // lines.
  const double each = width / 64.0 *
                          (stride % 16 != 0 ? 1.49
                           : is_aligned     ? 1
                                            : 1.056) +
                      (!side.along_depth && stride < 64 ? 1.22 : 0);
  return {rows, real * each, lines * (view.has_whole_lines() ? 1 : 1.117), is_aligned};
}

/// Of 16-bit operands without groups or windows. The factors are fitted to some 30 tilings each of
/// 286 shapes on an H200. On 123 others, the first choice took 2.4% longer than the best one timed.
double plain_time(const MatmulProblem& problem, const Sides& sides, const Tiling& tiling,
                  int sm_count) {
  const Config& c = tiling.config;
  const auto [batch, m, k, rows, columns] = expect_tiles(problem, c);
  const auto n = static_cast<double>(problem.columns() * c.products);
  const double blocks = batch * rows * columns * tiling.parts * c.cluster();
  const double waves =
      std::ceil(blocks / (clusters_at_once(sm_count, tiling.cluster()) * tiling.cluster()));
  const double row_blocks = c.consumers_of_tile() * c.row_blocks;

  const Traffic left = traffic_of(c.left(), sides.left, c.swapped ? n : m);
  const Traffic right = traffic_of(c.right(), sides.right, c.swapped ? m : n);
  // Neighbouring blocks ask for the same columns at once, which costs L2 little unless they
  // straddle lines. Over many waves they may drift apart.
  const bool is_merged = tiling.cluster() == 1 && rows > 1 && right.is_aligned && waves <= 6;
  const double from_l2 = (left.cost + right.cost * (is_merged ? 0.267 : 1)) * blocks / waves;
  const double products =
      1.14 * row_blocks * c.columns *
      (1 + (c.consumers == 1 || row_blocks == 1 ? 0.165 : 0) + (c.stages < 4 ? 0.048 : 0));
  // In a long kernel the card's power bounds the products, and L2 draws on it too.
  const double step =
      slowest({products + (waves > 2 ? 0.1 * (left.cost + right.cost) : 0),
               0.404 * (row_blocks * (64 + c.columns) + c.stage_bytes() / 128.0),
               90 + 0.567 * (left.rows + right.rows), 0.0125 * from_l2, 939.0 / (c.stages - 1)});
  const double loop = std::ceil(k / kDepth / tiling.parts) * step;
  const double memory = 0.00022 * 2 * batch * ((left.elements + right.elements) * k + m * n);
  const double epilogue =
      row_blocks * c.columns * (c.is_split ? 2.05 : 1.21 + epilogue_time(problem, c));

  double rest = 0.0052 * c.stage_bytes() + (c.cluster() > 1 ? 315 : 0);
  if (c.is_split) rest += 1370 + 0.000403 * 4 * batch * m * n * tiling.parts;
  if (c.is_joined)
    rest += waves * (637 + 77 * tiling.parts + 0.0245 * c.join().received_bytes(tiling.parts));
  if (!c.takes_turns) return rest + slowest({waves * loop, memory}) + waves * epilogue;
  const double turn = (loop + 3.36 * epilogue) / 2;
  return rest + slowest({waves * loop, memory, (waves - 1) * turn}) + 1.29 * epilogue;
}

/// Groups, windows and the other types. The factors are fitted to timings on an H200.
double general_time(const MatmulProblem& problem, const Sides& sides, const Tiling& tiling,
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
    return real * tile::kPanelRowBytes / side.sharers * (view.has_whole_lines() ? 1 : 2.7);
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

double estimate(const MatmulProblem& problem, const Sides& sides, const Tiling& tiling,
                int sm_count) {
  constexpr double kOnlyByKnobs = 1e18;
  const Config& c = tiling.config;
  if (c.is_plain() && is_half(problem.a.type)) {
    return plain_time(problem, sides, tiling, sm_count) +
           (is_sure_of_cluster(sm_count, tiling.cluster()) ? 0 : kOnlyByKnobs);
  }
  return c.is_joined || c.cluster() > 2 ? kOnlyByKnobs
                                        : general_time(problem, sides, tiling, sm_count);
}

}  // namespace treadle::engines::sm90
